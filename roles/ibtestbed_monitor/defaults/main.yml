---
ibtestbed_monitor_url: ""
ibtestbed_monitor_token: ""
ibtestbed_monitor_bucket: ibtestbed
ibtestbed_monitor_org: ""
ibtestbed_monitor_options: []
ibtestbed_monitor_wheels: ""
