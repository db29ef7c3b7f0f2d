"""`onemesh plan`: what fits on a cluster, and which mesh is fastest, before any worker is started."""

import argparse
import atexit
import gc
import json
import os
from dataclasses import asdict, replace

from onemesh.cli.cluster_options import add_cluster_options, count, mesh_sizes, read_cluster
from onemesh.errors import InputError, first_line
from onemesh.planner.cards import CARDS, Card, card_named
from onemesh.planner.links import Links
from onemesh.planner.meshes import shape_of
from onemesh.planner.prediction import Prediction
from onemesh.topology.units import parse_rate

_MOST_TOKENS = 1 << 24  # in a row


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a Hugging Face name, folder or config.json; no weights are read")
    add("--batch", type=count, required=True, metavar="N", help="the rows of the whole batch")
    add("--sequence", type=count, required=True, metavar="N", help="the tokens in a row")
    add("--device", required=True, metavar="NAME", help=f"cpu, {', '.join(CARDS)}, or a file")
    add_cluster_options(parser)
    add("--network", metavar="RATE", help="a host's link, such as 800Gb/s (default: typical for the device)")
    add("--mesh", type=mesh_sizes, help="such as dp=2,tp=8,pp=4 (default: search)")
    add(
        "--microbatch",
        type=count,
        metavar="N",
        help="the rows that a replica runs at a time (default: search)",
    )
    add("--recompute", action="store_true", help="checkpoint every layer")
    dtypes = ("bfloat16", "float16", "float32")
    add("--dtype", choices=dtypes, help="autocast's (default: bfloat16, but float32 for cpu)")
    add("--json", action="store_true", help="print JSON")


def run(arguments: argparse.Namespace) -> None:
    cluster = read_cluster(arguments, otherwise=(1, 1))
    if not cluster.described:
        raise InputError("describe the cluster with --hosts and --devices-per-host, or with --topology")
    card = card_named(arguments.device, cluster.group.size // cluster.group.hosts)
    network = None if arguments.network is None else parse_rate(arguments.network)
    if arguments.mesh:
        shape_of(arguments.mesh, cluster.group.size, arguments.batch, arguments.microbatch)
    if arguments.sequence > _MOST_TOKENS:
        raise InputError(f"--sequence is {arguments.sequence:,}, past the limit of {_MOST_TOKENS:,}")
    name = arguments.model
    if not os.path.exists(name) and (name.endswith(".json") or name.startswith(("/", ".", "~")) or not name):
        raise InputError(f"there is no file or folder {name!r}")
    # Collections would take a fifth of the time, most of it while torch and transformers are imported.
    thresholds = gc.get_threshold()
    gc.set_threshold(1_000_000)
    try:
        prediction = _predict(arguments, card, Links(cluster.group, cluster.calibration, card, network))
    finally:
        gc.freeze()  # This and `unfreeze` make all objects old, with no collection.
        gc.unfreeze()
        gc.set_threshold(*thresholds)
        atexit.register(gc.freeze)
    print(json.dumps({"predicted": True, **asdict(prediction)}, indent=1) if arguments.json else prediction)


def _predict(arguments: argparse.Namespace, card: Card, links: Links) -> Prediction:
    """Bad options have been refused by now, before the seconds that these imports take."""
    from onemesh.planner.hugging_face import job_for, model_named
    from onemesh.planner.search import Planner

    model = model_named(arguments.model, arguments.recompute)
    dtype = arguments.dtype or ("float32" if card.device_type == "cpu" else "bfloat16")
    planner = Planner(model, job_for(model, arguments.batch, arguments.sequence, dtype), card, links)
    try:
        prediction = planner.predict(arguments.mesh, arguments.microbatch)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"a step of {arguments.model} fails: {first_line(error)}") from error
    positions = getattr(model.config, "max_position_embeddings", None)
    if isinstance(positions, int) and 0 < positions < arguments.sequence:
        note = f"The model is made for {positions:,} positions, fewer than the sequence has."
        return replace(prediction, notes=[*prediction.notes, note])
    return prediction
