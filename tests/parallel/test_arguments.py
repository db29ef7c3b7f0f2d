"""What a model is called with stays the caller's, and the batch is split however it arrives."""

import collections
import copy
import dataclasses
import gc
import sys
import types
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import onemesh as om
from tests.compare import assert_same
from tests.parallel.models import assert_same_gradients, mesh_of

KINDS = ["dp=3", "fsdp=2", "cp=2", "tp=2", "pp=2"]


class Layer(nn.Linear):
    def __init__(self, body):
        super().__init__(4, 4)
        self.body = body

    def forward(self, *args, **kwargs):
        return self.body(super().forward, *args, **kwargs)


class Two(nn.Module):
    """Two layers that run `body(linear, x, ...)`, one on each stage of a pipeline."""

    def __init__(self, body):
        super().__init__()
        self.layers = nn.ModuleList([Layer(body), Layer(body)])

    def forward(self, x, *args, **kwargs):
        for layer in self.layers:
            x = layer(x, *args, **kwargs)
        return x


def both(model, mesh):
    return om.parallelize(copy.deepcopy(model), mesh), model


def compare(body, script, mesh, compiled=False):
    """`script(model)` gives what the caller can see."""
    results = []
    for model in (models := both(Two(body), mesh)):
        torch.manual_seed(1)
        results.append(script(om.compile(model) if compiled and not results else model))
    assert_same(*results)
    if models[1].layers[0].weight.grad is not None:
        assert_same_gradients(*models)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("kinds", ["dp=3", "pp=2"])
def test_what_forward_puts_in_a_container_reaches_the_caller(kinds, compiled, make_mesh):
    def body(linear, x, log, state):
        log.append(y := linear(x) + state["bias"])
        state["last"] = y
        state["inner"]["calls"] += 1
        return y

    def script(model):
        bias = torch.randn(5, 4)
        log, state = [], {"bias": bias, "inner": {"calls": 0}}
        model(torch.randn(5, 4), log, state=state).sum().backward()
        assert state["bias"] is bias and state["last"] is log[1]
        return log, state

    compare(body, script, mesh_of(make_mesh, kinds), compiled)


def counting(linear, x, state):
    state[:, :2] += 1
    return linear(x) + state.mean()


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("kinds", KINDS)
def test_a_write_to_an_argument_reaches_the_caller(kinds, mode, make_mesh):
    mesh = mesh_of(make_mesh, kinds)

    def script(model):
        with mode():
            plain, whole = torch.zeros(2, 5, 4), torch.zeros(2, 5, 4)
            if isinstance(model.layers[0].weight, om.Tensor):
                whole = om.distribute_tensor(whole, model.layers[0].weight.device_mesh)
            x = torch.randn(5, 4)
            return [model(x, state[1]) for state in (plain, whole, plain)], plain, whole

    compare(counting, script, mesh)


def test_a_write_to_an_argument_reaches_the_caller_of_a_compiled_model(make_mesh):
    def script(model):
        state = torch.zeros(5, 4)
        return [model(torch.ones(5, 4), state) for _ in range(3)], state

    compare(counting, script, make_mesh((2,), ["dp"]), compiled=True)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("kinds", ["dp=3", "pp=2"])
def test_a_write_to_an_argument_has_its_gradient(kinds, compiled, make_mesh):
    def body(linear, x, total):
        total += (y := linear(x))
        return y

    def script(model):
        start = torch.randn(5, 4, requires_grad=True)
        y = model(torch.randn(5, 4), total := start * 2)
        (total.square().sum() + y.sum()).backward()
        return total, start.grad

    compare(body, script, mesh_of(make_mesh, kinds), compiled)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_arguments_that_share_memory_see_each_others_writes(mode, make_mesh):
    def body(linear, x, whole, part):
        column = part[:, :1]
        whole += 1
        return linear(x) + column

    def script(model):
        with mode():
            whole = torch.zeros(5, 4)
            return model(torch.ones(5, 4), whole, whole[:, 1:3]), whole

    compare(body, script, make_mesh((2,), ["dp"]))


