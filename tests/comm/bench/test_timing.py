import torch

from onemesh.comm.bench.timing import time_collective

COLLECTIVES = (
    "all_reduce",
    "reduce_scatter",
    "all_gather",
    "broadcast",
    "reduce",
    "gather",
    "scatter",
    "all_to_all",
)


class Idle:
    """A communicator whose collectives do nothing."""

    def __init__(self, comm):
        self.rank, self.size, self.device = comm.rank, comm.size, comm.device

    def __getattr__(self, name):
        return lambda *arguments: None


def test_right_results_pass_and_missing_ones_are_counted(ranks):
    def body(endpoint):
        comm = endpoint.group((0, 1, 2))
        for name in COLLECTIVES:
            for dtype in (torch.float32, torch.bfloat16):
                assert time_collective(comm, comm, name, 1000, dtype, 0.001).wrong == 0
            assert time_collective(Idle(comm), comm, name, 1000, torch.float32, 0.001).wrong > 200

    ranks.run(body, on=(0, 1, 2))
