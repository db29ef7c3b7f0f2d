import re

import pytest

from onemesh.cli.main import main


def test_the_demo_learns_as_one_process_does(capsys, device_type):
    assert main(["demo", "--mesh", "dp=2,tp=2", "--steps", "5", "--device", device_type]) == 0
    out = capsys.readouterr().out
    first, last = (tuple(map(float, row)) for row in re.findall(r"^ +\d+ +([\d.]+) +([\d.]+)$", out, re.M))
    assert last[0] < first[0] and last[0] == pytest.approx(last[1], rel=1e-4)
    assert "Shard(0)" in out and "tokens/s" in out


def test_a_bad_mesh_is_one_line(capsys):
    assert main(["demo", "--mesh", "xp=2"]) == 2
    assert capsys.readouterr().err.count("\n") == 1
