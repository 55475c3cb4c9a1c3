"""The run folder, which is the record, and InfluxDB, which is a live copy of it."""
