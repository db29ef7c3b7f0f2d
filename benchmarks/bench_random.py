"""`om.randn` on one worker against `torch.randn` on the same cores."""

import torch
from harness import medians, report

import onemesh as om

COUNT, ROUNDS = 2**25, 9


def check(values):
    """The moments of a standard normal, to five standard errors."""
    values, error = values.double(), 5 / COUNT**0.5
    assert abs(values.mean()) < error and abs(values.var() - 1) < 2**0.5 * error
    assert abs(values.pow(4).mean() - 3) < 96**0.5 * error


def measure(dtype, mesh):
    # A worker keeps the memory that it frees, so torch is spared its page faults too.
    theirs = torch.empty(COUNT, dtype=dtype)

    def ours():
        values = om.randn(COUNT, dtype=dtype, device_mesh=mesh)
        om.synchronize()
        return values

    times = medians({"onemesh": ours, "torch": lambda: torch.randn(COUNT, out=theirs)}, ROUNDS)
    check(ours().to_torch())
    check(theirs)
    report(f"randn, {COUNT:,} of {dtype}, 1 worker", "torch.randn", times["onemesh"], times["torch"], 1.0)


if __name__ == "__main__":
    mesh = om.init_device_mesh("cpu", (1,))
    for dtype in (torch.float32, torch.float64):
        measure(dtype, mesh)
