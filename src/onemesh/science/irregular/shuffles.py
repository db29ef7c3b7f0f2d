"""Sends arbitrary rows between workers: for ghosts, migration, and changes of numbering."""

from collections.abc import Sequence

import torch
from torch import Tensor

from onemesh.comm.communicator import Communicator
from onemesh.comm.work import Work


class Shuffle:
    """Takes row `rows[k]` of a tensor to rank `ranks[k]`. Rows arrive by sender, then in the order given.

    All ranks make a shuffle together, and may then use it any number of times.
    """

    def __init__(self, comm: Communicator, ranks: Tensor, rows: Tensor | None = None) -> None:
        self.order = ranks.argsort(stable=True)
        self.rows = self.order if rows is None else rows[self.order]
        sent = ranks.bincount(minlength=comm.size)
        received = torch.empty_like(sent)
        comm.all_to_all(received.split(1), sent.split(1))
        self.sent: list[int] = sent.tolist()
        self.received: list[int] = received.tolist()

    def send(self, comm: Communicator, tensor: Tensor) -> Tensor:
        return transfer(comm, tensor.index_select(0, self.rows), self.sent, self.received)

    def answer(self, comm: Communicator, replies: Tensor) -> Tensor:
        """Sends a reply back for each row that arrived. They come in the order of `ranks`."""
        returned = transfer(comm, replies, self.received, self.sent)
        return returned.index_select(0, inverse(self.order))


def start_transfer(
    comm: Communicator, outgoing: Tensor, sent: Sequence[int], incoming: Tensor, received: Sequence[int]
) -> Work:
    """Both tensors hold one run of rows for each rank."""
    sends = [(rank, rows) for rank, rows in enumerate(outgoing.split(list(sent))) if rows.numel()]
    recvs = [(rank, rows) for rank, rows in enumerate(incoming.split(list(received))) if rows.numel()]
    return comm.exchange(sends, recvs, async_op=True)


def transfer(comm: Communicator, outgoing: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
    incoming = outgoing.new_empty((sum(received), *outgoing.shape[1:]))
    start_transfer(comm, outgoing, sent, incoming, received).wait()
    return incoming


def to_user_order(comm: Communicator, rows: Tensor, ids: Tensor, starts: Sequence[int]) -> list[Tensor]:
    """From rows numbered by `ids` to ranges in the user's order, which begin at `starts`."""
    shuffle, places = _to_ranges(comm, ids, starts)
    return [shuffle.send(comm, rows).index_select(0, inverse(places))]


def from_user_order(comm: Communicator, rows: Tensor, ids: Tensor, starts: Sequence[int]) -> list[Tensor]:
    shuffle, places = _to_ranges(comm, ids, starts)
    return [shuffle.answer(comm, rows.index_select(0, places))]


def _to_ranges(comm: Communicator, ids: Tensor, starts: Sequence[int]) -> tuple[Shuffle, Tensor]:
    shuffle = Shuffle(comm, torch.searchsorted(ids.new_tensor(starts), ids.contiguous(), right=True) - 1)
    return shuffle, shuffle.send(comm, ids) - starts[comm.rank]


def inverse(permutation: Tensor) -> Tensor:
    places = torch.arange(len(permutation), device=permutation.device)
    return torch.empty_like(permutation).index_copy_(0, permutation, places)
