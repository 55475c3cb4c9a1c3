---
- name: Refuse a short password
  ansible.builtin.fail:
    msg: ibtestbed_influxdb_password must have 8 characters or more
  when: ibtestbed_influxdb_secret | length < 8

- name: Make the folder for the unit's settings
  ansible.builtin.file:
    path: /etc/systemd/system/influxdb.service.d
    state: directory
    mode: "0755"

# Before the package, since Debian starts the server as it installs it, on every address and with no password.
- name: Write the settings
  ansible.builtin.template:
    src: settings.j2
    dest: /etc/systemd/system/influxdb.service.d/ibtestbed.conf
    mode: "0644"
  register: ibtestbed_influxdb_settings

- name: Install InfluxDB
  ansible.builtin.include_role:
    name: ibtestbed_packages
  vars:
    ibtestbed_packages_names: [influxdb]
    ibtestbed_packages_repository: "{{ ibtestbed_influxdb_repositories[ansible_facts.os_family] }}"

- name: Start InfluxDB
  ansible.builtin.systemd_service:
    name: influxdb
    enabled: true
    daemon_reload: "{{ ibtestbed_influxdb_settings is changed }}"
    state: "{{ 'restarted' if ibtestbed_influxdb_settings is changed else 'started' }}"
  register: ibtestbed_influxdb_service
  when: not (ansible_check_mode and ibtestbed_packages_missing | length > 0)

- name: Make the users and the database
  ansible.builtin.include_tasks: accounts.yml
  when: ibtestbed_influxdb_service is not skipped and not (ansible_check_mode and ibtestbed_influxdb_service is changed)
