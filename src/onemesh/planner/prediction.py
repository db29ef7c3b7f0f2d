"""What the planner answers, and how that is printed."""

from dataclasses import dataclass

from onemesh.topology.units import format_duration, format_size

_SHOWN = 8


@dataclass(frozen=True)
class Candidate:
    mesh: dict[str, int]  # in the order to give `init_device_mesh`
    microbatch: int  # the rows that one replica runs at a time
    microbatches: int
    seconds: float
    peak_bytes: int  # of the fullest worker
    fits: bool
    bytes_moved: int  # by all workers in a step
    commands: int  # that the controller sends in a step
    time: dict[str, float]  # the seconds of the busiest stage, by what they go on
    memory: dict[str, float]  # `peak_bytes`, by what holds them


@dataclass(frozen=True)
class Prediction:
    candidates: list[Candidate]  # those that fit by their time, and then the others by their memory
    device: str
    device_type: str
    usable_bytes: int
    notes: list[str]  # what was assumed
    advice: list[str]  # what would help, if nothing fits

    def __str__(self) -> str:
        best = self.candidates[0]
        rows = [["mesh", "micro-batch", "step", *best.time, "peak GiB", *best.memory, "fits"]]
        meshes: dict[str, Candidate] = {}
        for candidate in self.candidates:
            meshes.setdefault(",".join(f"{name}={n}" for name, n in candidate.mesh.items()), candidate)
        for label, own in list(meshes.items())[:_SHOWN]:
            time = [f"{seconds / own.seconds:.0%}" for seconds in own.time.values()]
            memory = [f"{nbytes / 2**30:.2f}" for nbytes in (own.peak_bytes, *own.memory.values())]
            fits = "yes" if own.fits else "no"
            rows.append([label, str(own.microbatch), format_duration(own.seconds), *time, *memory, fits])
        widths = [max(map(len, column)) for column in zip(*rows)]
        lines = [
            f"Predictions, not measurements, for {self.device} with {format_size(self.usable_bytes)} to use:",
            "",
        ]
        lines += ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows]
        if best.fits:
            shape, names = tuple(best.mesh.values()), tuple(best.mesh)
            lines += [
                "",
                f"mesh = om.init_device_mesh({self.device_type!r}, {shape}, {names})".replace("'", '"'),
            ]
            if best.microbatches > 1:
                lines.append(f"loss = om.pipeline_step(loss_fn, batch, microbatches={best.microbatches})")
        else:
            lines += ["", "Nothing here fits. What would help:", *(f"- {line}" for line in self.advice)]
        return "\n".join(lines + [""] * bool(self.notes) + self.notes)

    __repr__ = __str__
