---
ibtestbed_opensm_priority: "{{ [15 - ibtestbed_opensm_hosts.index(inventory_hostname), 0] | max }}"
ibtestbed_opensm_port_guid: ""
ibtestbed_opensm_routing_engine: minhop
ibtestbed_opensm_partitions: []
ibtestbed_opensm_qos: {}
ibtestbed_opensm_qos_policy: ""
ibtestbed_opensm_sweep_interval_s: 10
ibtestbed_opensm_polling_timeout_ms: 10000
ibtestbed_opensm_polling_retries: 4
ibtestbed_opensm_options: {}
ibtestbed_opensm_listen_s: 30
ibtestbed_opensm_take_over: false
