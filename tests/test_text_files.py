import subprocess
import sys
from codecs import BOM_UTF8

import pytest

from onemesh.errors import InputError
from onemesh.text_files import read_lines

HOSTS = "nœud1 slots=2\nn2\xa0slots=4\n"
SAVED = {
    "utf-8": HOSTS.encode(),
    "bom": BOM_UTF8 + HOSTS.encode(),
    "crlf": HOSTS.replace("\n", "\r\n").encode(),
    "cr": HOSTS.replace("\n", "\r").encode(),
    "utf-16-le": f"\ufeff{HOSTS}".encode("utf-16-le"),
    "utf-16-be": f"\ufeff{HOSTS}".encode("utf-16-be"),
    "utf-16 cut in a comment": f"{HOSTS}# end".encode("utf-16")[:-1],
    "latin-1 comment": "# café\n".encode("latin-1") + HOSTS.encode(),
    "bom and latin-1 comment": BOM_UTF8 + HOSTS.encode() + "# Müller\n".encode("latin-1"),
    "cp1252 comment, whose dots are a line break in latin-1": "# n3… n9\n".encode("cp1252") + HOSTS.encode(),
    "shift-jis comment": "# 計算機\n".encode("shift-jis") + HOSTS.encode(),
    "comment that names an encoding": b"# coding: cp037\n" + HOSTS.encode(),
}


@pytest.mark.parametrize("content", SAVED.values(), ids=SAVED)
def test_how_a_file_was_saved_changes_only_its_comments(tmp_path, content):
    (tmp_path / "hosts").write_bytes(content)
    lines = read_lines(tmp_path / "hosts", prompts=False)
    assert [line for line in lines if not line.startswith("#")] == ["nœud1 slots=2", "n2 slots=4"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty"),
        (BOM_UTF8, "empty"),
        (b"\xff\xfe", "empty"),
        (HOSTS.encode("utf-32"), "not a text file"),
    ],
)
def test_files_with_no_text_are_refused(tmp_path, content, message):
    (tmp_path / "hosts").write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_lines(tmp_path / "hosts")


def test_the_decoder_is_imported_only_to_read_a_file():
    code = "import sys, onemesh.text_files; sys.exit('webencodings' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
