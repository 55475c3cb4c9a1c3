---
# Sets `ibtestbed_opensm_rival`, which is empty unless someone else's subnet manager may be running.
- name: Give a subnet manager time to find a port that has just come up
  ansible.builtin.command:
    argv: [ibstat, "{{ ibtestbed_opensm_port.device }}", "{{ ibtestbed_opensm_port.number }}"]
  register: ibtestbed_opensm_state
  until: "'State: Active' in ibtestbed_opensm_state.stdout"
  retries: "{{ [ibtestbed_opensm_listen_s | int // 3, 1] | max }}"
  delay: 3
  check_mode: false
  changed_when: false
  failed_when: false

- name: Ask for the master
  ansible.builtin.command:
    argv: "{{ ibtestbed_opensm_sminfo }}"
    stdin: "{{ ibtestbed_opensm_sminfo_input }}"
  register: ibtestbed_opensm_master
  no_log: "{{ ibtestbed_opensm_key != '' }}"
  check_mode: false
  changed_when: false
  failed_when: false

- name: Read the ports of this inventory's subnet managers
  ansible.builtin.command: ibstat
  delegate_to: "{{ item }}"
  loop: "{{ ibtestbed_opensm_hosts }}"
  register: ibtestbed_opensm_peers
  ignore_unreachable: true
  check_mode: false
  changed_when: false
  failed_when: false

- name: Note whose the master is
  ansible.builtin.set_fact:
    ibtestbed_opensm_rival: "{{ answering if master else silent }}"
  vars:
    ours: "{{ ibtestbed_opensm_peers.results | map(attribute='stdout', default='') | join(' ') }}"
    master: "{{ ibtestbed_opensm_master.stdout | regex_findall('sm guid (0x[0-9a-f]+)') }}"
    answering: "{{ '' if 'Port GUID: 0x%016x' % master[0] | int(base=16) in ours else master[0] }}"
    # A wrong M_Key, or a busy manager, looks just like a dead one.
    lid: "{{ ibtestbed_opensm_state.stdout | regex_findall('SM lid: (\\d+)') | first }}"
    silent: >-
      {{ 'LID %s, which does not answer: if it is gone for good, set ibtestbed_opensm_take_over to true' % lid
      if 'State: Active' in ibtestbed_opensm_state.stdout and lid not in ours | regex_findall('Base lid: (\d+)')
      and not ibtestbed_opensm_take_over | bool else '' }}
