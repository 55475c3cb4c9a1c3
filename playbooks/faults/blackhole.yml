---
- name: Arm blackhole
  hosts: "{{ ibtestbed_fault_hosts | default([]) }}"
  gather_facts: false
  vars_files: [shared/background.yml, shared/packets.yml]
  vars:
    on_the_twin: "{{ 'a relay' if site.parameters.burst > 1 else 'nftables' }}"
    settings:
      drop: "{{ site.parameters.rate }}"
      burst: "{{ site.parameters.burst }}"
  roles:
    - role: ibtestbed_fault
      ibtestbed_fault_step: "{{ ways[site.way] }}"
