import warnings

import pytest
import torch

import onemesh as om
from onemesh import FallbackError, FallbackWarning
from tests.compare import assert_same, check_everywhere, placements_of


def split(x, mesh, dim=0):
    return om.distribute_tensor(x, mesh, [om.Shard(dim)])


@pytest.fixture
def library(request, device_type):
    """A namespace that no other test has used."""
    return torch.library.Library(f"{request.node.originalname}_{device_type}", "FRAGMENT")


def defined(library, schema, function, key="CompositeExplicitAutograd"):
    name = library.define(schema)
    library.impl(name, function, key)
    return getattr(getattr(torch.ops, library.ns), name)


def test_a_custom_op_with_a_rule_runs_on_pieces_with_its_gradient(library, mesh):
    @torch.library.custom_op(f"{library.ns}::project", mutates_args=())
    def project(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
        return x.sin() @ w

    project.register_autograd(
        lambda ctx, g: (
            g @ ctx.saved_tensors[1].T * ctx.saved_tensors[0].cos(),
            ctx.saved_tensors[0].sin().T @ g,
        ),
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    )
    om.register_rule(project, "ik,kj->ij")
    check_everywhere(project, [torch.randn(2, 4), torch.randn(4, 5)], mesh)


def test_an_op_from_define_and_impl_keeps_what_its_closure_holds(library, mesh):
    def kernel(shift):
        return lambda x, scale=1.0: (x * scale + shift).softmax(-1).cumsum(-1)

    kernels = [kernel(torch.pi), kernel(0.0)]
    op = defined(library, "f(Tensor x, float scale=1.0) -> Tensor", kernels[0])
    om.register_rule(op, "...j->...j", whole="j")
    x = torch.randn(2, 4, 5)
    for placements in placements_of(x, mesh, partial=True):
        with om.strict():
            assert_same(op(om.distribute_tensor(x, mesh, placements), 2.0), op(x, 2.0))


def test_a_rule_for_an_op_that_writes(library, mesh):
    op = defined(library, "bump_(Tensor(a!) x, Tensor by) -> ()", lambda x, by: (x.add_(by), None)[1])
    om.register_rule(op, "ij,j->")
    x = split(torch.zeros(4, 2), mesh)
    with om.strict():
        op(x, torch.tensor([1.0, 2]))
    assert x.tolist() == [[1, 2]] * 4


def test_a_rule_takes_effect_after_the_op_has_fallen_back(library, mesh):
    op = defined(library, "double(Tensor x) -> Tensor", lambda x: x * 2)
    x = split(torch.arange(5.0), mesh)
    with pytest.warns(FallbackWarning):
        assert op(x).tolist() == [0, 2, 4, 6, 8]
    om.register_rule(op, "i->i")
    with om.profile() as profile:
        assert op(x).tolist() == [0, 2, 4, 6, 8]
    assert (profile.fallbacks, profile.bytes_moved) == ([], 0)


def test_a_fallback_warns_once_with_the_op_the_line_and_the_bytes(library, mesh):
    op = defined(library, "reverse(Tensor x) -> Tensor", lambda x: x.flip(0))
    x = split(torch.arange(6.0), mesh)
    with warnings.catch_warnings(record=True) as caught, om.profile() as profile:
        warnings.simplefilter("always")
        results = [op(x), op(x), op(x[1:])]
    [warning] = [w for w in caught if w.category is FallbackWarning]
    with open(__file__) as file:
        assert "results = [op(x)" in file.readlines()[warning.lineno - 1]
    assert f"{op.default} at {__file__}:{warning.lineno}" in str(warning.message)
    assert "48 bytes" in str(warning.message)  # each of 3 workers lacks 4 of the 6 floats
    assert profile.fallbacks == [str(op.default)]
    assert results[2].tolist() == [5, 4, 3, 2, 1]


def test_strict_mode_refuses_a_fallback_and_nothing_else(library, mesh):
    op = defined(library, "reverse(Tensor x) -> Tensor", lambda x: x.flip(0))
    x = split(torch.arange(6.0), mesh)
    with om.strict():
        assert op(x.redistribute()).tolist() == [5, 4, 3, 2, 1, 0]
        for _ in range(2):
            with pytest.raises(FallbackError, match=r"reverse.*48 bytes"):
                op(x)
        with om.strict(False), pytest.warns(FallbackWarning):
            assert op(x).tolist() == [5, 4, 3, 2, 1, 0]


def test_a_rule_that_has_to_gather_everything_counts_as_a_fallback(mesh):
    matrices = torch.eye(4).repeat(2, 1, 1)
    with om.strict():
        assert torch.linalg.inv(split(matrices, mesh, 2)).placements == (om.Shard(0),)
        with pytest.raises(FallbackError, match="linalg_inv"):
            torch.linalg.inv(split(matrices[0], mesh))


def test_a_kernel_that_cannot_be_sent_runs_here_and_takes_no_rule(library, mesh):
    class Scaler:
        def scale(self, x):
            return x * 3

    op = defined(library, "scale(Tensor x) -> Tensor", Scaler().scale)
    with pytest.warns(FallbackWarning):
        assert op(split(torch.arange(2.0), mesh)).tolist() == [0, 3]
    with pytest.raises(ValueError, match="plain Python function"):
        om.register_rule(op, "i->i")


def test_bad_rules_are_refused(library, mesh):
    op = defined(library, "total(Tensor x) -> Tensor", lambda x: x.sum(0))
    with pytest.raises(TypeError, match="takes an op"):
        om.register_rule(torch.sin, "i->i")
    for equation in ("ij", "ii->i", "i1->i"):
        with pytest.raises(ValueError, match="is no rule"):
            om.register_rule(op, equation)
    x = split(torch.ones(4, 5), mesh)
    for equation, message in [
        ("ij,j->j", "with 1 tensors"),
        ("i->i", "1 dimensions"),
        ("ij->ij", "rule has 2"),
    ]:
        om.register_rule(op, equation)
        with pytest.raises((ValueError, RuntimeError), match=message):
            op(x)
