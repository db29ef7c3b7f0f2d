"""Runs every benchmark, or those named, and writes the table in docs/benchmarks.md.

python benchmarks/run.py [training stencil ...]

The rows of benchmarks that are not run, or that fail, stay as they are.
"""

import importlib.metadata
import json
import os
import platform
import re
import subprocess
import sys
import tempfile
from pathlib import Path

FOLDER = Path(__file__).parent
PAGE = FOLDER.parent / "docs" / "benchmarks.md"
START, END = "<!-- benchmarks/run.py writes from here -->\n", "<!-- to here -->\n"
PEERS = ("torch", "transformers", "mpich", "mpi4py", "devito", "scipy", "jax", "cupy")


def seconds(value):
    unit, scale = next(
        (pair for pair in (("s", 1), ("ms", 1e3), ("µs", 1e6)) if value * pair[1] >= 1), ("ns", 1e9)
    )
    return f"{float(f'{value * scale:.3g}'):g} {unit}"


def table(rows):
    lines = ["| Case | onemesh | Peer | Its time | Speed-up | Target |", "|---|--:|---|--:|--:|---|"]
    for row in rows:
        ratio, target = row["theirs"] / row["ours"], row["target"]
        verdict = "" if target is None else f"{target:.3g}×, {'met' if ratio >= target else '**missed**'}"
        cells = (
            row["case"],
            seconds(row["ours"]),
            row["peer"],
            seconds(row["theirs"]),
            f"{ratio:.2f}×",
            verdict,
        )
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def machine():
    import torch

    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    installed = {dist.name.lower(): dist.version for dist in importlib.metadata.distributions()}
    versions = ", ".join(f"{name} {installed[name]}" for name in PEERS if name in installed)
    cores = f"{len(os.sched_getaffinity(0))} cores of {cpu[1] if cpu else platform.machine()}"
    return f"Measured on {cores}, {gpu}; Python {platform.python_version()}, {versions}."


def measured(script):
    with tempfile.NamedTemporaryFile("r") as rows:
        print(f"== {script.name}", flush=True)
        done = subprocess.run(
            [sys.executable, script], env=os.environ | {"ONEMESH_BENCHMARK_ROWS": rows.name}
        )
        return None if done.returncode else [json.loads(line) for line in rows]


def main(names):
    scripts = {path.stem.removeprefix("bench_"): path for path in sorted(FOLDER.glob("bench_*.py"))}
    if unknown := set(names) - scripts.keys():
        sys.exit(f"There is no benchmark {min(unknown)!r}: choose from {', '.join(scripts)}.")
    failed = []
    for name in names or scripts:
        if not (rows := measured(scripts[name])):
            failed += [name] * (rows is None)
            continue
        before, _, rest = PAGE.read_text().partition(START)
        written, _, after = rest.partition(END)
        sections = dict(re.findall(r"### `bench_(\w+)\.py`\n\n((?:\|.*\n)+)", written))
        sections[name] = table(rows) + "\n"
        body = "".join(f"\n### `bench_{key}.py`\n\n{sections[key]}" for key in scripts if key in sections)
        summary = f"{body.count(', met |')} targets are met, and {body.count('**missed**')} missed."
        PAGE.write_text(f"{before}{START}\n{machine()} {summary}\n{body}\n{END}{after}")
    if failed:
        sys.exit(f"These failed: {', '.join(failed)}.")


if __name__ == "__main__":
    main(sys.argv[1:])
