"""Seeded faults in a job on emulated racks: `python -m tests.faults` runs 130 of them.

The job trains, steps a stencil and saves, over and over. One fault strikes at a random moment of one of the
three, and the job resumes from its checkpoint on the workers that are left. A case passes if the fault is
reported as what it was, every value read and every checkpoint loaded is plain PyTorch's, and nothing is left
running: neither a frozen worker, which nobody thaws, nor one behind a cut link, which nobody mends.

The relays form a tree of depth 2 or a chain of 4. From seed 100 on, the fault strikes a relay.
"""

import argparse
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass
from multiprocessing.connection import wait

import torch
import torch._dynamo
from torch import nn
from torch.testing import assert_close

import onemesh as om
from onemesh.runtime.controller import tree
from onemesh.runtime.controller.api import current_pool
from tests import racks
from tests.forks import FORK, start_job
from tests.processes import PATIENCE, eventually

KINDS = ("kill", "freeze", "cut", "raise", "ctrl-c")
RELAY_KINDS, FIRST_RELAY_SEED = ("kill a relay", "freeze a relay"), 100
PHASES = ("training", "stencil", "save")
STEPS, SWEEPS, ROWS, CELLS, TIMEOUT = 4, 24, 10, (21, 16), 3
RAISED = {"raise": om.WorkerError, "ctrl-c": KeyboardInterrupt}


@dataclass
class Fault:
    kind: str
    phase: str
    step: int
    moment: float  # a fraction of the phase's time in the step before, or of the rows for an op that raises
    hosts: list  # one entry for each worker
    victim: int  # a place in `hosts`
    whole_rack: bool
    parallelism: str
    fan_out: int

    @classmethod
    def of(cls, seed, hosts):
        draw = random.Random(seed)
        hosts = hosts + draw.sample(hosts, draw.randrange(2))  # At times two workers share memory.
        kinds = KINDS if seed < FIRST_RELAY_SEED else RELAY_KINDS
        kind, phase = kinds[seed % len(kinds)], PHASES[seed % len(PHASES)]
        step, victim = draw.randrange(2, STEPS), draw.randrange(len(hosts))
        moment, whole_rack, parallelism = draw.random(), draw.random() < 0.5, draw.choice(["dp", "fsdp"])
        return cls(kind, phase, step, moment, hosts, victim, whole_rack, parallelism, draw.choice([1, 2]))


@om.stencil(boundary="periodic")
def heat(u):
    return u[0, 0] + 0.1 * (u[1, 0] + u[-1, 0] + u[0, 1] + u[0, -1] - 4 * u[0, 0])


def plain_heat(u):
    for _ in range(SWEEPS):
        u = u + 0.1 * (u.roll(-1, 0) + u.roll(1, 0) + u.roll(-1, 1) + u.roll(1, 1) - 4 * u)
    return u


def fresh_state(mesh=None):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 3)).double()
    grid = torch.rand(CELLS, dtype=torch.float64)
    if mesh is not None:
        model, grid = om.parallelize(model, mesh), om.distribute_tensor(grid, mesh, [om.Shard(0)])
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), 0.05), "grid": grid, "step": 0}


def train(state, spoil=lambda tensor: tensor):
    inputs, labels = torch.randn(ROWS, 6, dtype=torch.float64), torch.randint(3, (ROWS,))
    loss = nn.functional.cross_entropy(spoil(state["model"](inputs)), labels)
    loss.backward()
    state["optimizer"].step()
    state["optimizer"].zero_grad()
    return loss.item()


def snapshot(state):
    moments = [own["exp_avg"] for own in state["optimizer"].state.values()]
    return [
        tensor.detach().cpu().clone() for tensor in (*state["model"].parameters(), *moments, state["grid"])
    ]


def reference():
    """In plain PyTorch: each step's loss, and the state before each step and after the last."""
    state = fresh_state()
    losses, states = [], [snapshot(state)]
    for _ in range(STEPS):
        losses.append(train(state))
        state["grid"] = plain_heat(state["grid"])
        states.append(snapshot(state))
    return losses, states


