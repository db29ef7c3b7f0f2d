"""Training runs that are put together from random habits show the same things on a mesh as in plain torch."""

import functools
import itertools
import random
import warnings
from typing import NamedTuple

import pytest
import torch
from torch.utils._pytree import tree_leaves

import onemesh as om
from tests.compare import assert_same
from tests.parallel import habits
from tests.parallel.habits import AROUND, CHANGES, INSIDE, WIDTH, Model, randn
from tests.parallel.models import mesh_of

KINDS = ["dp", "fsdp", "tp", "cp", "pp"]
MESHES = [
    *(f"{kind}={size}" for size in (2, 3) for kind in KINDS),
    *(f"{a}=2,{b}=2" for a, b in itertools.combinations(KINDS, 2)),
]
OPTIMIZERS = [
    functools.partial(torch.optim.SGD, lr=0.02, momentum=0.5),
    functools.partial(torch.optim.AdamW, lr=0.02, eps=1e-3),
    functools.partial(torch.optim.AdamW, lr=0.02, eps=1e-3, foreach=True),
]
STEPS = 3
QUICK_SEEDS = range(0, len(MESHES), 2)  # each kind alone, and half of the pairs


class Use(NamedTuple):
    habit: object
    block: int
    step: int  # before which a change is made; -1 is before `parallelize`

    def __repr__(self):
        return f"{self.habit.__name__}(block {self.block}, step {self.step})"


class Script(NamedTuple):
    uses: list
    rows: list  # at each step
    microbatches: int  # 0 for an ordinary backward pass
    optimizer: int


def draw(rng):
    chosen = [*rng.sample(INSIDE, 3), *rng.sample(CHANGES, 4), *rng.sample(AROUND, rng.randrange(2))]
    uses = [Use(habit, rng.randrange(3), rng.choice([-1, -1, 0, 1, 2])) for habit in chosen]
    rows = [rng.choice([1, 2, 5, 7]) for _ in range(STEPS)]
    return Script(uses, rows, rng.choice([0, 0, 0, 2, 3]), rng.randrange(len(OPTIMIZERS)))


