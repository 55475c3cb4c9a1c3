---
argument_specs:
  main:
    short_description: Keep the clock in step with chrony. README.md explains each variable.
    options:
      ibtestbed_clock_servers: {type: list, elements: str}
      ibtestbed_clock_clients: {type: list, elements: str}
