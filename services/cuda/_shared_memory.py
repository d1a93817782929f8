"""GPU memory that other processes can map, by a POSIX descriptor.

The driver frees it when the last descriptor and the last mapping have gone, in whichever process
and however that ends. The engine's pool cannot be exported, so each is an allocation of its own.
"""

from __future__ import annotations

import contextlib
import os
import weakref
from collections.abc import Iterator
from typing import Any

from gpuactors import _cuda

from ...actors import DeviceFaultError, Error, OutOfMemoryError
from ...actors.lowlevel import Descriptor
from ._driver import OUT_OF_MEMORY, DriverError, current, ok

# How a driver says that it cannot export: invalid value, not permitted, not supported.
_REFUSALS = 1, 800, 801
_NEEDED = "VIRTUAL_MEMORY_MANAGEMENT", "HANDLE_TYPE_POSIX_FILE_DESCRIPTOR"


class CudaMapping:
    """A `Mapping`. Unless it is `writable`, a write faults the device and changes nothing."""

    def __init__(
        self, cu: Any, context: Any, ordinal: int, handle: Any, size: int, writable: bool
    ) -> None:
        flags = cu.CUmemAccess_flags
        access = cu.CUmemAccessDesc()
        access.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        access.location.id = ordinal
        access.flags = (
            flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
            if writable
            else flags.CU_MEM_ACCESS_FLAGS_PROT_READ
        )
        self.address = int(ok(cu.cuMemAddressReserve(size, 0, 0, 0)))
        unmap = weakref.finalize(self, _unmap, context, self.address, size, os.getpid())
        unmap.atexit = False  # Work that the exit is draining may still use it.
        try:
            ok(cu.cuMemMap(self.address, size, 0, handle, 0))
            ok(cu.cuMemSetAccess(self.address, size, [access], 1))
        except DriverError:
            unmap()
            raise


def _unmap(context: Any, address: int, size: int, pid: int) -> None:
    if os.getpid() == pid:
        # After a fault the driver refuses everything, and only the process's end frees the memory.
        with contextlib.suppress(DriverError), current(context) as cu:
            cu.cuMemUnmap(address, size)
            cu.cuMemAddressFree(address, size)


def create_gpu_memory(
    context: Any, ordinal: int, nbytes: int
) -> tuple[Descriptor, CudaMapping] | None:
    """New memory, or None if the driver cannot export any."""
    with _explained(ordinal, nbytes), current(context) as cu:
        for name in _NEEDED:
            attribute = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}_SUPPORTED")
            if not ok(cu.cuDeviceGetAttribute(attribute, ordinal)):
                return None
        with contextlib.ExitStack() as stack:
            try:
                size = _rounded(cu, ordinal, nbytes)
                handle = ok(cu.cuMemCreate(size, _properties(cu, ordinal), 0))
                stack.callback(cu.cuMemRelease, handle)
                fd = ok(cu.cuMemExportToShareableHandle(handle, _handle_type(cu), 0))
            except DriverError as error:
                if error.status in _REFUSALS:
                    return None
                raise
            descriptor = Descriptor(int(fd))
            os.set_inheritable(descriptor.fd, False)
            return descriptor, CudaMapping(cu, context, ordinal, handle, size, writable=True)


def map_gpu_memory(context: Any, ordinal: int, descriptor: Descriptor, nbytes: int) -> CudaMapping:
    with _explained(ordinal, nbytes), current(context) as cu:
        size = _rounded(cu, ordinal, nbytes)
        handle = ok(cu.cuMemImportFromShareableHandle(descriptor.fd, _handle_type(cu)))
        try:
            return CudaMapping(cu, context, ordinal, handle, size, writable=False)
        finally:
            cu.cuMemRelease(handle)


def _handle_type(cu: Any) -> Any:
    return cu.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR


def _properties(cu: Any, ordinal: int) -> Any:
    properties = cu.CUmemAllocationProp()
    properties.type = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.requestedHandleTypes = _handle_type(cu)
    properties.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    properties.location.id = ordinal
    return properties


def _rounded(cu: Any, ordinal: int, nbytes: int) -> int:
    least = cu.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
    unit = int(ok(cu.cuMemGetAllocationGranularity(_properties(cu, ordinal), least)))
    return max(nbytes + -nbytes % unit, unit)


@contextlib.contextmanager
def _explained(ordinal: int, nbytes: int) -> Iterator[None]:
    try:
        yield
    except DriverError as error:
        if error.status == OUT_OF_MEMORY:
            raise OutOfMemoryError(
                f"cuda:{ordinal} has no room to share {nbytes} bytes. Each ga.Shared keeps its "
                "memory until every process has dropped it, and the buffers opened from it."
            ) from error
        if _cuda.is_sticky(error.status):
            raise DeviceFaultError(f"cuda:{ordinal} has faulted: {error}", str(error)) from error
        raise Error(
            f"the driver refused shared memory on cuda:{ordinal}: {error}. Each ga.Shared takes a "
            "file descriptor: check `ulimit -n`."
        ) from error
