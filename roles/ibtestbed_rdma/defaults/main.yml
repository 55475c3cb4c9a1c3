---
ibtestbed_rdma_stack: rdma-core
ibtestbed_rdma_version: ""
ibtestbed_rdma_source: repository
ibtestbed_rdma_checksum: ""
ibtestbed_rdma_url: ""
ibtestbed_rdma_keys: []
ibtestbed_rdma_installer_options: []
ibtestbed_rdma_check_kernel: true
ibtestbed_rdma_flash_firmware: false
ibtestbed_rdma_reboot: false
