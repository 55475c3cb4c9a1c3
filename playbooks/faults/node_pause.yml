---
- name: Arm node_pause
  hosts: "{{ ibtestbed_fault_hosts | default([]) }}"
  gather_facts: false
  roles:
    - role: ibtestbed_fault
      ibtestbed_fault_step:
        mechanism: SIGSTOP to the rank
        holds: the rank
        inject: "{{ site.agent + ['ranks', 'signal', 'STOP'] }}"
        revert: "{{ site.agent + ['ranks', 'signal', 'CONT'] }}"
        read: "{{ site.agent + ['ranks', 'show'] }}"
        ready: ^running$
        injected: ^stopped$
        reverted: ^(running|gone)$
