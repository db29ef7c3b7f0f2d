import pytest

from tests.ranks import Ranks


@pytest.fixture(scope="module")
def _pools():
    pools = []
    yield pools
    for pool in pools:
        pool.close()


@pytest.fixture
def ranks(_pools):
    """Five processes on one host, shared by a module's tests, and started anew after one fails."""
    if not _pools or _pools[-1].closed:
        _pools.append(Ranks(5))
    return _pools[-1]