class Job:
    """The controller's side. It tells the saboteur when the chosen phase begins, and for how long to wait."""

    def __init__(self, fault, folder, saboteur, phase_now):
        self.fault, self.folder, self.saboteur, self.phase_now = fault, folder, saboteur, phase_now
        self.saved, self.armed, self.errors, self.seconds, self.began = 0, False, [], {}, 0.0

    def run(self):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        torch.set_num_threads(1)
        self.losses, self.states = reference()
        everyone = {info.id: info.pid for info in om.workers()}
        assert eventually(lambda: current_pool().tree.formed)
        while True:
            try:
                self.resume()
                break
            except (om.WorkerLost, om.WorkerError, KeyboardInterrupt) as error:
                if not self.armed or len(self.errors) > len(everyone):
                    raise
                self.errors.append(error)
        victims = [] if self.fault.kind == "raise" else self.saboteur.recv()
        expected = RAISED.get(self.fault.kind, om.WorkerLost)
        assert {type(error) for error in self.errors} == {expected}, self.errors
        assert all(everyone[error.worker_id] in victims for error in self.errors if victims), self.errors
        if self.fault.kind in RELAY_KINDS:
            assert all("its relay (pid" in str(error) for error in self.errors), self.errors
        assert {info.pid for info in om.workers()} == set(everyone.values()) - set(victims), self.errors

    def resume(self):
        self.mesh = om.init_device_mesh("cpu", (len(om.workers()),), [self.fault.parallelism])
        state = fresh_state(self.mesh)
        if self.saved:
            om.load(state, self.folder)
            assert state["step"] in (self.saved, self.saved + 1)
            assert_close(snapshot(state), self.states[state["step"]])
        for step in range(state["step"], STEPS):
            assert_close(train(state, self.begin("training", step)), self.losses[step])
            state["grid"] = heat.iterate(
                self.begin("stencil", step)(state["grid"]), steps=SWEEPS, halo_depth=2
            )
            assert_close(state["grid"].to_torch(), self.states[step + 1][-1])
            state.update(step=step + 1, grid=self.begin("save", step)(state["grid"]))
            om.save(state, self.folder)
            self.saved = step + 1
        self.begin(None, STEPS)
        if self.fault.kind != "raise":  # A late fault still has the job to strike.
            assert self.saboteur.poll(PATIENCE)
        if self.fault.kind == "ctrl-c" and not self.errors:
            time.sleep(PATIENCE)
        om.load(state := fresh_state(self.mesh), self.folder)
        assert_close(snapshot(state), self.states[STEPS])
        om.synchronize()

    def begin(self, phase, step):
        """Returns what to pass the phase's tensor through: it fails on one worker if that is the fault."""
        now, fault = time.monotonic(), self.fault
        self.seconds[self.phase_now.value], self.began = now - self.began, now
        self.phase_now.value = (*PHASES, None).index(phase)
        if self.armed or (phase, step) != (fault.phase, fault.step):
            return lambda tensor: tensor
        self.armed = True
        if fault.kind == "raise":
            return self.spoilt
        relays = {relay.host: relay.pid for relay in current_pool().tree.nodes}
        self.saboteur.send((fault.moment * self.seconds[self.phase_now.value], relays))
        return lambda tensor: tensor

    def spoilt(self, tensor):
        rows = om.arange(len(tensor), device_mesh=self.mesh, placements=[om.Shard(0)])
        return tensor + (0 // (rows - int(self.fault.moment * len(tensor))))[:, None]


def strike(fault, cluster, controller, workers, relays):
    """Returns the ids of the processes that it costs the job."""
    if fault.kind == "ctrl-c":
        os.kill(controller.pid, signal.SIGINT)
        return []
    name, number = fault.hosts[fault.victim], signal.SIGKILL if "kill" in fault.kind else signal.SIGSTOP
    if fault.kind in RELAY_KINDS:
        os.kill(relays[name], number)
    elif fault.kind == "cut":
        if fault.whole_rack:
            name = next(rack for rack, hosts in cluster.racks.items() if name in hosts)
        cluster.cut(name)
    else:
        os.kill(workers[fault.victim].pid, number)
        return [workers[fault.victim].pid]
    return [
        worker.pid for worker, host in zip(workers, fault.hosts) if host in cluster.racks.get(name, [name])
    ]


def run_case(seed):
    """Returns the fault, the phase in which it struck, and what went wrong or None."""
    with racks.Racks(2, 2) as cluster, tempfile.TemporaryDirectory() as folder:
        fault, (ours, theirs), phase_now = Fault.of(seed, cluster.hosts), FORK.Pipe(), FORK.RawValue("i")
        job = Job(fault, f"{folder}/checkpoint", theirs, phase_now)
        tree.FAN_OUT = fault.fan_out
        controller, workers = start_job(cluster, job.run, hosts=fault.hosts, timeout=TIMEOUT)
        struck = fault.phase
        if fault.kind != "raise" and ours in wait([ours, controller.sentinel], PATIENCE):
            seconds, relays = ours.recv()
            time.sleep(seconds)
            ours.send(strike(fault, cluster, controller, workers, relays))
            struck = (*PHASES, "the last load")[phase_now.value]
        controller.join(PATIENCE)
        if controller.exitcode != 0:
            return fault, struck, "a hang" if controller.exitcode is None else "an error"
        return (
            fault,
            struck,
            None if eventually(lambda: not cluster.processes(), PATIENCE / 4) else "an orphan",
        )


def _report(seed, results):
    with tempfile.TemporaryFile("w+") as log:
        os.dup2(log.fileno(), 2)
        start = time.monotonic()
        fault, struck, problem = run_case(seed)
        log.seek(0)
        verdict = f"{problem}: {fault}\n{log.read()}" if problem else "ok"
    print(f"seed {seed}: {fault.kind} in {struck}, {time.monotonic() - start:.1f} s, {verdict}", flush=True)
    results.send(problem or "ok")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("seeds", nargs="*", type=int, default=range(130))
    parser.add_argument("--jobs", type=int, default=2, help="cases at a time; each mostly waits")
    arguments = parser.parse_args()
    if reason := racks.unavailable():
        parser.exit(2, f"{reason}\n")
    seeds, running, outcomes = list(arguments.seeds), {}, Counter()
    while seeds or running:
        while seeds and len(running) < arguments.jobs:
            ours, theirs = FORK.Pipe(duplex=False)
            (case := FORK.Process(target=_report, args=(seeds.pop(0), theirs))).start()
            running[case.sentinel] = case, ours
        for sentinel in wait(running):
            case, ours = running.pop(sentinel)
            case.join()
            outcomes["a fault of the campaign itself" if case.exitcode else ours.recv()] += 1
    print(", ".join(f"{count} {outcome}" for outcome, count in outcomes.most_common()))
    return int(set(outcomes) != {"ok"})


if __name__ == "__main__":
    sys.exit(main())
