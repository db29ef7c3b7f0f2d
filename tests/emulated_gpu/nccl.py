"""NCCL's rules, with Gloo to carry the bytes.

As with the real one, a call returns at once and runs on a stream of the communicator's. It never raises for a peer
that has gone: it hangs until it is aborted, and then leaves garbage.
"""

import os
import queue
import socket
import threading
import types
from concurrent.futures import Future
from datetime import timedelta

import torch
import torch.distributed as dist

from . import streams
from .library import clocks, host_view, note_use, report

# A call that has waited for this long is reported as a hang, and ended.
PATIENCE = 120
_REFUSED_DTYPES = (torch.int16, torch.uint16, torch.uint32, torch.uint64)


class _Work:
    def __init__(self, event, tensors):
        self._event, self._tensors = event, tensors  # torch keeps them until they are waited for

    def wait(self):
        self._event.wait()
        self._tensors = None


class _Call:
    """`carry(*inputs)` gives a value for each of `outputs`. It runs on the communicator's thread, on copies."""

    def __init__(self, carry, inputs, outputs):
        self._carry, self._inputs = carry, [host_view(tensor).clone() for tensor in inputs]
        self._rooms, self._lock = [host_view(tensor) for tensor in outputs], threading.Lock()
        self._memory = [tensor.untyped_storage() for tensor in outputs]
        self.future = Future()

    def run(self):
        try:
            self.finish(self._carry(*self._inputs))
        except RuntimeError:
            timer = threading.Timer(PATIENCE, self._give_up)
            timer.daemon = True
            timer.start()

    def finish(self, values=None):
        with self._lock:
            if not self.future.done():
                for place, room in enumerate(self._rooms):
                    room.view(torch.uint8).fill_(0x7B) if values is None else room.copy_(values[place])
                self._rooms = self._memory = self._inputs = None
                self.future.set_result(None)

    def _give_up(self):
        if not self.future.done():
            report("hang: an NCCL call waits for a peer that never makes it, and nothing aborts it")
            self.finish()


class ProcessGroupNCCL:
    """Stands for torch's backend, and for the ProcessGroup round it. `calls` lists the library's functions used."""

    supports_coalescing = True
    made = 0
    calls = []  # noqa: RUF012
    _grouping = threading.local()

    @staticmethod
    def Options(is_high_priority_stream=False):
        return types.SimpleNamespace()

    def __init__(self, store, rank, size, options):
        self._store, self._rank, self._size = store, rank, size
        self._queue, self._flying, self._batch, self._ended = queue.SimpleQueue(), [], None, False

    def rank(self):
        return self._rank

    def size(self):
        return self._size

    def eager_connect_single_device(self, device):
        seat = f"{os.environ.get('NCCL_HOSTID', socket.gethostname())} {device}"
        self._store.set(f"seat {self._rank}", seat)
        if len({self._store.get(f"seat {rank}") for rank in range(self._size)}) < self._size:
            raise dist.DistBackendError("NCCL error: invalid usage. Duplicate GPU detected")
        options = dist.ProcessGroupGloo._Options()
        options._devices = [dist.ProcessGroupGloo.create_device(hostname=self._store.host)]
        options._timeout, options._threads = timedelta(seconds=PATIENCE), 1
        self._gloo = dist.ProcessGroupGloo(self._store, self._rank, self._size, options)
        self._device, self._stream = device, streams.Stream(device)
        ProcessGroupNCCL.made += 1
        threading.Thread(target=self._serve, daemon=True).start()

    def _serve(self):
        while call := self._queue.get():
            call.run()
            del call
        del self._gloo

    def _start(self, name, carry, inputs, outputs):
        if self._ended:
            raise dist.DistBackendError("NCCL communicator was aborted")
        for tensor in (*inputs, *outputs):
            assert (
                tensor.device == self._device
                and tensor.is_contiguous()
                and tensor.dtype not in _REFUSED_DTYPES
            )
        self.calls.append((name, (*inputs, *outputs)[0].dtype))
        del self.calls[:-1000]
        self._stream.wait_stream(streams.current_stream())
        with streams.stream(self._stream):
            streams.finish_transfers()
            for tensors, writes in ((inputs, False), (outputs, True)):
                for tensor in tensors:
                    note_use(tensor, writes, b"NCCL")
            call = _Call(carry, inputs, outputs)
            streams.begin_transfer(call.future)
        self._flying = [*(earlier for earlier in self._flying if not earlier.future.done()), call]
        if self._ended:  # meanwhile, by another thread
            call.finish()
        self._queue.put(call)
        return _Work(self._stream.record_event(), (inputs, outputs))

    # Collectives

    def broadcast(self, tensor, root):
        def carry(data):
            self._gloo.broadcast(data, root).wait()
            return [data]

        return self._start("broadcast", carry, [tensor], [] if self._rank == root else [tensor])

    def _reduced(self, data, op):
        self._gloo.allreduce(data, op).wait()
        return [data]

    def allreduce(self, tensor, op):
        return self._start("all_reduce", lambda data: self._reduced(data, op), [tensor], [tensor])

    def reduce(self, tensor, root, op):
        outputs = [tensor] if self._rank == root else []
        return self._start("reduce", lambda data: self._reduced(data, op), [tensor], outputs)

    def all_gather_single(self, whole, part):
        assert whole.numel() == self._size * part.numel()

        def carry(data):
            parts = [torch.empty_like(data) for _ in range(self._size)]
            self._gloo.allgather([parts], [data]).wait()
            return [torch.cat(parts)]

        return self._start("all_gather", carry, [part], [whole])

    def reduce_scatter_single(self, part, whole, options):
        assert whole.numel() == self._size * part.numel()

        def carry(data):
            return [self._reduced(data, options.reduceOp)[0].view(self._size, -1)[self._rank]]

        return self._start("reduce_scatter", carry, [whole], [part])

    # Sends and receives, which match by order. Only those of one batch are under way together.

    def _get_backend(self, device):
        return self

    def _start_coalescing(self, device):
        self._batch = [], []

    def send(self, tensors, peer, tag):
        self._batch[0].append((peer, tensors[0]))

    def recv(self, tensors, peer, tag):
        self._batch[1].append((peer, tensors[0]))

    def _end_coalescing(self, device):
        (sends, receives), self._batch = self._batch, None
        targets = [peer for peer, _ in sends]
        rooms = [(peer, torch.empty_like(host_view(tensor))) for peer, tensor in receives]

        def carry(*outgoing):
            works = [self._gloo.send([data], peer, 0) for peer, data in zip(targets, outgoing)]
            for work in works + [self._gloo.recv([room], peer, 0) for peer, room in rooms]:
                work.wait()
            return [room for _, room in rooms]

        return self._start(
            "send_recv", carry, *([tensor for _, tensor in side] for side in (sends, receives))
        )

    # Endings

    def shutdown(self):
        for call in self._flying:
            call.future.result()
        self._end()

    def _group_start(self):
        self._grouping.aborted = []

    def _group_end(self):
        for group in vars(self._grouping).pop("aborted"):
            group._end()

    def abort(self):
        if hasattr(self._grouping, "aborted"):
            self._grouping.aborted.append(self)
            return
        if set(streams.transfers_before(clocks.diagonal())) - {call.future for call in self._flying}:
            report(
                "hang: a communicator is aborted by itself while another's call is stuck, and would wait for that"
            )
        self._end()

    def _end(self):
        self._ended = True
        for call in self._flying:
            call.finish()
        self._queue.put(None)
