---
- name: Arm the agents
  hosts: "{{ ibtestbed_guards | default({}) | list }}"
  gather_facts: false
  tasks:
    - name: Hand over the commands that the faults' playbooks wrote
      ansible.builtin.command:
        argv:
          - "{{ ibtestbed_agent_python }}"
          - -IS
          - "{{ ibtestbed_folder }}/agent.pyz"
          - arm
          - "{{ ibtestbed_guards[inventory_hostname] }}"
        stdin: "{{ ibtestbed_fault_kept | to_json }}"
        expand_argument_vars: false
      changed_when: true
