---
- name: Arm hca_reset
  hosts: "{{ ibtestbed_fault_hosts | default([]) }}"
  gather_facts: false
  vars:
    function: /sys/bus/pci/devices/{{ site.pci }}
    ways:
      twin_adapter:
        mechanism: the twin's adapter
        emulated: true
        holds: "{{ site.adapter }}"
        inject: [ibtwin, adapter, remove, "{{ site.adapter }}"]
        revert: [ibtwin, adapter, rescan, "{{ site.adapter }}"]
        read: [ibtwin, adapter, show, "{{ site.adapter }}"]
        injected: ^removed$
        reverted: ^present$
      # Either write returns only when the driver has done, which can take longer than a command may.
      pci:
        mechanism: PCI remove and rescan
        holds: "{{ site.adapter }}"
        inject: [sh, -c, '[ ! -e "$1" ] || { exec >"$1/remove" 2>&-; echo 1 & }', sh, "{{ function }}"]
        revert: [sh, -c, 'exec >/sys/bus/pci/rescan 2>&-; echo 1 &']
        read: [sh, -c, 'if [ ! -e "$1" ]; then echo removed; else ls "$1/infiniband"; fi', sh, "{{ function }}"]
        injected: ^removed$
        reverted: (?m)^{{ site.device | regex_escape }}$
        settle_s: "{{ site.patience_s }}"
  roles:
    - role: ibtestbed_fault
      ibtestbed_fault_step: "{{ ways[site.way] }}"
