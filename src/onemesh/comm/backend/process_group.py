"""A torch.distributed ProcessGroup whose collectives run on a Communicator."""

# Torch's overloads cannot be spelt in one Python method.
# mypy: disable-error-code="override, assignment"

import atexit
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from onemesh import devices
from onemesh.comm.backend.calls import call
from onemesh.comm.backend.pairs import Pairs, held, release_held
from onemesh.comm.backend.rendezvous import meet
from onemesh.comm.backend.torch_work import Completer, TorchWork, joined
from onemesh.comm.backend.watchdog import Watchdog
from onemesh.comm.communicator import Communicator
from onemesh.comm.failure import CommError
from onemesh.comm.request import OPS
from onemesh.comm.transports.cpu import CPU
from onemesh.comm.work import Work
from onemesh.torch_compat.groups import PythonGroup, other_backends, serve_gathers_into

_TORCH_NAMES = {"mean": "AVG", "and": "BAND", "or": "BOR", "xor": "BXOR"}
_OPS = {int(getattr(dist.ReduceOp, _TORCH_NAMES.get(op, op.upper()))): op for op in OPS}
_EXIT_SECONDS = 10.0
_Item = TypeVar("_Item")
Tensors = Sequence[Tensor]
One = Tensor | Tensors  # a tensor, or a list of one
Parts = Tensors | Sequence[Tensors]  # a tensor for each rank, or a list of one such list


def _op(options: Any) -> str:
    """Callers give options, a bare op, or nothing."""
    op = getattr(options, "reduceOp", options)
    code = 0 if op is None else int(getattr(op, "op", op))
    if code not in _OPS:
        raise ValueError(f"The onemesh backend has the ops {', '.join(_OPS.values())}, but not PREMUL_SUM.")
    return _OPS[code]


def _root(options: Any) -> int:
    return int(getattr(options, "rootRank", options or 0))


def _async(options: object) -> bool:
    return getattr(options, "asyncOp", True)


def _one(tensors: One) -> Tensor:
    return tensors if isinstance(tensors, Tensor) else _only(tensors)


def _parts(lists: Sequence[Any]) -> Tensors:
    return lists if not lists or isinstance(lists[0], Tensor) else _only(lists)


def _only(items: Sequence[_Item]) -> _Item:
    """Torch wraps each argument in a list, from the days of several GPUs in one process."""
    if len(items) != 1:
        raise ValueError(f"The onemesh backend takes one tensor for each process, not {len(items)}.")
    return items[0]


def _concatenated(parts: Tensors, like: Tensor, fill: bool) -> tuple[Tensor, list[int]]:
    if odd := [part.dtype for part in parts if part.dtype != like.dtype]:
        raise TypeError(f"The list has a tensor of {odd[0]}, but the single tensor is {like.dtype}.")
    counts = [part.numel() for part in parts]
    if fill:
        return torch.cat([part.detach().reshape(-1) for part in parts]), counts
    return torch.empty(sum(counts), dtype=like.dtype, device=like.device), counts


def _spread(whole: Tensor, parts: Tensors) -> Callable[[], None]:
    def finish() -> None:
        with torch.inference_mode(any(part.is_inference() for part in parts)), torch.no_grad():
            devices.get(whole.device).keep_for_current_stream(whole)  # Another stream may have made it.
            for part, piece in zip(parts, whole.split([part.numel() for part in parts])):
                part.copy_(piece.view(part.shape))

    return finish


