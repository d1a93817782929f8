"""Lazy copies, fills and downloads, to compose with launches. Each is checked when it is made."""

from gpuactors.services.gpu._launch._ops import copy, download, fill, write

__all__ = ["copy", "download", "fill", "write"]
