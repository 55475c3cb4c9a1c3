---
# Directed routes need neither LIDs nor a subnet manager. The undo is `on`, because `enable` would bounce a healthy link.
- name: Arm link_down
  hosts: "{{ ibtestbed_fault.host | default([]) }}"
  gather_facts: false
  vars:
    route: [-C, "{{ ibtestbed_fault.device }}", -P, "1", -D]
    port: ["{{ site.route }}", "{{ site.number }}"]
  roles:
    - role: ibtestbed_fault
      ibtestbed_fault_mechanism: ibportstate
      ibtestbed_fault_emulated: false
      ibtestbed_fault_step:
        inject: "{{ ['ibportstate'] + route + port + ['disable'] }}"
        revert: "{{ ['ibportstate'] + route + port + ['on'] }}"
        read: "{{ ['smpquery'] + route + ['portinfo'] + port }}"
        injected: '(?m)^LinkState:\.*Down\nPhysLinkState:\.*Disabled$'
        reverted: '(?m)^PhysLinkState:\.*LinkUp$'
