"""Linear models: `fit`, the model that it returns, and its rules as pure JAX functions."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
