---
# Each flow has two sites: its receiver, and its sender, which knows where it sends `to`.
- name: Arm congestion
  hosts: "{{ ibtestbed_fault_hosts | default([]) }}"
  gather_facts: false
  vars_files: [shared/background.yml]
  vars:
    tcp_port: "{{ 18515 + (64 * site.fault_number + site.flow) % 10000 }}"
    burst_bytes: "{{ site.rate_bps // 8 if site.parameters.pattern == 'bursts' else 0 }}"
    seconds: "{{ (site.duration_s + 30) | int }}" # With --run_infinitely, it refuses to limit its rate.
    is_paced: "{{ site.parameters.load < 1 or burst_bytes > 0 }}"
    pace:
      - --rate_limit_type=SW
      - --rate_units=p
      - --rate_limit={{ [site.rate_bps // (8 * 65536), 1] | max }}
      - --burst_size={{ [burst_bytes // 65536, 1] | max }}
    commands:
      flood: "{{ site.agent + ['flood'] + (['send', tcp_port, site.to, site.rate_bps, burst_bytes] if site.to else ['receive', tcp_port]) }}"
      perftest: >-
        {{ ['stdbuf', '-oL', 'ib_write_bw', '--size=65536', '--duration=' ~ seconds, '--CPU-freq', '--port=' ~ tcp_port] + site.verbs
           + (pace if is_paced else []) + ([site.to] if site.to else []) }}
  roles:
    - role: ibtestbed_fault
      ibtestbed_fault_step:
        mechanism: "{{ 'competing TCP flows' if site.way == 'flood' else 'ib_write_bw' }}"
        emulated: "{{ site.way == 'flood' }}"
        inject: "{{ background_start + commands[site.way] }}"
        revert: "{{ background_stop }}"
        read: "{{ background_show }}"
        programs: [ib_write_bw]
        injected: (?s)^running.*(connected|#bytes)
        reverted: ^absent
        recheck: true
