"""Iterates a stencil to a tolerance."""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from onemesh.science.stencil.monitor import Reading, sample
from onemesh.science.stencil.stepping import Fields, Stepper


@dataclass(frozen=True)
class Solution:
    """`residual` is the most that the last step changed a cell. It is not finite if the fields blew up."""

    fields: Fields
    steps: int
    residual: float
    converged: bool


def converge(
    stepper: Stepper, tolerance: float, every: int, max_steps: int, progress: bool | None
) -> Solution:
    def residual(reading: Reading) -> float:
        changes = reading().values()
        return math.nan if any(map(math.isnan, changes)) else max(changes)

    def is_over(residual: float) -> bool:
        return not tolerance < residual < math.inf

    state, steps, earlier = stepper.start, 0, None
    with _bar(stepper.name, tolerance, progress) as show:
        while True:
            batch = min(every, max_steps - steps)
            if batch > 1:
                state = stepper.advance(state, batch - 1)
            state, reading = _measured_step(stepper, state)
            steps += batch
            # The batch before is read while this one runs. Only if it looks finished is this one waited for.
            late = None if earlier is None else residual(earlier)
            if late is not None:
                show(steps - batch, late)
            if steps == max_steps or (late is not None and is_over(late) and is_over(residual(reading))):
                show(steps, last := residual(reading))
                return Solution(state, steps, last, last <= tolerance)
            earlier = reading


def _measured_step(stepper: Stepper, before: Fields) -> tuple[Fields, Reading]:
    after = stepper.advance(before, 1)
    return after, sample({f"field {at}": (*pair, "max_abs") for at, pair in enumerate(zip(after, before))})


@contextlib.contextmanager
def _bar(name: str, tolerance: float, wanted: bool | None) -> Iterator[Callable[[int, float], None]]:
    """A bar that fills as the residual falls from its highest to the tolerance, on a log scale."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

    console = Console(stderr=True)
    if not (console.is_terminal or console.is_jupyter if wanted is None else wanted):
        yield lambda steps, residual: None
        return
    text = TextColumn("{task.description}", markup=False)
    columns = (text, BarColumn(), TaskProgressColumn(), TimeRemainingColumn(elapsed_when_finished=True))
    with Progress(*columns, console=console, redirect_stdout=False) as bar:
        task, highest = bar.add_task(name, total=1), 0.0

        def show(steps: int, residual: float) -> None:
            nonlocal highest
            done = float(residual <= tolerance)
            if 0 < tolerance < residual < math.inf:
                highest = max(highest, residual)
                done = math.log(highest / residual) / math.log(highest / tolerance)
            bar.update(task, completed=done, description=f"{name}: {steps:,} steps, residual {residual:.2e}")

        yield show
