"""The host backend's runtime: streams, memory and the threads of a block."""

MAX_THREADS: int
MAX_SHARED_BYTES: int
MAX_LOCAL_BYTES: int

def demangle(symbol: str, /) -> str:
    """The C++ runtime's reading of a symbol. One that is not mangled stays as it is."""

class Device:
    def __init__(self, cores: int, memory: int) -> None: ...
    def table(self) -> object:
        """A new capsule that shares ownership of the device."""

    def load(
        self, code: bytes
    ) -> tuple[int, dict[str, tuple[int, int, int, tuple[int, ...]]], dict[str, tuple[int, int]]]:
        """Load a shared object, or raise RuntimeError.

        Returns its handle; by symbol, each kernel's handle, thread limit, static shared bytes and
        parameter sizes; and each variable's address and size.
        """

    def unload(self, library: int, /) -> None: ...
    def resident_blocks(self) -> int: ...
    def pause(self) -> None: ...
    def resume(self) -> None: ...
    def cap_memory(self, nbytes: int, /) -> None: ...
    def inject_fault(self, message: str, /) -> None: ...
    def fail_next_launch(self) -> None: ...
