"""Reads the logs of nccl-tests and rccl-tests, old and new, with any number of runs in a file."""

import os
import re
from dataclasses import dataclass, field

from onemesh.collectives.calibration.sample import Sample
from onemesh.collectives.cost.model import bus_factor
from onemesh.collectives.cost.nccl_model import NCCL_COLLECTIVES
from onemesh.errors import InputError
from onemesh.text_files import at, read_lines

_LAUNCHER = re.compile(r"\s*(\[[0-9]+,[0-9]+\]<stdout>:|[0-9]+: |\[[0-9]+\] )")  # mpirun's and srun's labels
_RANK = re.compile(r"\brank\s+([0-9]{1,7})\s+(?:group\s+([0-9]{1,7})\s+)?pid\s+[0-9]+\s+on\s+(\S+)\s+device")
_PROGRAM = re.compile(r"\b([a-z_]{1,20})_perf\b")
_NUMBER = re.compile(r"[0-9]{1,15}(\.[0-9]*)?(e[+-]?[0-9]{1,2})?")
_LEAST_BANDWIDTH = 0.1  # GB/s, which then gives a time to within 5%
_NAMES = {name.replace("_", ""): name for name in NCCL_COLLECTIVES}


@dataclass
class _Run:
    line: int
    program: str | None
    hosts: dict[int, str]
    columns: list[str]
    rows: list[dict[str, str]] = field(default_factory=list)


def read_nccl_log(path: str | os.PathLike[str]) -> list[Sample]:
    """The out-of-place time of each row."""
    with at(os.fspath(path)):
        runs = _runs(read_lines(path, prompts=False))
        if not any(run.rows for run in runs):
            raise InputError("there is no table of times: is this an nccl-tests log?")
        samples = []
        for run in runs:
            with at(run.line):
                samples += _samples(run, os.path.basename(path)) if run.rows else []
        if not samples:
            raise InputError("no row times a known collective on 2 or more ranks")
        return samples


def _runs(lines: list[str]) -> list[_Run]:
    runs: list[_Run] = []
    hosts: dict[int, str] = {}
    program = None
    for number, line in enumerate(lines, 1):
        line = line[found.end() if (found := _LAUNCHER.match(line)) else 0 :].lower()
        words = line.replace("#", " ", line.lstrip().startswith("#")).split()
        if found := _PROGRAM.search(line):
            program = None if "concluded" in line else found[1]
        elif words[:2] == ["using", "devices"] or words[:1] == ["nthread"]:
            hosts = {}
        elif found := _RANK.search(line):
            if not int(found[2] or 0):  # of several groups that run side by side, the first stands for all
                hosts[int(found[1])] = found[3]
        elif words[:2] == ["size", "count"] and "algbw" in words:
            runs.append(_Run(number, program, hosts, words))
        elif runs and len(words) > 1 and words[0].isdecimal() and words[1].isdecimal():
            if "nccl " in line:  # a debug message broke into the row
                continue
            with at(number):
                runs[-1].rows.append(_row(words, runs[-1].columns))
    return runs


def _row(words: list[str], columns: list[str]) -> dict[str, str]:
    columns = [*columns[: columns.index("algbw") - 1], "time", "algbw", "busbw"]
    if "redop" in columns and not "".join(words[3:4]).isalpha():  # old logs leave it blank for all-to-all
        words = [*words[:3], "blank", *words[3:]]
    if "root" in columns and "." in "".join(words[columns.index("root") :][:1]):
        columns.remove("root")
    row = dict(zip(columns, words)) | {"last": words[-1], "check": "".join(words[len(columns) :][:1])}
    if not all(_NUMBER.fullmatch(row.get(key, "")) for key in ("size", "time", "algbw", "busbw")):
        raise InputError("the row lacks its time or bandwidths: is the file cut off?")
    return row


def _samples(run: _Run, file_name: str) -> list[Sample]:
    if not run.hosts:
        raise InputError("the lines '# Rank ... on HOST' above this table are missing")
    hosts = tuple(host for _, host in sorted(run.hosts.items()))
    if len(hosts) < 2:
        return []
    collective = _NAMES.get(run.program.replace("_", "")) if run.program else _infer(run, file_name)
    rows = [(int(row["size"]), float(row["time"]) * 1e-6) for row in run.rows]
    if "cputime" in run.columns:
        # That is the time to launch the calls. The bandwidth is still that of the collective, but has two decimals.
        exact = (row for row in run.rows if float(row["algbw"]) >= _LEAST_BANDWIDTH)
        rows = [(int(row["size"]), int(row["size"]) / float(row["algbw"]) * 1e-9) for row in exact]
        if not rows:
            raise InputError("the table has the processor's time, not the collective's: run it without -C 1")
    return [Sample(collective, None, hosts, *row) for row in rows if collective and min(row) > 0]


def _infer(run: _Run, file_name: str) -> str:
    """Old logs do not name their collective. Their columns, and busbw over algbw, nearly always tell."""
    row = max(run.rows, key=lambda row: float(row["algbw"]))
    redop, rooted = row.get("redop", "none"), row.get("root", "-1") != "-1"
    if redop not in ("none", "blank"):
        options = ["reduce"] if rooted else ["all_reduce", "reduce_scatter", "send_recv"]
    elif rooted:
        options = ["broadcast", "gather", "scatter"]
    else:
        unchecked_in_place = row["last"] == "n/a" != row["check"]
        options = ["all_gather", "all_to_all"][:: -1 if redop == "blank" or unchecked_in_place else 1]
        options.append("send_recv")
    algbw, busbw = float(row["algbw"]), float(row["busbw"])
    misses = {name: abs(algbw * bus_factor(name, len(run.hosts)) - busbw) for name in options}
    fitting = [name for name in options if misses[name] <= min(misses.values()) + 0.02]
    letters = re.sub("[^a-z]", "", file_name.lower())
    return next((name for name in fitting if name.replace("_", "") in letters), fitting[0])
