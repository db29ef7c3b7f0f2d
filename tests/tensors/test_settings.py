"""torch's process-wide settings reach the workers, in order with the ops."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import onemesh as om
from onemesh.torch_compat import settings
from tests.compiled import split


@pytest.fixture(autouse=True)
def _restored():
    before = settings.read()
    with torch.backends.__allow_nonbracketed_mutation():  # Importing torch's op samples freezes the flags.
        yield
    settings.change(settings.read(), before)
    assert settings.read() == before


def seen(_=None):
    backends = torch.backends
    return {
        "dtype": torch.ones(1).dtype,
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "only warns": torch.is_deterministic_algorithms_warn_only_enabled(),
        "precisions": (backends.cuda.matmul.fp32_precision, backends.mkldnn.matmul.fp32_precision),
        "convolutions": (
            backends.cudnn.conv.fp32_precision,
            backends.cudnn.benchmark,
            backends.cudnn.deterministic,
        ),
        "attention": (backends.cuda.flash_sdp_enabled(), backends.cuda.math_sdp_enabled()),
    }


CHANGES = {
    "dtype": lambda: torch.set_default_dtype(torch.float64),
    "determinism": lambda: torch._C._set_deterministic_algorithms(True, warn_only=True),
    "matmul precision": lambda: torch.set_float32_matmul_precision("medium"),
    "TF32": lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", True),
    "no TF32 for cuDNN": lambda: setattr(torch.backends.cudnn, "allow_tf32", False),
    "TF32 by its new name": lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32"),
    "cuDNN's benchmark": lambda: setattr(torch.backends.cudnn, "benchmark", True),
    "attention": lambda: torch.backends.cuda.enable_flash_sdp(False),
}


@pytest.mark.parametrize("change", CHANGES)
def test_functions_on_workers_see_each_change_and_its_undoing(change, mesh):
    x, before, usual = om.zeros(3, device_mesh=mesh), settings.read(), seen()
    CHANGES[change]()
    assert om.local_map(seen, None)(x) == seen() != usual
    assert om.map_tasks(seen, range(3), mesh) == [seen()] * 3
    settings.change(settings.read(), before)
    assert om.local_map(seen, None)(x) == usual


def test_the_older_name_of_the_precision_reads_the_same_on_a_worker(mesh):
    torch.set_float32_matmul_precision("high")
    assert om.map_tasks(lambda _: torch.get_float32_matmul_precision(), [0], mesh) == ["high"]


def test_what_a_function_sets_on_a_worker_ends_with_it(mesh):
    om.map_tasks(lambda _: torch.set_default_dtype(torch.float64), range(3), mesh)
    assert om.map_tasks(seen, range(3), mesh) == [seen()] * 3


def test_a_worker_that_starts_later_gets_them_too(mesh):
    torch.backends.cudnn.benchmark = True
    om.map_tasks(seen, [0], mesh)
    late = om.DeviceMesh("cpu", [max(worker.id for worker in om.workers()) + 1])
    assert om.map_tasks(seen, [0], late) == [seen()]


@pytest.mark.filterwarnings("ignore::onemesh.errors.FallbackWarning")
def test_ops_run_under_the_settings_of_their_own_call(mesh):
    x, index = om.ones(1, 1, 2, device_mesh=mesh), torch.tensor([[[0, 3]]])
    torch._C._set_deterministic_algorithms(True)
    blank = torch.empty_like(x)
    with pytest.raises(RuntimeError, match="put_ does not have a deterministic implementation"):
        x.put_(torch.tensor([0, 0]), torch.ones(2))
    torch._C._set_deterministic_algorithms(False)
    torch.set_default_dtype(torch.float64)
    third = index.new_ones(1) + x.long() / 3
    torch.set_default_dtype(torch.float32)
    assert blank.isnan().all() and third.flatten().tolist() == [1 + 1 / 3] * 2


@pytest.mark.parametrize("way", ["eager", "compiled", "chosen when compiled"])
def test_attention_keeps_to_the_kernels_of_its_call_in_both_passes(way, mesh):
    """On the CPU and on a GPU, only the unfused kernel takes five dimensions."""

    def attend(q, backend):
        with sdpa_kernel(backend) if way == "chosen when compiled" else contextlib.nullcontext():
            return F.scaled_dot_product_attention(q, q, q)

    def run(backend):
        q = split(torch.randn(3, 1, 2, 4, 8), mesh).requires_grad_()
        with contextlib.nullcontext() if way == "chosen when compiled" else sdpa_kernel(backend):
            result = (attend if way == "eager" else om.compile(attend))(q, backend)
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            result.sum().backward()
        return q.grad.to_torch()

    assert run(SDPBackend.MATH).isfinite().all()
    with pytest.raises(om.WorkerError, match=r"No (available|viable)"):
        run(SDPBackend.FLASH_ATTENTION)
    om.synchronize()
