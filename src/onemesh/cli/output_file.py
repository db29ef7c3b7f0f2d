"""Checks the file that a command will write, before any work is done."""

from collections.abc import Iterable
from pathlib import Path

from onemesh.errors import InputError


def check_output(output: Path, inputs: Iterable[str | None]) -> None:
    if output.is_dir() or not output.parent.is_dir():
        raise InputError(f"{output}: the output must be a file in a folder that exists")
    if any(file and output.resolve() == Path(file).resolve() for file in inputs):
        raise InputError(f"{output}: the output would overwrite an input")
