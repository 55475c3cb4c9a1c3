---
- name: Arm node_down
  hosts: "{{ ibtestbed_fault_hosts | default([]) }}"
  gather_facts: false
  vars:
    ways:
      signal:
        mechanism: SIGKILL to the rank
        holds: the rank's life
        inject: "{{ site.agent + ['ranks', 'signal', 'KILL'] }}"
        revert: ["true"]
        read: "{{ site.agent + ['ranks', 'show'] }}"
        ready: ^running$
        injected: ^gone$
        reverted: .
      power:
        mechanism: the inventory's power command
        holds: the power of {{ site.victim }}
        inject: "{{ site.power + ['off'] }}"
        revert: "{{ site.power + ['on'] }}"
        read: "{{ site.power + ['status'] }}"
        injected: (?i)\boff\s*$
        reverted: (?i)\bon\s*$
        settle_s: 30
  roles:
    - role: ibtestbed_fault
      ibtestbed_fault_step: "{{ ways[site.way] }}"
