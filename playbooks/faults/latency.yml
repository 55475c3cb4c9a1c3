---
- name: Arm latency
  hosts: "{{ ibtestbed_fault_hosts | default([]) }}"
  gather_facts: false
  vars_files: [shared/background.yml, shared/packets.yml]
  vars:
    on_the_twin: a relay
    settings:
      delay: "{{ site.parameters.delay }}"
      jitter: "{{ site.parameters.jitter }}"
      distribution: "{{ site.parameters.distribution }}"
  roles:
    - role: ibtestbed_fault
      ibtestbed_fault_step: "{{ ways[site.way] }}"
