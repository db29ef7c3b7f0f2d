import json

import pytest

from onemesh.cli.main import main
from onemesh.collectives.calibration.file import load_calibration
from tests.clusters import json_of, nccl_log, refusal, write

TIMES = {8 << shift: 30 + (8 << shift) / 40e3 for shift in range(0, 28, 3)}


@pytest.fixture(scope="module")
def calibration(tmp_path_factory):
    folder = tmp_path_factory.mktemp("calibration")
    assert main(["calibrate", write(folder, nccl_log(4, 2, TIMES)), "-o", str(folder / "fit.json")]) == 0
    return folder / "fit.json"


def test_predict_gives_the_log_back(calibration, capsys):
    for size, time in TIMES.items():
        result = json_of(capsys, "predict", "all_reduce", "--size", size, "--calibration", calibration)
        assert (result["hosts"], result["ranks"], result["seconds"]) == (
            4,
            8,
            pytest.approx(time * 1e-6, rel=1e-3),
        )


def test_a_collective_that_no_log_timed_is_called_rough(calibration, capsys):
    assert "rough" in json_of(capsys, "predict", "all_gather", "--calibration", calibration)["basis"]


@pytest.mark.sweep
def test_with_no_log_it_times_real_workers(tmp_path, capsys):
    output = tmp_path / "fit.json"
    assert json_of(capsys, "calibrate", "-o", output)["collectives"]["all_reduce"]["points"] >= 3
    assert {len(sample.hosts) for sample in load_calibration(output).samples} == {2}
    assert json_of(capsys, "predict", "all_reduce", "--calibration", output)["basis"] == "calibrated costs"


def test_a_failure_leaves_the_files_alone(tmp_path, capsys):
    log, output = write(tmp_path, "not a log"), write(tmp_path, "kept", "fit.json")
    assert "no table of times" in refusal(capsys, "calibrate", log, "-o", output)
    assert "would overwrite an input" in refusal(capsys, "calibrate", log, "-o", log)
    assert "there is no folder" in refusal(capsys, "calibrate", log, "-o", tmp_path / "no" / "fit.json")
    assert (tmp_path / "fit.json").read_text() == "kept"


SAMPLE = {"collective": "reduce", "algorithm": "ring", "hosts": [], "nbytes": 8, "seconds": 1}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"onemesh_calibration": 2}, "version 2 is not 1"),
        ({"costs": {"call": -1}}, "'call' is -1, not a positive number"),
        ({"costs": {"colour": 1}}, "'colour' is not a cost"),
        ({"nccl": {"all_reduce": {}}}, "missing or misshapen"),
        ({"samples": [SAMPLE]}, "does not name its hosts"),
    ],
)
def test_a_damaged_calibration_is_refused(calibration, tmp_path, capsys, change, message):
    damaged = write(tmp_path, json.dumps(json.loads(calibration.read_text()) | change))
    assert message in refusal(capsys, "predict", "all_reduce", "--calibration", damaged)


def test_the_racks_that_were_timed_stand_in_for_a_topology(tmp_path, capsys):
    sample = SAMPLE | {"hosts": ["a", "b", "c"], "racks": ["r1", "r2", "r1"]}
    path = write(tmp_path, json.dumps({"onemesh_calibration": 1, "samples": [sample]}))
    assert json_of(capsys, "predict", "reduce", "--calibration", path)["uplinks"].keys() == {"r1", "r2"}
