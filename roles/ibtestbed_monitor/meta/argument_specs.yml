---
argument_specs:
  main:
    short_description: Run `ibtestbed monitor` as a service. README.md explains each variable.
    options:
      ibtestbed_monitor_enabled: {type: bool}
      ibtestbed_monitor_url: {type: str}
      ibtestbed_monitor_token: {type: raw}
      ibtestbed_monitor_bucket: {type: str}
      ibtestbed_monitor_org: {type: str}
      ibtestbed_monitor_options: {type: list, elements: str}
      ibtestbed_monitor_wheels: {type: str}
