"""What a model is made of, read from its tree of modules and the shapes of its parameters."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import nn


@dataclass(frozen=True, eq=False)
class Part:
    """One layer of a stack, with all that is in it, or the tensors that a module outside any stack holds itself."""

    name: str
    module: nn.Module
    whole: bool  # whether the module's children belong to it

    def parameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        return self.module.named_parameters(self.name, self.whole, remove_duplicate=False)

    def buffers(self) -> Iterator[tuple[str, torch.Tensor]]:
        return self.module.named_buffers(self.name, self.whole, remove_duplicate=False)


def named_tensors(module: nn.Module) -> dict[str, torch.Tensor]:
    return {**dict(module.named_parameters()), **dict(module.named_buffers())}


def is_stack(module: nn.Module) -> bool:
    """Whether it is a list of layers, several of which have parameters."""
    listed = isinstance(module, nn.ModuleList | nn.Sequential | nn.ModuleDict)
    return listed and sum(any(True for _ in child.parameters()) for child in module.children()) > 1


def parts_of(module: nn.Module, name: str = "") -> Iterator[Part]:
    """In the order of registration, which is mostly the order of use."""
    children = [(f"{name}.{key}" if name else key, child) for key, child in module.named_children()]
    yield Part(name, module, not children)
    for path, child in children:
        if is_stack(module) and not _holds_the_stack(child, module):
            yield Part(path, child, True)
        else:
            yield from parts_of(child, path)


def _holds_the_stack(child: nn.Module, parent: nn.Module) -> bool:
    """Whether `parent` only wraps the real layers, as in `Sequential(embedding, encoder, head)`."""
    alone = sum(type(sibling) is type(child) for sibling in parent.children()) == 1
    has_stack = any(map(is_stack, child.modules()))
    return has_stack and (alone or is_stack(child)) and 2 * _size(child) > _size(parent)


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


@dataclass(frozen=True, eq=False)
class Projection:
    """A matrix that maps `inputs` features to `outputs`, with its bias."""

    module: nn.Module
    parent: nn.Module
    weight: torch.Tensor
    bias: torch.Tensor | None
    output_dim: int

    @property
    def inputs(self) -> int:
        return self.weight.shape[1 - self.output_dim]

    @property
    def outputs(self) -> int:
        return self.weight.shape[self.output_dim]


def _is_bias_of(bias: torch.Tensor, weight: torch.Tensor) -> bool:
    return (weight.ndim, bias.ndim) == (2, 1) and len(bias) in weight.shape


def projections_of(module: nn.Module, parent: nn.Module | None = None) -> Iterator[Projection]:
    own = dict(module.named_parameters(recurse=False))
    weight, bias = own.get("weight"), own.get("bias")
    if isinstance(module, nn.MultiheadAttention) and module.in_proj_weight is not None:
        yield Projection(module, module, module.in_proj_weight, module.in_proj_bias, 0)
    elif isinstance(module, nn.Linear) and weight is not None:
        yield Projection(module, parent or module, weight, bias, 0)
    elif weight is not None and bias is not None and _is_bias_of(bias, weight):
        # The bias tells which way round the matrix is. A square one that is no `Linear` is taken as `x @ w`.
        yield Projection(module, parent or module, weight, bias, int(weight.shape[1] == len(bias)))
    for child in module.children():
        yield from projections_of(child, module)
