---
- name: Copy the agent
  ansible.builtin.copy:
    src: "{{ ibtestbed_agent_archive }}"
    dest: "{{ ibtestbed_folder }}/"
    mode: "0600"
    directory_mode: "0700"
