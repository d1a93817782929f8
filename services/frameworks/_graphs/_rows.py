"""Rounding a batch up, so that a few graphs serve every size."""

from __future__ import annotations

import functools
from typing import Any

import torch

_SIZES_TO_A_DOUBLING = 4
_SMALL = 32  # Up to here, a doubling costs too little to be worth more graphs.


def count_rows(tensors: list[Any]) -> int:
    """A tensor with no dimension, or with one row beside larger ones, is for every row."""
    sizes = {tensor.shape[0] for tensor in tensors if tensor.dim()}
    if len(others := sizes - {1}) > 1:
        raise ValueError(
            f"pad_rows needs tensors with the same number of rows, and these have {sorted(sizes)}. "
            "Have the function reach what is not part of the batch, and leave it out of the call."
        )
    return int(others.pop()) if others else 1


def round_up(rows: int) -> int:
    power = 1 << (rows - 1).bit_length()
    step = power if power <= _SMALL else power // (2 * _SIZES_TO_A_DOUBLING)
    return -(-rows // step) * step


def has_rows(tensor: Any, rows: int) -> bool:
    return bool(tensor.dim() and tensor.shape[0] == rows)


def pad(tensor: Any, size: int, out: Any = None) -> Any:
    """It repeats the last row, since zeros may be no valid input."""
    index = _index(tensor.shape[0], size, tensor.device)
    return torch.index_select(tensor.detach(), 0, index, out=out)


@functools.lru_cache(4096)
def _index(rows: int, size: int, device: Any) -> Any:
    return torch.arange(size).clamp_(max=rows - 1).to(device)  # Which waits: any stream may use it.


def check_results(tensors: list[Any], size: int) -> None:
    for tensor in tensors:
        if not has_rows(tensor, size):
            raise ValueError(
                f"with pad_rows, each result needs a row for each of the {size} that the function "
                f"was given, and one has the shape {tuple(tensor.shape)}. Combine rows outside."
            )
