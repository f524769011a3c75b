"""One-pass learning in JAX: compose the methods, predict their error, verify it, and use them."""

import lazy_loader

__version__ = "0.3.0"

# The public names are in __init__.pyi. Each is imported on first use, because JAX takes seconds
# to load and `onepass --help` or a Numba fit should not pay for it.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
