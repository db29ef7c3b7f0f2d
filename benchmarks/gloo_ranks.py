"""The peers' side of a comparison: a Gloo job whose ranks sleep until it is their turn."""

import multiprocessing
import os
import tempfile
import traceback


def _serve(pipe, rank, size, store):
    import torch
    import torch.distributed as dist

    torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // size))
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=size)
    jobs = {}
    while message := pipe.recv():
        name, make, args = message
        try:
            if make:
                jobs[name] = make(*args)
            pipe.send((True, None if make else jobs[name]()))
        except Exception:
            pipe.send((False, traceback.format_exc()))
    dist.destroy_process_group()


class GlooRanks:
    def __init__(self, size):
        context = multiprocessing.get_context("spawn")
        self._folder = tempfile.TemporaryDirectory()
        self._pipes, self._processes = [], []
        for rank in range(size):
            ours, theirs = context.Pipe()
            arguments = (theirs, rank, size, os.path.join(self._folder.name, "store"))
            self._processes.append(context.Process(target=_serve, args=arguments, daemon=True))
            self._processes[-1].start()
            self._pipes.append(ours)

    def job(self, make, *args):
        """`make(*args)` runs on every rank and gives a function. Returns what calls it, and gives rank 0's result."""
        self._ask(make.__name__, make, args)
        return lambda: self._ask(make.__name__, None, ())

    def _ask(self, *message):
        for pipe in self._pipes:
            pipe.send(message)
        replies = []
        for pipe in self._pipes:
            done, reply = pipe.recv()
            if not done:
                raise SystemExit(reply)
            replies.append(reply)
        return replies[0]

    def __enter__(self):
        return self

    def __exit__(self, kind, *rest):
        for pipe, process in zip(self._pipes, self._processes):
            process.kill() if kind else pipe.send(None)
        for process in self._processes:
            process.join()
        self._folder.cleanup()
