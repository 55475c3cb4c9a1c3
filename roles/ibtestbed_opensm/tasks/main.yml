---
- name: Refuse a key that is not a number
  ansible.builtin.fail:
    msg: ibtestbed_m_key must be a number, such as 0x1234abcd
  when: ibtestbed_opensm_key is not match('(0x[0-9a-fA-F]{1,16}|[1-9][0-9]*|0|)$')

- name: Refuse a partition that OpenSM would misread
  ansible.builtin.fail:
    msg: "Partition {{ item.name }}: its name must be one word, its pkey 0x0001 to 0x7fff, and its members GUIDs or ALL"
  loop: "{{ ibtestbed_opensm_partitions }}"
  when: >-
    item.name is not match('[\w.-]+$') or not 0 < item.pkey | int(base=0) % 32768 or item.pkey | int(base=0) > 65535
    or (item.full | default([]) + item.limited | default([])) | map('string')
    | reject('match', '(ALL|ALL_CAS|ALL_SWITCHES|SELF|0x[0-9a-fA-F]+|\d+)$') | length > 0

- name: Find the InfiniBand ports
  ansible.builtin.import_role:
    name: ibtestbed_rdma
    tasks_from: ports

- name: Would run OpenSM, unless the fabric has a subnet manager already
  ansible.builtin.debug:
    msg: The fabric cannot be asked until the RDMA stack is installed.
  when: ibtestbed_rdma_ports | length == 0
  changed_when: true

- name: Set up OpenSM
  when: ibtestbed_rdma_ports | length > 0
  block:
    - name: Refuse a port that is not InfiniBand, or has no link
      ansible.builtin.fail:
        msg: >-
          {{ ibtestbed_opensm_port_guid | string ~ ' is not an InfiniBand port with a link' if ibtestbed_opensm_port_guid
          else 'No InfiniBand port has a link' }} on {{ inventory_hostname }}, so there is no telling whether the fabric
          has a subnet manager. Its InfiniBand ports are {{ ibtestbed_rdma_ports | map(attribute='guid') | join(', ') }}
      when: ibtestbed_opensm_candidates | selectattr('has_link') | length == 0

    - name: Look for another subnet manager
      ansible.builtin.import_tasks: rival.yml

    - name: Start no rival
      ansible.builtin.debug:
        msg: >-
          The fabric has a subnet manager that is not in this inventory ({{ ibtestbed_opensm_rival }}),
          so OpenSM is neither installed nor started
      when: ibtestbed_opensm_rival != ''

    - name: Run OpenSM
      ansible.builtin.include_tasks: service.yml
      when: ibtestbed_opensm_rival == ''
