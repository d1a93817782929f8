"""Metrics for Prometheus. This needs the `metrics` extra."""
