import importlib.util
import subprocess
import sys

import pytest

from onemesh.torch_compat.after_import import after_import


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes a module that nothing has imported, and gives its name."""
    monkeypatch.syspath_prepend(tmp_path)

    def write(source):
        (tmp_path / "awaited_module.py").write_text(source)
        importlib.invalidate_caches()
        return "awaited_module"

    yield write
    sys.modules.pop("awaited_module", None)


def test_a_module_that_is_loaded_is_passed_at_once():
    seen = []
    after_import("sys", seen.append)
    assert seen == [sys]


def test_the_callback_runs_once_after_the_module_has_run_and_the_loader_is_left_as_it_was(write):
    name, seen = write("answer = 42"), []
    after_import(name, lambda module: seen.append(module.answer))
    assert name not in sys.modules and not seen
    module = importlib.import_module(name)
    assert seen == [42] and "exec_module" not in vars(module.__loader__)
    importlib.reload(module)
    assert seen == [42]


def test_the_callback_outlasts_a_search_for_the_module_and_a_failed_import(write):
    name, seen = write("1 / 0"), []
    after_import(name, seen.append)
    assert importlib.util.find_spec(name)
    with pytest.raises(ZeroDivisionError):
        importlib.import_module(name)
    assert not seen
    module = importlib.import_module(write("mended = True"))
    assert seen == [module]


def test_importing_onemesh_does_not_import_torch():
    """Which is what the finder is for."""
    program = "import sys, onemesh; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)
