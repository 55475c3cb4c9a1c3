---
# Two hosts joined by one cable, with no switch. A cut is made at a host's own port, and undone from that host.
#
#     ibtestbed provision -i back-to-back.yml
all:
  vars:
    ansible_user: admin
    ansible_become: true  # Add --ask-become-pass if sudo wants a password.

compute:  # These run jobs. A campaign's node1 is the first of them.
  hosts:
    left:
      ansible_host: 192.0.2.11  # On Ethernet: a fault on the SSH path is refused.
      ibtestbed_ipoib_interfaces: [{address: 10.10.0.1/24}]  # With no name, the first IPoIB interface.
    right:
      ansible_host: 192.0.2.12
      ibtestbed_ipoib_interfaces: [{address: 10.10.0.2/24}]

subnet_managers:  # Even one cable needs a subnet manager.
  hosts:
    left:
