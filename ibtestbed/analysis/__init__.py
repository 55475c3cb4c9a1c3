"""From a run's records to its measures. No I/O; ``docs/measures.md`` has the definitions."""
