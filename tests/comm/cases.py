"""Checks that every rank of a group runs, against plain torch on all ranks' inputs."""

import ctypes
import sys
import time
from functools import reduce
from itertools import accumulate

import torch

REFERENCE = {
    "sum": torch.add,
    "mean": torch.add,
    "min": torch.minimum,
    "max": torch.maximum,
    "product": torch.mul,
    "and": torch.bitwise_and,
    "or": torch.bitwise_or,
    "xor": torch.bitwise_xor,
}


def values(comm, rank, count, dtype=torch.float32):
    """Small whole numbers of both signs, so that every order of summing gives the same result."""
    generator = torch.Generator().manual_seed(1000 * rank + count)
    draw = torch.randint(-3, 4, (2, count), generator=generator)
    if dtype.is_complex:
        return torch.complex(*draw.double()).to(comm.device, dtype)
    return (draw[0] > 0 if dtype == torch.bool else draw[0]).to(comm.device, dtype)


def reduced(comm, count, dtype=torch.float32, op="sum"):
    inexact = dtype.is_floating_point or dtype.is_complex
    wide = torch.complex128 if dtype.is_complex else torch.float64 if inexact else torch.int64
    total = reduce(REFERENCE[op], (values(comm, r, count, dtype).to(wide) for r in range(comm.size)))
    if op == "mean":
        total = total.div(comm.size, rounding_mode=None if inexact else "trunc")
    return total.to(dtype)


def same(actual, expected):
    assert actual.shape == expected.shape and torch.equal(actual, expected), (actual, expected)


def uneven(count, size):
    """Parts of different sizes, the second of them empty."""
    weights = [0 if rank == 1 else rank + 1 for rank in range(size)]
    counts = [count * weight // sum(weights) for weight in weights]
    counts[0] += count - sum(counts)
    return counts


def own(comm, whole, counts):
    return whole[[0, *accumulate(counts)][comm.rank] :][: counts[comm.rank]]


def progresses_without_the_gil(comm):
    x, hold = torch.ones(1_000_000), ctypes.PyDLL(None).usleep  # PyDLL keeps the GIL
    comm.all_reduce(x)  # connects
    last, interval, deadline = memoryview(x.numpy())[-1:], sys.getswitchinterval(), time.monotonic() + 60
    sys.setswitchinterval(1000)  # no other Python thread gets a turn
    work = comm.all_reduce(x, async_op=True)
    while (arrived := last[0]) != comm.size**2 and time.monotonic() < deadline:
        hold(10_000)
    sys.setswitchinterval(interval)
    work.wait()
    assert arrived == comm.size**2 and work.done()


def check_all_reduce(comm, count):
    x = values(comm, comm.rank, count)
    comm.all_reduce(x)
    same(x, reduced(comm, count))
    # Here the order of summing shows in the last bits, which all ranks must share.
    x = torch.randn(count, generator=torch.Generator().manual_seed(comm.rank)).to(comm.device)
    comm.all_reduce(x, async_op=True).wait()
    return hash(tuple(x.view(torch.int32).tolist()[:: 1 + count // 2000]))


def check_reduce_scatter(comm, count):
    for counts in (uneven(count, comm.size), [count // comm.size] * comm.size):
        x, expected = values(comm, comm.rank, sum(counts)), own(comm, reduced(comm, sum(counts)), counts)
        out = torch.full_like(expected, 99)
        comm.reduce_scatter(out, x, counts=counts)
        same(out, expected)
        same(x, values(comm, comm.rank, sum(counts)))
        comm.reduce_scatter(own(comm, x, counts), x, counts=counts)
        same(own(comm, x, counts), expected)


def check_all_gather(comm, count):
    for counts in (uneven(count, comm.size), [count // comm.size] * comm.size):
        expected = values(comm, 0, sum(counts))
        out = torch.full_like(expected, 99)
        comm.all_gather(out, own(comm, expected, counts).clone(), counts)
        same(out, expected)
        out.fill_(99)
        comm.all_gather(out, own(comm, out, counts).copy_(own(comm, expected, counts)), counts)
        same(out, expected)


def check_broadcast(comm, count):
    for root in (0, comm.size - 1):
        x = values(comm, comm.rank, count)
        comm.broadcast(x, root)
        same(x, values(comm, root, count))


def check_reduce(comm, count):
    for root in sorted({0, comm.size // 2}):
        x = values(comm, comm.rank, count)
        comm.reduce(x, root)
        same(x, reduced(comm, count) if comm.rank == root else values(comm, comm.rank, count))


def check_gather(comm, count):
    root, counts, expected = comm.size - 1, uneven(count, comm.size), values(comm, 0, count)
    out = torch.full_like(expected, 99) if comm.rank == root else None
    comm.gather(out, own(comm, expected, counts), root, counts)
    if comm.rank == root:
        same(out, expected)


def check_scatter(comm, count):
    root, counts, whole = comm.size // 2, uneven(count, comm.size), values(comm, 0, count)
    out = torch.full_like(own(comm, whole, counts), 99)
    comm.scatter(out, whole if comm.rank == root else None, root, counts)
    same(out, own(comm, values(comm, 0, count), counts))


def check_all_to_all(comm, count):
    def message(source, target):
        return values(comm, source * comm.size + target, count * ((source + 2 * target) % 3) // 4)

    outputs = [torch.full_like(message(r, comm.rank), 99) for r in range(comm.size)]
    comm.all_to_all(outputs, [message(comm.rank, r) for r in range(comm.size)])
    for r, output in enumerate(outputs):
        same(output, message(r, comm.rank))


def check_exchange(comm, count):
    """Two messages to the next rank, which on one rank is this one."""
    after, before = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
    outputs = [torch.empty(n, device=comm.device) for n in (count, 5)]
    comm.exchange(
        [(after, values(comm, comm.rank, n)) for n in (count, 5)], [(before, out) for out in outputs]
    )
    for out in outputs:
        same(out, values(comm, before, len(out)))
    comm.barrier()


CHECKS = {name.removeprefix("check_"): f for name, f in list(globals().items()) if name.startswith("check_")}
