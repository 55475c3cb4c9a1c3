---
- name: Talk to InfluxDB
  module_defaults:
    ansible.builtin.uri:
      url: "{{ ibtestbed_influxdb_url }}/query"
      method: POST
      body_format: form-urlencoded
      headers: {Authorization: "Basic {{ ('ibtestbed:' ~ ibtestbed_influxdb_secret) | b64encode }}"}
      use_proxy: false
  block:
    - name: Ask what there is
      ansible.builtin.uri:
        body: {q: SHOW DATABASES; SHOW GRANTS FOR grafana}
      register: ibtestbed_influxdb_answer
      until: ibtestbed_influxdb_answer.status in [200, 401, 403]
      retries: 30
      delay: 2
      no_log: true
      check_mode: false
      failed_when: false

    - name: Refuse a server that does not answer, or has another password
      ansible.builtin.fail:
        msg: >-
          {{ 'InfluxDB has users already, and ibtestbed_influxdb_password is not the password of its user ibtestbed'
          if ibtestbed_influxdb_answer.status == 401 else 'InfluxDB does not answer. See `journalctl -u influxdb`' }}
      when: ibtestbed_influxdb_answer.status not in [200, 403]

    # A server with no user answers 403, and takes one request from anybody: the one that makes its administrator.
    - name: Make the administrator
      ansible.builtin.uri:
        body:
          q: >-
            CREATE USER ibtestbed WITH PASSWORD '{{ ibtestbed_influxdb_secret | regex_replace("(['\\])", "\\\1") }}'
            WITH ALL PRIVILEGES
      when: ibtestbed_influxdb_answer.status == 403
      no_log: true
      changed_when: true

    - name: Make the database, and a user for Grafana that can only read it
      ansible.builtin.uri:
        body:
          q: >-
            CREATE DATABASE ibtestbed; CREATE USER grafana WITH PASSWORD '{{ ibtestbed_influxdb_reader_secret }}';
            GRANT READ ON ibtestbed TO grafana
      register: ibtestbed_influxdb_made
      when: ibtestbed_influxdb_answer.json | to_json is not search('\["ibtestbed"\].*\["ibtestbed", "READ"\]')
      no_log: true
      changed_when: true
      failed_when: ibtestbed_influxdb_made.status != 200 or 'error' in ibtestbed_influxdb_made.json | to_json
