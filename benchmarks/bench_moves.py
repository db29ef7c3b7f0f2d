"""What it costs the controller to plan a move for 4,096 ranks, and to write the one message that carries the plan.

Planning starts no worker. Each round plans for a shape that it has not seen, so nothing comes from a cache. The plan
is checked by working out one worker's part from the message.
"""

import itertools
import pickle
import statistics
import time

import numpy as np
import torch
from harness import bound

from onemesh import DeviceMesh, Partial, Replicate, Shard
from onemesh.layout.layout import Layout
from onemesh.layout.moves import AllGather, AllReduce, Exchange, ReduceScatter, plan_move
from onemesh.runtime.protocol.functions import pickled_plan
from onemesh.runtime.protocol.plans import Routes

RANKS, ROUNDS, TARGET = 4096, 21, 5e-3
MOVES = {
    "an all-reduce": (Partial(), Replicate(), AllReduce),
    "an all-gather": (Shard(0), Replicate(), AllGather),
    "an all-to-all": (Shard(0), Shard(1), Exchange),
    "a reduce-scatter": (Partial(), Shard(0), ReduceScatter),
}
_lengths = itertools.count(3 * RANKS + 1)  # none divides evenly


def planned(mesh, before, after):
    shape = next(_lengths), next(_lengths)
    start = time.process_time()
    source, target = (Layout.of(mesh, shape, [placement]) for placement in (before, after))
    message = pickled_plan(Routes(plan_move(source, target), (shape[1], 1), torch.float32))
    return time.process_time() - start, message


if __name__ == "__main__":
    mesh = DeviceMesh("cpu", np.arange(RANKS))
    for name, (before, after, kind) in MOVES.items():
        times, messages = zip(*(planned(mesh, before, after) for _ in range(ROUNDS)))
        [stage] = pickle.loads(messages[-1])[RANKS - 1].stages
        if not isinstance(stage, kind) or len(stage.group) != RANKS:
            raise SystemExit(f"The plan for {name} is wrong.")
        seconds = statistics.median(times)
        bound(f"planning {name} for {RANKS:,} ranks", f"{seconds * 1e3:.2f} ms", "5 ms", seconds < TARGET)
