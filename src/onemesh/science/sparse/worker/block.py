"""One worker's rows of a sparse matrix, and their product with a vector, which overlaps the exchange of ghosts."""

import copy
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from onemesh.comm.communicator import Communicator
from onemesh.science.irregular.shuffles import Shuffle, start_transfer
from onemesh.science.sparse.worker.formats import Csr, Entries, quickest, starts_of


class Block:
    """The entries in this worker's own columns are kept apart from those that wait for ghosts.

    `lengths` has the entries of each row, `columns` are in the user's numbering, and `owners` gives the rank
    that holds each entry of a vector. A worker keeps its rows and its columns in ascending order. The formats are
    built with each entry's place for its value, and so can be filled with any values.
    """

    def __init__(self, comm: Communicator, lengths: Tensor, columns: Tensor, values: Tensor, owners: Tensor):
        index = torch.int32 if max(len(values), len(owners)) < 2**31 else torch.int64
        mine = owners == comm.rank
        self._own_ids, near = mine.nonzero()[:, 0], mine.index_select(0, columns)
        far = (~near).nonzero()[:, 0]
        ghosts = columns[far].unique().long()
        shuffle = Shuffle(comm, owners[ghosts].long())
        self._ghost_ids = ghosts[shuffle.order]
        places = mine.cumsum(0, dtype=index) - 1
        places[self._ghost_ids] = torch.arange(len(ghosts), dtype=index, device=comm.device)
        # Each owner is told which of its entries the others read: each once, however often it is read.
        self._wanted = places[shuffle.send(comm, ghosts)]
        self._sent, self._received = shuffle.received, shuffle.sent

        starts = starts_of(lengths, torch.int64)
        far_lengths = torch.searchsorted(far, starts).diff()
        near = near.nonzero()[:, 0]
        columns, border = places.index_select(0, columns), far_lengths.nonzero()[:, 0]
        inner = Csr(starts_of(lengths - far_lengths, index), columns.index_select(0, near), near.to(index))
        # This is for a square matrix, whose rows and columns have the same owners.
        self._on_diagonal = _diagonal(inner)
        self._inner = quickest(inner)
        # Ghosts are stored by owner, and torch's CSR wants each row's columns in ascending order.
        far = far[(torch.searchsorted(starts, far, right=True) * len(ghosts) + columns[far]).argsort()]
        self._outer = Csr(starts_of(far_lengths[border], index), columns[far], far.to(index), border)
        self.height, self._count = len(lengths), len(values)
        self.fill(values)

    def fill(self, values: Tensor) -> None:
        self.inner, self.outer = self._inner.filled(values), self._outer.filled(values)
        rows, places = self._on_diagonal
        self.diagonal = values.new_zeros(self.height).index_copy_(0, rows, values.index_select(0, places))

    def inverse_diagonal(self, dtype: torch.dtype) -> Tensor:
        """For Jacobi's method, which takes a zero as 1."""
        diagonal = self.diagonal.to(dtype)
        return torch.where(diagonal == 0, 1, diagonal).reciprocal()

    def values(self) -> Tensor:
        """In the order in which they were given."""
        values = self.diagonal.new_empty(self._count)
        for at, part in zip([*self._inner.parts(), self._outer], [*self.inner.parts(), self.outer]):
            values.index_copy_(0, at.values.long(), part.values)
        return values

    @property
    def nbytes(self) -> int:
        """What `workers` counts as memory."""
        parts = (self, *self.inner.parts(), *self._inner.parts(), self.outer, self._outer)
        return sum(
            x.nbytes for x in {x for part in parts for x in vars(part).values() if isinstance(x, Tensor)}
        )

    def bind(
        self, comm: Communicator, x: Tensor, y: Tensor, w: Tensor | None = None, sums: Tensor | None = None
    ) -> Callable[[], None]:
        """A call that sets y = A x and, given w, `sums[0]` to this worker's share of w · y."""
        inner = self.inner.bind(x, y, w, sums)
        if not (len(self._wanted) or len(self._ghost_ids)):
            return inner
        outgoing, ghosts = x.new_empty(len(self._wanted)), x.new_empty(len(self._ghost_ids))
        outer_sums = None if sums is None else torch.zeros_like(sums)
        outer = self.outer.bind(ghosts, y, w, outer_sums)

        def multiply() -> None:
            torch.index_select(x, 0, self._wanted, out=outgoing)
            arrival = start_transfer(comm, outgoing, self._sent, ghosts, self._received)
            inner()
            arrival.wait()
            outer()
            if sums is not None and outer_sums is not None:
                sums.add_(outer_sums)

        return multiply

    def entries(self) -> Entries:
        """The local row, the user's column and the value of every entry."""
        rows, (near, far), values = zip(self.inner.entries(), self.outer.entries())
        return torch.cat(rows), torch.cat([self._own_ids[near], self._ghost_ids[far]]), torch.cat(values)


def build(
    comm: Communicator, lengths: np.ndarray, columns: Tensor, values: Tensor, owners: np.ndarray
) -> Block:
    device = comm.device
    return Block(
        comm, torch.tensor(lengths, device=device), columns, values, torch.tensor(owners, device=device)
    )


def refill(comm: Communicator, block: Block, values: Tensor) -> Block:
    (block := copy.copy(block)).fill(values)
    return block


def values(comm: Communicator, block: Block) -> Tensor:
    return block.values()


def multiply(comm: Communicator, block: Block, x: Tensor) -> list[Tensor]:
    vectors = (x[None] if x.ndim == 1 else x.T).resolve_conj().resolve_neg().contiguous()
    products = x.new_empty((len(vectors), block.height))
    for vector, product in zip(vectors, products):
        block.bind(comm, vector, product)()
    return [products[0] if x.ndim == 1 else products.T.contiguous()]


def migrate(comm: Communicator, block: Block, ids: Tensor, *owners: np.ndarray) -> Block:
    """`owners` are the new ranks of the rows and of the columns. Only rows whose owner changes leave."""
    rows, columns, values = block.entries()
    rows, row_owners, column_owners = ids[rows], *(torch.tensor(x, device=comm.device) for x in owners)
    shuffle = Shuffle(comm, row_owners[rows].long())
    rows, columns, values = (shuffle.send(comm, t) for t in (rows, columns, values))
    order = (rows * len(column_owners) + columns).argsort()
    lengths = rows.bincount(minlength=len(row_owners))[row_owners == comm.rank]
    return Block(comm, lengths, columns[order], values[order], column_owners)


def _diagonal(matrix: Csr) -> tuple[Tensor, Tensor]:
    """The rows that have an entry on it, and those entries' values."""
    rows, columns, values = matrix.entries()
    on = (rows == columns).nonzero()[:, 0]
    return rows[on], values[on]
