---
# A lab of your own: four hosts on one unmanaged switch, with two subnet managers and monitoring.
#
#     ibtestbed provision -i single-switch.yml --ask-vault-pass
all:
  vars:
    ansible_user: admin
    ansible_become: true  # Add --ask-become-pass if sudo wants a password.
    ibtestbed_allow: [all]  # Nobody else is on this fabric, so faults may touch the switch too.
    # ibtestbed_names: {leaf1: "0x0002c90300000000"}  # `ibtestbed fabric` prints the GUIDs.

compute:  # These run jobs. It is the only group that is required.
  hosts:
    node1: {ansible_host: 192.0.2.11}  # On Ethernet: a fault on the SSH path is refused.
    node2: {ansible_host: 192.0.2.12}
    node3: {ansible_host: 192.0.2.13}
    node4: {ansible_host: 192.0.2.14}
  vars:
    ibtestbed_rdma_stack: rdma-core  # or mlnx_ofed, or doca_ofed
    ibtestbed_python_device: cpu  # or cuda
    ibtestbed_ipoib_interfaces:
      - address: "10.10.0.{{ groups.compute.index(inventory_hostname) + 1 }}/24"

subnet_managers:  # The first is the master, and the others stand by.
  hosts:
    node1:
    node2:

monitoring:  # InfluxDB and Grafana. This host needs no InfiniBand.
  hosts:
    node1:
  # Neither has a default password. `ansible-vault encrypt_string --prompt` prints what to put here.
  # vars:
  #   ibtestbed_influxdb_password: !vault | ...
  #   ibtestbed_grafana_password: !vault | ...
