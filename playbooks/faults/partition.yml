---
# The sites are on the cables between the groups.
- name: Arm partition
  ansible.builtin.import_playbook: link_down.yml
