"""Pools on this machine's threads and processes."""
