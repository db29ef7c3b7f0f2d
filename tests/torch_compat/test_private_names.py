"""Each name of torch's that `torch_compat` uses still exists. Its source is read, so no list needs keeping up."""

import ast
import inspect
import pkgutil
from pathlib import Path

import pytest
import torch

from onemesh import torch_compat

FOLDER = Path(torch_compat.__file__).parent
# What the source calls these.
ALIASES = {
    "torch": "torch",
    "aten": "torch.ops.aten",
    "_C": "torch._C",
    "frames": "torch._C._dynamo.eval_frame",
}
ONLY_WITH_NCCL = "torch.distributed.ProcessGroupNCCL"

# Attributes of instances, whose class the source does not say.
ON_INSTANCES = {
    "torch.ops.aten.add.Tensor": "_schema _op _op_dk redispatch",
    "torch.Tensor": "_version _is_view _use_count _backward_hooks _make_wrapper_subclass",
    "torch.nn.Module": "_apply _load_from_state_dict",
    "torch.distributed.ProcessGroup": "_set_default_backend _register_backend _get_backend _device_types "
    "_start_coalescing _end_coalescing _allgather_base _reduce_scatter_base abort",
    "torch.distributed.Work": "_source_rank",
    "torch._C._distributed_c10d.Backend": "supports_coalescing supports_splitting eager_connect_single_device",
    "torch._C._distributed_c10d.Backend.Options": "_timeout",
    "torch._C._functorch": "is_legacy_batchedtensor",
    "torch._dynamo.config": "recompile_limit automatic_dynamic_shapes",
    "torch._functorch.config": "fake_tensor_prefer_device_type",
    "torch._inductor.config": "compile_threads emulate_precision_casts cpp.vec_isa_ok",
}

# What is replaced, and the first parameters that its replacement takes.
PATCHED = {
    "torch.autograd._make_grads": "outputs",
    "torch._ops.HigherOrderOperator.dispatch": "self dispatch_key",
    "torch._dynamo.convert_frame.CatchErrorsWrapper.__call__": "self frame",
    "torch.utils._device.DeviceContext.__torch_function__": "self func types args kwargs",
    "torch.nn.init.trunc_normal_": "tensor",
    "torch.autocast.__enter__": "self",
    "torch.autocast.__exit__": "self",
    "torch._dynamo.variables.builder.VariableBuilder._wrap": "self value",
    "torch._dynamo.variables.builder.VariableBuilder.wrap_symfloat": "self value",
    "torch._dynamo.variables.builder.infer_subclass_type": "value",
    "torch._dynamo.variables.TensorVariable.call_method": "self tx name args kwargs",
    "torch._dynamo.variables.TensorVariable.call_obj_hasattr": "self tx name",
    "torch._dynamo.variables.misc.LoggingLoggerVariable.call_method": "self tx name args kwargs",
    "torch._dynamo.side_effects.SideEffects.store_attr": "self item name",
}


def names_in(path):
    """What a file imports from torch, and each chain of attributes that starts at one of those."""
    nodes, known = list(ast.walk(ast.parse(path.read_text()))), dict(ALIASES)
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "torch":
            known |= {alias.asname or alias.name: f"{node.module}.{alias.name}" for alias in node.names}
    yield from known.values()
    for node in nodes:
        if isinstance(node, ast.Attribute):
            first, *rest = ast.unparse(node).split(".")
            if first in known and all(map(str.isidentifier, rest)):
                yield ".".join([known[first], *rest])


def exists(name):
    try:
        pkgutil.resolve_name(name)
    except (AttributeError, ImportError):
        return name.startswith(ONLY_WITH_NCCL) and not torch.distributed.is_nccl_available()
    return True


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.py")), ids=lambda path: path.name)
def test_the_names_that_a_file_spells_out_exist(path):
    missing = sorted({name for name in names_in(path) if not exists(name)})
    assert not missing, f"torch {torch.__version__} has no {', '.join(missing)}: see torch_compat/{path.name}"


def test_a_name_that_torch_has_dropped_would_be_found(tmp_path):
    (path := tmp_path / "old.py").write_text("from torch._dynamo import exc\nexc.gone(torch._C._gone())")
    assert {name for name in names_in(path) if not exists(name)} == {
        "torch._dynamo.exc.gone",
        "torch._C._gone",
    }


@pytest.mark.parametrize("owner", ON_INSTANCES)
def test_the_attributes_of_instances_exist(owner):
    missing = [f"{owner}.{name}" for name in ON_INSTANCES[owner].split() if not exists(f"{owner}.{name}")]
    assert not missing, f"torch {torch.__version__} has no {', '.join(missing)}"


@pytest.mark.parametrize("name", PATCHED)
def test_what_is_patched_takes_the_parameters_that_its_replacement_does(name):
    assert exists(name), f"torch {torch.__version__} has no {name} to patch"
    expected, found = PATCHED[name].split(), list(inspect.signature(pkgutil.resolve_name(name)).parameters)
    assert found[: len(expected)] == expected, f"{name} now takes {found}"
