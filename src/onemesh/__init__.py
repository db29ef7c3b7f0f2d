"""One ordinary PyTorch script drives many devices and machines.

The public names are listed in `__init__.pyi`. `docs/architecture.md` says how the packages fit together.
"""

import lazy_loader

from onemesh.comm.autoload import register_with_torch
from onemesh.parallel.meta_init import start_recording

__version__ = "0.1.0"

# Importing torch takes seconds, and the planning commands do not need it.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

register_with_torch()
start_recording()
