---
# Directed routes need neither LIDs nor a subnet manager. The undo is `on`, because `enable` would bounce a healthy link.
- name: Arm link_down
  hosts: "{{ ibtestbed_arm.host | default([]) }}"
  gather_facts: false
  vars:
    sudo: "{{ ibtestbed_arm.sudo }}"
    directed: "{{ site.via + ['-D'] }}"
    where: ["{{ site.route }}", "{{ site.number }}"]
  roles:
    - role: ibtestbed_fault
      ibtestbed_fault_step:
        mechanism: ibportstate
        emulated: false
        inject: "{{ sudo + ['ibportstate'] + directed + where + ['disable'] }}"
        revert: "{{ sudo + ['ibportstate'] + directed + where + ['on'] }}"
        read: "{{ sudo + ['smpquery'] + directed + ['portinfo'] + where }}"
        injected: '(?m)^LinkState:\.*Down\nPhysLinkState:\.*Disabled$'
        reverted: '(?m)^PhysLinkState:\.*LinkUp$'
