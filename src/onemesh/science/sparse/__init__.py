"""Sparse matrices whose rows are split among workers, and iterative solvers. Start with `matrix.py`."""

import lazy_loader

# Workers import this package to reach `worker/`, and must not need SciPy, as the names in `__init__.pyi` do.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
