import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from onemesh.devices.kernel_cache import NoCompiler, cached, load_c


@pytest.fixture(autouse=True)
def empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("ONEMESH_CACHE_DIR", str(tmp_path))


def test_many_askers_get_one_whole_build():
    builds = []

    def build(path):
        builds.append(path)
        path.write_bytes(b"half")
        time.sleep(0.05)
        path.write_bytes(b"whole")

    with ThreadPoolExecutor(6) as pool:
        contents = list(pool.map(lambda _: cached("key", ".bin", build).read_bytes(), range(6)))
    assert len(builds) == 1 and all(content.startswith(b"whole") for content in contents)


def test_a_damaged_entry_is_built_again():
    path = cached("key", ".bin", lambda path: path.write_bytes(b"first"))
    assert cached("key", ".bin", lambda path: path.write_bytes(b"second")).read_bytes().startswith(b"first")
    path.write_bytes(path.read_bytes()[:-1])
    assert cached("key", ".bin", lambda path: path.write_bytes(b"third")).read_bytes().startswith(b"third")


def test_a_cache_that_cannot_be_made_is_no_obstacle(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("ONEMESH_CACHE_DIR", str(tmp_path / "file"))
    assert load_c("int answer(void) { return 42; }").answer() == 42


def test_a_compiler_that_fails_is_named(monkeypatch):
    monkeypatch.setenv("CC", "false")
    with pytest.raises(NoCompiler, match="false failed"):
        load_c("int answer(void) { return 43; }")
