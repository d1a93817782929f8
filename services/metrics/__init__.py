"""Metrics for Prometheus. This needs the `metrics` extra."""

from ._collector import Collector

__all__ = ["Collector"]
