"""The GPU server and its client. The same code serves every backend.

The names in `_public` are imported on first use. So `_devices` can be used without NumPy, whose
import takes longer than `gpuactors run` needs for hundreds of short commands.
"""

import importlib
import typing

if typing.TYPE_CHECKING:
    from ._public import *  # noqa: F403
else:

    def __getattr__(name):
        if name == "__all__" or not name.startswith("_"):
            public = importlib.import_module(f"{__name__}._public")
            if name == "__all__" or name in public.__all__:
                return globals().setdefault(name, getattr(public, name))
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__():
        return __getattr__("__all__")
