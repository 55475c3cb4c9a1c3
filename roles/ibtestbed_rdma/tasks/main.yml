---
- name: Check that the system is supported
  ansible.builtin.import_role:
    name: ibtestbed_packages
    tasks_from: system

- name: Look for a stack from NVIDIA
  ansible.builtin.command:
    argv:
      - sh
      - -c
      - >-
        ofed_info -s || exit 1;
        dpkg-query --show --showformat='DOCA-${Version}:\n' doca-ofed || rpm --query --qf 'DOCA-%{VERSION}:\n' doca-ofed;
        exit 0
    expand_argument_vars: false
  register: ibtestbed_rdma_vendor
  check_mode: false
  changed_when: false
  failed_when: false

- name: Note whether it is the one wanted
  ansible.builtin.set_fact:
    ibtestbed_rdma_is_installed: >-
      {{ ibtestbed_rdma_stack != 'rdma-core' and ibtestbed_rdma_vendor.stdout is search(
      ('DOCA-' if ibtestbed_rdma_stack == 'doca_ofed' else '(MLNX_OFED_LINUX|OFED-internal)-')
      ~ ibtestbed_rdma_release | regex_escape | regex_replace('\\.0$', '(.0)?') ~ '[-: ]') }}

- name: Refuse to mix two stacks
  ansible.builtin.fail:
    msg: >-
      {{ ibtestbed_rdma_vendor.stdout_lines | select('search', ':') | join(' ') | replace(':', '') }} is installed, and
      is not what the inventory asks for. Set ibtestbed_rdma_stack and ibtestbed_rdma_version to match it,
      or remove it with ofed_uninstall.sh
  when: ibtestbed_rdma_vendor.rc == 0 and not ibtestbed_rdma_is_installed and not ibtestbed_rdma_from_tarball

- name: Install rdma-core
  ansible.builtin.include_role:
    name: ibtestbed_packages
  vars:
    ibtestbed_packages_names: "{{ ibtestbed_rdma_packages }}"
  when: ibtestbed_rdma_stack == 'rdma-core'

- name: Install NVIDIA's stack
  ansible.builtin.include_tasks: vendor.yml
  when: ibtestbed_rdma_stack != 'rdma-core' and not ibtestbed_rdma_is_installed

- name: Load the modules at boot, and let jobs pin memory
  ansible.builtin.template:
    src: "{{ item | dirname | basename }}.j2"
    dest: "{{ item }}"
    mode: "0644"
  loop: [/etc/modules-load.d/ibtestbed.conf, /etc/security/limits.d/90-ibtestbed.conf]

- name: Load the modules
  ansible.builtin.command:
    argv: "{{ ['modprobe', '--verbose', '--all'] + (['--dry-run'] if ansible_check_mode else []) + ibtestbed_rdma_modules }}"
  register: ibtestbed_rdma_loading
  check_mode: false
  changed_when: "'insmod' in ibtestbed_rdma_loading.stdout"

- name: Check for an InfiniBand port
  ansible.builtin.import_tasks: ports.yml
