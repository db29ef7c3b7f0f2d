"""Stand-ins for workers: they join through real relays and speak the real protocol, but compute nothing.

python benchmarks/stand_ins.py ADDRESS HOSTS WORKERS_PER_HOST

One process, without torch, plays all of them. Every tensor that they are asked for holds float32: a piece is
`PIECE` copies of its worker's id, and a number is that id.
"""

import functools
import io
import math
import os
import pickle
import selectors
import struct
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from onemesh.comm.address import Address, listening
from onemesh.runtime.protocol import commands, joining
from onemesh.runtime.protocol.commands import Ask, Cores, Fetch, Hello, Reply
from onemesh.runtime.protocol.secure import context_for
from onemesh.runtime.relay.starting import enter

PIECE = 64
_HEADER = struct.Struct("<QQ")
_BEAT_SECONDS = 1.0


class _Anything:
    """Takes the place of each class and function of a plan."""

    def __init__(self, *args, **options):
        pass

    __setstate__ = __call__ = __init__


class _Skimmer(pickle.Unpickler):
    def find_class(self, module, name):
        return (
            getattr(commands, name) if module == commands.__name__ and name in ("Fetch", "Ask") else _Anything
        )


@functools.lru_cache(64)
def questions(body):
    """The commands of a pickled batch that want an answer."""
    batch = _Skimmer(io.BytesIO(body)).load()
    return [kind(*fields) for kind, fields in zip(*batch) if kind is not _Anything]


class StandIn:
    def __init__(self, entry, host):
        self.entry, self.host, self.id = entry, host, None
        self.stream = open(entry.channel.fileno(), "rb", buffering=0, closefd=False)  # noqa: SIM115

    def read(self, size):
        data = b""
        while len(data) < size:
            if not (more := self.stream.read(size - len(data))):
                raise ConnectionError
            data += more
        return data

    def serve_one(self):
        channel = self.entry.channel
        if self.id is None:
            self.id = channel.receive().worker
            cores = Cores(self.host, frozenset({0}), math.inf, 1)
            return channel.send(Hello(os.getpid(), self.host, Address(self.host, None, self.host, ""), cores))
        size, buffers = _HEADER.unpack(self.read(_HEADER.size))
        assert not buffers, "Stand-ins take no large uploads."
        body = self.read(size)
        for question in questions(body) if b"Fetch" in body or b"Ask" in body else ():
            channel.send(Reply(question.request, self.answer(question)))

    def answer(self, question):
        if type(question) is Ask:
            return {"finish": [], "memory": 0}[question.question]
        if type(question) is Fetch and question.senders >> self.id & 1:
            piece = np.full(PIECE, self.id, np.float32)
            return float(self.id) if question.as_number else pickle.PickleBuffer(piece)


def beat(stand_ins):
    while True:
        for health in [stand_in.entry.health for stand_in in stand_ins]:
            try:
                while health.ready(0):
                    if isinstance(health.receive(), commands.Goodbye):
                        os._exit(0)
                health.send(None)
            except ConnectionError:
                os._exit(1)
        time.sleep(_BEAT_SECONDS)


def main(address, hosts, per_host):
    listening("127.0.0.1").close()  # which raises the limit on open files
    names = [f"host{number}" for number in range(int(hosts))]
    context, stand_ins = context_for("worker", joining.token()), []

    def join(host):
        stand_ins.append(StandIn(enter(address, context, host, None, 600), host))

    threading.Thread(target=beat, args=(stand_ins,), daemon=True).start()
    for host in names:  # In turn, since the first on each host forks its relay.
        join(host)
    with ThreadPoolExecutor(16) as threads:
        list(threads.map(join, names * (int(per_host) - 1)))
    selector = selectors.DefaultSelector()
    for stand_in in stand_ins:
        selector.register(stand_in.entry.channel, selectors.EVENT_READ, stand_in)
    try:
        while True:
            for key, _ in selector.select():
                key.data.serve_one()
    except ConnectionError:
        os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
