"""Checks a GPU's varlen attention kernel, once a process, before any batch is unpadded on it.

The kernels are private operators of torch, and which one runs depends on the GPU and the dtype. If one is missing or
wrong, batches keep their padding, and `run.applied` says why.
"""

import functools
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from optforge.errors import first_line
from optforge.kernels.varlen_attention import VarlenMask, varlen_attention, varlen_mask
from optforge.tracing.parity import Mismatch, compare, output_and_gradients

_TOLERANCE = 5e-2  # This leaves room for bf16.

# What a layer may add to causal attention. Each takes other code, so a model waits only for the checks of its own.
Feature = Literal["windows", "sinks", "a softcap", "image spans"]


class HeadSizes(NamedTuple):
    """The size of one attention head. In multi-head latent attention, the value's differs from the query's."""

    query: int
    value: int


USUAL_HEAD_SIZES = HeadSizes(64, 64)


class _Operands(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor


@functools.cache
def kernel_mismatch(device: torch.device, dtype: torch.dtype, feature: Feature | None = None) -> Mismatch | None:
    """Compares the kernel's output and gradients with those of the CPU in fp32. Returns None if they agree."""
    attention = "variable-length attention" if feature is None else f"variable-length attention with {feature}"
    try:
        expected = _forward_and_backward(torch.device("cpu"), torch.float32, feature)
        found = _forward_and_backward(device, dtype, feature)
    except RuntimeError as error:
        return Mismatch(f"torch has no {attention} for this GPU ({first_line(error)[:120]})")
    return compare(expected, found, _TOLERANCE, f"this GPU's {attention} gives wrong results")


@functools.cache
def dropout_mismatch(device: torch.device, dtype: torch.dtype, head_sizes: HeadSizes) -> Mismatch | None:
    """Checks that the kernel's backward pass drops the attention weights that its forward pass dropped.

    torch's memory-efficient kernel places its random numbers by the longest key, which its forward pass takes for zero
    when it is given cu_seqlens. The two passes may then draw different masks.

    No reference can draw the kernel's mask, so this checks an identity. The output is O = P V, where P holds the
    attention weights after dropout. With O itself as the upstream gradient, dV is the transpose of P, times O. So the
    sum of V * dV equals the sum of O * O, as long as both passes use the same P.
    """
    gpus = [device] if device.type == "cuda" else []
    with torch.random.fork_rng(gpus), torch.enable_grad(), torch.autocast(device.type, enabled=False):
        operands = _random_operands(device, dtype, head_sizes)
        output = varlen_attention(*operands, dropout=0.5)
        (value_gradient,) = torch.autograd.grad(output, operands.value, output.detach())

    expected = output.detach().float().square().sum()
    found = (operands.value.detach().float() * value_gradient.float()).sum()
    reason = "the model has attention dropout, whose gradient this GPU's variable-length attention gets wrong"
    return compare(expected, found, _TOLERANCE, reason)


def _forward_and_backward(device: torch.device, dtype: torch.dtype, feature: Feature | None) -> Tensor:
    with torch.enable_grad(), torch.autocast(device.type, enabled=False):
        query, key, value, records = _random_operands(device, dtype, USUAL_HEAD_SIZES)
        spans = torch.tensor([-1] * 12 + [0] * 9 + [-1] * 19, device=device) if feature == "image spans" else None
        mask = VarlenMask(records, window=5 if feature == "windows" else None, groups=spans)
        softcap = 1.0 if feature == "a softcap" else None
        sinks = torch.arange(4, device=device, dtype=dtype) if feature == "sinks" else None
        output = varlen_attention(query, key, value, mask, softcap=softcap, sinks=sinks)
        return output_and_gradients(output, (query, key, value))


def _random_operands(device: torch.device, dtype: torch.dtype, head_sizes: HeadSizes) -> _Operands:
    """Returns the same 40 tokens on any device, with grouped queries and with one empty record."""
    generator = torch.Generator().manual_seed(0)

    def random_heads(heads: int, size: int) -> Tensor:
        values = torch.randn(1, heads, 40, size, generator=generator, device="cpu")
        return values.to(device, dtype).requires_grad_()

    return _Operands(
        query=random_heads(4, head_sizes.query),
        key=random_heads(2, head_sizes.query),
        value=random_heads(2, head_sizes.value),
        mask=varlen_mask(torch.tensor([0, 9, 9, 37, 40], device=device), max_seqlen=28),
    )
