---
- name: Arm hca_reset
  hosts: "{{ ibtestbed_fault_hosts | default([]) }}"
  gather_facts: false
  vars:
    function: /sys/bus/pci/devices/{{ site.pci }}
    # The bus below the adapter's own bridge. A wider rescan would bring back devices that an administrator removed.
    bus: /sys/class/pci_bus/{{ site.pci.rpartition(':')[0] }}
    # Lustre may have been mounted since the survey. Early releases of Linux 5.4 call the file bus_rescan.
    remove: >-
      if [ -e /sys/module/ko2iblnd ]; then echo "Lustre's ko2iblnd is loaded"; exit 1; fi;
      ls "$2"/*rescan >/dev/null || exit 1;
      [ ! -e "$1" ] || { exec >"$1/remove" 2>&-; echo 1 & }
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
        inject: [sh, -c, "{{ remove }}", sh, "{{ function }}", "{{ bus }}"]
        revert: [sh, -c, 'file=$(ls "$1"/*rescan) || exit 1; exec >"$file" 2>&-; echo 1 &', sh, "{{ bus }}"]
        read: [sh, -c, 'if [ ! -e "$1" ]; then echo removed; else ls "$1/infiniband"; fi', sh, "{{ function }}"]
        injected: ^removed$
        reverted: (?m)^{{ site.device | regex_escape }}$
        settle_s: "{{ site.patience_s }}"
  roles:
    - role: ibtestbed_fault
      ibtestbed_fault_step: "{{ ways[site.way] }}"
