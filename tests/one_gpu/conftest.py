import pytest


@pytest.fixture(params=[pytest.param("cuda", marks=pytest.mark.gpu)])
def device_type(request):
    return request.param
