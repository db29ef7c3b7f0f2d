"""Several steps as one pipeline: which version of which field each step reads, and how much of it."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

from onemesh.layout.blocks import Margins, widest
from onemesh.science.stencil.scheme import Scheme


class Version(NamedTuple):
    """A field as step `step` computed it; step 0 is the input."""

    field: int
    step: int


class Stage(NamedTuple):
    """One step. It must cover the target and `margins` around it, for the steps after it."""

    reads: dict[int, Version]
    writes: tuple[Version, ...]
    margins: Margins


@dataclass(frozen=True, eq=False)
class Pipeline:
    scheme: Scheme
    steps: int
    stages: tuple[Stage, ...]
    results: tuple[Version, ...]
    margins: dict[Version, Margins]

    @functools.cached_property
    def halos(self) -> dict[int, Margins]:
        """How much of each input is needed around the target. Inputs that are not needed are left out."""
        return {
            version.field: margins for version, margins in sorted(self.margins.items()) if not version.step
        }

    @functools.cached_property
    def halo(self) -> Margins:
        return widest(((0, 0),) * self.scheme.ndim, *self.margins.values())

    def window(self, version: Version) -> int:
        """How many planes of a version are in use at once, when the first axis is streamed through."""
        oldest = [0] if version in self.results else []
        for stage in self.stages:
            for field, read in stage.reads.items():
                if read == version:
                    oldest.append(stage.margins[0][1] - self.scheme.reaches[field][0][0])
        newest = self.margins[version][0][1]
        return newest - min(oldest, default=newest) + 1


@functools.lru_cache(maxsize=256)
def pipeline_of(scheme: Scheme, steps: int) -> Pipeline:
    states = [[Version(field, 0) for field in range(len(scheme.boundaries))]]
    for step in range(1, steps + 1):
        state = states[-1]
        outputs = [
            state[scheme.aliases[field]] if field in scheme.aliases else Version(field, step)
            for field in range(scheme.num_outputs)
        ]
        states.append(outputs + state[scheme.num_outputs :])

    results = tuple(states[-1][: scheme.num_outputs])
    margins: dict[Version, Margins] = dict.fromkeys(results, ((0, 0),) * scheme.ndim)
    stages = []
    for step in range(steps, 0, -1):
        writes = tuple(Version(field, step) for field in scheme.computed)
        if needed := [margins[version] for version in writes if version in margins]:
            stage = Stage(
                {field: states[step - 1][field] for field in scheme.reaches}, writes, widest(*needed)
            )
            stages.append(stage)
            margins.update(dict.fromkeys(writes, stage.margins))
            for field, version in stage.reads.items():
                read = tuple((a + c, b + d) for (a, b), (c, d) in zip(stage.margins, scheme.reaches[field]))
                margins[version] = widest(read, margins.get(version, read))
    return Pipeline(scheme, steps, tuple(reversed(stages)), results, margins)
