import subprocess
import sys

import pytest

from onemesh.cli.main import main
from tests.clusters import NCCL_XML, OWN_FORMAT, ROCM_SMI, SLURM_CONF, json_of, refusal, write


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        ([SLURM_CONF], [["n1", "n3", "n2", "n4"], None, None, 3]),
        ([NCCL_XML], [[], 2, 2, 0]),
        ([SLURM_CONF, NCCL_XML, "n2\nn1\n"], [["n1", "n2"], 2, 2, 3]),
        ([NCCL_XML, ROCM_SMI], [[], None, 2, 0]),
    ],
    ids=["switches", "a host", "merged", "hosts that differ"],
)
def test_json_has_the_fixed_keys(tmp_path, capsys, texts, expected):
    facts = json_of(capsys, "topo", *(write(tmp_path, text, str(i)) for i, text in enumerate(texts)))
    assert [facts[key] for key in ("hosts", "gpus", "nics", "switches")] == expected


def test_with_no_file_it_shows_this_host(capsys, monkeypatch):
    monkeypatch.setenv("ONEMESH_HOST", "here")
    assert json_of(capsys, "topo")["hosts"] == ["here"]


def test_it_prints_the_tree_and_the_inside_of_a_host(tmp_path, capsys):
    assert main(["topo", write(tmp_path, OWN_FORMAT), write(tmp_path, NCCL_XML, "xml")]) == 0
    text = capsys.readouterr().out
    assert "    left (uplink 400 Mb/s)\n      n[1,3] (10 Gb/s each)\n" in text
    assert "GPU 0: NUMA node 0; linked to GPU 1 (x4); nearest NIC ib0" in text


def test_it_writes_the_hosts_in_ring_order(tmp_path):
    files = write(tmp_path, SLURM_CONF), write(tmp_path, "n1:2\nn2:2\nn3:1\n", "hosts")
    assert main(["topo", *files, "--hostfile", str(tmp_path / "out")]) == 0
    assert (tmp_path / "out").read_text() == "n1 slots=2\nn3 slots=1\nn2 slots=2\n"


def test_bad_input_ends_with_one_line(tmp_path, capsys):
    conf = write(tmp_path, SLURM_CONF)
    assert "absent: No such file" in refusal(capsys, "topo", tmp_path / "absent")
    assert "Is a directory" in refusal(capsys, "topo", tmp_path)
    assert "would overwrite an input" in refusal(capsys, "topo", conf, "--hostfile", conf)
    assert (tmp_path / "file").read_text() == SLURM_CONF


def test_planning_commands_never_import_torch(tmp_path):
    script = (
        "import sys; from onemesh.cli.main import main\n"
        "assert not any(map(main, [['topo'], ['predict', 'all_reduce'], ['report', '-o', 'page.html']]))\n"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True, capture_output=True)
