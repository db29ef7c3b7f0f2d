"""`onemesh report`: one HTML page that shows the cluster, its collectives, a grid and a profile."""

import argparse
import math
from pathlib import Path

from onemesh.cli.cluster_options import add_cluster_options, read_cluster
from onemesh.cli.grid_options import add_grid_options, read_problem
from onemesh.cli.output_file import check_output
from onemesh.report.grid import grid_section
from onemesh.report.machine import machine_section
from onemesh.report.measured import read_bench
from onemesh.report.network import example_group, network_section
from onemesh.report.page import render
from onemesh.report.plan import plan_section
from onemesh.report.player import player_section
from onemesh.report.timeline import timeline_section
from onemesh.report.times import times_section
from onemesh.topology.readers import topology_files
from onemesh.topology.units import parse_size


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-o", "--output", required=True, type=Path, metavar="FILE.html", help="the page to write")
    add_cluster_options(parser)
    add("--size", default="64MiB", help="of the all-reduce drawn on the cluster (default: 64MiB)")
    add("--measured", action="append", default=[], metavar="FILE", help="from `onemesh bench --json`")
    add("--profile", metavar="FILE", help="a trace from a profile's export_chrome_trace")
    add("--plan", metavar="FILE", help="from `onemesh plan --json`")
    add_grid_options(parser, "small enough for the halos to matter")


def run(arguments: argparse.Namespace) -> None:
    output: Path = arguments.output
    inputs = [*(arguments.topology or topology_files()), *arguments.measured]
    check_output(output, [*inputs, arguments.calibration, arguments.profile, arguments.plan])
    nbytes = parse_size(arguments.size)
    measured = [sample for path in arguments.measured for sample in read_bench(path)]
    timeline = arguments.profile and timeline_section(arguments.profile)
    plan = arguments.plan and plan_section(arguments.plan)
    cluster = read_cluster(arguments, otherwise=(1, 1))
    group, costs = cluster.group if cluster.described else example_group(), cluster.calibration.costs
    side = 256 << math.ceil(math.log2(group.size) / 2)
    problem = read_problem(arguments, (side, side))
    sections = {
        "example": not cluster.described,
        "calibrated": costs is not None,
        "network": network_section(group, costs, nbytes),
        "machine": machine_section(group.machine),
        "player": player_section(),
        "times": times_section(group, cluster.calibration, measured),
        "grid": grid_section(problem, group, costs),
        "timeline": timeline,
        "plan": plan,
    }
    output.write_text(render(sections), encoding="utf-8")
    about = "" if cluster.described else ", about an example cluster (give yours with --topology)"
    print(f"Wrote {output}{about}. Open it in a browser.")
