---
ibtestbed_ipoib_interfaces: []
