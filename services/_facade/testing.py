"""Means to test code that uses a device, with or without a GPU.

Installing the library gives pytest the fixture `fresh_gpu`.
"""

from gpuactors.services.testing._controls import (
    fail_next_launch,
    inject_fault,
    memory_cap,
    paused,
    split_gpu,
)

__all__ = ["fail_next_launch", "inject_fault", "memory_cap", "paused", "split_gpu"]
