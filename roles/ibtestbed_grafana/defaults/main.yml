---
ibtestbed_grafana_address: 127.0.0.1
ibtestbed_grafana_port: 3000
ibtestbed_grafana_url: ""
ibtestbed_grafana_keys: []