def test_an_argument_that_the_model_keeps_stays_the_callers_tensor(make_mesh):
    class Keeping(nn.Linear):
        kept = None

        def forward(self, x):
            if self.kept is None:
                self.kept = x[:, :1]
            self.kept *= 2
            return super().forward(x) + self.kept

    results = []
    for model in both(Keeping(4, 4).requires_grad_(False), make_mesh((2,), ["dp"])):
        first = torch.ones(5, 4)
        model(first)
        first += 1
        results.append((model(torch.ones(5, 4)), first))
    assert_same(*results)


def test_an_input_buffer_may_be_refilled_before_backward(make_mesh):
    ours, theirs = both(nn.Linear(4, 4), make_mesh((2,), ["dp"]))
    batches, buffer = torch.randn(2, 5, 4), torch.empty(5, 4)
    sum(ours(buffer.copy_(batch)).square().sum() for batch in batches).backward()
    sum(theirs(batch).square().sum() for batch in batches).backward()
    assert_same_gradients(ours, theirs)


@pytest.mark.parametrize("kinds", ["dp=3", "pp=2"])
def test_forward_may_reshape_an_argument_or_ask_for_its_gradient(kinds, make_mesh):
    def body(linear, x, points):
        points.requires_grad = True
        if x.ndim == 2:
            x.unsqueeze_(1)
        return linear(x) * points.sin().sum(1)[:, None, None]

    def script(model):
        x, points = torch.randn(5, 4), torch.randn(5, 2)
        (slope,) = torch.autograd.grad(model(x, points).sum(), points, create_graph=True)
        slope.square().sum().backward()
        return x, slope, points.grad

    compare(body, script, mesh_of(make_mesh, kinds))


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_the_callers_container_is_as_it_was_after_an_error(error, make_mesh):
    def body(linear, x, batch):
        if batch:
            raise error
        return linear(x)

    model, x = om.parallelize(Two(body), make_mesh((2,), ["dp"])), torch.ones(4, 4)
    with pytest.raises(error):
        model(x, batch := {"x": x})
    assert model(x, {}).local_shapes == [(2, 4)] * 2
    assert batch["x"] is x


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    x: torch.Tensor


class Anything:
    def __init__(self, x):
        self.x, self.itself = x, self


CONTAINERS = {
    "namedtuple": (collections.namedtuple("Named", "x"), lambda batch: batch.x),
    "ordered": (lambda x: collections.OrderedDict(x=x), lambda batch: batch["x"]),
    "user dict": (lambda x: collections.UserDict(x=x), lambda batch: batch["x"]),
    "frozen": (Frozen, lambda batch: batch.x),
    "namespace": (lambda x: types.SimpleNamespace(rows=[(1, x)]), lambda batch: batch.rows[0][1]),
    "deque": (lambda x: collections.deque([x]), lambda batch: batch[0]),
    "any object": (Anything, lambda batch: batch.itself.x),
}


@pytest.mark.parametrize("name", CONTAINERS)
def test_the_batch_is_split_in_any_container(name, make_mesh):
    (make, take), x = CONTAINERS[name], torch.randn(5, 4)
    batch = make(x)

    def body(linear, given):
        assert type(given) is type(batch) and (given is batch or isinstance(batch, tuple))
        assert take(given).local_shapes == [(3, 4), (2, 4)]
        return linear(take(given))

    model = Layer(body)
    expected = F.linear(x, model.weight, model.bias)
    assert_same(om.parallelize(model, make_mesh((2,), ["dp"]))(batch), expected)
    assert take(batch) is x


class Methods(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.weight = nn.Embedding(9, 4), nn.Parameter(torch.randn(4, 4))
        self.blocks = nn.Sequential(*(nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 4)) for _ in range(2)))

    def by_a_module(self, x):
        return self.table(x.argmax(1))

    def by_part_of_a_layer(self, x):
        return self.blocks[1][1](self.blocks[1][0](x))

    def by_a_parameter(self, x):
        return (x * self.weight[0]) @ self.weight.t()

    def forward(self, rows):
        return self.blocks(torch.arange(4.0 * rows).view(rows, 4).sin())


