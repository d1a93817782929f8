"""Timelines of calls and device work."""

from ._trace import trace

__all__ = ["trace"]
