"""Which arguments a Triton kernel may store through, by following its values in Triton's IR.

Its PTX would not tell: a tensor descriptor that a kernel makes is itself stored, in memory.
An address counts as stored through if it reaches any operation that is not named here.
"""

from __future__ import annotations

import collections
import re
from typing import Any

from ..compiler._reach import reachable

_LOADS = re.compile(r"tt\.(load|descriptor_load|descriptor_gather)")
_DERIVES = re.compile(
    r"arith\.\w+|tt\.(addptr|advance|make_tensor_\w+|(un)?splat|broadcast|expand_dims|reshape|trans"
    r"|bitcast|join|split|cat|print)"
)


def stored_arguments(path: str, backend: Any) -> list[bool]:
    """An answer for each argument of the kernel in that `.ttir` file."""
    from triton._C.libtriton import ir
    from triton.compiler.compiler import IRSource

    context = ir.context()  # It must outlive the module.
    module = IRSource(path, context, backend).module
    sources: dict[int, list[int]] = collections.defaultdict(list)
    regions: dict[int, tuple[list[int], list[int]]] = {}  # What each takes, and what it gives.
    stored: set[int] = set()

    def visit(op: Any) -> None:
        name = op.get_name()
        operands = [op.get_operand(i).id() for i in range(op.get_num_operands())]
        results = [op.get_result(i).id() for i in range(op.get_num_results())]
        if name in ("scf.yield", "scf.condition"):
            block = op.get_block()
            taken = [block.get_argument(i).id() for i in range(block.get_num_arguments())]
            regions[block.get_parent().id()] = taken, operands
        elif name in ("scf.for", "scf.while", "scf.if"):
            inner = [op.get_region(i) for i in range(op.get_num_regions())]
            (takes, gives), *rest = (regions[r.id()] for r in inner if not r.empty())
            then_takes, then_gives = rest[0] if rest else (takes, gives)
            flows = [(operands, takes), (gives, then_takes), (then_gives, takes), (gives, results)]
            if name != "scf.while":
                flows.append((operands if name == "scf.for" else then_gives, results))
            for given, targets in flows:  # What is carried comes last in each list.
                for source, target in zip(given[::-1], targets[::-1], strict=False):
                    sources[target].append(source)
        elif _DERIVES.fullmatch(name):
            for result in results:
                sources[result] += operands
        elif not _LOADS.fullmatch(name):
            stored.update(operands)

    module.walk(visit)  # It visits an operation after those inside it.
    stored = reachable(stored, sources)
    kernel = module.get_function(module.get_entry_func_name())
    return [kernel.args(i).id() in stored for i in range(kernel.get_num_args())]
