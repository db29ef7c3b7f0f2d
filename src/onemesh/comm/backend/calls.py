"""What torch's own groups get from its bindings and its dispatcher, for a group that is written in Python."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import profiler

from onemesh.nested import leaves
from onemesh.torch_compat.groups import is_profiling

# The keywords of all of torch's overloads, in the order in which our methods take them.
_KEYWORDS = (
    *(
        "tensor",
        "tensors",
        "output",
        "outputs",
        "outputTensor",
        "output_tensor",
        "output_tensors",
        "output_lists",
    ),
    *("input", "inputs", "inputTensor", "input_tensor", "input_tensors", "input_list"),
    *("output_split_sizes", "input_split_sizes", "dstRank", "srcRank", "tag", "root"),
)


def call(name: str, label: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """For a method that stands for the op `c10d::name`. A profile has that, and `onemesh:label` inside it."""

    def decorate(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def run(group: Any, *args: object, **kwargs: object) -> object:
            if group.others and (other := group.others.get(_device_type(args, kwargs))):
                return getattr(other, method.__name__)(*args, **kwargs)
            if kwargs:
                args += tuple(kwargs.pop(keyword) for keyword in _KEYWORDS if keyword in kwargs)
                kwargs.pop("timeout", None)  # The group's own holds.
                if "op" in kwargs:
                    op = kwargs.pop("op")
                    args, kwargs = (args, {"op": op}) if name == "reduce_" else ((*args, op), kwargs)
            if not is_profiling():
                return method(group, *args, **kwargs)
            with profiler.record_function(f"c10d::{name}"), profiler.record_function(f"onemesh:{label}"):
                return method(group, *args, **kwargs)

        return run

    return decorate


def _device_type(*arguments: object) -> str | None:
    return next((x.device.type for x in leaves(*arguments) if isinstance(x, torch.Tensor)), None)
