"""Stretches a trace over a model's real layers, replicas, stages and micro-batches, and prices it."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from onemesh.collectives.cost.model import bus_factor
from onemesh.collectives.cost.network import Floats
from onemesh.planner import pipeline
from onemesh.planner.cards import Card
from onemesh.planner.dry_run import BACKWARD, FORWARD, LATER_BACKWARD, LATER_FORWARD, UPDATE
from onemesh.planner.links import Links
from onemesh.planner.meshes import MeshShape
from onemesh.planner.prediction import Candidate
from onemesh.planner.shortened import NO_STACK
from onemesh.planner.trace import ACTIVATIONS, USES, Table, Trace

# The columns of a piece of work's costs, in seconds. After them comes the time of each kind of move on its links.
_COMPUTE, _EXPOSED, _HOST, _LINKS = range(4)


@dataclass
class _Visit:
    stage: int
    costs: Floats
    segments: list[int]
    arrival: float = 0.0  # the seconds that its inputs travel


class Estimate:
    def __init__(
        self,
        trace: Trace,
        counts: NDArray[np.int64],
        shape: MeshShape,
        microbatches: int,
        card: Card,
        links: Links,
    ) -> None:
        """`counts` is that of `Shortened`."""
        self._trace, self._counts, self._shape, self._card, self._links = trace, counts, shape, card, links
        self._microbatches = microbatches
        self._phases, self._parts, _ = np.array(trace.segments).T
        self._growth = shape.replicas / trace.replicas
        self._later = LATER_FORWARD if microbatches > 1 else FORWARD

    def candidate(self) -> Candidate:
        counts, microbatches = self._counts, self._microbatches
        costs, sent = self._costs()
        first, handed = self._visits(FORWARD, costs)
        later, handed_later = self._visits(LATER_FORWARD, costs) if microbatches > 1 else (first, handed)
        seconds, time = self._time(first, later, costs)
        memory = self._memory(later)
        repeats = np.array([1, 1, microbatches - 1, microbatches - 1, 1])
        if self._shape.sharded:  # In its very first pass a model has yet to learn which layer to gather next.
            sent[[FORWARD, BACKWARD]] = sent[[LATER_FORWARD, LATER_BACKWARD]]
        moved = repeats @ sent @ counts.sum(0) + handed + (microbatches - 1) * handed_later
        commands = repeats[self._phases] * counts.sum(0)[self._parts] @ self._trace.commands
        peak = round(sum(memory.values()))
        fits = peak <= self._card.memory * self._card.usable
        return Candidate(
            self._shape.sizes,
            self._trace.microbatch,
            microbatches,
            seconds,
            peak,
            fits,
            round(moved),
            int(commands),
            time,
            memory,
        )

    def _sized(self, table: Table, column: str = "bytes") -> Floats:
        return np.where(table["shard"], table[column] / self._growth, table[column])

    # Time

    def _costs(self) -> tuple[Floats, Floats]:
        """The costs of each segment's work for each part, and the bytes that all workers send in each phase for it."""
        trace, card, kernels, moves = self._trace, self._card, self._trace.kernels, self._trace.moves
        rates = np.where(kernels["half"], card.flops, card.float32_flops)
        attention = kernels["attention"] * (1 + card.attention_ramp / np.maximum(kernels["keys"], 1))
        flops = kernels["products"] / card.product_efficiency + attention / card.attention_efficiency
        compute = flops / rates + self._sized(kernels) / (card.bandwidth * card.memory_efficiency)

        seconds, sent = np.zeros(len(moves)), self._sized(moves, "total") * self._growth
        for kind, (collective, axes) in enumerate(trace.kinds):
            ranks, own = self._links.ranks(self._shape, axes), moves["kind"] == kind
            sizes, which = np.unique(self._sized(moves)[own], return_inverse=True)
            if collective == "all_to_all":  # An exchange's bytes are those that leave.
                sizes /= bus_factor(collective, len(ranks))
            elif collective == "ring":  # They take the way of an all-gather's.
                collective = "all_gather"
                sizes /= bus_factor(collective, len(ranks))
            else:
                sent[own] *= bus_factor(collective, len(ranks))
            prices = np.array([self._links.seconds(collective, ranks, size) for size in sizes.tolist()])
            # Moves that share a buffer pay for one latency.
            seconds[own] = prices[which] - (1 - moves["launches"][own]) * self._links.seconds(
                collective, ranks, 0
            )
        clock = np.concatenate([[0], np.cumsum(compute)])
        exposed = np.maximum(seconds - (clock[moves["wait"]] - clock[moves["start"]]), 0)

        costs = np.zeros((len(trace.segments), self._counts.shape[1], _LINKS + len(trace.kinds)))
        by_kernel, by_move = (kernels["segment"], kernels["part"]), (moves["segment"], moves["part"])
        np.add.at(costs[..., _COMPUTE], by_kernel, compute)
        np.add.at(costs[..., _HOST], by_kernel, kernels["launches"] * card.launch)
        np.add.at(costs[..., _EXPOSED], by_move, exposed)
        np.add.at(costs[..., _HOST], by_move, moves["launches"] * card.launch)
        # Collectives along the same axes queue for one group.
        queues = np.array(
            [[axes for _, axes in trace.kinds].index(axes) for _, axes in trace.kinds], np.int64
        )
        np.add.at(costs, (*by_move, _LINKS + queues[moves["kind"]]), seconds)
        totals = np.zeros((UPDATE + 1, self._counts.shape[1]))
        np.add.at(totals, (self._phases[moves["segment"]], moves["part"]), sent)
        return costs, totals

    def _walk(self, phase: int) -> Iterator[tuple[int, list[int]]]:
        """A pass through the real model: stages in turn, each with the segments that stand for its work."""
        segments = self._trace.segments
        own = np.flatnonzero(self._phases == phase).tolist()
        for _, run in itertools.groupby(
            own, lambda s: (segments[s].stack, segments[s].stack == NO_STACK and s)
        ):
            members = list(run)
            present = self._counts[:, self._parts[members]]
            stages = np.flatnonzero(present.any(1)).tolist()
            for stage in stages[:: -1 if phase in (BACKWARD, LATER_BACKWARD) else 1]:
                yield stage, list(itertools.compress(members, present[stage].tolist()))

    def _visits(self, forward: int, costs: Floats) -> tuple[list[_Visit], float]:
        """Those of one micro-batch, and the bytes that all workers send from stage to stage."""
        handovers: dict[int, list[tuple[int, int, bool, float, float]]] = {}
        for segment, *row in self._trace.handovers.tolist() if self._shape.pp > 1 else ():
            handovers.setdefault(segment, []).append(tuple(row))
        visits: list[_Visit] = []
        stage_of: dict[int, int] = {}
        arrived: set[tuple[int, int]] = set()
        total = 0.0
        for phase in (forward, forward + 1):
            # Work for a part's own tensors, such as gathering them, may be asked for in another part's segment.
            by_part = costs[self._phases == phase].sum(0)
            shares = np.maximum(np.bincount(self._parts[self._phases == phase], minlength=len(by_part)), 1)
            elsewhere = by_part.copy()
            own = np.flatnonzero(self._phases == phase)
            np.subtract.at(elsewhere, self._parts[own], costs[own, self._parts[own]])
            by_segment = (
                costs[np.arange(len(costs)), self._parts] + (elsewhere / shares[:, None])[self._parts]
            )
            for stage, segments in self._walk(phase):
                previous = visits[-1].stage if visits else stage
                if not visits or stage != previous:
                    visits.append(_Visit(stage, np.zeros(costs.shape[-1]), []))
                    visits[-1].costs[_HOST] += self._card.launch * (stage != previous)
                visit = visits[-1]
                visit.costs += self._counts[stage, self._parts[segments]] @ by_segment[segments]
                visit.segments += segments
                for segment in segments:
                    for source, buffer, common, nbytes, everyone in handovers.get(segment, ()):
                        # What a layer has from the one before it, each of its like has from its own.
                        in_stack = (
                            self._trace.segments[segment].stack
                            == self._trace.segments[source].stack
                            != NO_STACK
                        )
                        chained = in_stack and source == segment - 1
                        origin = previous if chained else stage_of.get(source, stage)
                        if origin != stage and (buffer, stage) not in arrived:
                            arrived.add((buffer, stage))
                            visit.arrival += self._links.between_stages(
                                self._shape, origin, stage, nbytes, common
                            )
                            total += everyone * self._growth
                    stage_of[segment] = previous = stage
        return visits, total

    def _spent(self, visit: _Visit) -> Floats:
        """On compute, communication and launches. The device, its links and the processor work side by side."""
        compute, exposed, host, *links = visit.costs.tolist()
        device = max([compute + exposed, *links])
        launches = host - (1 - self._card.serial) * min(host, device)
        return np.array([compute, device - compute, launches])

    def _time(
        self, first: list[_Visit], later: list[_Visit], costs: Floats
    ) -> tuple[float, dict[str, float]]:
        """The step's seconds, and how the busiest stage spends them."""
        update = self._counts @ costs[self._phases == UPDATE].sum(0)
        once = [_Visit(stage, own, []) for stage, own in enumerate(update)]
        visits = [pipeline.Visit(v.stage, float(self._spent(v).sum()), v.arrival) for v in later]
        ends = pipeline.finishes(visits, self._microbatches)
        spent = np.zeros((self._shape.pp, 3))
        for repeats, group in ((1, once), (1, first), (self._microbatches - 1, later)):
            for visit in group:
                spent[visit.stage] += repeats * self._spent(visit)
        # The pipeline was played with later micro-batches alone.
        extra = spent.sum(1)
        for stage, played, _ in visits:
            extra[stage] -= self._microbatches * played
        seconds = float(max(ends.get(stage, 0) + own for stage, own in enumerate(extra)))
        busiest = spent[spent.sum(1).argmax()].tolist()
        time = dict(zip(("compute", "communication", "launches"), busiest))
        return seconds, time | {"bubble": max(seconds - sum(busiest), 0)}

    # Memory

    def _memory(self, visits: list[_Visit]) -> dict[str, float]:
        """What the fullest worker holds at its peak."""
        stages = tuple(visit.stage for visit in visits)
        first, later = (pipeline.under_way(stages, max(self._microbatches - done, 1)) for done in (0, 1))
        # What a micro-batch keeps only while it turns from forward to backward does not pile up.
        turning = next((v for v in visits if len(set(self._phases[v.segments].tolist())) > 1), visits[-1])
        # Of stages with the same layers, the first has the most micro-batches under way.
        _, distinct = np.unique(self._counts, axis=0, return_index=True)
        peaks = (
            self._peak(
                stage, first.get(stage, 1), later.get(stage, 1), turning.segments * (stage == turning.stage)
            )
            for stage in distinct.tolist()
        )
        return max(peaks, key=lambda uses: sum(uses.values()))

    def _peak(self, stage: int, first: int, later: int, turning: list[int]) -> dict[str, float]:
        """`first` and `later` are the most micro-batches under way during the first one, and after it."""
        buffers, instants, counts = self._trace.buffers, self._trace.instants, self._counts[stage]
        phases, repeats = self._phases[instants], counts[self._parts[instants]]
        # Weights that are gathered ahead, and gradients that are under way, are those of a stage's own layers.
        # A layer that stands for several has neighbours among them.
        stacks = np.full(len(counts), NO_STACK)
        stacks[self._parts] = [segment.stack for segment in self._trace.segments]
        near = ((counts > 0) | np.isin(stacks, stacks[counts > 1]))[buffers["part"]] | (
            buffers["use"] == ACTIVATIONS
        )
        sizes = self._sized(buffers) * np.where(buffers["passing"], near, counts[buffers["part"]])

        def level(chosen: NDArray[np.bool_]) -> Floats:
            born, freed = (
                np.bincount(buffers[at], sizes * chosen, len(instants)) for at in ("born", "freed")
            )
            return np.cumsum(born - freed)

        # In a segment that stands for several layers, the peak comes in the first of them or in the last.
        lasting, edges = level(~buffers["passing"]), np.flatnonzero(np.diff(instants, prepend=-1))
        before = lasting[edges][instants]
        after = lasting[np.append(edges[1:], len(instants) - 1) - 1][instants]
        share = 1 / np.where(phases == UPDATE, 1, np.maximum(repeats, 1))
        lasting = before + (lasting - before) * share + np.maximum(after - before, 0) * (1 - share)

        born, freed = phases[buffers["born"]], phases[buffers["freed"]]
        saved = (
            (born == self._later)
            & (freed == born + 1)
            & (buffers["use"] == ACTIVATIONS)
            & ~buffers["passing"]
        )
        saved &= ~np.isin(instants[buffers["born"]], turning)
        others = np.array([first, first, later, later, 1])[phases] - 1
        total = lasting + level(buffers["passing"]) + others * sizes[saved].sum()
        happens = (repeats > 0) & ((phases <= self._later + 1) | (phases == UPDATE))
        instant = int(np.argmax(total * happens))
        alive = (buffers["born"] <= instant) & (instant < buffers["freed"])
        uses = np.bincount(buffers["use"], sizes * alive, len(USES))
        uses[ACTIVATIONS] = 0
        uses *= min(total[instant] / max(uses.sum(), 1), 1)
        uses[ACTIVATIONS] = total[instant] - uses.sum()
        return dict(zip(USES, uses.tolist()))
