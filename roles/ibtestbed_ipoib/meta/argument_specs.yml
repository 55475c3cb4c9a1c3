---
argument_specs:
  main:
    short_description: Configure IPoIB interfaces. README.md explains each variable.
    options:
      ibtestbed_ipoib_interfaces:
        type: list
        elements: dict
        options:
          name: {type: str}
          address: {type: str}
          mode: {type: str, choices: [datagram, connected]}
          mtu: {type: int}
          children:
            type: list
            elements: dict
            options:
              pkey: {type: raw, required: true}
              address: {type: str}
              mode: {type: str, choices: [datagram, connected]}
              mtu: {type: int}
