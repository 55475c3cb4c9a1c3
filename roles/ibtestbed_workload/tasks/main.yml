---
- name: Copy the workloads
  ansible.builtin.copy:
    src: "{{ item }}"
    dest: "{{ ibtestbed_folder }}/workloads/"
    mode: "0600"
    directory_mode: "0700"
  loop: "{{ ibtestbed_workload_files }}"
