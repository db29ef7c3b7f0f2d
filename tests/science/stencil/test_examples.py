import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.stencils import diffuse, reference

EXAMPLES = Path(__file__).parents[3] / "examples"


@pytest.fixture
def example(monkeypatch, tmp_path, device_type):
    """Runs an example, checks that it saved a picture, and gives its variables."""
    plt = pytest.importorskip("matplotlib.pyplot")
    plt.switch_backend("agg")

    def run(name, options):
        picture = tmp_path / "picture.png"
        monkeypatch.setattr(
            sys, "argv", [name, *options.split(), f"--device={device_type}", f"--output={picture}"]
        )
        variables = runpy.run_path(str(EXAMPLES / name))
        plt.close("all")
        assert plt.imread(picture).std() > 0.05
        return variables

    return run


def test_heat(example):
    result = example("heat.py", "--cells 48 --steps 100 --workers 4")
    start = (result["x"][:, None] ** 2 + result["x"] ** 2 < 0.1).float()
    expected = reference(diffuse, [(1.0, 0.0), "replicate"], start, 0.2, steps=100)[0]
    assert torch.equal(result["u"].to_torch(), expected)


def test_the_wave_travels_at_its_speed(example):
    assert example("wave3d.py", "--cells 64")["front"] == pytest.approx(16, abs=1)


def test_the_cavity_has_the_published_profile(example):
    result = example("cavity.py", "--cells 64")
    heights = [0.1719, 0.4531, 0.5, 0.7344, 0.8516, 0.9531]
    published = [-0.10150, -0.21090, -0.20581, 0.00332, 0.23151, 0.68717]
    assert result["solution"].converged
    assert np.interp(heights, result["nodes"], result["u"]) == pytest.approx(published, abs=0.01)


@pytest.mark.sweep
def test_sods_star_state(example):
    profiles = example("sod.py", "--cells 100")["profiles"]
    found = [profiles["pressure"][68], profiles["velocity"][68], *profiles["density"][[58, 77]]]
    assert found == pytest.approx([0.303130, 0.927453, 0.426319, 0.265574], rel=0.01)


@pytest.mark.sweep
def test_the_inversion_finds_the_body(example):
    assert example("inversion.py", "--cells 48 --iterations 12")["error"] < 0.35
