---
ibtestbed_packages_names: []
ibtestbed_packages_repository: {}  # name, url, signers (the keys' URLs), and for apt a suite
ibtestbed_packages_may_flash: false
