"""What a model is made of, read from its tree of modules and the shapes of its parameters."""

import inspect
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import nn
from torch.nn.utils import parametrize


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


Along = tuple[tuple[torch.Tensor, int], ...]  # parameters, each with one of its dimensions


@dataclass(frozen=True, eq=False)
class Projection:
    """A matrix that maps `inputs` features to `outputs`. `module` is the layer with all that wraps it."""

    module: nn.Module
    parent: nn.Module
    weight: torch.Tensor
    output_dim: int
    # The layer's other parameters that run along these features: its bias, scales and adapters.
    along_outputs: Along = ()
    along_inputs: Along = ()

    @property
    def inputs(self) -> int:
        return self.weight.shape[1 - self.output_dim]

    @property
    def outputs(self) -> int:
        return self.weight.shape[self.output_dim]


def stored_parameter(module: nn.Module, name: str) -> torch.Tensor | None:
    """The parameter `name` or, if the module computes that tensor, the largest one that it is made from."""
    own = dict(module.named_parameters(recurse=False))
    if parametrize.is_parametrized(module, name):
        sources = list(module.get_submodule(f"parametrizations.{name}").parameters(recurse=False))
    elif name in vars(module):  # A hook sets it, as those of pruning and the older `weight_norm` do.
        sources = [parameter for key, parameter in own.items() if key.startswith(f"{name}_")]
    else:
        return own.get(name)
    return max(sources, key=torch.numel, default=None)


def projections_of(module: nn.Module, parent: nn.Module | None = None) -> list[Projection]:
    """In the order of registration. A layer with its adapters and wrappers counts as one."""
    parent = module if parent is None else parent
    own = _own_projection(module, parent)
    inner = [projection for child in module.children() for projection in projections_of(child, module)]
    if isinstance(module, nn.MultiheadAttention):
        return [own, *inner] if own else inner
    if own:
        adapted = _with_adapters(own, module)
        return [adapted] if adapted else [own, *inner]
    if isinstance(module, nn.Sequential | nn.ModuleList | nn.ModuleDict):
        return inner
    for base in inner:
        if isinstance(base.module, nn.MultiheadAttention) and base.module in module.children():
            if adapted := _with_adapters(base, module):
                return [adapted, *projections_of(base.module)[1:]]
        elif base.parent is module and (adapted := _with_adapters(base, module)):
            return [replace(adapted, module=module, parent=parent)]
    if len(inner) == 1 and inner[0].parent is module and _only_passes_on(module):
        return [replace(inner[0], module=module, parent=parent)]
    return inner


def _own_projection(module: nn.Module, parent: nn.Module) -> Projection | None:
    attention = isinstance(module, nn.MultiheadAttention)
    weight, bias = (stored_parameter(module, "in_proj_" * attention + name) for name in ("weight", "bias"))
    if weight is None or weight.ndim != 2:
        return None
    biases = () if bias is None else ((bias, 0),)
    if attention:
        return Projection(module, module, weight, 0, biases)
    if isinstance(module, nn.Linear):
        return Projection(module, parent, weight, 0, biases)
    if bias is not None and bias.ndim == 1 and len(bias) in weight.shape:
        # The bias tells which way round the matrix is. A square one that is no `Linear` is taken as `x @ w`.
        return Projection(module, parent, weight, int(weight.shape[1] == len(bias)), biases)
    # With no bias, only its adapters tell such a matrix from a table.
    guess = Projection(module, parent, weight, 0)
    return guess if not isinstance(module, nn.Embedding) and _with_adapters(guess, module) else None


def _only_passes_on(module: nn.Module) -> bool:
    """Whether it has one child and no arguments of its own, as a wrapper for checkpointing does."""
    kinds = [parameter.kind for parameter in inspect.signature(module.forward).parameters.values()]
    return len(list(module.children())) == 1 and kinds[:1] == [inspect.Parameter.VAR_POSITIONAL]


def _with_adapters(base: Projection, layer: nn.Module) -> Projection | None:
    """`base` with the other parameters of `layer`, if it has further matrices and they only adapt `base`.

    They do if each is a row or column of scales, or one of a pair that maps the same features through a low rank.
    """
    known = {id(base.weight)} if layer is base.module else set(map(id, base.module.parameters()))
    others = [parameter for parameter in layer.parameters() if id(parameter) not in known]
    matrices = [parameter for parameter in others if parameter.ndim > 1]
    if not matrices or any(matrix.ndim > 2 for matrix in matrices):
        return None
    inputs, outputs = list(base.along_inputs), list(base.along_outputs)
    outputs += [(vector, 0) for vector in others if vector.shape == (base.outputs,)]
    in_layers = {id(module.weight) for module in layer.children() if type(module) is nn.Linear}
    while matrices:
        first = matrices.pop(0)
        pairs = (
            (i, dim) for i, up in enumerate(matrices) for dim in (0, 1) if _is_pair(base, first, up, dim)
        )
        if pair := next(pairs, None):
            place, dim = pair
            inputs.append((first, 1 - dim))
            outputs.append((matrices.pop(place), dim))
        elif 1 not in first.shape or id(first) in in_layers:
            return None
        elif first.numel() == first.shape[base.output_dim] == base.outputs:
            outputs.append((first, base.output_dim))
        elif first.numel() == first.shape[1 - base.output_dim] == base.inputs:
            inputs.append((first, 1 - base.output_dim))
    return replace(base, along_outputs=tuple(outputs), along_inputs=tuple(inputs))


def _is_pair(base: Projection, down: torch.Tensor, up: torch.Tensor, output_dim: int) -> bool:
    rank = down.shape[output_dim]
    fits = (down.shape[1 - output_dim], up.shape[1 - output_dim], up.shape[output_dim])
    # Three square matrices are more often those of attention, unless only two of them are trained.
    low = rank < max(base.inputs, base.outputs) or (down.requires_grad and not base.weight.requires_grad)
    return low and fits == (base.inputs, rank, base.outputs)
