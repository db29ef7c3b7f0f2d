"""Stencils, sparse matrices, particles, partitioners and tasks: a folder each. Start with `stencil/`.

A folder has both the controller's side and the workers'. `expressions/` generates their kernels.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach(__name__, ["partition", "sparse"])
