"""One ordinary PyTorch script drives many devices and machines."""

# Names load on first use: importing torch takes seconds, and the planning commands do not need it.
from importlib import import_module
from typing import Any

from onemesh.comm.autoload import register_with_torch

__version__ = "0.1.0"

_HOMES = {
    "export": "checkpoint.ordinary",
    "load": "checkpoint.loading",
    "save": "checkpoint.saving",
    "parallel_plan": "nn.parallelize",
    "parallelize": "nn.parallelize",
    "compile": "tensors.compile.api",
    "pipeline_step": "nn.pipeline",
    "Monitor": "domain.grid.monitor",
    "decompose": "domain.grid.meshes",
    "stencil": "domain.grid.stencil",
    "Particles": "domain.particles",
    "map_tasks": "domain.tasks",
    "FallbackError": "errors",
    "FallbackWarning": "errors",
    "WorkerError": "errors",
    "WorkerLost": "errors",
    "DeviceMesh": "layout.mesh",
    "Partial": "layout.placements",
    "Replicate": "layout.placements",
    "Shard": "layout.placements",
    "communicator": "worker.collaboration",
    "init": "controller.runtime",
    "init_device_mesh": "controller.runtime",
    "shutdown": "controller.runtime",
    "synchronize": "controller.runtime",
    "workers": "controller.runtime",
    "profile": "controller.profiling",
    "Tensor": "tensors.tensor",
    "register_rule": "tensors.user_rules",
    "show_layout": "tensors.printing",
    "strict": "tensors.fallback",
    "local_map": "tensors.local_map",
    "arange": "tensors.factories",
    "autocast": "tensors.autocast",
    "distribute_tensor": "tensors.factories",
    "empty": "tensors.factories",
    "eye": "tensors.factories",
    "full": "tensors.factories",
    "linspace": "tensors.factories",
    "manual_seed": "tensors.seeding",
    "ones": "tensors.factories",
    "rand": "tensors.factories",
    "randint": "tensors.factories",
    "randn": "tensors.factories",
    "tensor": "tensors.factories",
    "zeros": "tensors.factories",
}

_MODULES = {"partition": "domain.partition", "sparse": "domain.sparse"}

__all__ = sorted([*_HOMES, *_MODULES])


register_with_torch()


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return import_module(f"onemesh.{_MODULES[name]}")
    if name not in _HOMES:
        raise AttributeError(f"module 'onemesh' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"onemesh.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
