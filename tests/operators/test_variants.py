"""`out` arguments, and gradients and dtypes that take a path of their own."""

import pytest
import torch
from support import NATIVE, assert_matches_cpu


@pytest.mark.slow
def test_outputs_of_operators_whose_shape_depends_on_data():
    def function(x):
        return torch.masked_select(x, x > 0, out=x.new_empty(0)), torch.nonzero(x > 0, out=x.new_empty(0).long())

    assert_matches_cpu(function, torch.randn(3, 4), gradients=False)


def test_an_input_is_not_resized_to_serve_as_the_output():
    values = torch.randn(3, 4)
    x = values.to(NATIVE)
    with pytest.raises(RuntimeError, match="single memory location"):
        torch.sum(x, 0, out=x)
    assert x.cpu().equal(values)


@pytest.mark.slow
@pytest.mark.parametrize("arranged", [torch.clone, torch.t])
def test_gradients_of_determinants(arranged):
    assert_matches_cpu(lambda a: (arranged(a).det(), arranged(a).slogdet()[1]), torch.randn(4, 4) + 2 * torch.eye(4))


@pytest.mark.slow
@pytest.mark.parametrize("activation", [torch.nn.functional.silu, torch.nn.functional.mish])
def test_the_gradient_of_an_activation_is_one_kernel(activation):
    x = torch.randn(100).to(NATIVE).requires_grad_()
    y, before = activation(x), torch.anygpu.kernel_stats()["launched"]
    torch.autograd.grad(y, x, x)
    assert torch.anygpu.kernel_stats()["launched"] == before + 1


@pytest.mark.slow
@pytest.mark.parametrize(("dim", "lengths"), [(0, (3, 1, 1)), (2, (1, 1, 5))])
def test_gradients_of_weight_norm(dim, lengths):
    assert_matches_cpu(lambda v, g: torch._weight_norm(v, g, dim), torch.randn(3, 4, 5), torch.randn(lengths))


@pytest.mark.slow
def test_the_matrix_exponential_in_double_precision():
    assert_matches_cpu(torch.matrix_exp, torch.randn(3, 3, dtype=torch.float64), gradients=False)
