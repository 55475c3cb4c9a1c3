"""Dashboards and alert rules, built with Grafana's own SDK. They use InfluxQL, which InfluxDB 1, 2 and 3 share."""
