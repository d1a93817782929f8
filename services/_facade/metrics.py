"""Metrics for Prometheus. This needs the `metrics` extra."""

from gpuactors.services.metrics import Collector

__all__ = ["Collector"]
