"""The CUDA backend's native table."""

FUNCTIONS: dict[str, int]
"""The driver functions that it needs, and the ABI version of each."""

def is_sticky(status: int, /) -> bool: ...

class Table:
    def __init__(
        self,
        functions: dict[str, int],
        context: int,
        partition: int,
        reserved: int,
        pool: int,
        housekeeping: int,
        move: int,
        /,
    ) -> None: ...
    def capsule(self) -> object: ...
    def set_loop_step(self, function: int, /) -> None: ...
    def forget_graphs(self) -> None: ...
