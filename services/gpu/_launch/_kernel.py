"""A kernel, and the builder of its lazy launches."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NoReturn, Self

import attrs
import numpy as np

from gpuactors._native import FastParameter, Launcher, Step

from ....actors import Call, DeviceId, LaunchError
from ...backend._protocol import Function
from ...compiler._signature import Parameter, Signature
from .._arguments import Packer, offsets_of
from .._context._refusals import ErrorCode, about, releasing
from .._context._work import LAUNCH, Uses, Work, make_step
from .._geometry import Geometry, LaunchConfig, Shape
from .._memory import _dtypes
from .._memory._buffer import Buffer
from ._operation import Operation, device_operation
from ._stages import Fixed

if TYPE_CHECKING:
    from ._module import Module

# As in native/launcher.cpp. Any other parameter, kind 0, sends the launch to Python.
_FAST_KINDS = {"int": 1, "uint": 2, "float": 3, "bool": 4, "pointer": 5}


class Kernel(Launcher):
    """A kernel of a `Module`, with the signature that the compiler gave. Any thread may use it."""

    def __init__(self, module: Module, signature: Signature, function: Function) -> None:
        context = self._context = module._context
        self._signature, self._function = signature, function
        self._reaches_anywhere = module._reaches_anywhere
        self._offsets = offsets_of(signature.parameters)
        self._resident_blocks = functools.lru_cache(maxsize=64)(
            functools.partial(module._library.resident_blocks, function)
        )
        limits = context.backend.limits
        super().__init__(
            context.client,
            module._globals,
            module._writes_globals,
            signature.name,
            function.handle,
            list(map(_fast_parameter, signature.parameters, self._offsets)),
            limits.max_grid,
            limits.max_block,
            0 if function.cluster or self._reaches_anywhere else function.max_threads,
            max(limits.max_shared_bytes - function.static_shared_bytes, 0),
        )

    @property
    def name(self) -> str:
        return self._signature.name

    @property
    def signature(self) -> str:
        """Such as `saxpy(int n, float a, const float* x, float* y)`."""
        return str(self._signature)

    @property
    def device_id(self) -> DeviceId:
        return self._context.device_id

    def max_cooperative_blocks(
        self, block: Shape, *, shared_bytes: int = 0, cluster: Shape | None = None
    ) -> int:
        """The largest cooperative grid of such blocks."""
        self._context.check_open()
        config = LaunchConfig(
            grid=cluster or self._function.cluster or 1, block=block, shared_bytes=shared_bytes
        )
        geometry = self._read(config, cluster, False)
        self._check(geometry)
        return self._resident_blocks(geometry.block, geometry.shared_bytes, geometry.cluster)

    def builder(self) -> LaunchBuilder:
        """Start describing a launch that is sent later, perhaps many times."""
        return LaunchBuilder(self)

    def __repr__(self) -> str:
        return f"<Kernel {self._signature} on {self.device_id}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"{self!r} cannot be pickled. Compile its source in the other process.")

    def _launch(
        self,
        *args: object,
        grid: Shape,
        block: Shape,
        shared_bytes: int = 0,
        cluster: Shape | None = None,
        cooperative: bool = False,
    ) -> Call[None]:
        """`launch`, for what the native path declines."""
        config = LaunchConfig(grid=grid, block=block, shared_bytes=shared_bytes)
        work = Work(self._context)
        step, work.buffers = self._prepare(args, self._read(config, cluster, cooperative))
        work.steps.append(step)
        return self._context.send(work)

    _launch.__qualname__ = "Kernel.launch"  # For Python's own message about a wrong keyword.
    _launch = releasing(_launch)

    def _read(self, config: LaunchConfig, cluster: Shape | None, cooperative: bool) -> Geometry:
        try:
            fixed = self._function.cluster
            return Geometry.read(config, fixed if cluster is None else cluster, cooperative)
        except LaunchError as error:
            raise about(f"{self._signature}:", error) from None

    def _check(self, geometry: Geometry) -> None:
        try:
            geometry.check(self._context.backend.limits, self._function, self._resident_blocks)
        except LaunchError as error:
            raise about(f"{self._signature}:", error) from None

    def _packer(self, geometry: Geometry, checked: bool = True) -> Packer:
        return Packer(self._context, self._signature, self._offsets, geometry.shared_bytes, checked)

    def _prepare(
        self,
        args: Sequence[object],
        geometry: Geometry,
        *,
        checked: bool = True,
        kind: int = LAUNCH,
        count: int = 0,
        more_uses: Uses = (),
    ) -> tuple[Step, list[Buffer]]:
        self._context.check_open()
        packer = self._packer(geometry, checked)
        packer.pack_all(args)
        if packer.shared_bytes != geometry.shared_bytes:
            geometry = attrs.evolve(geometry, shared_bytes=packer.shared_bytes)
        if checked:
            self._check(geometry)
        step = make_step(
            self._context,
            kind,
            [*packer.uses, *more_uses],
            count=count,
            params=bytes(packer.params),
            kernel=self,
            geometry=geometry.packed(),
            untracked=packer.untracked or self._reaches_anywhere,
        )
        return step, [buffer for buffer, _, _ in packer.uses]


def _fast_parameter(parameter: Parameter, offset: int) -> FastParameter:
    ctype = parameter.type
    kind, alignment, types = _FAST_KINDS.get(ctype.category, 0), 1, []
    dtype = _dtypes.dtype_of(ctype)
    if dtype is None or (ctype.category == "float" and ctype.size == 2):
        kind = 0
    elif ctype.category == "pointer" and (element := ctype.element) is not None:
        alignment = max(element.alignment, 1)
        likely = map(_dtypes.dtype_of, [element, element.element or element])
        types = [
            _dtypes.number_of(d) for d in likely if d is not None and _dtypes.holds(element, d)
        ]
        if element.category != "void" and (element.holds_pointers or not types):
            kind = 0
    scalar: Any = np.generic if dtype is None else dtype.type
    return FastParameter(
        kind, offset, ctype.size, alignment, not ctype.const, parameter.restrict, types, scalar
    )


class LaunchBuilder:
    """Gathers a launch's arguments, on one thread. It cannot run: `finalize` gives what can."""

    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel
        self._args: list[object] = []
        self._cluster: Shape | None = None
        self._cooperative = False

    def push_arg(self, arg: object) -> Self:
        return self.push_args(arg)

    def push_args(self, *args: object) -> Self:
        self._args += args
        return self

    def set_cluster_dim(self, cluster: Shape | None) -> Self:
        self._cluster = cluster
        return self

    def set_cooperative(self, cooperative: bool = True) -> Self:
        self._cooperative = cooperative
        return self

    @releasing
    def finalize(self, config: LaunchConfig) -> Operation[None]:
        """Check the launch and fix its arguments' values. Nothing is sent yet."""
        return self._finalize(config, checked=True)

    @releasing
    def finalize_unchecked(self, config: LaunchConfig) -> Operation[None]:
        """The same, with no check of dtypes, alignment, aliasing or the device's limits.

        An integer passes for a pointer. What cannot be packed at all is still refused.
        """
        return self._finalize(config, checked=False)

    def _finalize(self, config: LaunchConfig, checked: bool) -> Operation[None]:
        kernel = self._kernel
        if not isinstance(config, LaunchConfig):
            raise ErrorCode.DIMENSION(
                f"{kernel.signature}: {config!r} is no geometry. Pass LaunchConfig(grid=, block=)."
            )
        geometry = kernel._read(config, self._cluster, self._cooperative)
        step, buffers = kernel._prepare(self._args, geometry, checked=checked)
        return device_operation(kernel._context, Fixed([step], buffers), f"launch {kernel.name}")

    def __repr__(self) -> str:
        return f"<LaunchBuilder of {self._kernel.signature}, with {len(self._args)} arguments>"
