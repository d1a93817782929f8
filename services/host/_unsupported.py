"""Names the CUDA feature behind a compiler's error, where the host lacks it."""

from __future__ import annotations

import re

from ..compiler._diagnosis import shows_host_code

_FEATURES = {
    "inline PTX": (
        r"in 'asm'|'asm' operand|in asm\b|<inline asm>|Assembler messages|invalid 'asm'"
        r"|unknown register name|(in|out)put constraint"
    ),
    "textures and surfaces": r"\b(cuda(Texture|Surface)Object_t|(tex|surf)([123]D|Cubemap)\w*)\b",
    "tensor cores (wmma)": r"\b(mma\.h|wmma|nvcuda)\b",
    "clusters": r"\b(__cluster\w+|this_cluster|cluster_group)\b",
    "asynchronous copies and barriers": (
        r"\b(memcpy_async|__pipeline_\w+|cuda_pipeline\w*\.h|cuda_awbarrier\w*\.h"
        r"|cuda/(std/)?(barrier|pipeline|latch|semaphore|ptx))\b"
    ),
    "8-bit and smaller floats": r"\b(cuda_fp[468]\.h|__nv_fp[468]\w*)\b",
    "CUB, Thrust and cuRAND": r"\b(cub/|thrust/|curand\w*)",
    "directed rounding": r"'__\w+_r[zud]'",
    "packed SIMD intrinsics": r"'__v[a-z]+[24]'",
}
# A message and the line it quotes, without the file's path, which can hold any word.
_ERROR = re.compile(
    r"(?:error:|Assembler messages:|^<inline asm>).*(?:\n +\d+ \|.*)?", re.MULTILINE
)


def advice(log: str) -> str:
    """Sentences to add to the error, each with a space before it."""
    errors, text = "\n".join(_ERROR.findall(log)), ""
    if features := [name for name, pattern in _FEATURES.items() if re.search(pattern, errors)]:
        text += (
            f" Host devices lack {'; '.join(features)}. Run it on a GPU, or give it another "
            "path under `#ifdef GA_HOST`."
        )
    if shows_host_code(errors):
        text += (
            " Host devices take only kernels: no launches from C++, and no calls of CUDA's runtime "
            "or libraries. Put the host code under `#ifndef GA_HOST`, or compile the whole "
            'program on a GPU with compiler="nvcc".'
        )
    return text
