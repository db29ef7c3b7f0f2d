"""A second stream for the thin work at a block's edges, so that it runs beside the interior."""

import contextlib
import functools
from collections.abc import Iterator

import torch


class SideStream:
    """On a CPU there is none, and the work runs in turn."""

    def __init__(self, device: torch.device, purpose: str) -> None:
        self._device = device
        self._stream = _stream(device, purpose) if device.type == "cuda" else None

    def fork(self) -> None:
        """What is given to this stream from now on follows all that the current stream has been given."""
        if self._stream is not None:
            self._stream.wait_stream(torch.cuda.current_stream(self._device))

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        with contextlib.nullcontext() if self._stream is None else torch.cuda.stream(self._stream):
            yield

    def join(self) -> None:
        if self._stream is not None:
            torch.cuda.current_stream(self._device).wait_stream(self._stream)


@functools.cache
def _stream(device: torch.device, purpose: str) -> torch.cuda.Stream:
    # High priority, or its small kernels would queue behind all the blocks of the interior's.
    return torch.cuda.Stream(device, priority=-1)
