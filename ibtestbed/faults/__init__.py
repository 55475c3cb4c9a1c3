"""Each fault kind's parameters and targets. The commands are in ``playbooks/faults``. No I/O."""
