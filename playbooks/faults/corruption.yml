---
- name: Arm corruption
  hosts: "{{ ibtestbed_fault_hosts | default([]) }}"
  gather_facts: false
  vars_files: [shared/background.yml, shared/packets.yml]
  vars:
    on_the_twin: nftables
    settings:
      corrupt: "{{ site.parameters.rate }}"
  roles:
    - role: ibtestbed_fault
      ibtestbed_fault_step: "{{ ways[site.way] }}"
