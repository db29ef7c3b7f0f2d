"""Seeded kills in runs under `om.Recovery`: `python -m tests.kills` strikes 300 times or more.

A run trains a small transformer with dropout, or a mixture, or steps a stencil. Its workers are killed at random
moments, which fall in steps, snapshots and recoveries alike. It passes if it leaves no process, and ends with the
losses and weights of an unbroken run. Those must be the very same where every worker was replaced.
"""

import argparse
import os
import random
import signal
import sys
import tempfile
import threading
import time
import warnings
from collections import Counter
from dataclasses import dataclass

import psutil
import torch
import torch._dynamo
import torch.nn.functional as F
from torch import nn

import onemesh as om
from onemesh.runtime.controller.api import current_pool
from tests import racks
from tests.forks import FORK, start_job
from tests.processes import PATIENCE, eventually

STEPS, EVERY = 10, 3
MESHES = ["dp=4", "fsdp=4", "tp=4", "cp=4", "pp=4", "ep=4", "dp=2,tp=2", "pp=2,fsdp=2", "x=2,y=2"]


class Layer(nn.Module):
    def __init__(self, experts):
        super().__init__()
        self.qkv, self.out, self.router = nn.Linear(16, 48), nn.Linear(16, 16), nn.Linear(16, 4)
        self.experts = nn.ModuleList(nn.Linear(16, 16) for _ in range(4)) if experts else None
        self.register_buffer("scale", torch.linspace(0.5, 1, 16), persistent=False)

    def forward(self, x):
        q, k, v = self.qkv(x * self.scale).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        x = x + F.dropout(
            self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)), 0.2
        )
        if self.experts is None:
            return x
        rows = x.flatten(0, 1)
        weights, chosen = self.router(rows).softmax(-1).max(-1)
        for number, expert in enumerate(self.experts):
            (tokens,) = torch.where(chosen == number)
            rows = rows.index_add(0, tokens, expert(x.flatten(0, 1)[tokens]) * weights[tokens, None])
        return rows.view_as(x)


@om.stencil(boundary="periodic")
def heat(u):
    return u[0, 0] + 0.1 * (u[1, 0] + u[-1, 0] + u[0, 1] + u[0, -1] - 4 * u[0, 0])


