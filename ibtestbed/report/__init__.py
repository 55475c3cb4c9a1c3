"""What is derived from a run folder: ``summary.json`` and ``report.html``."""
