---
- name: Undo the faults in the agent's journal
  ansible.builtin.command:
    argv: ["{{ ansible_python_interpreter }}", -IS, "{{ ibtestbed_folder }}/agent.pyz", recover]
    removes: "{{ ibtestbed_folder }}/undo/*.json"
  register: ibtestbed_agent_recovery
