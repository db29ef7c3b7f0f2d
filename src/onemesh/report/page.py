"""Joins the report's data, scripts and style into one self-contained HTML page."""

import base64
import hashlib
import json
from collections.abc import Mapping
from importlib.resources import files
from string import Template

from onemesh import __version__

_HELPERS = ("draw", "chart", "wheel")
_SECTIONS = ("network", "machine", "buffers", "ranks", "player", "times", "grid", "timeline", "plan")
_SCRIPTS = (*_HELPERS, *_SECTIONS, "page")
_MARKUP = {ord(mark): f"\\u{ord(mark):04x}" for mark in "<>&"}


def render(sections: Mapping[str, object]) -> str:
    """Names reach the page only as JSON without markup characters, and the scripts only ever set text."""
    script = "\n".join(['"use strict";', *(_asset(f"{name}.js") for name in _SCRIPTS)])
    return Template(_asset("page.html")).substitute(
        version=__version__,
        style=_asset("page.css"),
        data=json.dumps(sections, separators=(",", ":"), allow_nan=False).translate(_MARKUP),
        script=script,
        digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _asset(name: str) -> str:
    return (files("onemesh.report") / "assets" / name).read_text(encoding="utf-8")
