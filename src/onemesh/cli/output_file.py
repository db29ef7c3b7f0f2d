"""Checks the file that a command will write, before any work is done."""

from collections.abc import Iterable
from pathlib import Path

from onemesh.errors import InputError, require


def check_output(output: Path, inputs: Iterable[str | None]) -> None:
    if output.is_dir():
        raise InputError(f"{output}: the output must be a file, but this is a folder")
    if not output.parent.is_dir():
        raise InputError(f"{output}: there is no folder {output.parent}")
    if any(file and output.resolve() == Path(file).resolve() for file in inputs):
        raise InputError(f"{output}: the output would overwrite an input")


def check_picture(picture: Path, inputs: Iterable[str | None] = ()) -> None:
    require("matplotlib", "plot")
    check_output(picture, inputs)
    if picture.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise InputError(f"{picture}: a picture's name must end in .png, .svg or .pdf")
