"""A second stream for thin work, such as that at the edges of a grid's block, to run beside the bulk."""

import contextlib
import functools

import torch

from onemesh import devices
from onemesh.devices.device import Device, Stream


class SideStream:
    """On a CPU the work runs in turn. Those with one `purpose` share a stream."""

    def __init__(self, device: torch.device, purpose: str) -> None:
        self._device = devices.get(device)
        self._stream = _stream(self._device, purpose)

    def fork(self) -> None:
        """What is given to this stream from now on follows all that the current stream has been given."""
        self._stream.wait_stream(self._device.current_stream())

    def current(self) -> contextlib.AbstractContextManager[object]:
        return self._device.using(self._stream)

    def join(self) -> None:
        self._device.current_stream().wait_stream(self._stream)


@functools.cache
def _stream(device: Device, purpose: str) -> Stream:
    return device.new_stream()
