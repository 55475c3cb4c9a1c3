---
- name: Copy the workloads
  ansible.builtin.copy:
    src: "{{ item }}"
    dest: "{{ ibtestbed_folder }}/workloads/"
    mode: "0644"
    directory_mode: "0755"
  loop: "{{ ibtestbed_workload_files }}"
