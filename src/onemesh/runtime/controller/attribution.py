"""While a profile is open, adds to each command's site the module that gave it."""

import bisect
import contextlib
import sys
import time
from collections.abc import Iterator
from types import FrameType
from typing import Any

from onemesh.runtime.controller.stream import Stream
from onemesh.runtime.protocol.commands import Command, Move, Run
from onemesh.torch_compat import internals


class Attribution:
    """An op of a backward pass gets the line and the module of the forward op that made its autograd node."""

    def __init__(self) -> None:
        self.seconds = 0.0  # its own, which are no part of the job's
        self._names: dict[int, dict[int, str]] = {}  # by outermost module
        self._nodes = [internals.next_node_number()]  # how many there were, at each of the sites
        self._sites: list[Any] = [None]

    def site(self, site: Any) -> Any:
        if (node := internals.running_node_number()) is not None:
            place = bisect.bisect_right(self._nodes, node)
            return self._sites[place] if 0 < place < len(self._sites) else site
        site = (*site[:2], self._module())
        if internals.next_node_number() > self._nodes[-1]:
            self._nodes.append(internals.next_node_number())
            self._sites.append(site)
        return site

    def _module(self) -> str:
        calls, frame = list[FrameType](), sys._getframe().f_back
        while frame is not None:
            if frame.f_code is internals.MODULE_CALL:
                calls.append(frame)
            frame = frame.f_back
        if not calls:
            return ""
        inner, outer = calls[0].f_locals["self"], calls[-1].f_locals["self"]
        if id(outer) not in self._names:
            self._names[id(outer)] = {id(module): name for name, module in outer.named_modules()}
        name = self._names[id(outer)].get(id(inner))
        return f"{name} ({type(inner).__name__})" if name else type(inner).__name__


@contextlib.contextmanager
def attributing(stream: Stream) -> Iterator[Attribution]:
    """Inside another such block, it gives that one's."""
    if (known := vars(stream).get("attribution")) is not None:
        yield known
        return
    attribution, emit = Attribution(), stream.emit

    def attributed(command: Command) -> None:
        if type(command) is Run or type(command) is Move:
            start = time.thread_time()
            command.site = attribution.site(command.site)
            attribution.seconds += time.thread_time() - start
        emit(command)

    vars(stream).update(emit=attributed, attribution=attribution)
    try:
        yield attribution
    finally:
        del vars(stream)["emit"], vars(stream)["attribution"]
