"""Metrics for Prometheus. This needs the `metrics` extra."""

from gpuactors.services.metrics._collector import Collector

__all__ = ["Collector"]
