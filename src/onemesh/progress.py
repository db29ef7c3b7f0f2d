"""A progress bar for a long run, on standard error."""

import contextlib
import sys
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def progress_bar(
    wanted: bool | None = None, transient: bool = False
) -> Iterator[Callable[[float, str], None]]:
    """Gives `show(fraction, text)`, whose first call draws the bar: by default, in a terminal or a notebook."""
    with contextlib.ExitStack() as stack:
        update: Callable[..., None] | None = None

        def show(fraction: float, text: str) -> None:
            nonlocal update
            update = update or _drawn(stack, transient)
            update(completed=fraction, description=text)

        is_seen = "ipykernel" in sys.modules or bool(sys.stderr and sys.stderr.isatty())
        yield show if (is_seen if wanted is None else wanted) else lambda fraction, text: None


def _drawn(stack: contextlib.ExitStack, transient: bool) -> Callable[..., None]:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

    text = TextColumn("{task.description}", markup=False)
    columns = (text, BarColumn(), TaskProgressColumn(), TimeRemainingColumn(elapsed_when_finished=True))
    bar = Progress(*columns, console=Console(stderr=True), redirect_stdout=False, transient=transient)
    task = stack.enter_context(bar).add_task("", total=1)
    return lambda **fields: bar.update(task, **fields)
