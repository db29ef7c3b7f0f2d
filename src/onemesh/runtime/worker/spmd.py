"""Runs what workers do together: SPMD calls and joint steps. If one raises, none of the others is left waiting."""

import functools
import pickle
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch

from onemesh.comm.communicator import Communicator
from onemesh.comm.failure import CommError
from onemesh.devices.device import begun_checks
from onemesh.nested import mapped
from onemesh.runtime.protocol.commands import Failure, Input, Site, SpmdCall, Step
from onemesh.runtime.worker.peers import Peers
from onemesh.runtime.worker.recorder import Recorder
from onemesh.runtime.worker.settings import settings
from onemesh.runtime.worker.stalls import timed, waiting, watched
from onemesh.runtime.worker.steps import Runner
from onemesh.runtime.worker.values import Handles, Values, conformed, unshared

T = TypeVar("T")

_running: list[Communicator] = []


def communicator() -> Communicator:
    """Inside a function given to `local_map`: this worker's `rank`, the mesh's `size`, and the collectives."""
    if not _running:
        raise RuntimeError("om.communicator() works only inside a function that om.local_map runs.")
    return _running[-1]


def _with_communicator(job: Callable[[Communicator], T], comm: Communicator) -> T:
    _running.append(comm)
    try:
        result = job(comm)
    finally:
        _running.pop()
    # Before all agree that it went well, since a later call that fails aborts the group.
    comm.confirm()
    while begun_checks:
        begun_checks.pop(0).verify()
    return result


class SpmdRunner:
    def __init__(self, values: Values, peers: Peers) -> None:
        self._values, self._peers = values, peers
        # An aborted group is of no more use, so each failure gives a mesh's calls a new one.
        self._failures: Counter[tuple[int, ...]] = Counter()

    def run(self, call: SpmdCall) -> bytes | Failure | None:
        """The call's reply, or its failure."""
        written = [call.inputs[index] for index in call.writes]
        job = functools.partial(self._call_function, call, written)
        outcome = self.together(job, call.workers, call.device_type, call.name, call.site, call.checked)
        if isinstance(outcome, Failure):
            self._values.fail([*call.outputs, *written], outcome)
        return outcome

    def together(
        self,
        job: Callable[[Communicator], T],
        workers: tuple[int, ...],
        device_type: str,
        name: str,
        site: Site,
        checked: bool = False,
    ) -> T | Failure:
        """The job's result or, if it has failed on any of the workers, that failure."""
        values, peers = self._values, self._peers
        failure, comm = None, None
        try:
            tag = ("spmd", checked, self._failures[workers])
            with waiting("join the group"):
                comm = peers.endpoint.group(workers, peers.device(device_type), tag, checked)
            result = _with_communicator(job, timed(comm))
        except BaseException as error:
            # SystemExit too: a user's function must not end the worker.
            begun_checks.clear()
            failure = values.failure(error, name, site)
            if comm is not None:
                comm.abort()
        own = failure
        try:
            with waiting("wait for the others"):
                failure = peers.agree(workers, failure)
        except CommError as error:
            failure = values.failure(error, name, site)
        if failure is None:
            return result
        self._failures[workers] += 1
        if comm is not None:
            peers.endpoint.drop(comm)
        # Whoever reads the one that all have agreed on has been told of this worker's too.
        if own and own != failure:
            return failure._replace(others=(*failure.others, own.time, *own.others))
        return failure

    def _call_function(self, call: SpmdCall, written: list[int], comm: Communicator) -> bytes | None:
        values = self._values
        # What a function does with a value cannot be followed, so it gets only sound ones.
        inputs = [values.checked(handle) for handle in call.inputs]
        values.before_write(call.inputs if call.checked else written)
        sys.path.extend(folder for folder in call.path if folder not in sys.path)
        function, args = pickle.loads(call.pickled)
        args = mapped(args, lambda leaf: inputs[leaf.index] if isinstance(leaf, Input) else leaf)
        with settings.restored():
            result = function(comm, *args)
        if call.checked:
            # A worker that is still inside a collective hears that the others have left.
            comm.barrier()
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


class JointRunner(Runner):
    """Runs a step whose kernel talks to the other workers of its group."""

    __slots__ = ("_peers", "_recorder", "_spmd")

    def __init__(self, step: Step, spmd: SpmdRunner, peers: Peers, recorder: Recorder) -> None:
        super().__init__(step, peers.device)
        self._spmd, self._peers, self._recorder = spmd, peers, recorder

    def run(
        self, values: Values, inputs: Handles, outputs: Handles, scalars: Sequence[object], site: Site
    ) -> None:
        step = self.step

        def job(comm: Communicator) -> None:
            for handle in inputs:
                values.checked(handle)  # Other workers could not follow a check on what they are sent.
            if not self.has_run:
                self.prepare(values, inputs)
            values.before_write(inputs[index] for index in step.writes)
            self.compute(values, inputs, outputs, scalars)

        with watched(self._recorder, self._peers.wait_for_device):
            failure = self._spmd.together(job, step.group, step.device_type, step.name, site)
        if failure:
            values.fail(self._results(inputs, outputs), failure)

    __call__ = run
