---
# Directed routes need neither LIDs nor a subnet manager. The undo is `on`, because `enable` would bounce a healthy link.
- name: Arm link_down
  hosts: "{{ ibtestbed_fault_hosts | default([]) }}"
  gather_facts: false
  vars:
    directed: "{{ site.via + ['-D'] }}"
    where: ["{{ site.route }}", "{{ site.number }}"]
    by_ibportstate:
      mechanism: ibportstate
      holds: "{{ site.port }}"
      inject: "{{ site.sudo + ['ibportstate'] + directed + where + ['disable'] }}"
      revert: "{{ site.sudo + ['ibportstate'] + directed + where + ['on'] }}"
      read: "{{ site.sudo + ['smpquery'] + directed + ['portinfo'] + where }}"
      injected: '(?m)^LinkState:\.*Down\nPhysLinkState:\.*Disabled$'
      reverted: '(?m)^PhysLinkState:\.*LinkUp$'
    # Where the tools cannot open a port that is down, they cannot read it either. ibstat reads sysfs.
    by_mlxlink:
      mechanism: mlxlink
      holds: "{{ site.port }}"
      inject: ["{{ site.mlxlink }}", -d, "{{ site.device }}", -p, "{{ site.number }}", --port_state, DN]
      revert: ["{{ site.mlxlink }}", -d, "{{ site.device }}", -p, "{{ site.number }}", --port_state, UP]
      read: [ibstat, "{{ site.device }}", "{{ site.number }}"]
      injected: "Physical state: Disabled"
      reverted: "Physical state: LinkUp"
  roles:
    - role: ibtestbed_fault
      ibtestbed_fault_step: "{{ by_mlxlink if site.mlxlink is defined else by_ibportstate }}"
