---
- name: Undo the faults in the agent's journal
  ansible.builtin.command:
    argv:
      - sh
      - -c
      - '{{ ibtestbed_agent_is_ours }} && exec "$2" -IS "$1/agent.pyz" recover "$3"'
      - sh
      - "{{ ibtestbed_folder }}"
      - "{{ ibtestbed_agent_python }}"
      - "{{ ibtestbed_agent_sessions }}"
    expand_argument_vars: false
    removes: "{{ ibtestbed_folder }}/undo/*.json"
  register: ibtestbed_agent_recovery
