---
argument_specs:
  main:
    short_description: Run OpenSM, unless the fabric has a subnet manager already. README.md explains each variable.
    options:
      ibtestbed_opensm_priority: {type: int, choices: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15]}
      ibtestbed_opensm_port_guid: {type: raw}
      ibtestbed_opensm_routing_engine: {type: str}
      ibtestbed_opensm_partitions:
        type: list
        elements: dict
        options:
          name: {type: str, required: true}
          pkey: {type: raw, required: true}
          ipoib: {type: bool}
          mtu: {type: int, choices: [256, 512, 1024, 2048, 4096]}
          full: {type: list}
          limited: {type: list}
      ibtestbed_opensm_qos:
        type: dict
        options:
          max_vls: {type: int}
          high_limit: {type: int}
          sl2vl: {type: str}
          vlarb_high: {type: str}
          vlarb_low: {type: str}
      ibtestbed_opensm_qos_policy: {type: str}
      ibtestbed_opensm_sweep_interval_s: {type: int}
      ibtestbed_opensm_polling_timeout_ms: {type: int}
      ibtestbed_opensm_polling_retries: {type: int}
      ibtestbed_opensm_options: {type: dict}
      ibtestbed_opensm_listen_s: {type: int}
      ibtestbed_opensm_take_over: {type: bool}
