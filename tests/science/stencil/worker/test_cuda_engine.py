import os
import random
import shutil
import subprocess

import pytest
import torch

import onemesh as om
from onemesh.devices import nvrtc
from onemesh.devices.kernel_cache import NoCompiler
from onemesh.science.stencil.worker import cuda_source, loop
from onemesh.science.stencil.worker.pipeline import pipeline_of
from tests.stencils import on_threads, random_boundary, random_stencil, reference, traced


def heat(u):
    around = u[1, 0, 0] + u[-1, 0, 0] + u[0, 1, 0] + u[0, -1, 0] + u[0, 0, 1] + u[0, 0, -1]
    return u[0, 0, 0] + 0.1 * (around - 6 * u[0, 0, 0])


@pytest.fixture
def loaded(monkeypatch):
    """The names of the kernels that were loaded."""
    names, load = set(), nvrtc.load_cuda
    monkeypatch.setattr(nvrtc, "load_cuda", lambda *args: names.add(args[1]) or load(*args))
    loop.idle_loops.clear()
    return names


def random_case(seed):
    rng, ndim = random.Random(seed), 1 + seed % 3
    shape = {1: [700], 2: [rng.choice([23, 150]), 261], 3: [13, 37, 70]}[ndim]
    dtype = rng.choice([torch.float32, torch.float64])
    fields = [torch.randn(shape, dtype=dtype) for _ in range(3)]
    return random_stencil(rng, ndim, radius=1 if ndim == 3 else 2), random_boundary(rng, ndim), fields


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(int(os.environ.get("ONEMESH_TEST_SEEDS", "3"))))
def test_the_kernels_give_torchs_bits(seed, loaded):
    function, boundary, fields = random_case(seed)
    counts = [1] * (fields[0].ndim - 1) + [2]
    outputs, _ = on_threads(traced(function, boundary, *(field.cuda() for field in fields)), counts, 4, 4, 2)
    assert all(map(torch.equal, outputs, reference(function, boundary, *fields, steps=4)))
    assert loaded == {"stream", "step"}


@pytest.mark.gpu
def test_an_odd_number_of_steps_in_one_pass():
    u = torch.randn(10, 40, 140)
    outputs, _ = on_threads(traced(heat, "reflect", u.cuda()), [1, 1, 1], 3, 3, 3)
    assert torch.equal(outputs[0], reference(heat, "reflect", u, steps=3)[0])


def sources():
    def flame(u, c):
        return torch.where(u[0, 1] > c[1, 0], torch.exp(-u[0, 0]), u[-1, -1].abs() ** c[0, 0]).round()

    u = torch.zeros(9, 9, dtype=torch.float64)
    for call, steps in ((traced(heat, 0, torch.zeros(9, 9, 9)), 2), (traced(flame, "reflect", u, u), 2)):
        pipeline = pipeline_of(call.scheme, steps)
        yield cuda_source.stream_source(pipeline, cuda_source.choose_tile(pipeline))
    yield cuda_source.step_source(call.scheme)


def test_the_cuda_compiles(tmp_path):
    for source in sources():
        try:
            cubin = nvrtc.compile_cuda(source, 90)
        except NoCompiler as error:
            if "not found" not in str(error):
                raise
            if not shutil.which("nvcc"):
                pytest.skip("needs NVRTC or nvcc")
            (file := tmp_path / "kernel.cu").write_text(source)
            cubin = tmp_path / "kernel.cubin"
            subprocess.run(["nvcc", "-cubin", "-arch=sm_90", *nvrtc.OPTIONS, file, "-o", cubin], check=True)
        assert cubin.read_bytes().startswith(b"\x7fELF")


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(6))
def test_a_gpu_gives_torchs_bits(seed):
    function, boundary, fields = random_case(seed)
    expected = reference(function, boundary, *fields, steps=9)
    for workers, depth in ((1, None), (2, 1), (2, 8)):
        mesh, placements = om.decompose(fields[0].shape, workers, "cuda")
        pieces = [om.distribute_tensor(field, mesh, placements) for field in fields]
        outputs = om.stencil(function, boundary=boundary).iterate(*pieces, steps=9, halo_depth=depth)
        assert all(torch.equal(output.to_torch(), value) for output, value in zip(outputs, expected))
