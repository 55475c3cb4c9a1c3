---
# Others may pass through the folder, since an agent that is root runs the ranks as the user who logged in.
- name: Make the agent's folder
  ansible.builtin.command:
    argv: [sh, -c, 'umask 022; mkdir -p -m 711 "$1" && {{ ibtestbed_agent_is_ours }}', sh, "{{ ibtestbed_folder }}"]
    expand_argument_vars: false
  changed_when: false

- name: Copy the agent
  ansible.builtin.copy:
    src: "{{ ibtestbed_agent_archive }}"
    dest: "{{ ibtestbed_folder }}/"
    mode: "0600"

# The tools take it from a file, since any user can read a command line. An undo after a reboot needs it too.
- name: Hand over the fabric's M_Key
  ansible.builtin.copy:
    content: "m_key={{ ibtestbed_m_key | string | trim }}\n"
    dest: "{{ ibtestbed_folder }}/diags.conf"
    mode: "0600"
  when: ibtestbed_m_key | default('') is truthy
  no_log: true
