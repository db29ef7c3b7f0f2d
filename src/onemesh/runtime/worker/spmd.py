"""Runs an SPMD call: one function on all workers of a mesh. If one raises, none of the others is left waiting."""

import pickle
import sys
from collections import Counter

import torch

from onemesh.comm.communicator import Communicator
from onemesh.comm.failure import CommError
from onemesh.devices.device import begun_checks
from onemesh.nested import mapped
from onemesh.runtime.protocol.commands import Failure, Input, SpmdCall
from onemesh.runtime.worker.peers import Peers
from onemesh.runtime.worker.settings import settings
from onemesh.runtime.worker.stalls import timed, waiting
from onemesh.runtime.worker.values import Values, conformed, unshared

_running: list[Communicator] = []


def communicator() -> Communicator:
    """Inside a function given to `local_map`: this worker's `rank`, the mesh's `size`, and the collectives."""
    if not _running:
        raise RuntimeError("om.communicator() works only inside a function that om.local_map runs.")
    return _running[-1]


class SpmdRunner:
    def __init__(self, values: Values, peers: Peers) -> None:
        self._values, self._peers = values, peers
        # An aborted group is of no more use, so each failure gives a mesh's calls a new one.
        self._failures: Counter[tuple[int, ...]] = Counter()

    def run(self, call: SpmdCall) -> bytes | Failure | None:
        """The call's reply, or its failure."""
        values, peers = self._values, self._peers
        written = [call.inputs[index] for index in call.writes]
        failure, reply, comm = None, None, None
        try:
            tag = ("spmd", call.checked, self._failures[call.workers])
            with waiting("join the group"):
                comm = peers.endpoint.group(call.workers, peers.device(call.device_type), tag, call.checked)
            reply = self._call_function(call, timed(comm), written)
        except BaseException as error:
            # SystemExit too: a user's function must not end the worker.
            begun_checks.clear()
            failure = values.failure(error, call.name, call.site)
            if comm is not None:
                comm.abort()
        try:
            with waiting("wait for the others"):
                failure = peers.agree(call.workers, failure)
        except CommError as error:
            failure = values.failure(error, call.name, call.site)
        if failure is None:
            return reply
        self._failures[call.workers] += 1
        if comm is not None:
            peers.endpoint.drop(comm)
        values.fail([*call.outputs, *written], failure)
        return failure

    def _call_function(self, call: SpmdCall, comm: Communicator, written: list[int]) -> bytes | None:
        values = self._values
        # What a function does with a value cannot be followed, so it gets only sound ones.
        inputs = [values.checked(handle) for handle in call.inputs]
        values.before_write(call.inputs if call.checked else written)
        sys.path.extend(folder for folder in call.path if folder not in sys.path)
        function, args = pickle.loads(call.pickled)
        args = mapped(args, lambda leaf: inputs[leaf.index] if isinstance(leaf, Input) else leaf)
        _running.append(comm)
        try:
            with settings.restored():
                result = function(comm, *args)
        finally:
            _running.pop()
        if call.checked:
            # A worker that is still inside a collective hears that the others have left.
            comm.barrier()
        # Before all agree that it went well, since a later call that fails aborts the group.
        comm.confirm()
        while begun_checks:
            begun_checks.pop(0).verify()
        if call.returns == "pieces":
            results = [] if result is None else [result] if isinstance(result, torch.Tensor) else list(result)
            results = unshared(results, inputs)
            for handle, tensor, piece in zip(call.outputs, results, call.pieces, strict=True):
                values[handle] = conformed(tensor, piece)
            return None
        kept, reply = result if call.returns == "both" else (result, result)
        if call.outputs:
            values[call.outputs[0]] = kept
        return None if call.returns == "kept" else pickle.dumps(reply)
