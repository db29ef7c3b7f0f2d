"""Runs every benchmark, or those named, and writes the table in docs/benchmarks.md.

python benchmarks/run.py [training stencil ...]

The tables of benchmarks that are not named stay as they are.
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
PEERS = ("torch", "transformers", "mpich", "mpi4py", "devito", "scipy", "petsc4py", "jax", "cupy")
ELSEWHERE = {"DEVITO_PYTHON": "devito", "PETSC_PYTHON": "petsc4py"}


def seconds(value):
    unit, scale = next(
        (pair for pair in (("s", 1), ("ms", 1e3), ("µs", 1e6)) if value * pair[1] >= 1), ("ns", 1e9)
    )
    return f"{float(f'{value * scale:.3g}'):g} {unit}"


def cells(row):
    if "value" in row:
        return row["case"], row["value"], "", "", "", verdict(row["target"], row["met"])
    ratio, target = row["theirs"] / row["ours"], row["target"]
    judged = "" if target is None else verdict(f"{target:.3g}×", ratio >= target)
    return row["case"], seconds(row["ours"]), row["peer"], seconds(row["theirs"]), f"{ratio:.2f}×", judged


def verdict(target, met):
    return f"{target}, {'met' if met else '**missed**'}"


def section(rows):
    lines = [f"| {' | '.join(cells(row))} |" for row in rows if "reason" not in row]
    header = ["| Case | onemesh | Peer | Its time | Speed-up | Target |", "|---|--:|---|--:|--:|---|"]
    gaps = [f"Not run: {row['case']}, because {row['reason']}." for row in rows if "reason" in row]
    return "\n\n".join(["\n".join(header + lines)] * bool(lines) + gaps) + "\n"


def versions():
    found = {dist.name.lower(): dist.version for dist in importlib.metadata.distributions()}
    for variable, name in ELSEWHERE.items():
        if python := os.environ.get(variable):
            ask = f"from importlib.metadata import version; print(version({name!r}))"
            found[name] = subprocess.check_output([python, "-c", ask], text=True).strip()
    return ", ".join(f"{name} {found[name]}" for name in PEERS if name in found)


def machine():
    import torch

    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    cores = f"{len(os.sched_getaffinity(0))} cores of {cpu[1] if cpu else platform.machine()}"
    return f"{cores}, {gpu}; Python {platform.python_version()}, {versions()}"


def machines(written, name):
    """A line for each machine, which names its tables. That of `name` comes from this one."""
    lines = re.findall(r"^- On (.*): (`.*`)\.$", written, re.M)
    of_table = {table: where for where, tables in lines for table in tables.split(", ")} | {
        f"`{name}`": machine()
    }
    tables = {where: sorted(t for t in of_table if of_table[t] == where) for where in of_table.values()}
    return "".join(f"- On {where}: {', '.join(own)}.\n" for where, own in tables.items())


def measured(script):
    with tempfile.NamedTemporaryFile("r") as rows:
        print(f"== {script.name}", flush=True)
        done = subprocess.run(
            [sys.executable, script], env=os.environ | {"ONEMESH_BENCHMARK_ROWS": rows.name}
        )
        return done.returncode, [json.loads(line) for line in rows]


def main(names):
    scripts = {path.stem.removeprefix("bench_"): path for path in sorted(FOLDER.glob("bench_*.py"))}
    if unknown := set(names) - scripts.keys():
        sys.exit(f"There is no benchmark {min(unknown)!r}: choose from {', '.join(scripts)}.")
    failed = []
    for name in names or scripts:
        status, rows = measured(scripts[name])
        if status:
            failed.append(name)
            rows.append({"case": "the rest" if rows else "all of it", "reason": "the script failed"})
        before, _, rest = PAGE.read_text().partition(START)
        written, _, after = rest.partition(END)
        sections = dict(re.findall(r"### `bench_(\w+)\.py`\n\n(.*?\n)(?=\n###|\n\Z)", written, re.S))
        sections[name] = section(rows)
        body = "".join(f"\n### `bench_{key}.py`\n\n{sections[key]}" for key in scripts if key in sections)
        summary = f"{body.count(', met |')} targets are met, and {body.count('**missed**')} missed."
        PAGE.write_text(f"{before}{START}\n{summary}\n\n{machines(written, name)}{body}\n{END}{after}")
    if failed:
        sys.exit(f"These failed: {', '.join(failed)}.")


if __name__ == "__main__":
    main(sys.argv[1:])
