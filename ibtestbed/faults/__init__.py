"""Each fault kind's parameters, and the ports that it acts on. The commands are in ``playbooks/faults``. No I/O."""
