"""CUDA graphs: a capture notes ops and changes nothing, and a replay runs them on the very same memory."""

import itertools
import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from . import streams

_numbers = itertools.count(1)
_users = {}  # by pool, the graphs that have used it


def graph_pool_handle():
    return 0, next(_numbers)


class _Noting(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.overwritten = [], []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        given = dict(zip((argument.name for argument in op._schema.arguments), args)) | kwargs
        for argument in op._schema.arguments:
            if argument.alias_info and argument.alias_info.is_write:
                self.overwritten += [(t, t.clone()) for t in tree_leaves(given.get(argument.name))]
        result = op(*args, **kwargs)
        if not op.is_view:
            self.calls.append((op, args, kwargs, result))
        return result


class CUDAGraph:
    def __init__(self):
        self.invalidated = False
        self._noting, self._pool = _Noting(), None

    def capture_begin(self, pool=None, capture_error_mode="global"):
        if streams.current_stream() == streams.default_stream():
            raise RuntimeError("CUDA graphs must be captured on a non-default stream.")
        self._pool = pool or graph_pool_handle()
        assert self._pool not in _users or _users[self._pool], "all graphs of this pool have been freed"
        _users.setdefault(self._pool, weakref.WeakSet()).add(self)
        streams.capture.graph = self
        self._noting.__enter__()

    def capture_end(self):
        self._noting.__exit__(None, None, None)
        streams.capture.graph = None
        for tensor, before in reversed(self._noting.overwritten):
            tensor.copy_(before)
        self._noting.overwritten.clear()
        streams.host_has_seen(
            streams.current_stream().clock
        )  # On a GPU nothing has run, so nothing can race.
        if self.invalidated:
            raise torch.AcceleratorError(
                "CUDA error: operation failed due to a previous error during capture"
            )

    def replay(self):
        stream = streams.current_stream().cuda_stream
        for op, args, kwargs, result in self._noting.calls:
            for room, fresh in zip(tree_leaves(result), tree_leaves(op(*args, **kwargs))):
                if torch.is_tensor(room) and room is not fresh:
                    room.record_stream(streams.Stream(number=stream))  # as the graph's own pool does
                    room.copy_(fresh)

    def pool(self):
        return self._pool


class graph:
    """As torch's, which stays on the capture's stream if the capture fails."""

    def __init__(self, cuda_graph, pool=None, stream=None, capture_error_mode="global"):
        self._graph, self._pool, self._stream = cuda_graph, pool, stream or streams.Stream()

    def __enter__(self):
        streams.synchronize()
        self._before = streams.current_stream()
        streams.set_stream(self._stream)
        self._graph.capture_begin(self._pool)

    def __exit__(self, *error):
        self._graph.capture_end()
        streams.set_stream(self._before)
