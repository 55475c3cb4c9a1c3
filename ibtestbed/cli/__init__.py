"""Arguments and printing. Each command imports what it needs, so that the quick ones start quickly."""
