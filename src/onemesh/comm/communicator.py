"""The collectives of one group, on any tensor. A transport moves the bytes."""

from collections.abc import Callable, Sequence
from typing import Literal, overload

import torch
from torch import Tensor

from onemesh.comm.dtypes import accumulator, divide
from onemesh.comm.request import Request
from onemesh.comm.transport import Transport
from onemesh.comm.work import Work

# Where a result was computed, and where the caller wants it.
_Delivery = tuple[Tensor, Tensor]
Counts = Sequence[int] | None
Messages = Sequence[tuple[int, Tensor]]  # each with the peer's rank


class Communicator:
    """Made by `Endpoint.group`. All members start their calls in one order.

    With `async_op=True` a call returns a `Work` at once. Tensors may have any strides, and are read in
    row-major order. `counts` gives the elements of each rank's part, where they are not all the same.
    """

    def __init__(self, transport: Transport) -> None:
        self.rank = transport.rank
        self.size = transport.size
        self.device = transport.device
        self.algorithm = transport.planner.algorithm  # a name forces that algorithm; None chooses
        self._transport = transport
        self._repeat = transport.repeatable

    @overload
    def all_reduce(self, tensor: Tensor, op: str = ..., *, async_op: Literal[True]) -> Work: ...
    @overload
    def all_reduce(self, tensor: Tensor, op: str = ..., async_op: bool = ...) -> Work | None: ...
    def all_reduce(self, tensor: Tensor, op: str = "sum", async_op: bool = False) -> Work | None:
        key = (tensor.numel(), tensor.dtype, op, self.algorithm)
        # Most of a small call's time would go on the checks below.
        repeat = self._repeat.get(key)
        plain = tensor.is_contiguous() and not tensor.is_neg()
        if repeat is not None and plain and not async_op and tensor.is_cpu and (at := tensor.data_ptr()):
            return repeat(at)
        request = Request("all_reduce", tensor.dtype, key[0], op, algorithm=self.algorithm)
        flat = self._readable(tensor, self._accumulator(tensor.dtype, op))
        if flat is tensor and op != "mean" and not tensor.is_complex():
            self._transport.make_repeatable(key, request)
        return self._run(request, flat, None, async_op, (flat, tensor))

    @overload
    def reduce_scatter(
        self, output: Tensor, input: Tensor, op: str = ..., counts: Counts = ..., *, async_op: Literal[True]
    ) -> Work: ...
    @overload
    def reduce_scatter(
        self, output: Tensor, input: Tensor, op: str = ..., counts: Counts = ..., async_op: bool = ...
    ) -> Work | None: ...
    def reduce_scatter(
        self, output: Tensor, input: Tensor, op: str = "sum", counts: Counts = None, async_op: bool = False
    ) -> Work | None:
        dtype = self._accumulator(input.dtype, op)
        counts = self._counts("reduce_scatter", input, output, counts)
        whole, part = self._readable(input, dtype), self._writable(output, dtype)
        in_place = self._is_own_slice(part, whole, counts)
        if not in_place and _overlap(part, whole):
            part = torch.empty_like(part)
        total = sum(counts)
        request = Request("reduce_scatter", input.dtype, total, op, None, counts, in_place, self.algorithm)
        return self._run(request, whole, part, async_op, (part, output))

    @overload
    def all_gather(
        self, output: Tensor, input: Tensor, counts: Counts = ..., *, async_op: Literal[True]
    ) -> Work: ...
    @overload
    def all_gather(
        self, output: Tensor, input: Tensor, counts: Counts = ..., async_op: bool = ...
    ) -> Work | None: ...
    def all_gather(
        self, output: Tensor, input: Tensor, counts: Counts = None, async_op: bool = False
    ) -> Work | None:
        return self._gather("all_gather", output, input, None, counts, async_op)

    def broadcast(self, tensor: Tensor, root: int = 0, async_op: bool = False) -> Work | None:
        root = self._rank(root)
        request = Request("broadcast", tensor.dtype, tensor.numel(), root=root, algorithm=self.algorithm)
        if self.rank == root:
            return self._run(request, self._readable(tensor), None, async_op, None)
        flat = self._writable(tensor)
        return self._run(request, flat, None, async_op, (flat, tensor))

    def reduce(self, tensor: Tensor, root: int = 0, op: str = "sum", async_op: bool = False) -> Work | None:
        """Only the root's tensor changes."""
        root = self._rank(root)
        request = Request("reduce", tensor.dtype, tensor.numel(), op, root, algorithm=self.algorithm)
        flat = self._readable(tensor, self._accumulator(tensor.dtype, op))
        return self._run(request, flat, None, async_op, (flat, tensor) if self.rank == root else None)

    def gather(
        self,
        output: Tensor | None,
        input: Tensor,
        root: int = 0,
        counts: Counts = None,
        async_op: bool = False,
    ) -> Work | None:
        """The root's `output` gets every rank's `input`, end to end. Other ranks may give None."""
        return self._gather("gather", self._at_root(output, root), input, root, counts, async_op)

    def scatter(
        self,
        output: Tensor,
        input: Tensor | None,
        root: int = 0,
        counts: Counts = None,
        async_op: bool = False,
    ) -> Work | None:
        """Each rank's `output` gets its part of the root's `input`. Other ranks may give None."""
        input = self._at_root(input, root)
        counts = self._counts("scatter", input, output, counts)
        whole, part = None if input is None else self._readable(input), self._writable(output)
        if whole is not None and _overlap(part, whole):
            part = torch.empty_like(part)
        request = Request("scatter", output.dtype, sum(counts), None, root, counts, False, self.algorithm)
        return self._run(request, whole, part, async_op, (part, output))

    def all_to_all(
        self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], async_op: bool = False
    ) -> Work | None:
        """`inputs[r]` goes to rank r, and `outputs[r]` comes from it. Sizes may differ from pair to pair."""
        if not len(outputs) == len(inputs) == self.size:
            raise ValueError(
                f"all_to_all got {len(outputs)} outputs and {len(inputs)} inputs, "
                f"but the group has {self.size} ranks: give one of each for each rank."
            )
        return self._exchange(list(enumerate(inputs)), list(enumerate(outputs)), True, async_op)

    @overload
    def barrier(self, *, async_op: Literal[True]) -> Work: ...
    @overload
    def barrier(self, async_op: bool = ...) -> Work | None: ...
    def barrier(self, async_op: bool = False) -> Work | None:
        return self._run(Request("barrier"), None, None, async_op, None)

    def send(self, tensor: Tensor, rank: int, async_op: bool = False) -> Work | None:
        return self._exchange([(rank, tensor)], [], False, async_op)

    def recv(self, tensor: Tensor, rank: int, async_op: bool = False) -> Work | None:
        return self._exchange([], [(rank, tensor)], False, async_op)

    @overload
    def exchange(self, sends: Messages, recvs: Messages, *, async_op: Literal[True]) -> Work: ...
    @overload
    def exchange(self, sends: Messages, recvs: Messages, async_op: bool = ...) -> Work | None: ...
    def exchange(self, sends: Messages, recvs: Messages, async_op: bool = False) -> Work | None:
        """Sends and receives, all in flight at once, matched in order for each pair of ranks.

        Ranks with nothing to do need not call. A rank may send to itself, within one call.
        """
        return self._exchange(sends, recvs, False, async_op)

    def repeated_exchange(self, sends: Messages, recvs: Messages) -> Callable[[], object]:
        """What runs this exchange to its end, again and again, for contiguous tensors that do not overlap."""
        return self._transport.repeated_exchange(list(sends), list(recvs))

    @property
    def is_on_one_host(self) -> bool:
        return self._transport.is_shared_memory

    def has_message(self, rank: int) -> bool:
        """Whether `rank` has begun a send that no receive here has asked for. On the CPU only."""
        return self._transport.has_message(self._rank(rank))

    def abort(self) -> None:
        """Make every member's present and later waits on this group raise CommError."""
        self._transport.abort()

    def connect(self) -> None:
        """All members call this, so that transfers among only some of them can use the whole group's connection."""
        self._transport.connect()

    def confirm(self) -> None:
        """Wait until the device has run every call so far, and raise CommError if one was cut short."""
        self._transport.confirm()

    def _accumulator(self, dtype: torch.dtype, op: str) -> torch.dtype:
        return accumulator(dtype, op, self.size, self._transport.sums_bfloat16)

    def _gather(
        self,
        name: str,
        output: Tensor | None,
        input: Tensor,
        root: int | None,
        counts: Counts,
        async_op: bool,
    ) -> Work | None:
        counts = self._counts(name, output, input, counts)
        whole, part = None if output is None else self._writable(output), self._readable(input)
        in_place = whole is not None and self._is_own_slice(part, whole, counts)
        if whole is not None and not in_place and _overlap(part, whole):
            part = part.clone()
        request = Request(name, input.dtype, sum(counts), None, root, counts, in_place, self.algorithm)
        result = None if whole is None or output is None else (whole, output)
        return self._run(request, whole, part, async_op, result)

    def _exchange(self, sends: Messages, recvs: Messages, collective: bool, async_op: bool) -> Work | None:
        outgoing = [(self._rank(peer), self._readable(tensor)) for peer, tensor in sends]
        incoming = [(self._rank(peer), self._writable(tensor)) for peer, tensor in recvs]
        own = [[t.nbytes for peer, t in side if peer == self.rank] for side in (outgoing, incoming)]
        if own[0] != own[1]:
            raise ValueError(f"Rank {self.rank} sends itself {own[0]} bytes, but receives {own[1]}.")
        if outgoing and incoming and _any_overlap([t for _, t in outgoing], [t for _, t in incoming]):
            outgoing = [(peer, tensor.clone()) for peer, tensor in outgoing]
        staged = [(flat, tensor) for (_, flat), (_, tensor) in zip(incoming, recvs) if flat is not tensor]
        finish = _deliver(staged, 1) if staged else None
        return self._transport.exchange(outgoing, incoming, collective, finish, async_op)

    def _run(
        self,
        request: Request,
        whole: Tensor | None,
        part: Tensor | None,
        async_op: bool,
        result: _Delivery | None,
    ) -> Work | None:
        divisor = self.size if request.op == "mean" else 1
        finish = None
        if result and (result[0] is not result[1] or divisor > 1):
            finish = _deliver([result], divisor)
        return self._transport.run(request, whole, part, finish, async_op)

    def _readable(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        if self._usable(tensor, dtype):
            return tensor
        flat = torch.empty(tensor.shape, dtype=dtype or tensor.dtype, device=self.device)
        return flat.copy_(tensor.detach())

    def _writable(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        if self._usable(tensor, dtype):
            return tensor
        return torch.empty(tensor.shape, dtype=dtype or tensor.dtype, device=self.device)

    def _usable(self, tensor: Tensor, dtype: torch.dtype | None) -> bool:
        """Whether the tensor's memory holds its values, in order."""
        if tensor.device != self.device or tensor.layout != torch.strided:
            given = f"{tensor.layout} ones on {tensor.device}"
            raise ValueError(f"This group takes dense tensors on {self.device}, not {given}.")
        return (
            tensor.is_contiguous()
            and (dtype is None or dtype == tensor.dtype)
            and not (tensor.is_conj() or tensor.is_neg())
            and (tensor.data_ptr() != 0 or tensor.numel() == 0)  # a wrapper subclass has no memory of its own
        )

    def _rank(self, rank: int) -> int:
        if not 0 <= rank < self.size:
            raise ValueError(f"There is no rank {rank} in a group of {self.size}.")
        return rank

    def _at_root(self, tensor: Tensor | None, root: int) -> Tensor | None:
        if self._rank(root) == self.rank and tensor is None:
            raise ValueError(f"Rank {root} is the root, so it must give the whole tensor, not None.")
        return tensor if root == self.rank else None

    def _counts(self, name: str, whole: Tensor | None, part: Tensor, counts: Counts) -> tuple[int, ...]:
        counts = (part.numel(),) * self.size if counts is None else tuple(map(int, counts))
        if len(counts) != self.size or min(counts) < 0 or counts[self.rank] != part.numel():
            raise ValueError(
                f"{name}: counts is {list(counts)}, but the group has {self.size} ranks "
                f"and the part of rank {self.rank} has {part.numel()} elements."
            )
        if whole is not None and whole.numel() != sum(counts):
            raise ValueError(
                f"{name}: the parts have {sum(counts)} elements in all, but the whole has {whole.numel()}."
            )
        if whole is not None and whole.dtype != part.dtype:
            raise TypeError(f"{name}: the whole is {whole.dtype}, but the part is {part.dtype}.")
        return counts

    def _is_own_slice(self, part: Tensor, whole: Tensor, counts: tuple[int, ...]) -> bool:
        return part.data_ptr() == whole.data_ptr() + sum(counts[: self.rank]) * whole.element_size()


def _overlap(a: Tensor, b: Tensor) -> bool:
    return a.data_ptr() < b.data_ptr() + b.nbytes and b.data_ptr() < a.data_ptr() + a.nbytes


def _any_overlap(these: list[Tensor], those: list[Tensor]) -> bool:
    spans = ((t.data_ptr(), t.nbytes, side) for side, tensors in enumerate((these, those)) for t in tensors)
    reach = [0, 0]
    for start, size, side in sorted(spans):
        if size and start < reach[1 - side]:
            return True
        reach[side] = max(reach[side], start + size)
    return False


def _deliver(results: list[_Delivery], divisor: int) -> Callable[[], None]:
    def finish() -> None:
        for flat, tensor in results:
            # Whoever waits may be in another grad mode, or on another thread, than the caller was.
            with torch.inference_mode(flat.is_inference() or tensor.is_inference()), torch.no_grad():
                if divisor > 1:
                    divide(flat, divisor)
                if flat is not tensor:
                    tensor.copy_(flat)

    return finish
