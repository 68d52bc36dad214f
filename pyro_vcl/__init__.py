"""Variational Continual Learning in Pyro.

The public API is the names in `__init__.pyi`, and the functions of `pyro_vcl.plots`. They load on
first use, so that the command line starts without importing torch.
"""

import lazy_loader

__version__ = "0.3.0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
__all__.remove("plots")  # so that `import *` does not wait for matplotlib
