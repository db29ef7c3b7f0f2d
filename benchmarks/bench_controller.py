"""What the controller costs on 2 workers: a small op against DTensor's, and a fetch against a Gloo all-reduce."""

import torch
from gloo_ranks import GlooRanks
from harness import medians, report

import onemesh as om

OPS, CALLS = 2000, 100


def adds(x, y):
    for _ in range(OPS):
        x = x + y
    return x


def dtensor_adds():
    from torch.distributed.tensor import Shard, init_device_mesh, ones

    x = ones(8, 8, device_mesh=init_device_mesh("cpu", (2,)), placements=[Shard(0)])
    return lambda: adds(x, x).to_local().mean().item()


def gloo_all_reduces():
    def run():
        for _ in range(CALLS):
            torch.distributed.all_reduce(buffer := torch.ones(256))
        return buffer.mean().item()

    return run


def checked(function, expected):
    def run():
        if (found := function()) != expected:
            raise SystemExit(f"{found} is not {expected}")

    return run


if __name__ == "__main__":
    with GlooRanks(2) as ranks:
        x = om.ones(8, 8, device_mesh=om.init_device_mesh("cpu", (2,)), placements=[om.Shard(0)])
        # Until the result is back: the workers' share of the two cores counts against us too.
        contenders = {"ours": lambda: adds(x, x).mean().item(), "theirs": ranks.job(dtensor_adds)}
        seconds = medians({name: checked(run, OPS + 1) for name, run in contenders.items()}, rounds=31)
        report("small add, 2 workers", "DTensor", seconds["ours"] / OPS, seconds["theirs"] / OPS, 1.2)

        scalar = x.mean() * 2
        contenders = {
            "ours": lambda: max(scalar.item() for _ in range(CALLS)),
            "theirs": ranks.job(gloo_all_reduces),
        }
        seconds = medians({name: checked(run, 2) for name, run in contenders.items()}, rounds=15)
        report(
            "fetch a scalar, 2 workers",
            "1 KiB Gloo all-reduce",
            seconds["ours"] / CALLS,
            seconds["theirs"] / CALLS,
            1 / 0.3,
        )
