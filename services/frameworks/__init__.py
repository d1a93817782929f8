"""All that knows PyTorch, CuPy and JAX, and how NumPy's arrays cross to another process.

None of them is ever imported from here: a library matters only once the user has imported it.
"""

from . import _forking, _kept_views, _modes, _pickling, _random  # noqa: F401  Each adds its hooks.
from ._tensors import hide_from_torch_compile

hide_from_torch_compile()
