import subprocess
import sys

import pytest

START = """
import sys, numpy as np, torch, onemesh as om
mesh = om.init_device_mesh("cpu", (1,))
"""
# Only the last line loads `onemesh.ops`, so each line is as good as a script's first.
WITHOUT_EXTRAS = """
sys.modules.update(scipy=None, pymetis=None, meshio=None)
import onemesh.science.sparse.worker.solvers  # as a worker does
assert om.map_tasks(abs, [-1, 2], mesh) == [1, 2]
assert "onemesh.ops" not in sys.modules
assert (2 * om.Particles(np.array([1.0, 1.5]), mesh, 10, 1).positions).sum().item() == 5
"""
STENCILS = """
sys.modules.update(scipy=None, pymetis=None, meshio=None)
assert om.stencil(lambda u: u[-1] + u[1])(np.ones(3)).tolist() == [1, 2, 1]
(monitor := om.Monitor()).update(total=(torch.ones(3), "sum"))
assert monitor["total"] == 3
"""
SPARSE = "assert (om.sparse.distribute(2 * np.eye(4), mesh) @ np.ones(4)).sum().item() == 8"


@pytest.mark.parametrize(
    "script", [WITHOUT_EXTRAS, STENCILS, SPARSE], ids=["without extras", "stencils", "sparse"]
)
def test_each_entry_can_be_the_first_that_a_script_uses(script):
    done = subprocess.run([sys.executable, "-c", START + script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
