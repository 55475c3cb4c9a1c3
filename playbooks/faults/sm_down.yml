---
- name: Arm sm_down
  hosts: "{{ ibtestbed_fault_hosts | default([]) }}"
  gather_facts: false
  vars:
    is_kill: "{{ site.parameters.mode == 'kill' }}"
    both:
      holds: OpenSM
      ready: "{{ '(?is)^running.*master' if site.as_master else '^running' }}"
      injected: "{{ '^gone' if is_kill else '^stopped' }}"
      reverted: ^running
    # systemd would start it again, so it is stopped too.
    kill: [sh, -c, 'systemctl kill --signal=KILL "$1" && systemctl stop "$1"', sh, "{{ site.unit }}"]
    state: >-
      pid=$(systemctl show --property=MainPID --value "$1"); shift;
      if [ "$pid" = 0 ]; then echo gone;
      elif grep -q '^State:.T' "/proc/$pid/status"; then echo stopped;
      elif answer=$(timeout 5 "$@"); then echo "running: $answer";
      else echo silent; fi
    ways:
      twin_manager:
        mechanism: a signal to OpenSM
        emulated: true
        inject: [ibtwin, opensm, "{{ site.parameters.mode }}", "{{ site.host }}"]
        revert: [ibtwin, opensm, restore, "{{ site.host }}"]
        read: [ibtwin, opensm, show, "{{ site.host }}"]
      service:
        mechanism: systemctl
        inject: "{{ kill if is_kill else ['systemctl', 'kill', '--signal=STOP', site.unit] }}"
        revert: [sh, -c, 'systemctl kill --signal=CONT "$1"; systemctl start --no-block "$1"', sh, "{{ site.unit }}"]
        read: "{{ ['sh', '-c', state, 'sh', site.unit, 'sminfo'] + site.via + ['-D', '0'] }}"
  roles:
    - role: ibtestbed_fault
      ibtestbed_fault_step: "{{ both | combine(ways[site.way]) }}"
