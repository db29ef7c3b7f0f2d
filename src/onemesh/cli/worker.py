"""`onemesh worker`: this process joins a controller that called `om.init(listen=...)`."""

import argparse

from onemesh.errors import InputError
from onemesh.runtime.worker.remote import join


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("address", metavar="ADDRESS", help="the controller's host:port; the secret comes from ONEMESH_TOKEN")
    add(
        "--wait", type=float, default=60, metavar="SECONDS", help="for the controller to listen (default: 60)"
    )


def run(arguments: argparse.Namespace) -> None:
    if not arguments.wait >= 0:
        raise InputError(f"--wait is {arguments.wait:g}, but must be 0 or more seconds")
    join(arguments.address, arguments.wait)
