"""Runs a function on all workers of a mesh, so that one that raises leaves none of the others waiting."""

import pickle
import sys
from collections import Counter
from typing import Any

import torch

from onemesh.comm.communicator import Communicator
from onemesh.comm.failure import CommError
from onemesh.devices.device import begun_checks
from onemesh.nested import mapped
from onemesh.runtime.protocol.commands import Input, SpmdCall
from onemesh.runtime.worker.peers import Peers
from onemesh.runtime.worker.recorder import Recorder
from onemesh.runtime.worker.settings import settings
from onemesh.runtime.worker.stalls import timed, waiting, watched
from onemesh.runtime.worker.values import Values, conformed, unshared

_running: list[Communicator] = []


def communicator() -> Communicator:
    """Inside a function given to `local_map`: this worker's `rank`, the mesh's `size`, and the collectives."""
    if not _running:
        raise RuntimeError("om.communicator() works only inside a function that om.local_map runs.")
    return _running[-1]


class Collaboration:
    def __init__(self, values: Values, peers: Peers, recorder: Recorder) -> None:
        self._values, self._peers, self._recorder = values, peers, recorder
        # An aborted group is of no more use, so each failure gives a mesh's tasks a new one.
        self._failures: Counter[tuple[int, ...]] = Counter()

    def run(self, task: SpmdCall) -> Any:
        """The task's reply, or its failure."""
        with watched(self._recorder, self._peers.wait_for_device):
            return self._run(task)

    def _run(self, task: SpmdCall) -> Any:
        values, peers = self._values, self._peers
        written = [task.inputs[index] for index in task.writes]
        failure, reply, comm = None, None, None
        try:
            tag = ("task", task.checked, self._failures[task.workers])
            with waiting("join the group"):
                comm = peers.endpoint.group(task.workers, peers.device(task.device_type), tag, task.checked)
            reply = self._call(task, timed(comm), written)
        except BaseException as error:
            # SystemExit too: a user's function must not end the worker.
            begun_checks.clear()
            failure = values.failure(error, task.name, task.site)
            if comm is not None:
                comm.abort()
        try:
            with waiting("wait for the others"):
                failure = peers.agree(task.workers, failure)
        except CommError as error:
            failure = values.failure(error, task.name, task.site)
        if failure is None:
            return reply
        self._failures[task.workers] += 1
        if comm is not None:
            peers.endpoint.drop(comm)
        values.fail([*task.outputs, *written], failure)
        return failure

    def _call(self, task: SpmdCall, comm: Communicator, written: list[int]) -> Any:
        values = self._values
        # What a function does with a value cannot be followed, so it gets only sound ones.
        inputs = [values.checked(handle) for handle in task.inputs]
        values.before_write(task.inputs if task.checked else written)
        sys.path.extend(folder for folder in task.path if folder not in sys.path)
        function, args = pickle.loads(task.pickled)
        args = mapped(args, lambda leaf: inputs[leaf.index] if isinstance(leaf, Input) else leaf)
        _running.append(comm)
        try:
            with settings.restored():
                result = function(comm, *args)
        finally:
            _running.pop()
        if task.checked:
            # A worker that is still inside a collective hears that the others have left.
            comm.barrier()
        # Before all agree that it went well, since a later task that fails aborts the group.
        comm.confirm()
        while begun_checks:
            begun_checks.pop(0).verify()
        if task.returns == "pieces":
            results = [] if result is None else [result] if isinstance(result, torch.Tensor) else list(result)
            for handle, tensor, piece in zip(
                task.outputs, unshared(results, inputs), task.pieces, strict=True
            ):
                values[handle] = conformed(tensor, piece)
            return None
        kept, reply = result if task.returns == "both" else (result, result)
        if task.outputs:
            values[task.outputs[0]] = kept
        return None if task.returns == "kept" else pickle.dumps(reply)
