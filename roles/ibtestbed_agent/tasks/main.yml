---
# Others may pass through the folder, since an agent that is root runs the ranks as the user who logged in.
# One command does it all, since the copy module would take five times as long, at the start of every run.
- name: Copy the agent and the workloads
  ansible.builtin.command:
    argv:
      - sh
      - -c
      - 'umask 022; mkdir -p -m 711 "$1" && {{ ibtestbed_agent_is_ours }} && exec "$2" -IS -c "$3" "$1"'
      - sh
      - "{{ ibtestbed_folder }}"
      - "{{ ibtestbed_agent_python }}"
      - "{{ lookup('ansible.builtin.file', 'unpack.py') }}"
    stdin: "{{ ibtestbed_agent_archives }}"
    expand_argument_vars: false
  register: ibtestbed_agent_copy
  changed_when: true
  failed_when: false
  no_log: true # Or the archives would fill the log.

- name: Say why they were not copied
  ansible.builtin.fail:
    msg: "{{ ibtestbed_agent_copy.stderr | default('') or ibtestbed_agent_copy.msg }}"
  when: ibtestbed_agent_copy.rc | default(1) != 0

# The tools take it from a file, since any user can read a command line. An undo after a reboot needs it too.
- name: Hand over the fabric's M_Key
  ansible.builtin.copy:
    content: "m_key={{ ibtestbed_m_key | string | trim }}\n"
    dest: "{{ ibtestbed_folder }}/diags.conf"
    mode: "0600"
  when: ibtestbed_m_key | default('') is truthy
  no_log: true
