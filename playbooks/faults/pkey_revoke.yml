---
# A standby's file is changed too, or a takeover would end the fault.
- name: Arm pkey_revoke
  hosts: "{{ ibtestbed_fault_hosts | default([]) }}"
  gather_facts: false
  vars:
    layer: "{{ site.guid }}/{{ site.pkey }}"
    member: ["pkey={{ site.pkey }}", "guid={{ site.guid }}", "everyone={{ site.everyone }}"]
    sweep: "{{ ['systemctl', 'kill', '--signal=HUP', site.unit] if site.unit else ['ibtwin', 'opensm', 'sweep', site.host] }}"
    listed: "{{ '0x(%04x|%04x)' % (site.pkey, site.pkey + 32768) }}"
  roles:
    - role: ibtestbed_fault
      ibtestbed_fault_step:
        mechanism: partitions.conf and a sweep
        holds: "{{ layer }}"
        inject: "{{ site.agent + ['partitions', 'add', layer, site.file] + member + ['--'] + sweep }}"
        revert: "{{ site.agent + ['partitions', 'remove', layer, site.file, '--'] + sweep }}"
        read: "{{ ['smpquery'] + site.via + ['-D', 'pkeys', site.route] }}"
        injected: (?s)\A(?!.*{{ listed }}).*pkeys capacity
        reverted: "{{ listed }}"
        settle_s: "{{ site.patience_s }}"
