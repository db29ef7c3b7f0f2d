"""Python runs this as it starts, in the script and in every process that the script starts."""

import sys
from importlib import import_module
from importlib.machinery import PathFinder
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path


class AfterImport:
    """Lets the emulator adapt a module as soon as that has loaded. A program that needs no torch loads none."""

    def find_spec(self, name, path=None, target=None):
        if name not in ("torch", "torch._inductor", "onemesh.torch_compat.groups"):
            return None
        spec = PathFinder.find_spec(name, path, target)
        load = spec.loader.exec_module

        def load_and_adapt(module):
            load(module)
            import_module("_emulated_gpu.install").adapt(module)

        spec.loader.exec_module = load_and_adapt
        return spec


# Under a name of its own, since the script may have no `tests` on its path, or another.
package = spec_from_file_location("_emulated_gpu", Path(__file__).parent.parent / "__init__.py")
sys.modules[package.name] = module_from_spec(package)
package.loader.exec_module(sys.modules[package.name])
sys.meta_path.insert(0, AfterImport())
