import re
import runpy
import sys
from pathlib import Path

import pytest
from matplotlib.image import imread

EXAMPLES = Path(__file__).parents[3] / "examples"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys, device_type):
    def run(name, *options):
        picture = tmp_path / "picture.png"
        monkeypatch.setattr(sys, "argv", [name, *options, "--device", device_type, "--output", str(picture)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        assert imread(picture)[..., :3].std(2).mean() > 0.001  # It has colour, if only in thin lines.
        return capsys.readouterr().out

    return run


def test_poissons_equation_has_the_exact_solution(run):
    output = run("poisson_mesh.py", "--points", "3000", "--workers", "3")
    assert "cg converged" in output and float(re.search(r"peak: (.*)", output)[1]) < 0.01


def test_the_melt_keeps_its_atoms_and_its_energy(run):
    output = run("lennard_jones.py", "--cells", "5", "--steps", "100")
    first, last = re.findall(r"atoms 500  potential (\S+)  total (\S+)", output)
    assert first[0] == "-6.7733681" and float(last[0]) > -5.5
    assert float(last[1]) == pytest.approx(float(first[1]), abs=0.03)


@pytest.mark.sweep
def test_two_streams_grow_at_the_rate_that_theory_gives(run):
    output = run("two_stream.py", "--particles", "4000")
    assert float(re.search(r"growth rate (\S+);", output)[1]) == pytest.approx(8**-0.5, rel=0.1)
