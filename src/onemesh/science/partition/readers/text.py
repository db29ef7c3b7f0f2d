"""Opens graph and matrix files, which may be compressed, and makes the errors that name a line in them."""

import bz2
import contextlib
import gzip
import io
import lzma
import tarfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from onemesh.errors import InputError

_OPENERS: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ": lzma.open}
_LONGEST_HEADER = 100_000
_ALWAYS_UNPACKED, _MOST_RATIO = 64 << 20, 100


class _Bounded(io.RawIOBase):
    """Stops a compressed file that unpacks to far more than a real one of its size would."""

    def __init__(self, content: IO[bytes], path: Path) -> None:
        self._content, self._path = content, path
        self._limit = _ALWAYS_UNPACKED + _MOST_RATIO * path.stat().st_size

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        return self._content.seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        data = self._content.read(len(buffer))
        if self._content.tell() > self._limit:
            raise InputError(
                f"{self._path}: it unpacks to more than {self._limit >> 20:,} MiB, which is over {_MOST_RATIO} times "
                "its size: if that is right, unpack it first."
            )
        buffer[: len(data)] = data
        return len(data)


def plain_name(path: Path) -> str:
    name = path.name.lower()
    return name.rpartition(".")[0] if name.endswith((".gz", ".bz2", ".xz")) else name


@contextlib.contextmanager
def opened_bytes(path: Path) -> Iterator[IO[bytes]]:
    with open(path, "rb") as raw:
        opener = next((opener for magic, opener in _OPENERS.items() if raw.peek(8).startswith(magic)), None)
        if opener is None:
            yield raw
            return
        try:
            with opener(raw) as unpacked:
                is_archive = unpacked.read(262)[257:] == b"ustar"
                unpacked.seek(0)
                content = _matrix_in(path, unpacked) if is_archive else unpacked
                yield io.BufferedReader(_Bounded(content, path))
        except (EOFError, OSError, tarfile.TarError, zlib.error, lzma.LZMAError) as error:
            raise InputError(f"{path}: the compressed file is cut off or damaged ({error}).") from None


def _matrix_in(path: Path, unpacked: IO[bytes]) -> IO[bytes]:
    """The SuiteSparse collection's archives hold `name/name.mtx`, with right-hand sides and the like."""
    archive = tarfile.TarFile(fileobj=unpacked)
    for member in archive:
        name = Path(member.name)
        is_matrix = member.isfile() and name.name == f"{name.parent.name}.mtx"
        if is_matrix and (file := archive.extractfile(member)):
            return file
    raise InputError(f"{path}: this is an archive, and holds no NAME/NAME.mtx: unpack it, and name one file.")


@contextlib.contextmanager
def opened(path: Path) -> Iterator[IO[str]]:
    with opened_bytes(path) as raw, io.TextIOWrapper(raw, "utf-8-sig", "replace") as text:
        yield text


def content_lines(text: IO[str], number: int = 0, limit: int = -1) -> Iterator[tuple[int, list[str]]]:
    """The number and the words of each line that has any outside comments; `number` lines are read already."""
    while line := text.readline(limit):
        number += 1
        if words := line.partition("%")[0].partition("#")[0].split():
            yield number, words


def header(path: Path, text: IO[str], number: int, form: str, lengths: range) -> tuple[int, list[int]]:
    """The next line with content, which must be a few whole numbers."""
    number, words = next(content_lines(text, number, _LONGEST_HEADER), (0, []))
    if not words:
        raise InputError(f"{path}: the file ends before its header, `{form}`.")
    if len(words) not in lengths or not all(w.isascii() and w.isdigit() and len(w) < 100 for w in words):
        raise fault(path, number, f"expected the header `{form}` in whole numbers, but found {quoted(words)}")
    return number, [int(word) for word in words]


def fault(path: Path, line: int, cause: str) -> InputError:
    return InputError(f"{path}: line {line}: {cause}.")


def quoted(words: list[str]) -> str:
    text = " ".join(words)
    return ascii(text if len(text) <= 40 else text[:40] + "...")
