"""The gated delta rule and the causal convolution give what their plain references give, on rows of several records."""

import pytest
import torch

from optforge.kernels.causal_conv import causal_conv, plain_causal_conv
from optforge.kernels.delta_rule import gated_delta_rule, plain_gated_delta_rule

# Records begin inside a chunk of 64, at its first and at its last token, and one spans three chunks.
LENGTHS = ((1, 62, 1, 64, 22), (3, 147))


def record_numbers():
    lengths = torch.tensor([length for row in LENGTHS for length in row])
    return torch.repeat_interleave(lengths).view(len(LENGTHS), -1).int()


def operands(key_heads=2, heads=4, key_size=8, value_size=12, strongest_decay=0.3, dtype=torch.float32):
    torch.manual_seed(0)
    rows = record_numbers().shape
    query, key = torch.randn(2, *rows, key_heads, key_size).to(dtype)
    value = torch.randn(*rows, heads, value_size).to(dtype)
    log_decay = -strongest_decay * torch.rand(*rows, heads) ** 4
    beta = 2 * torch.rand(*rows, heads).to(dtype)
    return [tensor.requires_grad_() for tensor in (query, key, value, log_decay, beta)]


def output_and_gradients(function, inputs, *further):
    output = function(*inputs, *further)
    upstream = torch.randn(output.shape, generator=torch.Generator().manual_seed(1))
    return [output, *torch.autograd.grad(output, inputs, upstream.to(output.dtype))]


def assert_all_close(found, expected, tolerance):
    for one, other in zip(found, expected, strict=True):
        torch.testing.assert_close(one, other, rtol=0, atol=tolerance * other.abs().max().item())


@pytest.mark.parametrize("in_records", [True, False])
@pytest.mark.parametrize(
    ("settings", "tolerance"),
    [
        ({}, 1e-5),
        ({"strongest_decay": 30.0}, 1e-4),
        ({"dtype": torch.bfloat16}, 2e-2),
    ],
)
def test_the_delta_rule_equals_its_reference(settings, tolerance, in_records):
    inputs = operands(**settings)
    seq_idx = record_numbers() if in_records else None
    found = output_and_gradients(gated_delta_rule, inputs, seq_idx)
    assert_all_close(found, output_and_gradients(plain_gated_delta_rule, inputs, seq_idx), tolerance)


def test_a_record_gets_from_the_delta_rule_what_it_gets_alone():
    inputs = operands()
    together = gated_delta_rule(*inputs, record_numbers())
    alone = plain_gated_delta_rule(*(tensor[1:, 3:] for tensor in inputs))
    torch.testing.assert_close(together[1:, 3:], alone)


def test_the_delta_rule_has_a_second_derivative():
    inputs = [tensor[:1, :6] for tensor in operands()]

    def second_derivatives(function):
        gradients = torch.autograd.grad(function(*inputs).square().sum(), inputs, create_graph=True)
        return torch.autograd.grad(sum(gradient.square().sum() for gradient in gradients), inputs)

    assert_all_close(second_derivatives(gated_delta_rule), second_derivatives(plain_gated_delta_rule), 1e-5)


@pytest.mark.parametrize("dilation", [1, 3])
def test_the_convolution_equals_its_reference(dilation):
    seq_idx = record_numbers()
    inputs = [torch.randn(shape, requires_grad=True) for shape in ((*seq_idx.shape, 16), (16, 4), (16,))]
    found = output_and_gradients(causal_conv, inputs, seq_idx, 9, dilation)
    assert_all_close(found, output_and_gradients(plain_causal_conv, inputs, seq_idx, dilation), 1e-5)


@pytest.mark.parametrize("shortened", range(5))
def test_the_delta_rule_refuses_operands_of_different_lengths(shortened):
    inputs = operands()
    inputs[shortened] = inputs[shortened][:, :-1]
    with pytest.raises(ValueError, match="shapes do not fit each other"):
        gated_delta_rule(*inputs)


def test_the_delta_rule_refuses_heads_that_the_key_heads_do_not_divide():
    with pytest.raises(ValueError, match="shapes do not fit each other"):
        gated_delta_rule(*operands(key_heads=3, heads=4))
