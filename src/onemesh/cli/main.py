"""The `onemesh` command. Each subcommand is a module here, with `add_arguments` and `run`."""

import argparse
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

from onemesh import __version__
from onemesh.errors import InputError, MissingExtra, WorkerError, WorkerLost

COMMANDS = {
    "demo": "train a small transformer on several workers",
    "plan": "predict what fits on a cluster, and which mesh is fastest",
    "topo": "show the racks, hosts and devices in topology files, or of this host",
    "predict": "price a collective under each algorithm",
    "calibrate": "fit the cost model to nccl-tests logs, or to this machine",
    "bench": "time a collective on real workers",
    "scaling": "price a grid's halos, and draw its strong and weak scaling",
    "worker": "join a controller on another host, as one of its workers",
    "partition": "split a graph, a matrix or a mesh into balanced parts",
    "report": "draw the cluster, its collectives, a grid and a profile as one HTML page",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}\n")


def _parser(argv: Sequence[str]) -> _Parser:
    parser = _Parser(prog="onemesh", description="One PyTorch script drives many devices and machines.")
    parser.add_argument("--version", action="version", version=f"onemesh {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        # Only the chosen command is imported, so that the others do not slow its start.
        if argv and argv[0] == name:
            module = import_module(f"onemesh.cli.{name}")
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    if not argv:
        _parser(argv).print_help(sys.stderr)
        return 2
    try:
        arguments = _parser(argv).parse_args(argv)
        return arguments.run(arguments) or 0
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (InputError, MissingExtra, OSError) as error:
        print(f"onemesh {argv[0]}: {error}", file=sys.stderr)
        return 2
    except (WorkerError, WorkerLost) as error:
        print(f"onemesh {argv[0]}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