class Run:
    """`seen` has a copy of everything that the user could look at."""

    def __init__(self, script, mesh=None):
        torch.manual_seed(0)
        self.script, self.mesh, self.model = script, mesh, Model()
        self.optimizer = OPTIMIZERS[script.optimizer](self.model.parameters())
        self.seen, self.before_step, self.after_step, self.set_to_none = [], [], [], True
        for habit, block, _ in script.uses:
            if habit in INSIDE:
                self.model.blocks[block].habits.append(habit)
        self.change(-1)
        self.spread(self.model)
        for self.step in range(STEPS):
            self.change(self.step)
            self.train(script.rows[self.step])

    def spread(self, model):
        if self.mesh:
            om.parallelize(model, self.mesh)

    def see(self, *things):
        self.seen += [x.detach().clone() if torch.is_tensor(x) else x for x in tree_leaves(things)]

    def change(self, now):
        for habit, block, step in self.script.uses:
            if habit in CHANGES and step == now:
                torch.manual_seed(len(habit.__name__))
                habit(self, self.model.blocks[block])
        known = {id(p) for group in self.optimizer.param_groups for p in group["params"]}
        if new := [p for p in self.model.parameters() if id(p) not in known]:
            self.optimizer.add_param_group({"params": new})

    def extra(self, x, state):
        return {
            "step": self.step,
            "log": [],
            "retained": [],
            "cache": {"y": x.detach()},
            "mask": x.detach().cos(),
            "state": state,
            "same": state,
            "part": state[..., 1:3],
            "total": torch.zeros(len(x), WIDTH, dtype=x.dtype),
        }

    def evaluate(self, model, mode=torch.no_grad):
        with mode():
            extra = self.extra(x := randn(3, 2, WIDTH), x.sin())
            self.see(model(x, extra), extra)

    def train(self, rows):
        torch.manual_seed(self.step)
        x, state, extras = randn(rows, 3, WIDTH).requires_grad_(self.step == 1), randn(rows, 3, WIDTH), []

        def loss(model, x, extra):
            self.see(y := model(x, extra))
            if self.mesh and {"dp", "fsdp"} & {*self.mesh.mesh_dim_names} and len(y) > 1:
                assert max(y.local_shapes)[0] < len(y), "The batch is not split."
            return y.square().mean() + extra["total"].sin().mean()

        for habit, _, _ in self.script.uses:
            if habit in AROUND:
                loss = functools.partial(habit, self, loss)

        def loss_of(x, state):
            extras.append(self.extra(x, state))
            return loss(self.model, x, extras[-1])

        self.see(self.backward(loss_of, x, state), x.grad, state, extras)
        self.see([x.grad for extra in extras for x in extra["retained"]])
        self.see([p.grad for p in self.model.parameters()])
        # A new parameter is placed when the model is next called with it, which `functional_call` never does.
        if self.mesh and habits.with_other_weights not in [use.habit for use in self.script.uses]:
            assert all(isinstance(p, om.Tensor) for p in self.model.parameters())
        for action in (*self.before_step, self.optimizer.step, *self.after_step):
            action()
        self.optimizer.zero_grad(self.set_to_none)
        self.see(self.model.state_dict())

    def backward(self, loss_of, x, state):
        if self.mesh and self.script.microbatches:
            return om.pipeline_step(loss_of, x, state, microbatches=self.script.microbatches)
        rows, total = len(x), 0
        count = min(self.script.microbatches or 1, rows)
        for start, stop in itertools.pairwise(rows * i // count for i in range(count + 1)):
            loss = loss_of(x[start:stop], state[start:stop]) * ((stop - start) / rows)
            loss.backward()
            total += loss.detach()
        return total


def plainly(script, device_type):
    """What plain torch shows. On a GPU, an optimizer that leaves the choice open uses `foreach`."""
    return Run(
        script._replace(optimizer=2) if (device_type, script.optimizer) == ("cuda", 1) else script
    ).seen


def valid_script(seed, device_type):
    """The first that plain torch accepts, and what it shows there. Not all habits go together."""
    rng = random.Random(seed)
    for _ in range(20):
        try:
            return (script := draw(rng)), plainly(script, device_type)
        except (RuntimeError, KeyError, AttributeError, TypeError, ValueError):
            continue
    raise AssertionError("Plain torch accepts none of the scripts.")


def check(seed, make_mesh):
    mesh = mesh_of(make_mesh, kinds := MESHES[seed % len(MESHES)])
    with warnings.catch_warnings(action="ignore"):
        script, expected = valid_script(seed, mesh.device_type)
        try:
            assert_same(Run(script, mesh).seen, expected, rtol=1e-5, atol=1e-6)
        except Exception as error:
            error.add_note(f"seed {seed} on {kinds}: {script}")
            raise


@pytest.mark.parametrize("seed", QUICK_SEEDS)
def test_random_habits_on_every_kind_of_mesh(seed, make_mesh):
    check(seed, make_mesh)


@pytest.mark.parametrize(
    ("kinds", "names"),
    [
        ("dp=2", "share_data"),
        ("cp=3", "writes_an_alias with_the_model_checkpointed"),
        ("tp=2", "differentiates assign_plain_weights with_the_model_checkpointed"),
    ],
)
def test_habits_that_seldom_meet(kinds, names, make_mesh):
    script = Script([Use(getattr(habits, name), 2, 1) for name in names.split()], [5, 2, 5], 0, 1)
    mesh = mesh_of(make_mesh, kinds)
    assert_same(Run(script, mesh).seen, plainly(script, mesh.device_type), rtol=1e-9, atol=1e-9)


@pytest.mark.sweep
@pytest.mark.parametrize("seed", [seed for seed in range(400) if seed not in QUICK_SEEDS])
def test_many_more_random_habits(seed, make_mesh):
    check(seed, make_mesh)
