---
- name: Arm bit_errors
  hosts: "{{ ibtestbed_fault_hosts | default([]) }}"
  gather_facts: false
  vars_files: [shared/background.yml, shared/packets.yml]
  vars:
    on_the_twin: nftables
    settings:
      ber: "{{ site.parameters.ber }}"
  roles:
    - role: ibtestbed_fault
      ibtestbed_fault_step: "{{ ways[site.way] }}"
