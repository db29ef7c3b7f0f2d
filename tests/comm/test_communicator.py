import math

import pytest
import torch

from onemesh.comm.failure import CommError
from tests.comm.cases import CHECKS, progresses_without_the_gil, reduced, same, values

COUNTS = (0, 1, 3, 13, 1001, 300_007)  # the last is larger than a ring
INTEGERS = (torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64)
FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


@pytest.mark.parametrize("workers", [(3,), (1, 0), (4, 0, 2), (0, 1, 2, 3, 4)])
def test_every_collective_matches_torch(ranks, workers):
    def body(endpoint):
        comm = endpoint.group(workers, checked=len(workers) == 3)
        assert workers[comm.rank] == endpoint.worker_id
        return [check(comm, count) for check in CHECKS.values() for count in COUNTS]

    first, *others = ranks.run(body, on=workers)
    assert all(bits == first for bits in others)


@pytest.mark.parametrize("size", [2, 3])
def test_every_op_on_every_dtype(ranks, size):
    ordered = ("sum", "min", "max", "product")
    cases = [(d, op) for d in INTEGERS + FLOATS for op in (*ordered, "mean")]
    cases += [(d, op) for d in (torch.complex64, torch.complex128) for op in ("sum", "mean", "product")]
    cases += [(torch.bool, op) for op in ordered] + [(torch.int32, op) for op in ("and", "or", "xor")]
    cases += [(d, "sum") for d in (torch.uint16, torch.uint32, torch.uint64, torch.float8_e4m3fn)]

    def body(endpoint):
        comm = endpoint.group(tuple(range(size)))
        for dtype, op in cases:
            for _ in range(2):  # a repeated call takes a shorter way
                x = values(comm, comm.rank, 133, dtype)
                comm.all_reduce(x, op)
                torch.testing.assert_close(x, reduced(comm, 133, dtype, op), msg=f"{dtype} {op}")

    ranks.run(body, on=range(size))


def test_half_types_accumulate_in_float32(ranks):
    def body(endpoint):
        comm = endpoint.group((0, 1, 2, 3, 4))
        # 256 + 1 rounds back to 256 in bfloat16, and 60000 + 60000 overflows in float16.
        x = torch.ones(50, dtype=torch.bfloat16)
        x[comm.rank :: 5] = 256
        y = torch.full((7,), 60000, dtype=torch.float16)
        comm.all_reduce(x)
        comm.all_reduce(y, "mean")
        return set(x.tolist()), set(y.tolist())

    assert ranks.run(body) == [({260}, {60000})] * 5


def test_min_and_max_keep_nan_and_agree_on_the_sign_of_zero(ranks):
    def body(endpoint):
        comm, results = endpoint.group((0, 1)), []
        for dtype in FLOATS:
            for op in ("min", "max"):
                x = torch.tensor(
                    [[math.nan, 1.0, 0.0], [1.0, math.nan, -0.0]][comm.rank], dtype=dtype
                ).repeat(40)
                comm.all_reduce(x, op)
                assert x.isnan().tolist() == [True, True, False] * 40
                results.append(x[2::3].signbit().tolist())
        return results

    first, second = ranks.run(body, on=(0, 1))
    assert first == second


def test_views_are_written_through(ranks):
    def body(endpoint):
        comm = endpoint.group((0, 1, 2))
        comm.all_reduce(torch.zeros(12))
        base = values(comm, comm.rank, 24).view(4, 6)
        comm.all_reduce(base.t()[::2], async_op=True).wait()
        same(base[:, ::2], reduced(comm, 24).view(4, 6)[:, ::2])
        same(base[:, 1::2], values(comm, comm.rank, 24).view(4, 6)[:, 1::2])

        z = values(comm, comm.rank, 5, torch.complex64)
        comm.all_reduce(z.conj() if comm.rank == 0 else z)
        total = reduced(comm, 5, torch.complex64) - 2j * values(comm, 0, 5, torch.complex64).imag
        same(z, total.conj().resolve_conj() if comm.rank == 0 else total)

        out = torch.zeros(2, 3).t()
        comm.all_gather(out, torch.tensor(float(comm.rank)).expand(2))
        assert out.tolist() == [[0, 0], [1, 1], [2, 2]]

        leaf = torch.full((2, 2), float(comm.rank), requires_grad=True)
        comm.all_reduce(leaf, "mean")
        assert leaf.tolist() == [[1, 1], [1, 1]]

    ranks.run(body, on=(0, 1, 2))


def test_a_tensor_can_be_sent_and_replaced_in_one_exchange(ranks):
    def body(endpoint):
        comm = endpoint.group((0, 1, 2))
        x = values(comm, comm.rank, 400_000)
        comm.exchange([((comm.rank + 1) % 3, x)], [((comm.rank - 1) % 3, x)])
        same(x, values(comm, (comm.rank - 1) % 3, 400_000))

    ranks.run(body, on=(0, 1, 2))


