"""Topology, parsers for the InfiniBand tools' output, and counter arithmetic. No I/O."""
