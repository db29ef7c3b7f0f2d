import json
import subprocess
import sys

import pytest

from onemesh.cli.main import main


def bench(*arguments):
    command = [sys.executable, "-m", "onemesh", "bench", *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=True, timeout=240).stdout


def test_json_has_nccl_tests_bandwidths():
    rows = json.loads(bench("all_reduce", "--workers=3", "--sizes=8,1MiB", "--algorithm=tree", "--json"))[
        "rows"
    ]
    assert [(row["bytes"], row["wrong"], row["algorithm"]) for row in rows] == [
        (8, 0, "tree"),
        (1 << 20, 0, "tree"),
    ]
    for row in rows:
        assert row["algbw"] == pytest.approx(row["bytes"] / row["seconds"] / 1e9)
        assert row["busbw"] == pytest.approx(row["algbw"] * 4 / 3)
        assert row["utilisation"] > 0


def test_the_table_rounds_a_size_down_to_equal_parts():
    _, header, _, row, _ = bench("all_gather", "--sizes=100", "--algorithm=tree").splitlines()
    columns = dict(zip(header.split()[1:], row.split(), strict=True))
    assert (columns["size"], columns["count"], columns["#wrong"]) == ("96", "24", "0")
    assert columns["algorithm"] != "tree"  # all-gather has none, and the row says what ran


@pytest.mark.parametrize(
    ("argument", "words"),
    [
        ("--workers=0", "--workers is 0"),
        ("--sizes=8,,16", "is not a size"),
        ("--sizes=-4", "is not a size"),
        ("--sizes=9000TiB", "memory"),
        ("--algorithm=spiral", "spiral"),
    ],
)
def test_bad_input_gets_one_line(capsys, argument, words):
    assert main(["bench", "all_reduce", argument]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert words in line