@pytest.mark.parametrize("kinds", ["dp=2", "fsdp=2"])
@pytest.mark.parametrize(
    "method", ["by_a_module", "by_part_of_a_layer", "by_a_parameter", "forward", "__call__"]
)
def test_the_batch_is_split_through_any_method(method, kinds, make_mesh):
    models = both(Methods(), mesh_of(make_mesh, kinds))
    argument = torch.randn(5, 4) if method.startswith("by") else 5
    with om.strict():
        results = [getattr(model, method)(argument) for model in models]
        for result in results:
            result.square().sum().backward()
    assert results[0].local_shapes == [(3, 4), (2, 4)]
    assert_same(*results)
    assert_same_gradients(*models)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_function_draws_the_same_numbers_from_a_container(reentrant, make_mesh):
    def body(linear, batch, scale):
        return checkpoint(lambda s: linear(F.dropout(batch["x"])) * s, scale, use_reentrant=reentrant)

    model = om.parallelize(Layer(body), make_mesh((2,), ["dp"]))
    nn.init.zeros_(model.bias)
    batch = {"x": (x := torch.randn(6, 4))}
    loss = model(batch, torch.ones((), requires_grad=True)).square().sum()
    loss.backward()
    # The loss is homogeneous of degree 2 in the weight, whatever the mask is.
    assert_same((model.weight * model.weight.grad).sum(), 2 * loss.to_torch())
    assert batch["x"] is x


@pytest.mark.parametrize("kinds", ["dp=2", "fsdp=3", "cp=2"])
def test_function_transforms(kinds, make_mesh):
    def script(model):
        x, parameters = torch.randn(6, 4), dict(model.named_parameters())

        def loss(parameters, row):
            return torch.func.functional_call(model, parameters, (row[None],)).square().sum()

        with torch.autograd.forward_ad.dual_level():
            dual = torch.autograd.forward_ad.unpack_dual(model(torch.autograd.forward_ad.make_dual(x, x)))
        return [
            torch.func.jvp(model, (x,), (x,)),
            torch.func.jacrev(model)(x[:2]),
            torch.func.vmap(model)(x.view(2, 3, 4)),
            torch.func.vmap(torch.func.grad(loss), (None, 0))(parameters, x),
            tuple(dual),
        ]

    compare(lambda linear, x: linear(x).tanh(), script, mesh_of(make_mesh, kinds))


@pytest.mark.parametrize("kinds", ["fsdp=2", "pp=2,dp=2"])
def test_threads_share_a_model_and_a_batch(kinds, make_mesh):
    ours, theirs = both(Two(lambda linear, x, more: linear(x + more["x"])), mesh_of(make_mesh, kinds))
    shared = {"x": (same := torch.randn(3, 4))}

    def serve(number):
        x, results = torch.full((3, 4), number / 9), []
        for model, more in ((ours, shared), (theirs, {"x": same})):
            loss = model(x, more).square().sum()
            results.append(torch.autograd.grad(loss, list(model.parameters())) if number % 2 else loss)
        assert_same(*results, rtol=1e-4, atol=1e-4)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    try:
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(serve, range(60)))
    finally:
        sys.setswitchinterval(interval)
    assert shared["x"] is same


def test_a_large_tensor_that_is_uploaded_at_every_step_is_named_once(make_mesh):
    model, x = om.parallelize(nn.Linear(4, 257), make_mesh((2,), ["dp"])), torch.ones(1025, 4)
    with om.strict():
        for _ in range(4):
            model(x) - torch.ones(1025, 257)  # a new target at each step has to be uploaded
    table = torch.ones(1025, 257)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(5):
            model(x) - table
            line = sys._getframe().f_lineno - 1
    assert [(w.category, w.lineno) for w in caught] == [(om.FallbackWarning, line)]
    assert "(1025, 257)" in str(caught[0].message) and "distribute_tensor" in str(caught[0].message)
    with om.strict(), pytest.raises(om.FallbackError, match="uploaded at every step"):
        model(x) - table


