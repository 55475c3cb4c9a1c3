"""Commands for faults that no one system tool can inject, read back and undo. Each is ``agent.pyz NAME ...``."""
