"""Stretches on real workers. Inductor itself runs once: it takes seconds, so other tests only trace."""

import contextlib
import json
import shutil

import pytest
import torch
import torch.nn.functional as F

import onemesh as om
from onemesh.runtime.controller import link
from onemesh.tensors import spmd
from tests.compare import assert_same
from tests.compiled import assert_whole, check, split


def _patch(comm, changes):
    from unittest import mock

    from onemesh.compiler.worker import running

    running.patches = [mock.patch(name, value) for name, value in changes.items()]
    for patch in running.patches:
        patch.start()


def _unpatch(comm):
    from onemesh.compiler.worker import running

    for patch in running.patches:
        patch.stop()


@contextlib.contextmanager
def patched_workers(mesh, changes):
    spmd.collect(_patch, mesh, changes).result()
    try:
        yield
    finally:
        spmd.collect(_unpatch, mesh).result()


def traced_only(function, examples):
    from torch.fx.experimental.proxy_tensor import make_fx

    fresh = [torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device=t.device) for t in examples]
    return make_fx(function, tracing_mode="fake")(*fresh)


def as_on_a_gpu(instructions, kept, wide, runs_per_call):
    from onemesh.compiler.worker.stretches import fused

    return fused(instructions, kept, True, runs_per_call)


EVERYTHING_FUSED = {
    "onemesh.torch_compat.capture.inductor": traced_only,
    "onemesh.compiler.worker.stretches._LEAST_STEPS": 2,
    "onemesh.compiler.worker.fusion.require_compiler": lambda device: None,
}


def fused_ops(profile, folder):
    """By worker, the ops in the longest stretch that ran as one kernel."""
    profile.export_chrome_trace(folder / "trace.json")
    longest = {}
    for event in json.loads((folder / "trace.json").read_text())["traceEvents"]:
        if event["name"].endswith(" fused ops"):
            longest[event["pid"]] = max(longest.get(event["pid"], 0), int(event["name"].split()[0]))
    return longest


def chain(x, y, scale=0.5):
    for _ in range(12):
        x = (x * scale + y).tanh()
    return x


@pytest.mark.skipif(not shutil.which("g++"), reason="no C++ compiler")
def test_inductor_fuses_a_chain_that_writes_and_gives_equal_results(make_mesh, tmp_path):
    def function(x, y):
        z = chain(x, y)
        y.add_(z)
        return z + 1, z + 1, (z * 2).t()

    mesh, compiled = make_mesh((1,)), om.compile(function)

    def make():
        return split(torch.randn(5, 3), mesh), split(torch.randn(5, 3), mesh)

    assert fused_ops(check(function, make, compiled), tmp_path)[0] >= 40
    for _ in range(4):
        first, second, _ = compiled(*make())
        expected = second.to_torch()
        first.zero_()
        assert_same(second, expected)


def test_without_a_compiler_stretches_run_op_by_op_and_the_user_is_told_once(tmp_path, monkeypatch):
    mesh = om.init_device_mesh("cpu", (2,))
    monkeypatch.setattr(link, "_told", {})
    with (
        patched_workers(mesh, {"os.environ": {"CXX": "no-such-compiler"}}),
        pytest.warns(RuntimeWarning) as told,
    ):
        for rows in (6, 7):
            profile = check(chain, lambda rows=rows: [split(torch.randn(rows), mesh) for _ in range(2)])
    assert ["no-such-compiler" in str(warning.message) for warning in told] == [True]
    assert "install g++" in str(told[0].message)
    assert fused_ops(profile, tmp_path) == {}
    assert_whole(profile, backward=0)


def test_a_block_in_the_long_stretches_of_a_gpu(make_mesh, tmp_path):
    def block(x, w, target):
        q, k, v = (F.layer_norm(x, (6,)) @ w).view(3, 4, 3, 2, 3).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).reshape(3, 4, 6)
        h = F.gelu(x + F.dropout(mixed, 0.2))
        h[:, 0] = 0.5
        return F.cross_entropy(h.flatten(0, 1), target), h

    mesh = make_mesh((2,))

    def make():
        x, w = torch.randn(3, 4, 6, requires_grad=True), torch.randn(6, 18, requires_grad=True)
        return split(x, mesh), om.distribute_tensor(w, mesh), torch.randint(6, (12,))

    with patched_workers(mesh, {**EVERYTHING_FUSED, "onemesh.compiler.worker.running.fused": as_on_a_gpu}):
        profile = check(block, make)
    assert_whole(profile)
    assert min(fused_ops(profile, tmp_path).values()) >= 15


def test_a_stretch_fails_only_what_depends_on_its_failed_input(make_mesh):
    mesh = make_mesh((2,))
    compiled, good = om.compile(lambda x, y: (x.sin().cos(), y.exp().neg())), om.zeros(2, 2, device_mesh=mesh)
    bad = F.embedding(torch.tensor([0, 5]), good)
    with patched_workers(mesh, EVERYTHING_FUSED):
        for x in (good + 0, bad):
            first, second = compiled(x, good)
            assert second.tolist() == [[-1, -1]] * 2
    with pytest.raises(om.WorkerError, match="embedding"):
        first.tolist()


@pytest.mark.filterwarnings("ignore:Workers cannot fuse")
def test_a_kernel_that_fails_gives_way_to_its_steps(make_mesh):
    mesh = make_mesh((2,))
    broken = {
        **EVERYTHING_FUSED,
        "onemesh.torch_compat.capture.inductor": lambda function, examples: lambda *inputs: 1 / 0,
    }
    with patched_workers(mesh, broken):
        check(lambda x: x.sin().cos() * 3, lambda: [split(torch.randn(11), mesh)])


def test_a_small_graph_that_runs_often_is_fused_with_its_products(tmp_path):
    def layers(x, w):
        for _ in range(4):
            x = F.silu(x @ w.t()).view(-1, 3).view(5, 6)
        return x[:, 1:]

    # On a GPU, products are fused from the start.
    mesh, compiled = om.init_device_mesh("cpu", (2,)), om.compile(layers)

    def make():
        x, w = torch.randn(5, 6, requires_grad=True), torch.randn(6, 6, requires_grad=True)
        return split(x, mesh), om.distribute_tensor(w, mesh)

    patches = {**EVERYTHING_FUSED, "onemesh.compiler.worker.running._RUNS_BEFORE_WIDENING": 2}
    with patched_workers(mesh, patches):
        longest = [fused_ops(check(layers, make, compiled), tmp_path).get(0, 0) for _ in range(3)]
    assert longest[0] == longest[1] < 8 and longest[2] > 20


@pytest.mark.parametrize("padding", [None, 2])
def test_the_gradients_of_a_tied_embedding_are_added_in_place(padding):
    def tied(table, ids):
        return F.linear(F.embedding(ids, table, padding).tanh(), table).logsumexp(-1)

    mesh = om.init_device_mesh("cpu", (2,))  # On a GPU the op stays, with the check of its indices.

    def make():
        ids = torch.tensor([[2, 1, 1], [0, 2, 1], [9, 9, 4]])
        return om.distribute_tensor(torch.randn(4000, 16, requires_grad=True), mesh), split(ids, mesh)

    events = check(tied, make)._events[0]
    names = [event.name for event in events if event.kind == "compute"]
    after = names[names.index("aten.embedding_dense_backward.default") :]
    assert "aten.add.Tensor" not in after