def training(mesh, compiled):
    """Gives the state, what takes a step, and what gives the values to compare."""
    layers = (Layer("ep" in mesh.mesh_dim_names) for _ in range(2))
    model = om.parallelize(nn.Sequential(nn.Embedding(20, 16), *layers, nn.Linear(16, 20)).double(), mesh)
    optimizer = torch.optim.AdamW(model.parameters(), 0.02, eps=1e-4)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

    def loss_of(ids):
        return F.cross_entropy(model(ids).flatten(0, 1), ids.flatten())

    def step(ids):
        if "pp" in mesh.mesh_dim_names and not compiled:
            loss = om.pipeline_step(loss_of, ids, microbatches=2)
        else:
            (loss := loss_of(ids)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        return loss.detach()

    take = om.compile(step) if compiled else step
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    return state, lambda: take(torch.randint(20, (6, 9))).item(), model.parameters


def simulation(mesh, compiled):
    state = {
        "u": om.rand(21, 16, dtype=torch.float64, device_mesh=mesh, placements=[om.Shard(0), om.Shard(1)])
    }
    source = om.distribute_tensor(
        torch.rand(21, 16), mesh
    )  # It is not in the state, but every worker has it.

    def step():
        noise = om.randn(21, 16, device_mesh=mesh, placements=[om.Shard(0), om.Shard(1)])
        state["u"] = heat.iterate(state["u"] + source * noise, steps=4)
        return state["u"].square().mean().item()

    return state, step, lambda: [state["u"]]


@dataclass
class Case:
    seed: int
    kinds: str
    compiled: bool
    where: str  # "replaced" and "shrunk" on this host, or "hosts"

    @classmethod
    def of(cls, seed):
        where = ("replaced", "shrunk", "replaced", "hosts")[seed % 4]
        kinds = MESHES[seed % len(MESHES)]
        return cls(seed, kinds, seed % 5 == 0 and kinds not in ("ep=4", "x=2,y=2"), where)


def run(case, folder, strike=lambda mesh: None):
    """The losses, the weights, the seconds after the first steps, and what the recoveries have said."""
    sizes = {name: int(size) for name, size in (entry.split("=") for entry in case.kinds.split(","))}
    mesh = om.init_device_mesh("cpu", tuple(sizes.values()), list(sizes))
    torch.manual_seed(case.seed)
    state, step, values = (simulation if "x" in sizes else training)(mesh, case.compiled)
    state["losses"] = losses = []
    om.save(state, folder)
    recovery, start = om.Recovery(state, EVERY, folder), None
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        while len(losses) < STEPS:
            with recovery:
                losses.append(step())
                if len(losses) == STEPS:
                    found = [x.to_torch() for x in values()]
            if start is None and len(losses) == 2:
                start = time.monotonic()
                strike(mesh)
    return (
        losses,
        found,
        time.monotonic() - start,
        [str(w.message) for w in said if w.category is RuntimeWarning],
    )


def check(case):
    """Gives how many faults struck, and what became of them."""
    draw, pool, over, struck = random.Random(case.seed), current_pool(), threading.Event(), []

    def kill(delays):
        for delay in delays:
            if over.wait(delay):
                return
            ready = [link for link in list(pool.links) if link.id not in pool.lost and link.hello.done()]
            live = [link for link in ready if link.id not in struck]
            victim = draw.choice(live)
            # On emulated hosts, every other fault takes a whole one.
            whole = case.where == "hosts" and case.seed % 8 == 3
            victims = [
                link for link in live if link is victim or (whole and link.origin.host == victim.origin.host)
            ]
            if len(victims) < len(live):
                faults.append(delay)
                for link in victims:
                    struck.append(link.id)
                    os.kill(link.hello.result().pid, signal.SIGKILL)

    faults = []
    with tempfile.TemporaryDirectory() as folder:
        *expected, seconds, said = run(case, folder)
        assert not said, said
        # The second and third often come while the first is being mended.
        delays = [draw.uniform(0, 0.8 * seconds), draw.uniform(0, 0.3), draw.uniform(0, 0.2 + seconds)]
        killer = threading.Thread(
            target=kill, args=[delays[: 1 if "x" in case.kinds and case.where != "replaced" else 3]]
        )
        usual = pool.launcher.start
        try:
            if case.where == "shrunk":
                pool.launcher.start = _no_room
            *found, _, said = run(case, folder, lambda mesh: killer.start())
        finally:
            over.set()
            pool.launcher.start = usual
        killer.join()
    assert eventually(lambda: set(struck) <= pool.lost.keys())
    exact = case.where == "replaced"
    rtol, atol = (0, 0) if exact else (1e-7, 1e-9)
    torch.testing.assert_close(
        found, expected, rtol=rtol, atol=atol, msg=lambda text: "\n".join([text, *said])
    )
    outcomes = Counter("checkpoint" if "checkpoint" in text else "snapshot" for text in said)
    return outcomes + Counter(faults=len(faults))


def _no_room(*args):
    raise ValueError("There is no room for another worker.")


def here(seeds):
    """Cases on this host share a fork server, and end their workers."""
    total = Counter()
    for case in map(Case.of, seeds):
        print(case, outcome := check(case), flush=True)
        total += outcome
        for worker in om.workers():
            os.kill(worker.pid, signal.SIGKILL)
        assert eventually(lambda: not current_pool().alive)
    pids = [child.pid for child in psutil.Process().children(recursive=True)]
    om.shutdown()
    assert eventually(lambda: not any(map(psutil.pid_exists, pids)))
    return total


def on_hosts(seeds):
    total, results = Counter(), FORK.SimpleQueue()
    with racks.Racks(2, 1, "10gbit") as cluster:
        for case in map(Case.of, seeds):
            controller, workers = start_job(
                cluster, lambda case=case: results.put(check(case)), hosts=cluster.hosts * 2
            )
            controller.join(PATIENCE)
            assert controller.exitcode == 0, f"{case} has failed, or hangs."
            for worker in workers:
                worker.join(PATIENCE)
            assert eventually(lambda: not cluster.processes())
            print(case, outcome := results.get(), flush=True)
            total += outcome
    return total


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("seeds", type=int, nargs="*", default=range(150))
    seeds = parser.parse_args().seeds
    torch.set_num_threads(1)
    remote = [seed for seed in seeds if Case.of(seed).where == "hosts"]
    total = on_hosts(remote) if remote and not racks.unavailable() else Counter()
    total += here([seed for seed in seeds if seed not in remote])
    print(", ".join(f"{name}: {total[name]}" for name in ("faults", "snapshot", "checkpoint")))


if __name__ == "__main__":
    sys.exit(main())
