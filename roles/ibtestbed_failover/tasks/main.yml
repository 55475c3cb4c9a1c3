---
- name: Refuse addresses that failover cannot work with
  ansible.builtin.fail:
    msg: >-
      Failover needs 2 to 64 hosts, each with an ibtestbed_failover_address of its own, such as 10.99.0.1, and with
      the IPv4 addresses of two to four ports in ibtestbed_ipoib_interfaces or ibtestbed_failover_ports.
      The inventory has {{ ibtestbed_failover_hosts | to_json }}
  vars:
    ports: "{{ ibtestbed_failover_hosts.values() | map(attribute='ports') | list }}"
    every: "{{ ibtestbed_failover_addresses + ports | flatten }}"
  when: >-
    not 2 <= ports | length <= 64 or ports | map('length') | reject('in', [2, 3, 4]) | length > 0
    or every | unique | length < every | length or every | reject('match', ibtestbed_failover_ipv4 ~ '$') | length > 0
  run_once: true  # noqa: run-once[task]

- name: Install BIRD
  ansible.builtin.include_tasks: packages.yml
  when: ibtestbed_failover_is_service

- name: Copy the program that runs BIRD
  ansible.builtin.copy:
    src: failover.py
    dest: "{{ ibtestbed_failover_folder }}/"
    mode: "0644"
    directory_mode: "0755"
  register: ibtestbed_failover_program

- name: Write the hosts' addresses
  ansible.builtin.template:
    src: settings.json.j2
    dest: "{{ ibtestbed_failover_folder }}/settings.json"
    mode: "0644"
  register: ibtestbed_failover_settings

- name: Run failover
  ansible.builtin.include_tasks: service.yml
  when: ibtestbed_failover_is_service
