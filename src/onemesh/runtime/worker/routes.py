"""Runs a worker's part of a move, stage by stage. The last stage is waited for only when its result is used."""

import functools
from collections import deque
from collections.abc import Callable, Sequence

import torch

from onemesh import devices
from onemesh.comm.failure import CommError
from onemesh.comm.transports.cpu import CPU
from onemesh.comm.work import Work
from onemesh.layout.moves import AllReduce, Exchange, Neutral, ReduceScatter, Stage
from onemesh.runtime.protocol.commands import Aborted, Failure, Route, Site
from onemesh.runtime.worker import moves
from onemesh.runtime.worker.moves import Tensors
from onemesh.runtime.worker.peers import Peers
from onemesh.runtime.worker.recorder import Recorder
from onemesh.runtime.worker.values import PendingMove, Poisoned, Values, allocate, conformed, memory_of

# Sends whose results are on other workers only. Past this many, the oldest is waited for.
_MOST_SENDS = 64
# A larger all-reduce takes so long that the way to start it does not matter.
_MOST_WAITED_BYTES = 1 << 18
# A reduce-scatter keeps its whole input until it is waited for, and a gradient's first use is the optimizer's step.
MOST_SCATTERS = 8


class Mover:
    def __init__(self, values: Values, peers: Peers, recorder: Recorder) -> None:
        self._values, self._peers, self._recorder = values, peers, recorder
        self._sends: deque[tuple[Work, PendingMove]] = deque()
        self._aborted: Aborted | None = None  # the last that the controller was told of
        self._scatters: deque[int] = deque()  # a result of each of the latest

    def start(
        self, routes: Sequence[Route], inputs: Sequence[int], outputs: Sequence[int], share: bool, site: Site
    ) -> None:
        """Routes that come together have the same kinds of stages. With `share`, a result may be its input."""
        values = self._values
        self._finish_sends()
        pieces, failures = zip(*map(self._source, routes, inputs))
        reached = [0]  # the stage
        try:
            behind = values.checks.behind(inputs[0]) if routes[0].leaving else ()
            checks = [self._peers.notify(routes[0], failures[0], behind)]
            pieces = tuple(map(self._or_zeros, routes, pieces))
            sources = [memory_of(piece) for piece in pieces]
            works, arrive = self._stages(routes, pieces, reached, site)
        except Exception as error:
            failure = values.failure(error, "a move", site)
            self._abandon(routes[0], reached[0])
            if routes[0].target is not None:
                values.fail(outputs, failure)
            return

        work = works[-1] if works else None
        checks += [work.check for work in works]
        if values.checks.masks and routes[0].target is not None:
            for source, result in zip(inputs, outputs):
                values.checks.mark([result], values.checks.mask_of([source]))

        def finish() -> list[torch.Tensor | Failure | None]:
            try:
                results = arrive()
            except CommError:
                if routes[0].target is not None:
                    raise
                return [None] * len(routes)
            if routes[0].target is not None:
                values.depend(outputs, filter(None, checks), "a move", site)
            return [
                route.target and (failure or self._target(route, result, None if share else source))
                for route, result, failure, source in zip(routes, results, failures, sources)
            ]

        move = PendingMove(outputs, finish, set(sources), site)
        values.expect(move)
        if work is None:
            values.finish_move(move)
        elif routes[0].target is None:
            self._sends.append((work, move))
        elif isinstance(routes[0].stages[-1], ReduceScatter):
            self._scatters.append(outputs[0])
            if len(self._scatters) > MOST_SCATTERS and (old := values.arriving.get(self._scatters.popleft())):
                values.finish_move(old)

    def reducer(self, route: Route, in_place: bool) -> Callable[[int, int, Site], bool] | None:
        """For a small all-reduce on CPUs whose result is needed at once: what runs it to its end, with less overhead
        than `start`. That says False, with nothing done, where a failure or a profile needs the long way.
        """
        stage, piece, values = route.stages[0] if len(route.stages) == 1 else None, route.target, self._values
        if not isinstance(stage, AllReduce) or route.device_types != ("cpu", "cpu") or route.leaving:
            return None
        if (
            piece is None
            or piece != route.source
            or piece.nbytes > _MOST_WAITED_BYTES
            or len(stage.group) < 2
        ):
            return None

        def reduce(source: int, result: int, site: Site) -> bool:
            if source not in values or values.checks.masks or self._recorder.active:
                return False
            try:
                total = values[source] if in_place else values[source].clone()
            except RuntimeError:  # no memory
                return False
            try:
                self._peers.group(stage.group, CPU).all_reduce(total, stage.op)
                values[result] = total if in_place else conformed(total, piece)
            except CommError as error:
                values.fail([result], values.failure(error, "a move", site))
            return True

        return reduce

    def _source(self, route: Route, handle: int) -> tuple[torch.Tensor | None, Failure | None]:
        try:
            return None if route.source is None else self._values[handle], None
        except Poisoned as poisoned:
            return None, poisoned.failure

    def _or_zeros(self, route: Route, piece: torch.Tensor | None) -> torch.Tensor:
        """A failed piece still takes part, so that no other worker is left waiting."""
        if piece is not None:
            return piece
        if route.source is None:
            assert route.target is not None
            return torch.empty(0, dtype=route.target.dtype, device=self._wire(route))
        return allocate(route.source, self._peers.device(route.device_types[0])).zero_()

    def _abandon(self, route: Route, reached: int) -> None:
        """This worker cannot take part in a stage, nor in those after it. The controller mends their groups."""
        for stage in route.stages[reached:]:
            if not isinstance(stage, Neutral) and len(stage.group) > 1:
                own = self._peers.device(route.device_types[0]) if route.source else CPU
                aborted = self._peers.abort(
                    stage.group, self._wire(route) if isinstance(stage, Exchange) else own
                )
                if aborted != self._aborted:
                    self._aborted = aborted
                    self._values.tell(aborted)

    def _wire(self, route: Route) -> torch.device:
        here, there = route.device_types
        return self._peers.device(here) if here == there else CPU

    def _target(self, route: Route, result: torch.Tensor, source: int | None) -> torch.Tensor:
        assert route.target is not None
        device = self._peers.device(route.device_types[1])
        if result.device != device and result.is_cpu:
            return conformed(devices.get(device).upload(result), route.target)
        if result.device != device or (source is not None and memory_of(result) == source):
            return allocate(route.target, device).copy_(result)
        return conformed(result, route.target)

    def _stages(
        self, routes: Sequence[Route], pieces: Tensors, reached: list[int], site: Site
    ) -> tuple[list[Work], Callable[[], Tensors]]:
        """The communication of all stages, and what waits for the last and gives the results.

        `reached` gets the place of the stage that is being started.
        """
        works, mine = [], False
        arrive: Callable[[], Tensors] = lambda: pieces  # noqa: E731
        for reached[0], stages in enumerate(zip(*(route.stages for route in routes))):
            if isinstance(stages[0], Exchange | Neutral) or len(stages[0].group) > 1:
                work, results, buffers = self._stage(routes[0], stages, arrive(), mine)
                arrive, mine = (
                    functools.partial(
                        _after, self._recorder.started(work, buffers, routes[0], site), results
                    ),
                    True,
                )
                works += [work] if work else []
        return works, arrive

    def _stage(self, route: Route, stages: Sequence[Stage], pieces: Tensors, mine: bool) -> moves.Started:
        stage = stages[0]
        if isinstance(stage, Neutral):
            results = [moves.neutral(stage, pieces[0])]
            return None, lambda: results, results
        if isinstance(stage, Exchange):
            wire = self._wire(route)
            comm = self._peers.group(stage.group, wire) if stage.group else None
            return moves.exchange(comm, stage, pieces[0].to(wire), route.target and route.target.strides)
        comm = self._peers.group(stage.group, pieces[0].device)
        return moves.COLLECTIVES[type(stage)](comm, stages, pieces, mine)

    def _finish_sends(self) -> None:
        sends = self._sends
        while sends:
            work, move = sends[0]
            if move.handles[0] in self._values.arriving:
                if len(sends) < _MOST_SENDS and not work.done():
                    return
                self._values.finish_move(move)
            sends.popleft()


def _after(wait: Callable[[], None], results: Callable[[], Tensors]) -> Tensors:
    wait()
    return results()
