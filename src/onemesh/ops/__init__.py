"""The ops, a family to a file: the rule that says how it splits, beside the kernel that workers run.

Start with `entry.py`, where torch hands an op over, and `registry.py`, which says how rules are written.
"""

import pkgutil
from importlib import import_module

# Importing a module registers its ops, so a new family needs no line elsewhere.
for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    import_module(_module.name)
