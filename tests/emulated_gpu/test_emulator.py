"""The emulator finds the faults that it is there to find, and only those."""

import ctypes
import subprocess
import sys

import pytest
import torch

from onemesh.devices.nvrtc import load_cuda
from tests import emulated_gpu
from tests.processes import ROOT

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not emulated_gpu.is_active(), reason="it tests the emulator"),
]

EVERY_OTHER = 'extern "C" __global__ void fill(float *x, int first) { x[2 * threadIdx.x + first] = 1; }'


@pytest.fixture
def faults(tmp_path, monkeypatch):
    """Reads this test's faults, which stay out of the run's log."""
    (log := tmp_path / "faults").touch()
    monkeypatch.setenv(emulated_gpu.FAULTS, str(log))
    yield lambda: [line.partition(", at")[0] for line in log.read_text().splitlines()]
    torch.cuda.synchronize()


def test_a_missing_wait_and_an_early_free(faults):
    side, x = torch.cuda.Stream(), torch.ones(4, device="cuda")
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        x.neg()
    assert faults() == []
    x.zero_()
    assert faults() == ["race: zero_ does not wait for neg"]
    del x
    assert faults()[1:] == ["race: memory was freed while neg used it on another stream"]


@pytest.mark.parametrize("generated", [False, True])
@pytest.mark.parametrize("second", [0, 1])
def test_interleaved_writes_race_only_where_they_meet(second, generated, faults):
    side, x = torch.cuda.Stream(), torch.zeros(64, device="cuda")
    kernel = load_cuda(EVERY_OTHER, "fill", x.device)
    torch.cuda.synchronize()
    for stream, first in ((side, 0), (torch.cuda.current_stream(), second)):
        with torch.cuda.stream(stream):
            kernel([1], [32], x, ctypes.c_int(first)) if generated else x[first::2].fill_(1)
    torch.cuda.synchronize()
    assert len(faults()) == (second == 0) and x.sum().item() == 32 + 32 * second


def test_what_cuda_refuses():
    x = torch.ones(2, 2, device="cuda")
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.ones(2)
    with pytest.raises(RuntimeError, match="same device"):
        x + x.to("cuda:1")
    with pytest.raises(NotImplementedError, match="not implemented for 'Long'"):
        x.long() @ x.long()
    with pytest.raises(NotImplementedError, match="histogram"):
        torch.histogram(x, 2)


def test_a_script_fails_for_a_race_and_an_assert_sticks(tmp_path):
    (script := tmp_path / "script.py").write_text("""
import torch
x = torch.ones(2, device="cuda")
with torch.cuda.stream(torch.cuda.Stream()):
    x + 1
for attempt in (lambda: x[torch.tensor([5])], lambda: x + 1):
    try:
        attempt()
    except RuntimeError as error:
        print(error)
""")
    run = subprocess.run(
        [sys.executable, "-m", "tests.emulated_gpu", script], cwd=ROOT, capture_output=True, text=True
    )
    assert run.returncode == 1 and run.stdout.count("device-side assert") == 2
    assert "race: add.Tensor does not wait for fill_.Scalar, at script.py:5" in run.stderr
