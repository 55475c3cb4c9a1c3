---
- name: Install failover for a run on the twin
  hosts: compute
  gather_facts: false
  roles:
    - role: ibtestbed_failover
      when: ibtestbed_failover_address is defined
