"""Starting, signalling and stopping processes. Nothing here knows of calls.

Every child is started by a template process, which is also its guard: see `_template_server`.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from .._core._clock import running_time as running_time
from ._family import HELPERS_PATIENCE as HELPERS_PATIENCE
from ._family import Family as Family
from ._family import boot_id as boot_id
from ._family import new_tag as new_tag
from ._imports import Environment as Environment
from ._imports import fork_hooks as fork_hooks
from ._imports import variables_read_natively as variables_read_natively
from ._lease import Lease as Lease
from ._shortage import FIRST_START_PATIENCE as FIRST_START_PATIENCE
from ._shortage import outlast as outlast
from ._shortage import shortage_behind as shortage_behind

if TYPE_CHECKING:
    from ._child import Child as Child
    from ._template import Template as Template


def make_template(
    preload: Sequence[str] = (), imports: Sequence[str] = (), start_limit: float | None = None
) -> Template:
    """A `Template`. This starts no process yet."""
    from ._template import Template

    return Template(preload, imports, start_limit)


def adopt(tag: int, record: str) -> Child:
    """See `Child.adopt`."""
    from ._child import Child

    return Child.adopt(tag, record)


def module_names(preload: Iterable[str] | None) -> list[str]:
    """Check the `preload` option."""
    if preload is None:
        return []
    if isinstance(preload, str | bytes) or not isinstance(preload, Iterable):
        raise TypeError(f'preload is a list of module names, such as ["torch"], not {preload!r}')
    names = list(preload)
    for name in names:
        if not isinstance(name, str):
            raise TypeError(f'preload takes the names of modules, such as "torch", not {name!r}')
        if not all(part.isidentifier() for part in name.split(".")):
            raise ValueError(f"preload has {name!r}, which is not the full name of a module")
    return names


def is_child() -> bool:
    """Whether this interpreter is a template, or a fork of one."""
    return "_template_process" in sys.modules
