"""Compiles generated C, and keeps compiled kernels on disk, where many workers may ask for one at once."""

import contextlib
import ctypes
import fcntl
import functools
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

FORMAT_VERSION = 1

# No contraction into fused multiply-adds: each operation rounds as torch's does, wherever it is compiled.
_FLAGS = ("-O2", "-shared", "-fPIC", "-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math", "-w")
# The first set that the compiler takes is used: some lack OpenMP, and some name the host's CPU otherwise.
_OPTIONAL_FLAGS = (("-march=native", "-fopenmp"), ("-march=native",), ("-fopenmp",), ())

LINE_BYTES = 64  # of a CPU's caches


class NoCompiler(RuntimeError):
    """This host cannot compile kernels. Callers fall back to torch ops, and pass the reason on."""


def cached(key: str, suffix: str, build: Callable[[Path], None]) -> Path:
    """The file for `key`, which `build(path)` writes if the cache has no sound copy of it."""
    folder = _folder(os.environ.get("ONEMESH_CACHE_DIR"), os.environ.get("XDG_CACHE_HOME"))
    path = folder / (hashlib.sha256(key.encode()).hexdigest()[:32] + suffix)
    if _is_sound(path):
        return path
    with open(path.with_suffix(".lock"), "w") as lock:
        # The lock only saves work, so a file system without locks will do: the rename is what is safe.
        with contextlib.suppress(OSError):
            fcntl.flock(lock, fcntl.LOCK_EX)
        if not _is_sound(path):
            with tempfile.TemporaryDirectory(dir=folder) as scratch:
                fresh = Path(scratch, path.name)
                build(fresh)
                content = fresh.read_bytes()
                # Loaders ignore what follows the image. A cut-off library would crash them.
                fresh.write_bytes(content + hashlib.sha256(content).digest())
                fresh.replace(path)
    return path


def load_c(source: str, libraries: tuple[str, ...] = ("m",)) -> ctypes.CDLL:
    """Compile `source` for this CPU, with OpenMP if there is any. Calls into the result release the GIL."""
    return _load_c(source, libraries, _compiler(os.environ.get("CC"), os.environ.get("PATH")))


@functools.cache
def cpu_features() -> frozenset[str]:
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as lines:
        for line in lines:
            if line.startswith(("flags", "Features")):
                return frozenset(line.partition(":")[2].split())
    return frozenset()


@functools.cache
def cache_bytes(level: int) -> int:
    """A core's share of the data cache at this level, or a common size where Linux does not say."""
    for folder in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        with contextlib.suppress(OSError, ValueError):
            own, kind, size, users = (
                (folder / name).read_text().strip() for name in ("level", "type", "size", "shared_cpu_map")
            )
            if int(own) == level and kind != "Instruction":
                return (int(size.removesuffix("K")) << 10) // int(users.replace(",", ""), 16).bit_count()
    return {1: 32 << 10, 2: 512 << 10, 3: 2 << 20}[level]


@functools.lru_cache(maxsize=256)
def _load_c(source: str, libraries: tuple[str, ...], compiler: tuple[str, ...]) -> ctypes.CDLL:
    def build(path: Path) -> None:
        for optional in _OPTIONAL_FLAGS:
            command = [*compiler, *_FLAGS, *optional, "-x", "c", "-", "-o", str(path)]
            command += [f"-l{library}" for library in libraries]
            result = subprocess.run(command, input=source, capture_output=True, text=True)
            if result.returncode == 0 and path.exists():
                return
        raise NoCompiler(f"{compiler[0]} failed: {result.stderr.strip()[:500] or 'it gave no message'}")

    # Hosts with different CPUs may share a home directory.
    host = (platform.machine(), sorted(cpu_features()), platform.libc_ver(), os.stat(compiler[0]).st_size)
    try:
        return ctypes.CDLL(str(cached(repr((source, libraries, compiler, _FLAGS, host)), ".so", build)))
    except OSError as error:
        raise NoCompiler(f"a compiled kernel could not be stored or loaded: {error}") from error


@functools.cache
def _compiler(chosen: str | None, search_path: str | None) -> tuple[str, ...]:
    for name, *arguments in (
        [shlex.split(chosen)] if chosen and chosen.strip() else [["cc"], ["gcc"], ["clang"]]
    ):
        if found := shutil.which(name, path=search_path):
            return (found, *arguments)
    cause = f"CC names {chosen!r}, which was not found" if chosen else "no C compiler was found"
    raise NoCompiler(f"{cause}; install gcc or clang, or name one in CC")


@functools.cache
def _private_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="onemesh-kernels-")


def _folder(chosen: str | None, cache_home: str | None) -> Path:
    root = Path(chosen) if chosen else Path(cache_home or os.path.expanduser("~/.cache"), "onemesh")
    folder = root / f"kernels-v{FORMAT_VERSION}"
    with contextlib.suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            return folder
    return Path(_private_folder().name)


def _is_sound(path: Path) -> bool:
    try:
        content = path.read_bytes()
    except FileNotFoundError:
        return False
    return hashlib.sha256(content[:-32]).digest() == content[-32:]
