---
- name: Arm packet_loss
  hosts: "{{ ibtestbed_fault.host | default([]) }}"
  gather_facts: false
  roles:
    - role: ibtestbed_fault
      ibtestbed_fault_mechanism: nftables on the twin's cable
      ibtestbed_fault_emulated: true
      ibtestbed_fault_step:
        inject: [ibtwin, loss, add, "{{ site.id }}", "{{ site.port }}", "{{ ibtestbed_fault.parameters.rate | string }}"]
        revert: [ibtwin, loss, remove, "{{ site.id }}"]
        read: [ibtwin, loss, show, "{{ site.id }}"]
        injected: "% loss on "
        reverted: ^none$
