---
# It runs on the controller alone, so by its tag a dry run gets the commands and touches no node.
- name: Write out the commands for each site
  ansible.builtin.set_fact:
    ibtestbed_fault_written: "{{ {'mechanism': site.kind} | combine(ibtestbed_fault_step, site.place) }}"
  loop: "{{ ibtestbed_fault_sites[inventory_hostname] }}"
  loop_control:
    loop_var: site
    label: "{{ site.id }} {{ site.port }}"
  register: ibtestbed_fault_steps
  tags: ibtestbed_commands

- name: Keep them for the agent
  ansible.builtin.set_fact:
    ibtestbed_fault_kept: "{{ ibtestbed_fault_kept | default([]) + steps }}"
  vars:
    steps: "{{ ibtestbed_fault_steps.results | map(attribute='ansible_facts.ibtestbed_fault_written') | list }}"
