"""Runs a function on several real processes, each with an Endpoint."""

import faulthandler
import multiprocessing
import os
import signal
import sys
import time
import traceback
from multiprocessing.connection import wait

import cloudpickle

_context = multiprocessing.get_context("forkserver")
# Imported once here, rather than by each rank of each pool.
_context.set_forkserver_preload(
    ["pytest", "torch._dynamo", "torch.distributed.fsdp", "onemesh.comm.backend.process_group"]
)


def _serve(pipe, worker, environment, options):
    import torch

    from onemesh.comm.endpoint import Endpoint

    os.environ.update(environment)
    faulthandler.register(signal.SIGUSR1, sys.__stderr__)
    torch.set_num_threads(1)
    endpoint = Endpoint(worker, **options)
    pipe.send(endpoint.address)
    endpoint.add_peers(pipe.recv())
    while True:
        try:
            function, arguments = cloudpickle.loads(pipe.recv_bytes())
        except EOFError:
            return
        try:
            reply = (True, function(endpoint, *arguments))
        except BaseException:
            reply = (False, traceback.format_exc())
        pipe.send_bytes(cloudpickle.dumps(reply))


class Ranks:
    """`with Ranks(3) as ranks: ranks.run(fn, *args)` returns the list of each `fn(endpoint, *args)`."""

    def __init__(self, count, environments=None, **options):
        self.pipes, self.processes = [], []
        for worker in range(count):
            ours, theirs = _context.Pipe()
            arguments = (theirs, worker, environments[worker] if environments else {}, options)
            process = _context.Process(target=_serve, args=arguments, daemon=True)
            process.start()
            theirs.close()
            self.pipes.append(ours)
            self.processes.append(process)
        addresses = {worker: pipe.recv() for worker, pipe in enumerate(self.pipes)}
        for pipe in self.pipes:
            pipe.send(addresses)

    def start(self, function, *arguments, on):
        # By value: pytest's test modules cannot be imported by name.
        module = sys.modules[function.__module__]
        cloudpickle.register_pickle_by_value(module)
        for worker in on:
            self.pipes[worker].send_bytes(cloudpickle.dumps((function, arguments)))

    def results(self, on, timeout=120):
        waiting, results = {self.pipes[worker]: worker for worker in on}, {}
        while waiting:
            ready = wait(list(waiting), timeout)
            if not ready:
                for worker in waiting.values():
                    self.signal(worker, signal.SIGUSR1)  # prints where each thread stands
                    time.sleep(0.2)
                self.close()
                raise TimeoutError(f"workers {sorted(waiting.values())} hang")
            for pipe in ready:
                worker = waiting.pop(pipe)
                succeeded, results[worker] = cloudpickle.loads(pipe.recv_bytes())
                if not succeeded:
                    self.close()  # the others may be waiting for it
                    raise AssertionError(f"worker {worker} failed:\n{results[worker]}")
        return [results[worker] for worker in on]

    def run(self, function, *arguments, on=None):
        on = range(len(self.pipes)) if on is None else on
        self.start(function, *arguments, on=on)
        return self.results(on)

    def signal(self, worker, number=signal.SIGKILL):
        os.kill(self.processes[worker].pid, number)

    @property
    def closed(self):
        return self.pipes[0].closed

    def close(self):
        for pipe, process in zip(self.pipes, self.processes):
            process.kill()
            process.join()
            pipe.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()
