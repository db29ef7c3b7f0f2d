"""The planner's predictions against training steps that another system ran on 2 to 512 A100s.

    ONEMESH_STEP_TIMES=FILE python benchmarks/bench_step_times.py

The steps were measured by the authors of vTrain (Bang et al., KAIST; github.com/VIA-Research/vTrain, MIT licence).
FILE has their rows, separated by tabs, under the headings in `COLUMNS`. The models are GPTs with GPT-2's vocabulary, in
16 bits, with every layer recomputed. A host has 8 cards and a link of 800 Gb/s.
"""

import csv
import functools
import os
import statistics
import tempfile
from collections import defaultdict

import transformers
from harness import bound, not_run

from onemesh.collectives.calibration.file import Calibration
from onemesh.collectives.schedules.group import locate
from onemesh.planner.cards import CARDS
from onemesh.planner.hugging_face import job_for, model_named
from onemesh.planner.links import Links
from onemesh.planner.meshes import shape_of
from onemesh.planner.search import Planner

COLUMNS = ("hidden", "heads", "layers", "sequence", "gpus", "batch", "tp", "dp", "pp", "microbatch", "ms")
CARD, PER_HOST, NETWORK = CARDS["a100-80gb"], 8, 100e9


def jobs_in(path):
    """By model, cluster and batch: the measured meshes, each with its micro-batch and seconds."""
    jobs = defaultdict(list)
    with open(path) as file:
        for row in csv.DictReader(file, delimiter="\t"):
            *job, tp, dp, pp, microbatch = (int(row[name]) for name in COLUMNS[:-1])
            jobs[tuple(job)].append(({"pp": pp, "dp": dp, "tp": tp}, microbatch, float(row["ms"]) / 1e3))
    return jobs


@functools.cache
def planner_for(hidden, heads, layers, sequence, gpus):
    with tempfile.TemporaryDirectory() as folder:
        config = transformers.GPT2Config(n_embd=hidden, n_head=heads, n_layer=layers, n_positions=sequence)
        config.save_pretrained(folder)
        model = model_named(folder, recompute=True)
    cluster = locate([f"host{rank // PER_HOST}" for rank in range(gpus)], None)
    links = Links(cluster, Calibration(), CARD, NETWORK)
    return Planner(model, job_for(model, 1, sequence, "bfloat16"), CARD, links)


def main(path):
    errors, losses = defaultdict(list), []
    for (*model, gpus, batch), runs in jobs_in(path).items():
        planner = planner_for(*model, gpus)
        found = [
            (planner.price(shape_of(mesh, gpus, batch, rows), batch, rows), seconds)
            for mesh, rows, seconds in sorted(runs, key=lambda run: run[1])
        ]
        errors[gpus > PER_HOST] += [abs(ours.seconds / seconds - 1) for ours, seconds in found]
        if len(found) > 1:
            _, chosen = min(found, key=lambda pair: (not pair[0].fits, pair[0].seconds))
            losses.append(chosen / min(seconds for _, seconds in found) - 1)
    for where, own in (
        ("on one host", errors[False]),
        ("on several hosts", errors[True]),
        ("in all", [*errors[False], *errors[True]]),
    ):
        if own:
            mean = statistics.mean(own)
            bound(f"mean error of {len(own)} predicted steps {where}", f"{mean:.1%}", "15%", mean <= 0.15)
    loss = statistics.mean(losses)
    bound(
        f"the chosen mesh over the best measured one, mean of {len(losses)} jobs",
        f"+{loss:.1%}",
        "6%",
        loss <= 0.06,
    )


if __name__ == "__main__":
    if path := os.environ.get("ONEMESH_STEP_TIMES"):
        main(path)
    else:
        not_run("the comparison with measured steps", "`ONEMESH_STEP_TIMES` names no file")