def test_work_that_every_worker_repeats_is_named(make_mesh):
    columns = nn.Linear(256, 256)
    columns.forward = lambda rows: columns.weight @ torch.ones(256, rows)
    om.parallelize(columns, make_mesh((2,), ["dp"]))
    convolution = om.parallelize(nn.Conv2d(400, 400, 3), make_mesh((2,), ["tp"]))
    with om.strict():
        columns(8)
        with pytest.raises(om.FallbackError, match=r"mm.* at .*test_arguments.py.* repeated on every worker"):
            columns(256)
        with pytest.raises(om.FallbackError, match=r"tp splits only 0%.*Use dp or fsdp"):
            convolution(torch.ones(1, 400, 3, 3))


@pytest.mark.parametrize("kinds", ["dp=2", "pp=2"])
def test_an_argument_has_the_callers_attributes_and_hooks(kinds, make_mesh):
    def body(linear, x, scaled):
        x += 1
        x.register_hook(lambda gradient: gradient.clamp(-1, 1))
        x.calls = getattr(x, "calls", 0) + 1
        scaled.register_hook(lambda gradient: gradient * 2)
        return linear(x + scaled * getattr(scaled, "scale", 1))

    def script(model):
        start, scaled = torch.randn(2, 5, 4).unbind()
        scaled.requires_grad_().scale = 3
        y = model(x := start.requires_grad_() * 2, scaled)
        (y.square().sum() + x.sum() + scaled.sum()).backward()
        return y, x.calls, start.grad, scaled.grad

    compare(body, script, mesh_of(make_mesh, kinds))


def test_a_compiled_layer_sees_an_arguments_attributes(make_mesh):
    ours, theirs = both(Two(lambda linear, x: linear(x) * getattr(x, "scale", 1)), make_mesh((2,), ["dp"]))
    ours.layers[0], x = om.compile(ours.layers[0]), torch.randn(5, 4)
    x.scale = 3
    assert_same(ours(x), theirs(x))


def test_an_argument_has_the_callers_class(make_mesh):
    class Image(torch.Tensor):
        def brighter(self):
            return self * 2

    def script(model):
        return model(torch.ones(5, 4), torch.randn(5, 4).as_subclass(Image)).tolist()

    def body(linear, x, image):
        return (image.brighter() if isinstance(image, Image) else image) + x

    compare(body, script, make_mesh((2,), ["dp"]))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_one_op_writes_several_arguments(mode, make_mesh):
    def body(linear, x, first, second):
        torch._foreach_add_([first, second], 1)
        return linear(x) + first * second

    def script(model):
        with mode():
            return model(torch.ones(5, 4), *(pair := torch.zeros(2, 5, 4))), pair

    compare(body, script, make_mesh((2,), ["dp"]))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_kept_argument_follows_writes_that_leave_no_trace(mode, make_mesh):
    def script(model):
        kept = {}
        with mode():
            model(torch.ones(5, 4), mask := torch.ones(5, 4), kept)
            mask.numpy()[:] = 2
            return model(torch.ones(5, 4), None, kept)

    compare(lambda linear, x, mask, kept: x + kept.setdefault(0, mask), script, make_mesh((2,), ["dp"]))


@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_batch_that_holds_its_result_is_freed_at_once(checkpointed, make_mesh):
    def body(linear, batch):
        return checkpoint(linear, batch["x"], use_reentrant=False) if checkpointed else linear(batch["x"])

    def step():
        batch = {"x": torch.randn(5, 4)}
        batch["y"] = model(batch)
        if checkpointed:
            batch["y"].sum().backward()
        return list(map(weakref.ref, batch.values()))

    model = om.parallelize(Layer(body), make_mesh((2,), ["dp"]))
    step()  # The first imports modules, whose frames may hold a tensor.
    gc.disable()
    try:
        assert [reference() for reference in step()] == [None, None]
    finally:
        gc.enable()
