---
ibtestbed_clock_servers: []
ibtestbed_clock_clients: []
