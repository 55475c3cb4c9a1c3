---
ibtestbed_influxdb_secret: "{{ ibtestbed_influxdb_password | string | trim }}"
# Grafana gets a password of its own, which can only read, and from which the other cannot be worked out.
ibtestbed_influxdb_reader_secret: "{{ (ibtestbed_influxdb_secret ~ '/grafana') | hash('sha256') }}"
ibtestbed_influxdb_url: >-
  http://{{ ibtestbed_influxdb_address | default('127.0.0.1') | replace('0.0.0.0', '127.0.0.1')
  }}:{{ ibtestbed_influxdb_port | default(8086) }}

# Debian and Ubuntu have a package of their own.
ibtestbed_influxdb_repositories:
  Debian: {}
  RedHat:
    name: influxdata
    url: https://repos.influxdata.com/stable/$basearch/main
    signers: [https://repos.influxdata.com/influxdata-archive.key]
