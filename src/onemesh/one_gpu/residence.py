"""Tells whether a tensor or a model lives on a mesh of GPUs."""

from torch import nn

from onemesh import devices
from onemesh.layout.mesh import DeviceMesh
from onemesh.torch_compat import internals


def on_gpus(tensor: object) -> bool:
    mesh = getattr(internals.untransformed(tensor), "device_mesh", None)
    return isinstance(mesh, DeviceMesh) and not devices.get(mesh.device_type).is_host


def model_on_gpus(model: object) -> bool:
    return isinstance(model, nn.Module) and any(map(on_gpus, model.parameters()))
