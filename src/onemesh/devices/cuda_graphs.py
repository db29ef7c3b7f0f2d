"""Launches a compiled kernel as one CUDA graph, where launches cost more than the copies that this needs.

A graph reads and writes fixed addresses. Inputs that stay put, as parameters do, are read where they are; the
others are copied in. Results are copied out, because the controller may keep them past the next run.
"""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from onemesh.devices.device import Kernel
from onemesh.layout.strides import may_overlap
from onemesh.torch_compat import internals

Tensors = Sequence[torch.Tensor]
Capture = Callable[[Kernel, Tensors], tuple[Callable[[], None], Tensors]]

# A launch takes about 5 µs, in which a GPU copies well over this much.
_BYTES_A_LAUNCH = 1 << 20
_WARM_RUNS = 2  # Inductor tunes its kernels in the first, and the second shows which inputs move
_MOST_CAPTURES = 4

_graphs: "weakref.WeakSet[torch.cuda.CUDAGraph]" = weakref.WeakSet()


@functools.cache
def _capture_stream() -> torch.cuda.Stream:
    """One for all captures, since a pool's memory is reused only on the stream that it came from."""
    return torch.cuda.Stream()


def capture(kernel: Kernel, inputs: Tensors) -> tuple[Callable[[], None], Tensors]:
    """What replays `kernel(*inputs)`, and the tensors that a replay fills. Nothing has run yet.

    All graphs share one pool. That is safe in any order, because nothing in it is read after its own replay's copies.
    """
    graph, stream, earlier = torch.cuda.CUDAGraph(), _capture_stream(), next(iter(_graphs), None)
    stream.wait_stream(torch.cuda.current_stream())
    # Not `torch.cuda.graph`, which drains the GPU first, and stays on its stream if the capture fails.
    with torch.cuda.stream(stream):
        # A pool ends with its last graph. NCCL's threads go on making CUDA calls meanwhile.
        graph.capture_begin(pool=earlier.pool() if earlier else None, capture_error_mode="thread_local")
        try:
            results = kernel(*inputs)
        finally:
            graph.capture_end()
    torch.cuda.current_stream().wait_stream(stream)
    _graphs.add(graph)
    return graph.replay, results


class Replayed:
    """Stands for `kernel`, and calls it wherever a graph is not safe or does not pay."""

    def __init__(
        self, kernel: Kernel, written: Sequence[int], launches: int, capture: Capture = capture
    ) -> None:
        self._kernel, self._written, self._capture = kernel, set(written), capture
        self._budget = launches * _BYTES_A_LAUNCH
        self._addresses: list[int] = []
        self._moving: dict[int, Any] = {}  # by the input's place, the buffer that the graph reads instead
        self._replay: Callable[[], None] | None = None
        self._results: Tensors = ()
        self._result_bytes = self._runs = self._captures = 0

    def __call__(self, *tensors: torch.Tensor) -> Tensors:
        addresses = [tensor.data_ptr() for tensor in tensors]
        for place, (now, before) in enumerate(zip(addresses, self._addresses)):
            if now != before and place not in self._moving:
                self._moving[place], self._replay, self._results = None, None, ()
        self._addresses = addresses
        self._runs += 1
        if self._replay is None and self._runs > _WARM_RUNS and self._captures < _MOST_CAPTURES:
            self._record(tensors)
        if self._replay is None:
            results = self._kernel(*tensors)
            self._result_bytes = sum(result.nbytes for result in results)
            return results
        internals.copy_all(list(self._moving.values()), [tensors[place] for place in self._moving])
        self._replay()
        results = [_like(result) for result in self._results]
        internals.copy_all(results, self._results)
        return results

    def _record(self, tensors: Tensors) -> None:
        moving = [tensors[place] for place in self._moving]
        copied = self._result_bytes + sum(tensor.nbytes for tensor in moving)
        self._captures += 1
        # Nothing can be copied into an expanded tensor.
        expanded = any(may_overlap(tensor.shape, tensor.stride()) for tensor in moving)
        if copied <= self._budget and self._written.isdisjoint(self._moving) and not expanded:
            try:
                self._moving = {place: _like(tensors[place]) for place in self._moving}
                inputs = [self._moving.get(place, tensor) for place, tensor in enumerate(tensors)]
                self._replay, self._results = self._capture(self._kernel, inputs)
                return
            except Exception:  # An op that waits for the device, or too little memory.
                self._moving = dict.fromkeys(self._moving)
        self._captures = _MOST_CAPTURES


def _like(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.new_empty_strided(tensor.shape, tensor.stride())
