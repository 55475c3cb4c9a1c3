---
- name: Forget the steps of the fault before
  ansible.builtin.set_fact:
    ibtestbed_fault_steps: []

- name: Write out the commands for each site
  ansible.builtin.set_fact:
    ibtestbed_fault_steps: "{{ ibtestbed_fault_steps + [ibtestbed_fault_step | combine(place)] }}"
  vars:
    place: {site: "{{ site.port }}", stage: "{{ site.stage }}", variant: "{{ site.variant }}"}
  loop: "{{ ibtestbed_fault.sites }}"
  loop_control:
    loop_var: site
    label: "{{ site.port }}"

- name: Hand the commands to the agent
  ansible.builtin.command:
    argv: ["{{ ansible_python_interpreter }}", -IS, "{{ ibtestbed_folder }}/agent.pyz", arm, "{{ ibtestbed_fault.id }}"]
    stdin: "{{ armed | to_json }}"
    expand_argument_vars: false
  vars:
    armed:
      mechanism: "{{ ibtestbed_fault_mechanism }}"
      emulated: "{{ ibtestbed_fault_emulated }}"
      steps: "{{ ibtestbed_fault_steps }}"
  changed_when: true
