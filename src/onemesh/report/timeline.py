"""A profile's timeline, from the Chrome trace that `export_chrome_trace` writes."""

import json
import os
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from onemesh.errors import InputError
from onemesh.text_files import at

_KINDS = ("compute", "communication", "wait")
_MOST_MIB = 256
_MOST_SPANS = 40_000  # in all; beyond that a page is slow to load and to zoom
_LONGEST = 8


class Span(NamedTuple):
    """Microseconds. The kind is one of `_KINDS`, or "hidden" for communication behind compute."""

    start: float
    length: float
    kind: str
    name: str
    place: str = ""  # the user's line, and the module


def timeline_section(path: str | os.PathLike[str]) -> dict[str, object]:
    with at(os.fspath(path)):
        workers, notes = _read(Path(path))
    spans = [span for mine in workers.values() for span in mine]
    origin, end = min(span.start for span in spans), max(span.start + span.length for span in spans)
    grain = (end - origin) * len(workers) / _MOST_SPANS if len(spans) > _MOST_SPANS else 0.0
    busy = [span for span in spans if span.kind != "wait"] or spans
    first, last = min(span.start for span in busy), max(span.start + span.length for span in busy)
    by_name: dict[tuple[str, str, str], list[float]] = defaultdict(list)
    for span in spans:
        if span.kind in ("compute", "communication"):
            by_name[span.name.removeprefix("wait for "), span.kind, span.place].append(span.length)
    longest = sorted(by_name.items(), key=lambda item: -sum(item[1]))
    return {
        "length": max(end - origin, 1),
        "grain": grain,
        "busy": [first - origin, max(last, first + 1) - origin],
        "longest": {
            kind: [[name, place, sum(lengths)] for (name, own, place), lengths in longest if own == kind][
                :_LONGEST
            ]
            for kind in _KINDS[:2]
        },
        **notes,
        "workers": [
            {
                "id": worker,
                "totals": _totals(mine),
                "spans": [
                    [round(span.start - origin, 1), round(span.length, 1), *span[2:]]
                    for hidden in (False, True)
                    for span in _coarsened([s for s in mine if (s.kind == "hidden") == hidden], grain)
                ],
            }
            for worker, mine in sorted(workers.items())
        ],
    }


def _read(path: Path) -> tuple[dict[int, list[Span]], dict[str, object]]:
    notes: dict[str, object] = {}
    workers: dict[int, list[Span]] = defaultdict(list)
    try:
        with path.open("rb") as file:
            data = file.read((_MOST_MIB << 20) + 1)
    except OSError as error:
        raise InputError(error.strerror) from None
    if len(data) > _MOST_MIB << 20:
        raise InputError(f"the trace is larger than the limit of {_MOST_MIB} MiB: profile fewer steps")
    try:
        trace = json.loads(data)
        if "finding" in trace.get("otherData", {}):  # Older traces have neither.
            finding, memory = trace["otherData"]["finding"], trace["otherData"]["memory"]
            levels = {
                "from": int(memory["from"]),
                "to": int(memory["to"]),
                "bytes": list(map(int, memory["bytes"])),
            }
            notes = {"finding": str(finding), "memory": levels}
        for event in trace["traceEvents"]:
            if event.get("ph") == "X" and event.get("cat") in _KINDS:
                kind = "hidden" if event["tid"] else event["cat"]
                place = " in ".join(filter(None, map(event.get("args", {}).get, ("line", "module"))))
                span = Span(float(event["ts"]), float(event["dur"]), kind, str(event["name"]), place)
                if abs(span.start) < 1e18 and 0 <= span.length < 1e18:
                    workers[int(event["pid"])].append(span)
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}"
        raise InputError(f"{place}: bad JSON: is the file cut off?") from None
    except (AttributeError, KeyError, OverflowError, RecursionError, TypeError, ValueError):
        workers.clear()
    if not workers:
        raise InputError("there are no workers' events: write a trace with a profile's export_chrome_trace")
    return {worker: sorted(spans) for worker, spans in workers.items()}, notes


def _totals(spans: list[Span]) -> dict[str, float]:
    totals = dict.fromkeys((*_KINDS, "hidden"), 0.0)
    for span in spans:
        totals[span.kind] += span.length
    return totals


def _coarsened(spans: list[Span], grain: float) -> list[Span]:
    """Runs of spans that together are shorter than `grain` become one, of the kind that took longest."""
    runs: list[list[Span]] = []
    for span in spans:
        if runs and span.start + span.length - runs[-1][0].start < grain:
            runs[-1].append(span)
        else:
            runs.append([span])
    merged = []
    for run in runs:
        totals, length = _totals(run), run[-1].start + run[-1].length - run[0].start
        whole = Span(run[0].start, length, max(totals, key=totals.__getitem__), f"{len(run)} short events")
        merged.append(whole if len(run) > 1 else run[0])
    return merged
