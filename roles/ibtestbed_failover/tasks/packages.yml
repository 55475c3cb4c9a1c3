---
- name: Learn which system and which Python the host has
  ansible.builtin.setup:
    gather_subset: ["!all", "!min", distribution, platform, python]

- name: Look for another routing daemon
  ansible.builtin.shell: for file in $(grep -lx -e bird -e bfdd /proc/[0-9]*/comm); do grep -L ibtestbed-failover "${file%comm}cgroup"; done
  register: ibtestbed_failover_rivals
  check_mode: false
  changed_when: false
  failed_when: false

- name: Refuse to run beside it
  ansible.builtin.fail:
    msg: BIRD or FRR's bfdd is running already. Two would contend for BFD's port, and remove each other's routes
  when: ibtestbed_failover_rivals.stdout != ''

- name: Keep the package's own unit from starting
  ansible.builtin.command:
    argv: [ln, --symbolic, /dev/null, /etc/systemd/system/bird.service]
    creates: /etc/systemd/system/bird.service

- name: Install BIRD
  ansible.builtin.include_role:
    name: ibtestbed_packages
  vars:
    ibtestbed_packages_names: "{{ ['bird2', 'iproute2'] if ansible_facts.os_family == 'Debian' else ['bird', 'iproute'] }}"
