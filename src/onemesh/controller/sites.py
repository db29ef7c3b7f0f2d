"""Finds the line of the user's program that asked for an op."""

import os
import site
import sys
import sysconfig
from importlib.util import find_spec
from types import FrameType

from onemesh.protocol.commands import Site


def _folder(package: str) -> str:
    spec = find_spec(package)
    assert spec and spec.origin
    return os.path.dirname(spec.origin) + os.sep


_RUNTIME = (_folder("onemesh"), _folder("torch"))
LIBRARIES = (
    *_RUNTIME,
    sysconfig.get_path("stdlib"),
    *site.getsitepackages(),
    site.getusersitepackages(),
    "<frozen",
)
_is_library: dict[str, bool] = {}


def user_site() -> Site:
    """The innermost line outside installed libraries; failing that, outside torch and onemesh."""
    first = sys._getframe(1)
    frame: FrameType | None = first
    while frame is not None:
        name = frame.f_code.co_filename
        library = _is_library.get(name)
        if library is None:
            library = _is_library[name] = name.startswith(LIBRARIES)
        if not library:
            return name, frame.f_lineno
        frame = frame.f_back
    while first.f_back is not None and first.f_code.co_filename.startswith(_RUNTIME):
        first = first.f_back
    return first.f_code.co_filename, first.f_lineno
