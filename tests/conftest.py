import pytest
import torch

import onemesh as om

# References are small, and on a busy machine torch's threads spend seconds waiting for one another.
torch.set_num_threads(1)

needs_gpu = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device_type(request):
    return request.param


@pytest.fixture
def make_mesh(device_type):
    """Meshes on the pool that all tests share."""
    return lambda shape, names=None: om.init_device_mesh(device_type, shape, names)


@pytest.fixture
def mesh(make_mesh):
    return make_mesh((3,))


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
