"""A picture of a grid's scaling curves."""

from typing import TYPE_CHECKING

from onemesh.errors import require
from onemesh.science.stencil.decomposition.scaling import EFFICIENT, Curve, Study

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def draw(result: Study, path: str) -> None:
    figure = require("matplotlib.figure", "plot").Figure(figsize=(10, 4.5), layout="constrained")
    left, right = figure.subplots(1, 2)
    strong, weak = (" × ".join(map(str, curve.points[0].shape)) for curve in (result.strong, result.weak))
    _plot(left, result.strong, f"Strong scaling: {strong} in all", "Amdahl")
    _plot(right, result.weak, f"Weak scaling: {weak} for each worker", "Gustafson")
    figure.savefig(path, dpi=150)


def _plot(axes: "Axes", curve: Curve, title: str, law: str) -> None:
    workers = [point.workers for point in curve.points]
    axes.fill_between(workers, [EFFICIENT * n for n in workers], workers, color="0.9", label="80% to ideal")
    label = f"{law}'s law, serial fraction {curve.serial_fraction:.2g}"
    axes.plot(workers, [point.law for point in curve.points], "--", color="C1", label=label)
    for simulated, label, face in ((False, "measured", "C0"), (True, "simulated", "white")):
        if points := [(p.workers, p.speedup) for p in curve.points if p.simulated == simulated]:
            axes.plot(*zip(*points), "o", color="C0", markerfacecolor=face, label=label)
    if limit := curve.inefficient_from:
        axes.axvline(limit, color="C3", linestyle=":", label=f"below 80% at {limit:,}")
    axes.set_xscale("log", base=2)
    axes.set_yscale("log", base=2)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter("{x:g}")
    axes.set(title=title, xlabel="workers", ylabel="speed-up")
    axes.legend()
