---
# The sites are the ports around the switch, in stages that can be undone.
- name: Arm switch_down
  ansible.builtin.import_playbook: link_down.yml
