---
# The agent runs the same two commands by turns.
- name: Arm link_flap
  ansible.builtin.import_playbook: link_down.yml
