import pytest
import torch
import torch.nn.functional as F

from onemesh.devices import cpu_linear


@pytest.fixture(autouse=True)
def _one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.mark.parametrize("rows", [(), (1,), (0,), (3, 2), (16,), (17,)])
@pytest.mark.parametrize(("outputs", "inputs"), [(128, 128), (131, 301), (3, 6001), (6001, 3)])
def test_it_equals_the_product_in_double_precision(rows, outputs, inputs):
    x, weight = torch.randn(*rows, inputs), torch.randn(outputs, inputs)
    for bias in (None, torch.randn(outputs), torch.randn(1), torch.randn(outputs, 2)[:, 0]):
        expected = x.double() @ weight.double().T + (0 if bias is None else bias)
        torch.testing.assert_close(cpu_linear.linear(x, weight, bias), expected.float(), rtol=1e-4, atol=5e-4)


def test_what_is_not_dense_float32_is_left_to_torch():
    x, weight = torch.randn(2, 200), torch.randn(200, 200)
    weight[5, 7] = torch.nan
    negated = torch.complex(x, x).conj().imag.contiguous()
    for a, b in [
        (x, weight),
        (x, weight.T),
        (x.T.contiguous().T, weight),
        (x.double(), weight.double()),
        (negated, weight),
    ]:
        torch.testing.assert_close(
            cpu_linear.linear(a, b), F.linear(a, b), rtol=1e-4, atol=1e-4, equal_nan=True
        )


def test_a_product_with_many_columns_is_made_in_blocks():
    a, b = torch.randn(17, 5), torch.randn(9001, 5).T
    torch.testing.assert_close(cpu_linear.mm(a, b), a @ b)
