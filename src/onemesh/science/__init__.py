"""Grids, sparse matrices, particles, partitioners and tasks: a folder each, with the user's side and the worker's.

Their kernels are generated from one language, in `expressions/`. Start with `stencil/`.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach(__name__, ["partition", "sparse"])
