---
- name: Undo whatever is still injected
  hosts: ibtestbed_nodes
  gather_facts: false
  tasks:
    - name: Run the undo journal
      ansible.builtin.include_role:
        name: ibtestbed_agent
        tasks_from: recover
