---
# The groups of an ibtestbed inventory, filled in with the twin's hosts, which a campaign can name.
# The twin makes its own inventory, so a run on it does not read this file.
all:
  children:
    compute:  # These run jobs. It is the only group that is required.
      hosts:
        node1:
        node2:
        node3:
        node4:
    subnet_managers:  # The first is the master.
      hosts:
        sm1:
        sm2:
