"""Jobs on emulated racks whose processes are forks, and so need not each import torch.

Only for a program of its own that has run no op and started no thread: not for the test process.
"""

import multiprocessing
import os
import secrets
import sys
import traceback

import onemesh as om
import onemesh.runtime.worker.loop
from onemesh.cli.main import main
from tests.racks import SPINE

FORK = multiprocessing.get_context("fork")


def fork_on(cluster, host, function, *args):
    def run():
        cluster.enter(host)
        try:
            function(*args)
        except BaseException:
            traceback.print_exc()
            sys.exit(1)
        finally:
            om.shutdown()

    (process := FORK.Process(target=run)).start()
    return process


def start_job(cluster, program, *args, hosts=None, timeout=30):
    """A controller on the spine that runs `program(*args)`, and an `onemesh worker` on each of `hosts`."""
    os.environ["ONEMESH_TOKEN"] = secrets.token_hex(16)
    address, hosts = f"{cluster.address(SPINE)}:29600", hosts or cluster.hosts

    def control():
        om.init(
            listen=address,
            num_workers=len(hosts),
            topology=cluster.topology,
            timeout=timeout,
            join_timeout=120,
        )
        program(*args)

    controller = fork_on(cluster, SPINE, control)
    return controller, [fork_on(cluster, host, main, ["worker", address]) for host in hosts]


def run_job(cluster, program, *args, hosts=None):
    """The same, to its end. Exits if the program fails."""
    controller, _ = start_job(cluster, program, *args, hosts=hosts)
    controller.join()
    if controller.exitcode:
        sys.exit(controller.exitcode)