def test_calls_in_flight_can_be_waited_for_in_any_order(ranks):
    def body(endpoint):
        a, b, count = endpoint.group((0, 1)), endpoint.group((0, 1), tag="b"), 200_000
        xs = [values(a, a.rank, count + i) for i in range(4)]
        works = [comm.all_reduce(x, async_op=True) for comm, x in zip((a, b, a, b), xs)]
        # Both send first, and more than a ring holds.
        works += [a.send(values(a, a.rank, count + i), 1 - a.rank, async_op=True) for i in range(2)]
        outs = [torch.empty(count + i) for i in range(2)]
        works += [a.recv(out, 1 - a.rank, async_op=True) for out in outs]
        for work in works[:: 1 - 2 * a.rank]:
            work.wait()
        for i, x in enumerate(xs):
            same(x, reduced(a, count + i))
        for i, out in enumerate(outs):
            same(out, values(a, 1 - a.rank, count + i))

    ranks.run(body, on=(0, 1))


def test_a_call_progresses_while_its_callers_hold_the_gil(ranks):
    ranks.run(lambda endpoint: progresses_without_the_gil(endpoint.group((0, 1, 2))), on=(0, 1, 2))


def test_bytes_sent_follow_the_schedule(ranks):
    def body(endpoint):
        comm, before = endpoint.group((0, 1, 2, 3), tag="bytes"), endpoint.bytes_sent
        for _ in range(2):
            comm.all_reduce(torch.ones(1 << 20))
        comm.barrier()
        endpoint.drop(comm)
        return endpoint.bytes_sent - before

    assert sum(ranks.run(body, on=range(4))) == 2 * 2 * 3 * (4 << 20)


@pytest.mark.parametrize(
    ("odd", "words"),
    [
        (lambda comm: comm.all_reduce(torch.ones(5)), "all_reduce(size 5, float32, sum)"),
        (lambda comm: comm.all_reduce(torch.ones(0)), "all_reduce(size 0, float32, sum)"),
        (lambda comm: comm.all_reduce(torch.ones(4).int()), "all_reduce(size 4, int32, sum)"),
        (lambda comm: comm.all_reduce(torch.ones(4), "max"), "all_reduce(size 4, float32, max)"),
        (lambda comm: comm.broadcast(torch.ones(4), 1), "broadcast(size 4, float32, root 1)"),
        (lambda comm: comm.barrier(), "barrier()"),
    ],
)
def test_ranks_that_disagree_are_named_and_the_group_lives_on(ranks, odd, words):
    def body(endpoint):
        comm, x = endpoint.group((0, 4, 2), checked=True), torch.ones(4)
        with pytest.raises(CommError) as error:
            odd(comm) if comm.rank == 1 else comm.all_reduce(x)
        comm.all_reduce(x)
        assert x.tolist() == [3] * 4
        return str(error.value)

    for message in ranks.run(body, on=(0, 4, 2)):
        assert (
            f"worker 0, worker 2 called all_reduce(size 4, float32, sum); worker 4 called {words}" in message
        )


def test_a_message_of_the_wrong_size_is_an_error(ranks):
    def body(endpoint):
        comm = endpoint.group((0, 1), tag="wrong size")
        with pytest.raises(CommError, match="worker 0 sent is not what worker 1 expected"):
            comm.recv(torch.ones(3), 0) if comm.rank else comm.send(torch.ones(2), 1)
            comm.barrier()

    ranks.run(body, on=(0, 1))


def test_bad_arguments_raise_at_the_call(ranks):
    def body(endpoint):
        comm, x = endpoint.group((0, 1)), torch.ones(4)
        for error, words, call in [
            (ValueError, "choose sum", lambda: comm.all_reduce(x, "median")),
            (TypeError, "no order", lambda: comm.all_reduce(x.cfloat(), "max")),
            (ValueError, "no rank 2", lambda: comm.broadcast(x, 2)),
            (ValueError, "8 elements in all", lambda: comm.all_gather(x, x)),
            (ValueError, "counts is", lambda: comm.all_gather(x, x, [1, 3])),
            (TypeError, "float64", lambda: comm.reduce_scatter(x[:2].double(), x)),
            (ValueError, "sends itself", lambda: comm.send(x, 0)),
            (ValueError, "dense tensors on cpu", lambda: comm.all_reduce(x.to("meta"))),
            (ValueError, "dense tensors on cpu", lambda: comm.all_reduce(x.to_sparse())),
            (ValueError, "cannot join", lambda: endpoint.group((1, 2))),
            (ValueError, "no address", lambda: endpoint.group((0, 9))),
        ]:
            with pytest.raises(error, match=words):
                call()

    ranks.run(body, on=(0,))
