---
- name: Arm bandwidth_limit
  hosts: "{{ ibtestbed_fault_hosts | default([]) }}"
  gather_facts: false
  vars_files: [shared/background.yml, shared/packets.yml]
  vars:
    on_the_twin: tbf
    settings:
      rate: "{{ site.rate_bps }}"
  roles:
    - role: ibtestbed_fault
      ibtestbed_fault_step: "{{ ways[site.way] }}"
