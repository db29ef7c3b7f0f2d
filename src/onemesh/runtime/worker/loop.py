"""The worker's main loop, which runs the controller's commands in order."""

import contextlib
import functools
import gc
import pickle
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any

import torch

from onemesh import devices
from onemesh.comm.endpoint import Endpoint
from onemesh.devices import inventory
from onemesh.runtime.protocol import commands, replays
from onemesh.runtime.protocol.channel import Channel
from onemesh.runtime.protocol.commands import Command, Failure, Graph, Record, Reply, Step
from onemesh.runtime.protocol.packing import pack, unpack
from onemesh.runtime.protocol.plans import part_of
from onemesh.runtime.worker import hardware, heap
from onemesh.runtime.worker.peers import Peers
from onemesh.runtime.worker.recorder import Recorder
from onemesh.runtime.worker.routes import Mover
from onemesh.runtime.worker.settings import settings
from onemesh.runtime.worker.spmd import JointRunner, SpmdRunner
from onemesh.runtime.worker.stalls import watched
from onemesh.runtime.worker.steps import HealingRunner, Runner
from onemesh.runtime.worker.values import Values, allocate, conformed

# Longer than a pause for data or for a checkpoint: faulting the heap back in can take as long as a step.
_IDLE_SECONDS = 20.0
_POLL_SECONDS = 0.02  # between looks at the size of the heap, and at pending checks
# A batch is thousands of objects, none in a cycle: by default each would set off several collections.
_YOUNG_OBJECTS = 20_000


_serving: list["Worker"] = []


def this_worker() -> "Worker":
    """For an SPMD call that runs plans."""
    return _serving[-1]


