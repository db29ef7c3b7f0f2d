"""The candidates of `onemesh plan --json`, with where each one's time and memory go."""

import json
import math
import os
from pathlib import Path
from typing import Any

from onemesh.errors import InputError
from onemesh.text_files import at

_MOST_MESHES = 12


def plan_section(path: str | os.PathLike[str]) -> dict[str, object]:
    """Each mesh at its best micro-batch."""
    with at(os.fspath(path)):
        try:
            plan = json.loads(Path(path).read_bytes())
            meshes: dict[str, Any] = {}
            for own in plan["candidates"]:
                meshes.setdefault(", ".join(f"{name}={size}" for name, size in own["mesh"].items()), own)
            candidates = [_candidate(*entry) for entry in meshes.items()][:_MOST_MESHES]
            if candidates:
                return {
                    "device": str(plan["device"]),
                    "usable": _amount(plan["usable_bytes"]),
                    "candidates": candidates,
                }
        except OSError as error:
            raise InputError(error.strerror) from None
        except (AttributeError, KeyError, RecursionError, TypeError, ValueError):
            pass
        raise InputError("this is no plan, or is cut off: write one with `onemesh plan ... --json`")


def _candidate(mesh: str, own: Any) -> dict[str, object]:
    parts = {kind: {str(name): _amount(x) for name, x in own[kind].items()} for kind in ("time", "memory")}
    totals = {key: _amount(own[key]) for key in ("microbatch", "seconds", "peak_bytes")}
    return {"mesh": mesh, "fits": bool(own["fits"]), **totals, **parts}


def _amount(value: Any) -> float:
    if not math.isfinite(value):
        raise ValueError(value)
    return max(value, 0)
