---
argument_specs:
  main:
    short_description: Install an RDMA stack. README.md explains each variable.
    options:
      ibtestbed_rdma_stack: {type: str, choices: [rdma-core, mlnx_ofed, doca_ofed]}
      ibtestbed_rdma_version: {type: str}
      ibtestbed_rdma_source: {type: str, choices: [repository, tarball]}
      ibtestbed_rdma_checksum: {type: str}
      ibtestbed_rdma_url: {type: str}
      ibtestbed_rdma_keys: {type: list, elements: str}
      ibtestbed_rdma_installer_options: {type: list, elements: str}
      ibtestbed_rdma_check_kernel: {type: bool}
      ibtestbed_rdma_flash_firmware: {type: bool}
      ibtestbed_rdma_reboot: {type: bool}