class ProcessGroup(PythonGroup, dist.ProcessGroup):
    def __init__(
        self, store: dist.Store, rank: int, ranks: tuple[int, ...], timeout: timedelta, name: str
    ) -> None:
        super().__init__(rank, len(ranks))  # type: ignore[call-arg]
        self._ranks, self._name, self._description, self._store = ranks, name, "", store
        # In a string such as "cpu:onemesh,cuda:nccl", torch takes a group like this one for all devices.
        self.own_devices, self.others = other_backends(store, rank, len(ranks), timeout)
        serve_gathers_into(ProcessGroup)
        self._endpoint = meet(store, rank, ranks)
        self.set_timeout(timeout)
        self._watchdog = Watchdog(self._endpoint)
        self._completer = Completer()
        self._finished = TorchWork(None, (), self._completer)
        self._cpu = self._endpoint.group(ranks, CPU, checked=True)
        self._pairs = Pairs(self._endpoint, ranks, self._cpu)
        self._in_flight: deque[Work] = deque()
        atexit.register(self.shutdown)
        self._cpu.barrier()  # from here on, no rank needs the store or another's segment server

    @call("allreduce_", "all_reduce")
    def allreduce(self, tensors: One, opts: object = None) -> TorchWork:
        tensor = _one(tensors)
        if tensor.is_sparse:
            return self._allreduce_sparse(tensor, _op(opts))
        return self._work(self._comm(tensor).all_reduce(tensor, _op(opts), _async(opts)), (tensor,))

    @call("allreduce_coalesced_", "all_reduce")
    def allreduce_coalesced(self, tensors: Tensors, opts: object = None) -> TorchWork:
        works = [self._comm(t).all_reduce(t, _op(opts), _async(opts)) for t in tensors]
        return self._work(joined(works), tensors)

    @call("broadcast_", "broadcast")
    def broadcast(self, tensors: One, opts: object = None) -> TorchWork:
        tensor = _one(tensors)
        return self._work(self._comm(tensor).broadcast(tensor, _root(opts), _async(opts)), (tensor,))

    @call("reduce_", "reduce")
    def reduce(self, tensors: One, opts: object = None, op: object = None) -> TorchWork:
        tensor, op = _one(tensors), _op(opts if hasattr(opts, "reduceOp") else op)
        return self._work(self._comm(tensor).reduce(tensor, _root(opts), op, _async(opts)), (tensor,))

    @call("allgather_", "all_gather")
    def allgather(self, outputs: Parts, inputs: One, opts: object = None) -> TorchWork:
        return self._work(self._allgather(_parts(outputs), _one(inputs), _async(opts)), _parts(outputs))

    @call("allgather_coalesced_", "all_gather")
    def allgather_coalesced(
        self, outputs: Sequence[Tensors], inputs: Tensors, opts: object = None
    ) -> TorchWork:
        works = [self._allgather([row[i] for row in outputs], t, _async(opts)) for i, t in enumerate(inputs)]
        return self._work(joined(works), [tensor for row in outputs for tensor in row])

    @call("_allgather_base_", "all_gather")
    def all_gather_single(self, output: Tensor, input: Tensor, opts: object = None) -> TorchWork:
        return self._work(self._comm(input).all_gather(output, input, None, _async(opts)), (output,))

    @call("allgather_into_tensor_coalesced_", "all_gather")
    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: object = None
    ) -> TorchWork:
        pairs = zip(outputs, inputs, strict=True)
        works = [self._comm(i).all_gather(o, i, None, _async(opts)) for o, i in pairs]
        return self._work(joined(works), outputs)

    @call("reduce_scatter_", "reduce_scatter")
    def reduce_scatter(self, outputs: One, inputs: Parts, opts: object = None) -> TorchWork:
        output = _one(outputs)
        whole, counts = _concatenated(_parts(inputs), output, fill=True)
        work = self._comm(output).reduce_scatter(output, whole, _op(opts), counts, _async(opts))
        return self._work(work, (output,))

    @call("_reduce_scatter_base_", "reduce_scatter")
    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: object = None) -> TorchWork:
        work = self._comm(input).reduce_scatter(output, input, _op(opts), None, _async(opts))
        return self._work(work, (output,))

    @call("reduce_scatter_tensor_coalesced_", "reduce_scatter")
    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: object = None
    ) -> TorchWork:
        pairs = zip(outputs, inputs, strict=True)
        works = [self._comm(i).reduce_scatter(o, i, _op(opts), None, _async(opts)) for o, i in pairs]
        return self._work(joined(works), outputs)

    @call("gather_", "gather")
    def gather(self, outputs: Parts, inputs: One, opts: object = None) -> TorchWork:
        input, parts = _one(inputs), _parts(outputs)
        whole = _concatenated(parts, input, fill=False)[0] if parts else None
        work = self._comm(input).gather(whole, input, _root(opts), None, _async(opts))
        return self._work(joined([work], None if whole is None else _spread(whole, parts)), parts)

    @call("scatter_", "scatter")
    def scatter(self, outputs: One, inputs: Parts, opts: object = None) -> TorchWork:
        output, parts = _one(outputs), _parts(inputs)
        whole, counts = _concatenated(parts, output, fill=True) if parts else (None, None)
        work = self._comm(output).scatter(output, whole, _root(opts), counts, _async(opts))
        return self._work(work, (output,))

    @call("alltoall_", "all_to_all")
    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: object = None) -> TorchWork:
        return self._work(self._comm(inputs[0]).all_to_all(outputs, inputs, _async(opts)), outputs)

    @call("alltoall_base_", "all_to_all")
    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_rows: list[int],
        input_rows: list[int],
        opts: object = None,
    ) -> TorchWork:
        outputs, inputs = self._split(output, output_rows), self._split(input, input_rows)
        return self._work(self._comm(input).all_to_all(outputs, inputs, _async(opts)), (output,))

    @call("barrier", "barrier")
    def barrier(self, opts: object = None) -> TorchWork:
        """Also ends the calls before it, as Gloo's does."""
        release_held()
        earlier, self._in_flight = self._in_flight, deque()
        for device in devices.in_use():
            device.current_stream().synchronize()
        return self._work(joined([*earlier, self._cpu.barrier(async_op=True)]), ())

    @call("send", "send")
    def send(self, tensors: One, peer: int, tag: int = 0) -> TorchWork:
        work = self._pairs.transfer(_one(tensors), peer, tag, sending=True)
        return TorchWork(work, [_one(tensors)], self._completer)

    @call("recv_", "recv")
    def recv(self, tensors: One, peer: int, tag: int = 0) -> TorchWork:
        work = self._pairs.transfer(_one(tensors), peer, tag, sending=False)
        return TorchWork(work, [_one(tensors)], self._completer, lambda: peer)

    @call("recv_any_source_", "recv")
    def recv_anysource(self, tensors: One, tag: int = 0) -> TorchWork:
        work, source = self._pairs.receive_from_any(_one(tensors), tag)
        return TorchWork(work, [_one(tensors)], self._completer, source.result)

    # Torch 2.11 and 2.12 call these by other names.
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def calls_in_flight(self) -> TorchWork:
        release_held()
        return TorchWork(joined(list(self._in_flight)), (), self._completer)

    def abort(self) -> None:
        for other in self.others.values():
            other.abort()
        for transport in self._endpoint.transports():
            transport.abort()
        self.shutdown()

    def shutdown(self) -> None:
        atexit.unregister(self.shutdown)
        with suppress(CommError):
            release_held()
        self._completer.close(_EXIT_SECONDS)
        self._watchdog.stop()
        while self.others:
            self.others.popitem()[1].shutdown()
        self._endpoint.close(_EXIT_SECONDS)

    def set_timeout(self, timeout: timedelta) -> None:
        self._endpoint.timeout = timeout.total_seconds()

    def get_group_store(self) -> dist.Store:
        return self._store

    # A group with no C++ backend inside must keep these itself. C++ asks by these names.
    def getBackendName(self) -> str:
        return "onemesh"

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def _comm(self, tensor: Tensor) -> Communicator:
        if held:
            release_held()
        return self._cpu if tensor.is_cpu else self._endpoint.group(self._ranks, tensor.device, checked=True)

    def _work(self, work: Work | None, result: Tensors, /) -> TorchWork:
        if work is None:
            return self._finished
        with suppress(IndexError):
            while self._in_flight[0].done():
                self._in_flight.popleft()
        self._in_flight.append(work)
        return TorchWork(work, result, self._completer)

    def _allgather(self, parts: Tensors, input: Tensor, async_op: bool) -> Work | None:
        whole, counts = _concatenated(parts, input, fill=False)
        return joined([self._comm(input).all_gather(whole, input, counts, async_op)], _spread(whole, parts))

    def _allreduce_sparse(self, tensor: Tensor, op: str) -> TorchWork:
        """As DDP asks for the gradient of a sparse embedding. It has finished on return."""
        if op != "sum":
            raise ValueError(f"Sparse tensors can only be summed, but the op is {op}.")
        comm, own = self._comm(tensor), tensor.detach().coalesce()
        entries = torch.empty(comm.size, dtype=torch.int64, device=tensor.device)
        comm.all_gather(entries, entries.new_tensor(len(own.values())))
        gathered = []
        for rows in (own.indices().t(), own.values()):
            gathered.append(rows.new_empty(int(entries.sum()), *rows.shape[1:]))
            comm.all_gather(gathered[-1], rows, (entries * rows.shape[1:].numel()).tolist())
        with torch.no_grad():
            total = torch.sparse_coo_tensor(gathered[0].t(), gathered[1], tensor.shape, check_invariants=True)
            tensor.copy_(total.coalesce())
        return TorchWork(None, (tensor,), self._completer)

    def _split(self, tensor: Tensor, rows: list[int]) -> Tensors:
        size = len(self._ranks)
        if not rows and len(tensor) % size:
            raise ValueError(f"all_to_all_single cannot split {len(tensor)} rows evenly over {size} ranks.")
        return tensor.detach().split(rows or [len(tensor) // size] * size)
