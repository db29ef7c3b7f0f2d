"""Finds the line of the user's program that asked for an op."""

import os
import site
import sysconfig
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec

from onemesh.native._lib import innermost_line
from onemesh.runtime.protocol.commands import Site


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
# The innermost line outside installed libraries; failing that, outside torch and onemesh.
user_site: Callable[[], Site] = partial(innermost_line, ("<unknown>", 0), LIBRARIES, {}, _RUNTIME, {})
