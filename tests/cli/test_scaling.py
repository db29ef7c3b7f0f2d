import json
import os
import subprocess
import sys

import pytest
import torch

import onemesh as om
from onemesh.cli.main import main
from onemesh.science.stencil.decomposition.scaling import Problem, study
from onemesh.science.stencil.measuring import star


@pytest.fixture
def scaling(capsys):
    def run(options):
        assert main(["scaling", *options.split(), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return run


def test_the_published_halos(scaling, capsys):
    rows = scaling("--shape 16384x16384 --workers 64")["decompositions"]
    found = [(row["kind"], row["halo_bytes"], row["neighbours"]) for row in rows]
    assert found == [("slab", 256 << 10, 2), ("block", 64 << 10, 4)]
    assert rows[0]["communication_over_compute"] > rows[1]["communication_over_compute"] > 0
    assert main(["scaling"]) == 0
    table = capsys.readouterr().out
    assert all(
        word in table for word in ("256 KiB", "64 KiB", "Amdahl", "Gustafson", "simulated", "below 80%")
    )
    assert "measured" not in table


@pytest.mark.parametrize(
    ("shape", "workers", "halo", "periodic"),
    [((21, 18), 4, 1, False), ((9, 7, 8), 4, 2, True), ((10,), 5, 4, False), ((3, 2), 5, 2, True)],
)
def test_bytes_are_those_of_a_real_run(shape, workers, halo, periodic, scaling, make_mesh):
    options = (
        f"--shape {','.join(map(str, shape))} --workers {workers} --halo {halo}" + " --periodic" * periodic
    )
    smooth = om.stencil(star, boundary="periodic" if periodic else 0)
    for row in scaling(options)["decompositions"]:
        mesh, placements = make_mesh(row["counts"]), [om.Shard(axis) for axis in range(len(shape))]
        u = om.ones(shape, dtype=torch.float64, device_mesh=mesh, placements=placements)
        with om.profile() as profile:
            smooth.iterate(u, halo, steps=3, halo_depth=1)
        assert profile.bytes_moved == 3 * row["total_bytes"] > 0


def test_the_laws_recover_a_known_serial_fraction():
    def amdahl(shape, workers):
        return 0.05 + 0.95 / workers

    strong = study(Problem((512, 512)), 16, measure=amdahl).strong
    assert strong.serial_fraction == pytest.approx(0.05)
    assert [point.law for point in strong.points] == pytest.approx([1 / amdahl((), 1 << n) for n in range(5)])
    assert strong.inefficient_from == 8  # 87% on 4, and 74% on 8
    weak = study(Problem((512, 512)), 16, measure=lambda _, workers: workers / (0.1 + 0.9 * workers)).weak
    assert (weak.serial_fraction, weak.points[-1].law) == pytest.approx((0.1, 14.5))


def test_a_topology_sets_the_workers_and_slows_the_exchange(scaling, tmp_path):
    (one := tmp_path / "one.conf").write_text("SwitchName=a Nodes=n[1-2]\n")
    (two := tmp_path / "two.conf").write_text(
        "SwitchName=a Nodes=n1\nSwitchName=b Nodes=n2\nSwitchName=top Switches=a,b\n"
    )
    near, far = (scaling(f"--topology {path} --devices-per-host 4") for path in (one, two))
    assert near["workers"] == far["strong"]["points"][-1]["workers"] == 8
    seconds = [result["decompositions"][0]["communication_seconds"] for result in (near, far)]
    assert seconds[1] > 1.5 * seconds[0]


@pytest.mark.sweep
def test_points_are_measured_as_far_as_there_are_cores(tmp_path):
    pytest.importorskip("matplotlib")
    cores, plot = sorted(os.sched_getaffinity(0))[:2], tmp_path / "curves.svg"
    script = f"import os; os.sched_setaffinity(0, {cores}); from onemesh.cli.main import main; main()"
    options = ["scaling", "--shape=256x256", "--workers=4", "--measure", "--json", f"--plot={plot}"]
    result = json.loads(subprocess.check_output([sys.executable, "-c", script, *options]))
    for curve in ("strong", "weak"):
        assert [point["simulated"] for point in result[curve]["points"][:3]] == [False, len(cores) < 2, True]
    assert result["problem"]["rate"] == pytest.approx(256**2 / result["strong"]["points"][0]["seconds"])
    assert all(word in plot.read_text() for word in ("measured", "simulated", "Amdahl", "Gustafson"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--shape 4x0", "'0' is not a whole number"),
        ("--shape 2x2x2x2", "1 to 3 sizes"),
        ("--rate nan", "'nan' is not a number"),
        ("--workers 999999", "past the limit"),
        ("--halo 1000", "at most"),
        ("--plot curves.doc", ".png"),
        ("--plot missing/curves.png", "no folder"),
        ("--topology missing.conf", "missing.conf"),
        ("--topology small.conf --workers 3", "the topology has 2"),
        ("--shape 9999999x9999999 --measure", "measure a smaller one"),
    ],
)
def test_bad_input_gets_one_line(options, message, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "small.conf").write_text("SwitchName=a Nodes=n[1-2]\n")
    try:
        status = main(["scaling", *options.split()])
    except SystemExit as stop:
        status = stop.code
    error = capsys.readouterr().err
    assert status == 2 and message in error and error.count("\n") == 1
