"""What every benchmark shares: interleaved timing, and one row for each comparison with a peer."""

import json
import os
import statistics
import time
from collections.abc import Callable, Mapping


def medians(contenders: Mapping[str, Callable[[], object]], rounds: int, warmup: int = 1) -> dict[str, float]:
    """Median seconds of each contender. They take turns, so that the machine's drift hits all alike."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(warmup + rounds):
        for name, run in contenders.items():
            start = time.perf_counter()
            run()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(seconds[warmup:]) for name, seconds in times.items()}


def report(case: str, peer: str, ours: float, theirs: float, target: float | None) -> None:
    """Print one comparison. Times are seconds; `target` is the least speed-up, theirs over ours, wanted."""
    ratio = theirs / ours
    verdict = "" if target is None else f" (target {target:.3g}x: {'met' if ratio >= target else 'MISSED'})"
    print(f"{case}: onemesh {ours:.4g} s, {peer} {theirs:.4g} s, {ratio:.2f}x{verdict}", flush=True)
    _record(case=case, peer=peer, ours=ours, theirs=theirs, target=target)


def bound(case: str, value: str, target: str, met: bool) -> None:
    """Print a figure that is no ratio of times, such as memory or an error."""
    print(f"{case}: {value} (target {target}: {'met' if met else 'MISSED'})", flush=True)
    _record(case=case, value=value, target=target, met=bool(met))


def not_run(case: str, reason: str) -> None:
    print(f"Not run: {case}, because {reason}.", flush=True)
    _record(case=case, reason=reason)


def _record(**row: object) -> None:
    if path := os.environ.get("ONEMESH_BENCHMARK_ROWS"):
        with open(path, "a") as rows:
            print(json.dumps(row), file=rows)
