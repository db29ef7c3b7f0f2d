import math

import pytest
import torch
import torch.nn.functional as F
from scipy import stats
from torch.nn import init

import onemesh as om
from tests.compare import placements_of

ROWS, COLUMNS = 100, 50
GAIN = math.sqrt(2)


def uniform(bound):
    return stats.uniform(-bound, 2 * bound)


def like(factory, *args):
    return lambda x: factory(*args, x.shape, device_mesh=x.device_mesh, placements=x.placements)


# What fills or replaces a tensor of ones, and the distribution of its values.
CONTINUOUS = {
    "randn": (like(om.randn), stats.norm()),
    "rand": (like(om.rand), stats.uniform()),
    "randn_like": (torch.randn_like, stats.norm()),
    "normal": (lambda x: torch.normal(x, x * 2), stats.norm(1, 2)),
    "uniform_": (lambda x: init.uniform_(x, -1, 3), stats.uniform(-1, 4)),
    "normal_": (lambda x: init.normal_(x, 1, 2), stats.norm(1, 2)),
    "trunc_normal_": (lambda x: init.trunc_normal_(x, 0, 1, -1, 2), stats.truncnorm(-1, 2)),
    "xavier_uniform_": (init.xavier_uniform_, uniform(math.sqrt(6 / (ROWS + COLUMNS)))),
    "xavier_normal_": (init.xavier_normal_, stats.norm(0, math.sqrt(2 / (ROWS + COLUMNS)))),
    "kaiming_uniform_": (init.kaiming_uniform_, uniform(GAIN * math.sqrt(3 / COLUMNS))),
    "kaiming_normal_": (init.kaiming_normal_, stats.norm(0, GAIN / math.sqrt(COLUMNS))),
    # An entry of a random unit vector.
    "orthogonal_": (init.orthogonal_, stats.beta((ROWS - 1) / 2, (ROWS - 1) / 2, -1, 2)),
    "exponential_": (lambda x: x.exponential_(2), stats.expon(0, 0.5)),
    "cauchy_": (lambda x: x.cauchy_(1, 2), stats.cauchy(1, 2)),
    "log_normal_": (lambda x: x.log_normal_(0, 0.5), stats.lognorm(0.5)),
    "rrelu": (lambda x: F.rrelu(-x, 0.25, 0.75, training=True), stats.uniform(-0.75, 0.5)),
}


def categories(x):
    return (x[:, :4] * torch.tensor([1.0, 0, 3, 4])).repeat(10, 1)


# The chance of each value.
DISCRETE = {
    "randint": (like(om.randint, -1, 2), {-1: 1 / 3, 0: 1 / 3, 1: 1 / 3}),
    "dropout": (lambda x: F.dropout(x, 0.75), {0: 0.75, 4: 0.25}),
    "dropout_in_place": (lambda x: F.dropout(x, 0.5, inplace=True), {0: 0.5, 2: 0.5}),
    "bernoulli": (lambda x: torch.bernoulli(x / 4), {0: 0.75, 1: 0.25}),
    "sparse_": (lambda x: init.sparse_(x, 0.2).sign(), {-1: 0.4, 0: 0.2, 1: 0.4}),
    "multinomial": (lambda x: categories(x).multinomial(1), {0: 1 / 8, 2: 3 / 8, 3: 1 / 2}),
    "multinomial_replacing": (lambda x: categories(x).multinomial(5, True), {0: 1 / 8, 2: 3 / 8, 3: 1 / 2}),
    # The category that two draws leave over.
    "multinomial_distinct": (
        lambda x: 5 - categories(x).multinomial(2).sum(1),
        {
            0: 3 / 8 * 4 / 5 + 1 / 2 * 3 / 4,
            2: 1 / 8 * 4 / 7 + 1 / 2 * 1 / 4,
            3: 1 / 8 * 3 / 7 + 3 / 8 * 1 / 5,
        },
    ),
}


def drawn(function, mesh, placements, shape):
    torch.manual_seed(1)
    with om.strict(function is not init.orthogonal_):
        return function(om.ones(shape, device_mesh=mesh, placements=placements)).to_torch()


@pytest.mark.filterwarnings("ignore::onemesh.errors.FallbackWarning")
@pytest.mark.parametrize("name", [*CONTINUOUS, *DISCRETE])
def test_values_do_not_depend_on_mesh_or_layout(name, make_mesh):
    function, shape = {**CONTINUOUS, **DISCRETE}[name][0], (2, 7)
    expected, line = drawn(function, make_mesh((1,)), None, shape), make_mesh((3,))
    layouts = [(line, placements) for placements in placements_of(expected.new_empty(shape), line)]
    layouts += [(make_mesh((2, 2)), [om.Shard(1), om.Shard(dim)]) for dim in (0, 1)]
    for mesh, placements in layouts:
        torch.testing.assert_close(drawn(function, mesh, placements, shape), expected, rtol=1e-6, atol=1e-7)


@pytest.mark.filterwarnings("ignore::onemesh.errors.FallbackWarning")
@pytest.mark.parametrize("name", CONTINUOUS)
def test_continuous_distributions(name, mesh):
    function, distribution = CONTINUOUS[name]
    values = drawn(function, mesh, [om.Shard(0)], (ROWS, COLUMNS))
    assert stats.kstest(values.flatten(), distribution.cdf).pvalue > 1e-3
    assert len(values.unique(dim=0)) == ROWS


@pytest.mark.parametrize("name", DISCRETE)
def test_discrete_distributions(name, mesh):
    function, chances = DISCRETE[name]
    values, counts = drawn(function, mesh, [om.Shard(0)], (ROWS, COLUMNS)).unique(return_counts=True)
    assert values.tolist() == list(chances)
    assert (
        stats.chisquare(counts, [chance * counts.sum().item() for chance in chances.values()]).pvalue > 1e-3
    )


@pytest.mark.parametrize(
    "fill", [init.zeros_, init.ones_, init.eye_, init.dirac_, lambda x: init.constant_(x, 3)]
)
def test_initialisers_that_draw_nothing(fill, mesh):
    plain = torch.randn((4, 2, 3) if fill is init.dirac_ else (4, 2))
    for placements in placements_of(plain, mesh):
        ours = om.distribute_tensor(plain, mesh, placements)
        fill(ours)
        assert torch.equal(ours.to_torch(), fill(plain.clone()))
        assert list(ours.placements) == placements


def test_one_call_does_not_repeat_the_last(mesh):
    x = om.ones(64, device_mesh=mesh, placements=[om.Shard(0)])
    assert not torch.equal(F.dropout(x), F.dropout(x))


@pytest.mark.parametrize("weights", [[1.0, -1, 1], [0.0, 0, 0], [1, math.nan, 1], [1, math.inf, 1]])
def test_multinomial_refuses_bad_weights(weights, mesh):
    x = om.tensor([[1.0, 1, 1], weights], device_mesh=mesh, placements=[om.Shard(0)])
    with pytest.raises(om.WorkerError, match="probability tensor"):
        x.multinomial(1).tolist()
