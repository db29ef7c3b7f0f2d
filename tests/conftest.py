import pytest
import torch

import onemesh as om

# References are small, and on a busy machine torch's threads spend seconds waiting for one another.
torch.set_num_threads(1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no GPU: `make test-gpu` emulates some")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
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
