"""What schemes need beyond real fields of one shape, and the derivatives of stencils."""

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad

import onemesh as om
from onemesh.science.expressions.program import BINARY, UNARY
from tests.compare import assert_same
from tests.stencils import diffuse, reference

S = om.Shard


def randn(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def with_gradients(result, inputs):
    return result, torch.autograd.grad((result * result.detach().flip(-1)).abs().sum(), inputs)


@pytest.mark.parametrize("dims", [(0, 2), (2, 3)])
def test_shots_share_coefficients_that_broadcast(make_mesh, dims):
    def scheme(u, rows, columns):
        return u[0, 0] + rows[1, 0] * u[1, -1] + columns[-1] * u[0, 1]

    def whole(u, rows, columns):
        return u[0, 0] + rows[1, 0] * u[1, -1] + columns[0, -1] * u[0, 1]

    u, rows, columns = plain = [randn(3, 2, 5, 7), randn(5, 1), randn(7)]
    coefficients = rows.expand(5, 7), columns.expand(5, 7)
    expected = torch.stack(
        [reference(whole, "reflect", x, *coefficients, steps=6)[0] for x in u.flatten(0, 1)]
    )
    ours = [om.distribute_tensor(u, make_mesh((2, 2)), list(map(S, dims))), rows, columns]
    found = om.stencil(scheme, boundary="reflect").iterate(*ours, steps=6)
    assert_same(with_gradients(found, ours), with_gradients(expected.view_as(u), plain))


def test_lines_and_volumes_may_have_leading_dimensions(mesh):
    u = om.distribute_tensor(plain := torch.randn(2, 3, 4, 5), mesh, [S(1)])
    assert_same(om.stencil(lambda u: u[..., 1], boundary="periodic")(u), plain.roll(-1, 3))
    assert_same(om.stencil(lambda u: u[1, 0, -1], boundary="periodic")(u), plain.roll((-1, 1), (1, 3)))


def test_complex_fields(mesh):
    def scheme(psi, potential, dt):
        here = psi[0] * torch.exp(-1j * dt * (potential[0] + abs(psi[0]) ** 2))
        near = (psi[1] - psi[-1].conj()) / (3 + psi[0] ** 2) + potential[1] * 2j - psi[1].real
        return torch.where(potential[0] > 0, here, here.sqrt()) + dt * near

    plain = [
        randn(8, dtype=torch.complex128),
        randn(8),
        (0.1 * randn(dtype=torch.complex128)).detach().requires_grad_(),
    ]
    ours, boundary = [om.distribute_tensor(plain[0], mesh, [S(0)]), *plain[1:]], {"psi": [(2, "replicate")]}
    found = om.stencil(scheme, boundary=boundary).iterate(*ours, steps=3)
    expected = reference(scheme, boundary, *plain, steps=3)[0]
    assert_same(with_gradients(found, ours), with_gradients(expected, plain))
    assert_same(om.stencil(lambda psi: psi[0].abs())(ours[0]), plain[0].abs())
    assert om.stencil(lambda psi: psi[1], boundary=3j)(ours[0])[-1].item() == 3j


def test_boundary_values_may_be_tensors_that_change_at_each_step(make_mesh):
    def scheme(u):
        return 0.5 * u[-2, 0] + 0.3 * u[1, 1] * u[0, -1]

    def padded_step(u, top, right):
        u = torch.cat([top.expand(2, -1), u, u.new_full((1, 6), 3.0)])
        u = torch.cat([u[:, :1], u, right.expand(8, 1)], 1)
        return 0.5 * u[:5, 1:-1] + 0.3 * u[3:, 2:] * u[2:-1, :-2]

    u, tops, rights = plain = [randn(5, 6), randn(9, 6), randn(9)]
    for top, right in zip(tops, rights):
        u = padded_step(u, top, right)
    stencil = om.stencil(scheme)
    ours = [om.distribute_tensor(plain[0], make_mesh((2, 2)), [S(0), S(1)]), tops, rights]
    with om.profile() as profile:
        found, _ = om.scan(
            lambda u, x: (om.stencil(scheme, boundary=[(x[0], 3), ("replicate", x[1])])(u), None),
            ours[0],
            ours[1:],
        )
    assert_same(with_gradients(found, ours), with_gradients(u, plain))
    assert not profile.not_captured
    stencil.boundary = [(tops[0], 3), ("replicate", rights[0])]
    assert_same(stencil(ours[0]), padded_step(plain[0], tops[0], rights[0]))
    with pytest.raises(AttributeError, match="only its boundary"):
        stencil.halo_depth = 2


def test_each_function_has_torchs_derivatives():
    others = ("abs", "sigmoid", "neg")

    def scheme(u, v):
        a, b = u[0], v[0]
        unary = [getattr(torch, name)(a + (name == "acosh")) for name in (*UNARY, *others)]
        binary = [getattr(torch, name)(a, b) for name in (*BINARY, "minimum", "maximum", "div", "sub")]
        return sum(
            weight * x for weight, x in enumerate([*unary, *binary, F.softplus(b), b.clamp(0, 0.5)], 1)
        )

    u = torch.tensor([0.2, 0.5, 0.7, 0.9], dtype=torch.float64, requires_grad=True)
    v = torch.tensor([-0.3, 0.5, 0.0, 2.0], dtype=torch.float64)
    inputs = [u, v.masked_fill(v == 0, 0.25).requires_grad_()]
    assert_same(
        with_gradients(om.stencil(scheme)(*inputs), inputs),
        with_gradients(reference(scheme, 0, *inputs)[0], inputs),
    )


def test_transforms_and_second_derivatives(mesh):
    def scheme(u, gain):
        return torch.sin(diffuse(u, gain)) * u[1, 1]

    def results(function, u, gain):
        total = lambda u, gain: function(u, gain).sum()  # noqa: E731
        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(function(forward_ad.make_dual(u, 2 * u), gain)).tangent
        (first,) = torch.autograd.grad(
            total(leaf := u.clone().requires_grad_(), gain), leaf, create_graph=True
        )
        return (
            tangent,
            torch.func.jvp(function, (u, gain), (u, gain)),
            torch.func.grad(total, (0, 1))(u, gain),
            torch.vmap(function, (0, None))(torch.stack([u, -u]), gain),
            torch.autograd.grad(first.square().sum(), leaf),
        )

    u, gain, boundary = (
        torch.randn(4, 5, dtype=torch.float64),
        torch.tensor(0.3).double(),
        [(2, "reflect"), "periodic"],
    )
    stencil = om.stencil(scheme, boundary=boundary)
    ours = om.distribute_tensor(u, mesh, [S(0)]), om.distribute_tensor(gain, mesh)
    expected = results(lambda *args: reference(scheme, boundary, *args, steps=2)[0], u, gain)
    assert_same(results(lambda *args: stencil.iterate(*args, steps=2), *ours), expected)


def test_a_time_is_not_fed_into_a_coefficient():
    forced = om.stencil(lambda u, t, source: (u[0] + source[0] * t, t + 1))
    with pytest.raises(ValueError, match="would become the field source"):
        forced.iterate(torch.zeros(4), torch.tensor(1.0), torch.ones(4), steps=3)


def test_compile_puts_stencils_and_point_updates_into_one_graph(mesh):
    weights = [0.5, 0.25]

    def scheme(u, gain):
        return weights[0] * u[1, 0] + (gain if gain > 0.15 else weights[1]) * u[0, -1] ** 2

    def step(advance, u, gain):
        new = advance(u, gain)
        new[2, 3] += 1
        return advance(new, gain)[:, 1].sum()

    stencil, compiled, plain = om.stencil(scheme, boundary="replicate"), om.compile(step), randn(7, 5)
    u = om.distribute_tensor(plain, mesh, [S(0)])
    for gain, weights[0] in [(0.1, 0.5), (0.1, 0.5), (0.2, 0.5), (0.15, 0.5), (0.12, 0.5), (0.12, 0.75)]:
        with om.profile() as profile:
            found = compiled(stencil, u, gain)
            gradient = torch.autograd.grad(found, u)
        expected = step(lambda *args: reference(scheme, "replicate", *args)[0], plain, gain)
        assert_same((found, gradient), (expected, torch.autograd.grad(expected, plain)))
        assert (profile.not_captured, profile.graphs) == ([], {"forward": 1, "backward": 1})