class Worker:
    def __init__(self, worker_id: int, channel: Channel, endpoint: Endpoint) -> None:
        self.id = worker_id
        self.channel = channel
        self.values = Values(worker_id, channel.send)
        self.peers = Peers(worker_id, endpoint)
        self.recorder = Recorder(self.values)
        self.mover = Mover(self.values, self.peers, self.recorder)
        self._spmd = SpmdRunner(self.values, self.peers)
        # A plan is a `Runner`, a `Route`, or a `Graph`, which becomes a function at its first run.
        self.plans: dict[int, Any] = {}
        self._sequences: dict[int, Sequence[replays.Pattern]] = {}
        self._interpreter = functools.cache(lambda kind: kind(self))
        self.handlers: dict[type[Command], Callable[..., object]] = {
            commands.Define: self._define,
            commands.Forget: self._forget,
            commands.Run: self._run,
            commands.Move: self._move,
            commands.RunGraph: self._run_graph,
            commands.Replay: self._replay,
            commands.RunSpmd: self._run_spmd,
            commands.Upload: self._upload,
            commands.Fetch: self._fetch,
            commands.Free: self._free,
            commands.Taint: self._taint,
            commands.Ask: self._ask,
            commands.Meet: self._meet,
            commands.Regroup: self._regroup,
            commands.Bind: self._bind,
            commands.ApplySettings: self._apply_settings,
        }

    def serve(self) -> None:
        """Run until the controller's end of the channel closes, which raises ConnectionError."""
        handlers, recorder, plans, values = self.handlers, self.recorder, self.plans, self.values
        run, free = commands.Run, commands.Free
        gc.set_threshold(_YOUNG_OBJECTS)
        _serving.append(self)
        memory, clock, due = heap.Heap(), time.monotonic, 0.0
        while True:
            start = time.time()
            if not self.channel.ready(_IDLE_SECONDS):
                heap.give_back()
            batch = self.channel.receive(may_drop=True)
            if recorder.active:
                recorder.ran("wait for commands", "wait", start)
            for kind, fields in zip(*batch):
                if recorder.active and kind is not commands.Replay:
                    self._run_recorded(kind(*fields))
                elif kind is run:  # These two are nearly all commands, so they are not even built.
                    _, plan, inputs, outputs, scalars, site = fields
                    plans[plan].run(values, inputs, outputs, scalars, site)
                elif kind is free:
                    if values.pop(fields[1], None) is None or values.checks.masks:
                        values.free(fields[1])
                    continue
                else:
                    handlers[kind](kind(*fields))
                if clock() > due:
                    memory.bound()
                    self.values.resolve(wait=False)
                    due = clock() + _POLL_SECONDS
            batch = fields = None

    def _run_recorded(self, command: Command) -> None:
        allocates = not isinstance(command, commands.Free) or command.handle in self.values.arriving
        if allocates and self.recorder.memory:
            with self.recorder.memory.watching():
                self._run_timed(command)
        else:
            self._run_timed(command)

    def _run_timed(self, command: Command) -> None:
        start = time.time()
        self.handlers[type(command)](command)
        if isinstance(command, commands.Run | commands.RunSpmd):
            self.peers.wait_for_device()
            work = self.plans[command.plan].step if isinstance(command, commands.Run) else command.call
            self.recorder.ran(
                work.name,
                "compute",
                start,
                command.site if isinstance(command, commands.Run) else command.call.site,
            )
        elif isinstance(command, commands.Move):
            self.recorder.ran(self.plans[command.plans[0]].name, "communication", start, command.site)
        elif not isinstance(command, commands.Free | commands.RunGraph) and self.recorder.active:
            self.recorder.ran("controller", "wait", start)

    def _define(self, define: commands.Define) -> None:
        part, shared = part_of(define.pickled, self.id)
        self.plans[define.plan] = self.runner(part, shared) if isinstance(part, Step) else part

    def runner(self, step: Step, shared: dict[Any, Any] | None = None) -> Runner:
        if step.function == commands.HEALING:
            return HealingRunner(step, self.peers.device)
        if step.group:
            return JointRunner(step, self._spmd, self.peers, self.recorder)
        return Runner(step, self.peers.device, shared)

    def prepared(self, step: Step) -> Runner:
        """One whose `compute` can be called at once, on pieces that are not images."""
        runner = Runner(step, self.peers.device)
        runner.prepare(self.values, ())
        return runner

    def _forget(self, forget: commands.Forget) -> None:
        self.plans.pop(forget.plan, None)

    def _run(self, run: commands.Run) -> None:
        self.plans[run.plan](self.values, run.inputs, run.outputs, run.scalars, run.site)

    def _move(self, move: commands.Move) -> None:
        routes = [self.plans[plan] for plan in move.plans]
        self.mover.start(routes, move.inputs, move.outputs, move.share, move.site)

    def _run_graph(self, run: commands.RunGraph) -> None:
        if isinstance(graph := self.plans[run.plan], Graph):
            given = len(run.inputs) + len(run.outputs)
            self.plans[run.plan] = self._interpreter(graph.interpreter).prepared(graph, given)
        self.plans[run.plan](run.inputs, run.outputs, run.numbers, run.last, run.site)

    def _replay(self, replay: commands.Replay) -> None:
        if replay.patterns is not None:
            self._sequences[replay.number] = replay.patterns
        for command in replays.joined(self._sequences[replay.number], replay, self.id):
            if isinstance(command, list):
                for handle in command:
                    self.values.free(handle)
            elif self.recorder.active:
                self._run_recorded(command)
            else:
                self.handlers[type(command)](command)

    def _run_spmd(self, run: commands.RunSpmd) -> None:
        with watched(self.recorder, self.peers.wait_for_device):
            reply = self._spmd.run(run.call)
        if run.request is not None:
            self.channel.send(Reply(run.request, reply))

    def _upload(self, upload: commands.Upload) -> None:
        device = devices.get(self.peers.device(upload.device_type))
        try:
            tensor, piece = device.upload(unpack(upload.packed)), upload.piece
            # On the host that is still the message's memory, which is not aligned as kernels would like.
            own = allocate(piece, device.where).copy_(tensor) if device.is_host else conformed(tensor, piece)
            self.values[upload.handle] = own
        except Exception as error:
            name = f"an upload of shape {upload.piece.shape}"
            self.values.fail([upload.handle], self.values.failure(error, name, ("<worker>", self.id)))

    def _fetch(self, fetch: commands.Fetch) -> None:
        answer: object = None
        try:
            piece = self.values.checked(fetch.handle)
            if fetch.senders >> self.id & 1:
                answer = piece.item() if fetch.as_number else pickle.PickleBuffer(pack(piece).data)
        except Exception as error:
            answer = self.values.failure(error, "a fetch", ("<worker>", self.id))
        self.channel.send(Reply(fetch.request, answer))

    def _free(self, free: commands.Free) -> None:
        self.values.free(free.handle)

    def _taint(self, taint: commands.Taint) -> None:
        self.values.taint(taint.handle, taint.sharer)

    def _ask(self, ask: commands.Ask) -> None:
        def reply(answer: object) -> None:
            with contextlib.suppress(ConnectionError):
                self.channel.send(Reply(ask.request, answer))

        if isinstance(answer := QUESTIONS[ask.question](self, *ask.args), Future):
            answer.add_done_callback(lambda done: reply(done.result()))
        else:
            reply(answer)

    def _meet(self, meet: commands.Meet) -> None:
        self.peers.endpoint.add_peers(meet.addresses)
        torch.set_num_threads(meet.threads)

    def _regroup(self, regroup: commands.Regroup) -> None:
        self.values.finish_moves()
        self.peers.regroup(regroup.group, regroup.generation)

    def _bind(self, bind: commands.Bind) -> None:
        self.peers.bind(bind.device_type, bind.gpu, bind.shared)

    def _apply_settings(self, command: commands.ApplySettings) -> None:
        settings.follow(command.settings, command.attention_backends)

    def finish(self) -> list[Failure]:
        """Wait for all work, and give the failures since the last call."""
        self.values.finish_moves()
        self.values.resolve(wait=True)
        self.peers.wait_for_device()
        failures, self.values.unreported = self.values.unreported, {}
        return [failure for alike in failures.values() for failure in alike]

    def failed(self, masks: Mapping[int, int]) -> list[int]:
        """Those of the handles whose values here have failed or, like those of a recording, were never made."""
        self.values.finish_moves()
        self.values.resolve(wait=True)
        return [handle for handle, mask in masks.items() if mask >> self.id & 1 and handle not in self.values]

    def memory(self) -> int:
        self.values.finish_moves()
        return self.values.ready_bytes()

    def profile(self, recording: bool) -> tuple[int, Record]:
        """The bytes sent so far, and the record since the last call."""
        self.values.finish_moves()
        return self.peers.bytes_sent, self.recorder.collect(stop=not recording)


QUESTIONS: dict[str, Callable[..., object]] = {
    "finish": Worker.finish,
    "profile": Worker.profile,
    "memory": Worker.memory,
    "failed": Worker.failed,
    # Of an SPMD call that has kept a `Future`. The worker goes on meanwhile.
    "outcome": lambda worker, handle: worker.values.get(handle) or worker.values.failed[handle],
    "gpus": lambda worker, device_type: inventory.gpus(device_type),
    "pin": lambda worker, cpus: hardware.pin(cpus[worker.id]),
}
