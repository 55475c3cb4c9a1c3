---
- name: Refuse an interface that is not IPoIB
  ansible.builtin.fail:
    msg: >-
      {{ inventory_hostname }} has no IPoIB interface {{ ibtestbed_ipoib_name or 'number %d' % (number + 1) }}.
      It has: {{ ibtestbed_ipoib_present | join(', ') or 'none' }}
  when: ibtestbed_ipoib_name not in ibtestbed_ipoib_present

- name: Refuse an address or a P_Key that is not one
  ansible.builtin.fail:
    msg: "{{ ibtestbed_ipoib_name }}: an address looks like 10.1.0.1/24, and a pkey like 0x0010. See {{ interface }}"
  loop: "{{ ibtestbed_ipoib_calls }}"
  when: item[1] == '8000' or item[2] is not match('(-|[0-9a-f.:]+/[0-9]+)$')

- name: Keep NetworkManager off {{ ibtestbed_ipoib_name }}
  ansible.builtin.copy:
    content: |
      [device-ibtestbed-{{ ibtestbed_ipoib_name }}]
      match-device=interface-name:{{ ibtestbed_ipoib_name }},interface-name:{{ ibtestbed_ipoib_name[:10] }}.*
      managed=0
    dest: /etc/NetworkManager/conf.d/ibtestbed-{{ ibtestbed_ipoib_name }}.conf
    mode: "0644"
  register: ibtestbed_ipoib_unmanaged
  when: ibtestbed_ipoib_network_manager.stat.exists

- name: Take the interface from NetworkManager now  # noqa: no-handler
  ansible.builtin.command:
    argv: [nmcli, device, set, "{{ ibtestbed_ipoib_name }}", managed, "no"]
  when: ibtestbed_ipoib_unmanaged is changed
  changed_when: true
  failed_when: false  # It may be installed, and not running.

- name: Configure {{ ibtestbed_ipoib_name }}
  ansible.builtin.script:
    cmd: ibtestbed-ipoib {{ '--check' if ansible_check_mode else '' }} {{ item | map('quote') | join(' ') }}
  loop: "{{ ibtestbed_ipoib_calls }}"
  register: ibtestbed_ipoib_applied
  check_mode: false
  changed_when: "'change:' in ibtestbed_ipoib_applied.stdout"

- name: Write the unit that does the same whenever the interface appears
  ansible.builtin.template:
    src: unit.j2
    dest: /etc/systemd/system/ibtestbed-ipoib-{{ ibtestbed_ipoib_name }}.service
    mode: "0644"
  register: ibtestbed_ipoib_unit

- name: Enable the unit
  ansible.builtin.systemd_service:
    name: ibtestbed-ipoib-{{ ibtestbed_ipoib_name }}.service
    enabled: true
    daemon_reload: "{{ ibtestbed_ipoib_unit is changed }}"
  when: not (ansible_check_mode and ibtestbed_ipoib_unit is changed)
