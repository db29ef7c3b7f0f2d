"""The loop that runs the controller's commands, in order."""

import gc
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from onemesh import devices
from onemesh.comm.endpoint import Endpoint
from onemesh.devices import inventory
from onemesh.protocol import commands
from onemesh.protocol.channel import Channel
from onemesh.protocol.commands import Command, Failure, Piece, Reply, Route, Site, Step, Task
from onemesh.protocol.graphs import Graph
from onemesh.protocol.pieces import Packed, pack, unpack
from onemesh.worker import hardware, heap
from onemesh.worker.collaboration import Collaboration
from onemesh.worker.graphs.running import Graphs
from onemesh.worker.peers import Peers
from onemesh.worker.recorder import Recorder
from onemesh.worker.routes import Mover
from onemesh.worker.settings import settings
from onemesh.worker.steps import Runner
from onemesh.worker.values import Values, allocate, conformed

# Longer than a pause for data or for a checkpoint: faulting the heap back in can take as long as a step.
_IDLE_SECONDS = 20.0
_UPKEEP_SECONDS = 0.02
# A batch is thousands of tuples, none in a cycle: by default each would set off several collections.
_YOUNG_OBJECTS = 20_000


class Worker:
    def __init__(self, worker_id: int, channel: Channel, endpoint: Endpoint) -> None:
        self.id = worker_id
        self.channel = channel
        self.values = Values(worker_id)
        self.plans: dict[int, Any] = {}
        self.peers = Peers(worker_id, endpoint)
        self.recorder = Recorder(self.values)
        self._mover = Mover(self.values, self.peers, self.recorder)
        self._collaboration = Collaboration(self.values, self.peers, self.recorder)
        self._graphs = Graphs(self.values, self.peers, self._mover, self.recorder, channel.send)
        self.handlers: dict[int, Callable[..., Any]] = {
            commands.RUN: self._run,
            commands.FREE: self.values.free,
            commands.MOVE: self._move,
            commands.UPLOAD: self._upload,
            commands.DEFINE: self._define,
            commands.FORGET: lambda plan: self.plans.pop(plan, None),
            commands.FETCH: self._fetch,
            commands.TAINT: self.values.taint,
            commands.GRAPH: self._graph,
            commands.CALL: self._call,
            commands.ASK: self._ask,
            commands.MEET: self._meet,
            commands.BIND: self.peers.bind,
            commands.SETTINGS: settings.follow,
        }

    def serve(self) -> None:
        """Run until the controller's end of the channel closes, which raises ConnectionError."""
        handlers, recorder = self.handlers, self.recorder
        gc.set_threshold(_YOUNG_OBJECTS)
        memory, clock, due = heap.Heap(), time.monotonic, 0.0
        while True:
            start = time.time()
            if not self.channel.ready(_IDLE_SECONDS):
                heap.give_back()
            batch = self.channel.receive()
            if recorder.active:
                recorder.ran("wait for commands", "wait", start)
            for command in batch:
                if recorder.active:
                    self._run_recorded(command)
                else:
                    handlers[command[1]](*command[2:])
                if clock() > due:
                    memory.bound()
                    self.values.resolve(wait=False)
                    due = clock() + _UPKEEP_SECONDS
            batch = command = None

    def _run_recorded(self, command: Command) -> None:
        code, start = command[1], time.time()
        self.handlers[code](*command[2:])
        if code == commands.RUN or code == commands.CALL:
            self.peers.wait_for_device()
            name = self.plans[command[2]].step.name if code == commands.RUN else command[3].name
            self.recorder.ran(name, "compute", start)
        elif code not in (commands.FREE, commands.GRAPH) and self.recorder.active:
            name, kind = ("move", "communication") if code == commands.MOVE else ("controller", "wait")
            self.recorder.ran(name, kind, start)

    def _run(
        self, plan: int, inputs: Sequence[int], outputs: Sequence[int], scalars: Any, site: Site
    ) -> None:
        self.plans[plan](self.values, inputs, outputs, scalars, site)

    def _move(self, plans: Sequence[int], *rest: Any) -> None:
        self._mover.start([self.plans[plan] for plan in plans], *rest)

    def _upload(self, handle: int, packed: Packed, piece: Piece, device_type: str) -> None:
        device = devices.get(self.peers.device(device_type))
        tensor = device.upload(unpack(packed))
        # On the host that is still the message's memory, which is not aligned as kernels would like.
        self.values[handle] = (
            allocate(piece, device.where).copy_(tensor) if device.is_host else conformed(tensor, piece)
        )

    def _define(self, plan: int, part: Step | Route) -> None:
        self.plans[plan] = Runner(part, self.peers.device) if isinstance(part, Step) else part

    def _fetch(self, request: int, handle: int, senders: int, number: bool) -> None:
        answer: Any
        try:
            piece = self.values.checked(handle)
            answer = None if not senders >> self.id & 1 else piece.item() if number else pack(piece)
        except Exception as error:
            answer = self.values.failure(error, "a fetch", ("<worker>", self.id))
        self.channel.send(Reply(request, answer))

    def _graph(self, plan: int, inputs: Sequence[int], outputs: Sequence[int], *rest: Any) -> None:
        if isinstance(graph := self.plans[plan], Graph):
            self.plans[plan] = self._graphs.prepared(graph, len(inputs) + len(outputs))
        self.plans[plan](inputs, outputs, *rest)

    def _call(self, request: int | None, task: Task) -> None:
        reply = self._collaboration.run(task)
        if request is not None:
            self.channel.send(Reply(request, reply))

    def _ask(self, request: int, question: str, args: Sequence[Any]) -> None:
        self.channel.send(Reply(request, QUESTIONS[question](self, *args)))

    def _meet(self, addresses: Mapping[int, Any], threads: int) -> None:
        self.peers.endpoint.add_peers(addresses)
        torch.set_num_threads(threads)

    def finish(self) -> list[Failure]:
        """Wait for all work, and give the failures since the last call."""
        self.values.land_all()
        self.values.resolve(wait=True)
        self.peers.wait_for_device()
        news, self.values.news = self.values.news, {}
        return list(news.values())

    def profile(self, recording: bool) -> tuple[int, Any]:
        """The bytes sent so far, and the record since the last call."""
        self.values.land_all()
        return self.peers.bytes_sent, self.recorder.collect(stop=not recording)


QUESTIONS: dict[str, Callable[..., Any]] = {
    "finish": Worker.finish,
    "profile": Worker.profile,
    "memory": lambda worker: worker.values.memory_bytes(),
    "gpus": lambda worker, device_type: inventory.gpus(device_type),
    "pin": lambda worker, cpus: hardware.pin(cpus[worker.id]),
}
