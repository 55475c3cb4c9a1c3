---
- name: Ask whether something keeps the clock in step already
  ansible.builtin.command: timedatectl show --property=NTPSynchronized --value
  register: ibtestbed_clock_synchronised
  check_mode: false
  changed_when: false
  failed_when: false

- name: Set up chrony
  when: ibtestbed_clock_synchronised.stdout != 'yes' or (ibtestbed_clock_servers + ibtestbed_clock_clients) | length > 0
  block:
    - name: Install chrony
      ansible.builtin.include_role:
        name: ibtestbed_packages
      vars:
        ibtestbed_packages_names: [chrony]

    - name: Name the servers and the clients
      ansible.builtin.blockinfile:
        path: "{{ '/etc/chrony/chrony.conf' if ansible_facts.os_family == 'Debian' else '/etc/chrony.conf' }}"
        marker: "# {mark} ibtestbed"
        block: |-
          {% for server in ibtestbed_clock_servers %}
          server {{ server }} iburst
          {% endfor %}
          {% for network in ibtestbed_clock_clients %}
          allow {{ network }}
          {% endfor %}
          {{ 'local stratum 10' if ibtestbed_clock_clients else '' }}
      register: ibtestbed_clock_file
      when: not (ansible_check_mode and ibtestbed_packages_missing | length > 0)

    - name: Start chrony
      ansible.builtin.systemd_service:
        name: "{{ 'chrony' if ansible_facts.os_family == 'Debian' else 'chronyd' }}"
        enabled: true
        state: "{{ 'restarted' if ibtestbed_clock_file is changed else 'started' }}"
      when: ibtestbed_clock_file is not skipped
