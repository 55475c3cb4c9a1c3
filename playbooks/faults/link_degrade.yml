---
- name: Arm link_degrade
  hosts: "{{ ibtestbed_fault_hosts | default([]) }}"
  gather_facts: false
  vars:
    ibportstate: "{{ ['--'] + site.sudo + ['ibportstate'] + site.via + ['-D', site.route, site.number] }}"
    rate: "{{ site.parameters.items() | map('join', '=') | list }}"
  roles:
    - role: ibtestbed_fault
      ibtestbed_fault_step:
        mechanism: ibportstate and a retrain
        inject: "{{ site.agent + ['retrain', 'add', site.id, site.port] + rate + ibportstate }}"
        revert: "{{ site.agent + ['retrain', 'remove', site.id, site.port] + ibportstate }}"
        read: "{{ site.agent + ['retrain', 'show', site.id, site.port] + ibportstate }}"
        programs: "{{ [] if site.sudo else ['ibportstate'] }}" # sudo must find it itself, where its rule says.
        injected: ^in place$
        reverted: ^absent$
        settle_s: "{{ site.patience_s }}"
        recheck: true
