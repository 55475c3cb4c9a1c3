---
- name: Install iproute2 and ping
  ansible.builtin.include_role:
    name: ibtestbed_packages
  vars:
    ibtestbed_packages_names: "{{ ['iproute2', 'iputils-ping'] if ansible_facts.os_family == 'Debian' else ['iproute', 'iputils'] }}"

- name: Configure IPoIB
  when: ibtestbed_ipoib_interfaces | length > 0
  block:
    - name: List the interfaces
      ansible.builtin.command: ip -json link show
      register: ibtestbed_ipoib_links
      check_mode: false
      changed_when: false

    - name: Copy the script that configures an interface
      ansible.builtin.copy:
        src: ibtestbed-ipoib
        dest: /usr/local/sbin/
        mode: "0755"

    - name: Look for NetworkManager
      ansible.builtin.stat:
        path: /etc/NetworkManager/conf.d
      register: ibtestbed_ipoib_network_manager

    - name: Configure each interface
      ansible.builtin.include_tasks: interface.yml
      loop: "{{ ibtestbed_ipoib_interfaces }}"
      loop_control: {loop_var: interface, index_var: number}
      # In check mode, a bare host has not loaded the module that makes the interfaces.
      when: not ansible_check_mode or ibtestbed_ipoib_present | length > 0
