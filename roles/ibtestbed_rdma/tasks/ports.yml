---
# Sets `ibtestbed_rdma_ports`, which leaves out Ethernet ports. A bare host in check mode has no ibstat, and so none.
- name: Read the adapters
  ansible.builtin.command: ibstat
  register: ibtestbed_rdma_ibstat
  until: ansible_check_mode or ibtestbed_rdma_ibstat.stdout is search('Link layer. (InfiniBand|IB)')
  retries: 3  # A driver that was just loaded takes a moment.
  delay: 2
  check_mode: false
  changed_when: false
  failed_when: false

- name: Note the InfiniBand ports
  ansible.builtin.set_fact:
    ibtestbed_rdma_ports: "{{ lookup('ansible.builtin.template', 'ports.j2') | from_json }}"

- name: Refuse a host with no InfiniBand port
  ansible.builtin.fail:
    msg: >-
      {{ inventory_hostname }} has no InfiniBand port. `ibstat` shows what it has;
      a port in Ethernet mode is changed with mlxconfig
  when: ibtestbed_rdma_ports | length == 0 and not (ansible_check_mode and ibtestbed_rdma_ibstat.rc == 2)
