---
- name: Arm packet_loss
  hosts: "{{ ibtestbed_arm.host | default([]) }}"
  gather_facts: false
  roles:
    - role: ibtestbed_fault
      ibtestbed_fault_step:
        mechanism: nftables on the twin's cable
        emulated: true
        inject: [ibtwin, loss, add, "{{ site.id }}", "{{ site.port }}", "{{ site.parameters.rate | string }}"]
        revert: [ibtwin, loss, remove, "{{ site.id }}"]
        read: [ibtwin, loss, show, "{{ site.id }}"]
        injected: "% loss on "
        reverted: ^none$
