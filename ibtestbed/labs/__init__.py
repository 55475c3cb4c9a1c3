"""The places where a campaign can run. Each yields a ``Lab``."""
