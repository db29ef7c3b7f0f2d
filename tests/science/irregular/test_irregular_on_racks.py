import subprocess
import sys
from pathlib import Path

import pytest

from tests import racks


@pytest.mark.sweep
def test_solvers_particles_and_tasks_span_hosts():
    if reason := racks.unavailable():
        pytest.skip(reason)
    command = [sys.executable, "-m", "tests.science.irregular.irregular_job"]
    job = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True)
    assert job.returncode == 0, job.stdout + job.stderr
