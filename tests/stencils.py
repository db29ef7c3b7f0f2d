"""A plain torch reference for stencils, random stencils, and workers that are threads."""

import inspect
import queue
import random
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import torch
import torch.nn.functional as F

from onemesh.layout.halos import Tiling
from onemesh.science.stencil.scheme import StencilCall
from onemesh.science.stencil.trace import trace
from onemesh.science.stencil.worker.loop import advance
from onemesh.science.stencil.worker.patches import Patch


def diffuse(u, alpha):
    return u[0, 0] + alpha * (u[1, 0] + u[-1, 0] + u[0, 1] + u[0, -1] - 4 * u[0, 0])


def wave(u, previous, courant_squared):
    laplacian = -205 / 24 * u[0, 0, 0]
    for r, weight in enumerate([8 / 5, -1 / 5, 8 / 315, -1 / 560], 1):
        along = [u[by, 0, 0] + u[0, by, 0] + u[0, 0, by] for by in (-r, r)]
        laplacian = laplacian + weight * sum(along)
    return 2 * u[0, 0, 0] - previous[0, 0, 0] + courant_squared[0, 0, 0] * laplacian, u[0, 0, 0]


class Shifted:
    """A whole field, indexed by offset with F.pad and slices."""

    def __init__(self, tensor, boundary):
        self.tensor = tensor
        entries = boundary if isinstance(boundary, list) else [boundary] * tensor.ndim
        self.pairs = [entry if isinstance(entry, tuple) else (entry, entry) for entry in entries]

    def __getitem__(self, offset):
        x = self.tensor
        for axis, by in enumerate(offset if isinstance(offset, tuple) else (offset,)):
            side, size = self.pairs[axis][by > 0], x.shape[axis]
            if side == "periodic":
                x = x.roll(-by, axis)
            elif by:
                rows = x.movedim(axis, -1)
                mode = {"mode": side} if isinstance(side, str) else {"value": side}
                padded = F.pad(rows.reshape(1, -1, size), (max(-by, 0), max(by, 0)), **mode)
                x = padded.narrow(-1, max(by, 0), size).reshape(rows.shape).movedim(-1, axis)
        return x


def reference(function, boundary, *args, steps=1):
    """The outputs after `steps` steps, as a list."""
    args, names = list(args), list(inspect.signature(function).parameters)
    places = [at for at, x in enumerate(args) if isinstance(x, torch.Tensor) and x.ndim]
    for _ in range(steps):
        given = list(args)
        for at in places:
            given[at] = Shifted(
                args[at], boundary.get(names[at], 0) if isinstance(boundary, dict) else boundary
            )
        outputs = function(*given)
        outputs = list(outputs) if isinstance(outputs, tuple) else [outputs]
        for at, output in zip(places, outputs):
            args[at] = output
    return outputs


def random_stencil(rng: random.Random, ndim, radius=2):
    """A bounded, non-linear function of two fields that change and a coefficient."""

    radii = [radius, rng.choice([0, radius]), rng.choice([0, radius])]

    def offset(field):
        return tuple(rng.randint(-radii[field], radii[field]) * (rng.random() < 0.6) for _ in range(ndim))

    def terms():
        fields = [rng.randrange(3) for _ in range(rng.randint(1, 4))]
        return [(field, offset(field), rng.uniform(-1, 1) / len(fields)) for field in fields]

    first, second, third = terms(), terms(), terms()
    hands_on = rng.random() < 0.5

    def function(u, v, c):
        a, b, d = (sum(w * (u, v, c)[f][offset] for f, offset, w in each) for each in (first, second, third))
        new = torch.where(a > b, a, b / (1 + a * a)) + 0.25 * u[(0,) * ndim]
        return new, u[(0,) * ndim] if hands_on else torch.maximum(d, -abs(a))

    return function


def random_boundary(rng: random.Random, ndim):
    def wall():
        return rng.choice(["replicate", "reflect", 0, rng.randint(-8, 8) / 4])

    def axes(periodic):
        return ["periodic" if each else (wall(), wall()) for each in periodic]

    periodic = [rng.random() < 0.35 for _ in range(ndim)]
    if rng.random() < 0.5:
        return axes(periodic)
    if rng.random() < 0.8:
        return {name: axes(periodic) for name in "uvc"}
    return {
        name: [(rng.choice(["periodic", wall()]), "periodic" if each else wall()) for each in periodic]
        for name in "uvc"
    }


def traced(function, boundary, *args):
    return trace(function, inspect.signature(function).bind(*args), boundary)


class ThreadRank:
    def __init__(self, rank, mail):
        self.rank, self.mail, self.messages = rank, mail, 0

    def connect(self):
        pass

    def exchange(self, sends, receives, async_op):
        self.messages += len(sends)

        # Nothing moves before the wait, so a halo that is used early, or a buffer reused early, shows.
        def wait():
            for peer, tensor in sends:
                self.mail[self.rank, peer].put(tensor.clone())
            for peer, tensor in receives:
                tensor.copy_(self.mail[peer, self.rank].get(timeout=60))

        return SimpleNamespace(wait=wait)


def on_threads(call, counts, steps, halo_depth=None, steps_per_pass=None):
    """The whole outputs of a traced call on a grid cut into `counts` pieces, and the messages sent.

    A first run on other values leaves the plan that the real one uses.
    """
    tiling = Tiling.even(call.scheme.shape, counts)
    whole = tuple((0, size) for size in call.scheme.shape)
    run, ranks = StencilCall(call.scheme, tiling, halo_depth, steps_per_pass), range(len(tiling.pieces))
    mail = defaultdict(queue.Queue, {(a, b): queue.Queue() for a in ranks for b in ranks})
    comms = [ThreadRank(rank, mail) for rank in ranks]
    outputs = [
        torch.full(call.scheme.shape, torch.nan, dtype=call.scheme.dtype) for _ in call.scheme.program.outputs
    ]

    def work(rank):
        piece = tiling.pieces[rank]
        fields = [Patch(field, whole).view(piece).clone() for field in call.fields]
        advance(ThreadRank(rank, mail), run, steps, [field + 1 for field in fields], call.scalars)
        for output, part in zip(outputs, advance(comms[rank], run, steps, fields, call.scalars)):
            Patch(output, whole).view(piece).copy_(part)

    with ThreadPoolExecutor(len(ranks)) as pool:
        list(pool.map(work, ranks))
    return outputs, sum(comm.messages for comm in comms)
