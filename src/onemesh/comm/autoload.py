"""Registers the "onemesh" backend: through the `torch.backends` entry point, or by `import onemesh`."""

import sys
from contextlib import suppress
from importlib.machinery import PathFinder
from typing import Any


def _create(options: Any, _: Any) -> Any:
    from onemesh.comm.backend.process_group import ProcessGroup

    ranks = tuple(options.global_ranks_in_group or range(options.group_size))
    return ProcessGroup(options.store, options.group_rank, ranks, options.timeout, options.group_id)


def register() -> None:
    """An error here would break `import torch` for programs that have no use for onemesh."""
    with suppress(Exception):
        import torch.distributed as dist

        if "onemesh" not in dist.Backend.backend_list:
            dist.Backend.register_backend("onemesh", _create, extended_api=True, devices=["cpu", "cuda"])


class _AfterTorch:
    """Finds torch as Python would, and registers once that has loaded."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        spec: Any = PathFinder.find_spec(name, path, target) if name == "torch" else None
        if spec is None or spec.loader is None:
            return None
        load = spec.loader.exec_module

        def load_and_register(module: Any) -> None:
            del spec.loader.exec_module
            load(module)
            register()

        spec.loader.exec_module = load_and_register
        return spec


def register_with_torch() -> None:
    """Now, or when torch is imported. Entry points are missed without an install, and can be turned off."""
    if "torch" in sys.modules:
        register()
    elif PathFinder in sys.meta_path:
        sys.meta_path.insert(sys.meta_path.index(PathFinder), _AfterTorch())
