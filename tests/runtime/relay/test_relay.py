"""Real workers behind a tree of real relays, which are frozen and killed."""

import subprocess
import sys

import pytest

from tests.processes import ROOT


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    "name",
    ["chain", *(pytest.param(name, marks=pytest.mark.sweep) for name in ("frozen", "suspended", "flooded"))],
)
def test_a_job_on_a_chain_of_relays(name):
    command = [sys.executable, "-m", "tests.runtime.relay.jobs", name]
    done = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert done.returncode == 0, done.stdout
