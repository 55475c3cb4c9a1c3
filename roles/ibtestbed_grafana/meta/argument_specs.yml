---
argument_specs:
  main:
    short_description: Run Grafana, with InfluxDB as its data source. README.md explains each variable.
    options:
      ibtestbed_grafana_password: {type: raw, required: true}
      ibtestbed_influxdb_password: {type: raw, required: true}
      ibtestbed_grafana_address: {type: str}
      ibtestbed_grafana_port: {type: int}
      ibtestbed_grafana_url: {type: str}
      ibtestbed_grafana_keys: {type: list, elements: str}
