---
- name: Refuse a tarball with no checksum
  ansible.builtin.fail:
    msg: Set ibtestbed_rdma_checksum to the SHA-256 that NVIDIA's download page gives for {{ ibtestbed_rdma_location }}
  when: ibtestbed_rdma_from_tarball and ibtestbed_rdma_checksum is not match('(sha256:)?[0-9a-fA-F]{64}$')

- name: Check the kernel
  ansible.builtin.include_tasks: kernel.yml

- name: Install what the modules are built with
  ansible.builtin.include_role:
    name: ibtestbed_packages
  vars:
    ibtestbed_packages_names: "{{ ibtestbed_rdma_build_packages }}"

- name: Check the kernel again, since those packages may have brought another
  ansible.builtin.include_tasks: kernel.yml
  when: ibtestbed_packages_missing | length > 0

- name: Keep the OpenSM that comes with the stack from starting by itself
  ansible.builtin.command:
    argv: [sh, -c, 'for unit; do ln --symbolic --force /dev/null "/etc/systemd/system/$unit.service"; done', sh, opensm, opensmd]
    expand_argument_vars: false
    creates: /usr/sbin/opensm  # One that is there already is its owner's affair.

- name: Install from the tarball
  ansible.builtin.include_tasks: tarball.yml
  when: ibtestbed_rdma_from_tarball

- name: Install from the repository
  ansible.builtin.include_role:
    name: ibtestbed_packages
  vars:
    ibtestbed_packages_names: "{{ ibtestbed_rdma_packages + (['mlnx-fw-updater'] if ibtestbed_packages_may_flash else []) }}"
    ibtestbed_packages_may_flash: "{{ ibtestbed_rdma_flash_firmware | bool }}"
    ibtestbed_packages_repository:
      name: "{{ ibtestbed_rdma_stack }}"
      url: "{{ ibtestbed_rdma_location }}"
      signers: "{{ ibtestbed_rdma_signers }}"
  when: not ibtestbed_rdma_from_tarball

- name: Load the new drivers
  ansible.builtin.command: /etc/init.d/openibd restart
  register: ibtestbed_rdma_restart
  changed_when: true
  failed_when: false

- name: Reboot, since the old drivers are in use
  ansible.builtin.include_tasks: reboot.yml
  vars:
    ibtestbed_rdma_why: "The new drivers are installed, but the old ones are in use: {{ ibtestbed_rdma_restart.stdout }}"
  when: not ansible_check_mode and ibtestbed_rdma_restart.rc != 0
