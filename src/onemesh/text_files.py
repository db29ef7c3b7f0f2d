"""Reads a user's text file as plain lines, without what a terminal or an editor added."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

from onemesh.errors import InputError

MAX_BYTES = 16 << 20

# Copied through a web page, a colour code often loses its escape character.
_ANSI = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|\[[04]m")
_PROMPT = re.compile(
    r"(\(\S*\) *)?(\[[^]]*\]|PS [^>]*|\S+@\S+( \S+)? ?|[^\s<]* ?(?=\$)|[^\s<]*)[$#%>❯]( .*)?|```\w*"
)
# `node1# spare` is a host and a comment, but `node1# cat hosts` is root's prompt.
_COMMENTED_HOST = re.compile(r"\w[^#~/$]*#(?! *$| +(\S*/)?(sudo|cat|less|more|head|scontrol|\w+-smi)\b)")


@contextmanager
def at(place: object) -> Iterator[None]:
    """Put a file's name or a line's number before the message of an InputError."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{f'line {place}' if isinstance(place, int) else place}: {error}") from None


def read_lines(path: str | os.PathLike[str], prompts: bool = True) -> list[str]:
    """The lines of a file. With `prompts`, a shell prompt at either end becomes an empty line."""
    import webencodings  # here, because every worker imports this module and few read a file

    try:
        with open(path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(error.strerror) from None
    if len(data) > MAX_BYTES:
        raise InputError(f"the file is larger than the limit of {MAX_BYTES >> 20} MiB")
    # Follows a BOM, and replaces bad bytes. A detector would let one Latin-1 comment change all other lines.
    text, _ = webencodings.decode(data, "utf-8", errors="replace")
    if "\0" in text:
        raise InputError("this is not a text file")
    lines = _ANSI.sub("", text).replace("\xa0", " ").splitlines()
    for numbers in (range(len(lines)), reversed(range(len(lines)))) if prompts else ():
        for number in numbers:
            line = lines[number].strip()[:200]
            if line and (not _PROMPT.fullmatch(line) or _COMMENTED_HOST.match(line)):
                break
            lines[number] = ""
    if not any(lines):
        raise InputError("the file is empty, or has only comments")
    return lines
