---
- name: Write out the commands for each site
  ansible.builtin.set_fact:
    ibtestbed_fault_written: "{{ ibtestbed_fault_step | combine(place) }}"
  vars:
    place:
      fault: "{{ site.fault }}"
      variant: "{{ site.variant }}"
      stage: "{{ site.stage }}"
      site: "{{ site.port }}"
      patience_s: "{{ ibtestbed_arm.patience_s }}"
  loop: "{{ ibtestbed_arm.sites }}"
  loop_control:
    loop_var: site
    label: "{{ site.fault }} {{ site.port }}"
  register: ibtestbed_fault_steps

- name: Hand the commands to the agent
  ansible.builtin.command:
    argv: ["{{ ibtestbed_agent_python }}", -IS, "{{ ibtestbed_folder }}/agent.pyz", arm, "{{ ibtestbed_arm.guard }}"]
    stdin: "{{ steps | to_json }}"
    expand_argument_vars: false
  vars:
    steps: "{{ ibtestbed_fault_steps.results | map(attribute='ansible_facts.ibtestbed_fault_written') }}"
  changed_when: true
