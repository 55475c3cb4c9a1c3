---
- name: Find the newest kernel
  ansible.builtin.shell: ls -v /boot/vmlinuz-[1-9]*  # noqa: command-instead-of-shell
  register: ibtestbed_rdma_kernels
  check_mode: false
  changed_when: false
  failed_when: false

- name: Gather facts again, since an update may have changed the release
  ansible.builtin.setup:
    gather_subset: ["!all", "!min", distribution, platform]

- name: Boot the newest kernel
  ansible.builtin.include_tasks: reboot.yml
  vars:
    ibtestbed_rdma_newest: "{{ ibtestbed_rdma_kernels.stdout_lines | last | replace('/boot/vmlinuz-', '') }}"
    ibtestbed_rdma_why: >-
      The kernel is stale: {{ ansible_facts.kernel }} is running, but {{ ibtestbed_rdma_newest }} is installed,
      and drivers built now would be lost at the next boot
  when:
    - ibtestbed_rdma_check_kernel | bool and ibtestbed_rdma_kernels.rc == 0
    - ibtestbed_rdma_newest != ansible_facts.kernel
