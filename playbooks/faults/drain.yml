---
# `ibtestbed drain` runs the same commands, so they are written in ibtestbed/fabric/drains.py.
- name: Arm drain
  hosts: "{{ ibtestbed_fault_hosts | default([]) }}"
  gather_facts: false
  roles:
    - role: ibtestbed_fault
      ibtestbed_fault_step: "{{ site.step }}"
