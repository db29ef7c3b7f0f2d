import re

import pytest

from onemesh.cli.main import main
from tests.clusters import SLURM_CONF, refusal, write


def test_the_page_names_no_other_file_or_address(tmp_path, capsys):
    assert main(["report", "-o", str(tmp_path / "page.html")]) == 0
    assert "an example cluster" in capsys.readouterr().out
    page = (tmp_path / "page.html").read_text()
    assert set(re.findall(r"https?://[^\s\"]+", page)) == {"http://www.w3.org/2000/svg"}
    assert {target[0] for target in re.findall(r'(?:href|src)="(?!data:)([^"]*)"', page)} == {"#"}


@pytest.mark.parametrize(
    ("option", "text", "message"),
    [
        ("--topology", "SwitchName=a Switches=a", "cycle"),
        ("--profile", '{"traceEvents": [{"ph"', "line 1, column 23: bad JSON"),
        ("--profile", '{"traceEvents": [{"ph": "X", "cat": "compute"}]}', "no workers' events"),
        ("--profile", "[]", "no workers' events"),
        ("--measured", '{"rows": []}', "not what `onemesh bench --json` prints"),
    ],
)
def test_a_bad_file_is_named_and_the_old_page_is_kept(tmp_path, capsys, option, text, message):
    output = write(tmp_path, "kept", "page.html")
    line = refusal(capsys, "report", option, write(tmp_path, text), "-o", output)
    assert "file: " in line and message in line
    assert (tmp_path / "page.html").read_text() == "kept"


def test_it_does_not_overwrite_an_input(tmp_path, capsys):
    conf = write(tmp_path, SLURM_CONF)
    assert "would overwrite an input" in refusal(capsys, "report", "--topology", conf, "-o", conf)
