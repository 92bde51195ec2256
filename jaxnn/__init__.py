"""Fully connected networks in functional JAX, with backpropagation written by hand."""

import lazy_loader

from jaxnn.runtime.process import fork_guard as _fork_guard  # noqa: F401 - registers fork hooks

__version__ = "0.3.0"

# The public names are declared in __init__.pyi and imported lazily, so that `jaxnn --help` starts
# quickly and training a network does not import scikit-learn.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
