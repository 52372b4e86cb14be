"""Rotary positions for the queries and the keys together, as one kernel forward and one backward.

The features of a head form pairs, and each pair (a, b) is turned by an angle:

    a' = a * cos_a - b * sin_a
    b' = b * cos_b + a * sin_b

Families differ in which features are paired, and in where the tables hold a pair's angle. A `RotaryForm` names both.
Features past the last pair are handed on as they are.

The kernel is our own. Liger's overwrites its inputs, which hooks and checkpoints may hold. It also knows one pairing
only, and reads half of each table, whatever the other half has.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from optforge.kernels.checked import Kernel, Variant
from optforge.kernels.formats import ADJACENT, HALVES


class RotaryForm(NamedTuple):
    """Which features a family pairs. The layouts are `HALVES`, `ADJACENT` and `SHARED` of formats.py.

    Llama with heads of 128 is `RotaryForm(64, HALVES, HALVES, HALVES)`: feature j is paired with feature 64 + j.

    Attributes:
        pairs: How many pairs of each head are turned.
        read: The layout of the input's features.
        written: The layout of the output's features.
        table: The layout of the tables' entries.
        sign: -1 turns the other way.
        transposed: Whether sin_a and sin_b are swapped, as they are in the backward pass.
    """

    pairs: int
    read: int
    written: int
    table: int
    sign: int = 1
    transposed: bool = False

    def adjoint(self) -> "RotaryForm":
        """Returns the form that takes the output's gradient to the input's."""
        return RotaryForm(self.pairs, self.written, self.read, self.table, -self.sign, not self.transposed)


def rotate(heads: list[Tensor], cos: Tensor, sin: Tensor, form: RotaryForm, dtype: torch.dtype) -> list[Tensor]:
    """Turns one or two tensors of (batch, heads, length, size) by tables of (batch or 1, length, width).

    The results are new tensors in `dtype`.
    """
    return list(_Rotation.apply(cos, sin, form, dtype, *heads))


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, cos: Tensor, sin: Tensor, form: RotaryForm, dtype: torch.dtype, *heads: Tensor) -> Any:
        ctx.save_for_backward(cos, sin)
        ctx.form = form
        ctx.input_dtype = heads[0].dtype
        dense = [each if each.stride(-1) == 1 else each.contiguous() for each in heads]
        return tuple(ROTATE(dense, cos.contiguous(), sin.contiguous(), dtype, *form))

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return None, None, None, None, *rotate(list(upstream), cos, sin, ctx.form.adjoint(), ctx.input_dtype)


def _members(features: Tensor, layout: int, pairs: int) -> tuple[Tensor, Tensor]:
    """Returns views of the first and of the second member of every pair."""
    if layout == HALVES:
        return features[..., :pairs], features[..., pairs : 2 * pairs]
    if layout == ADJACENT:
        return features[..., 0 : 2 * pairs : 2], features[..., 1 : 2 * pairs : 2]
    return features[..., :pairs], features[..., :pairs]


def plain_rotation(
    heads: list[Tensor],
    cos: Tensor,
    sin: Tensor,
    dtype: torch.dtype,
    pairs: int,
    read: int,
    written: int,
    table: int,
    sign: int,
    transposed: bool,
) -> list[Tensor]:
    """Computes `rotate` with torch's operators. The arguments after `dtype` are the fields of a `RotaryForm`."""
    cos_a, cos_b = _members(cos[:, None], table, pairs)
    sin_a, sin_b = _members(sin[:, None], table, pairs)
    if transposed:
        sin_a, sin_b = sin_b, sin_a
    results = []
    for features in heads:
        result = torch.empty_like(features, dtype=torch.promote_types(features.dtype, cos.dtype))
        a, b = _members(features, read, pairs)
        new_a, new_b = _members(result, written, pairs)
        torch.mul(a, cos_a, out=new_a).addcmul_(b, sin_a, value=-sign)
        torch.mul(b, cos_b, out=new_b).addcmul_(a, sin_b, value=sign)
        if features.shape[-1] > 2 * pairs:
            result[..., 2 * pairs :] = features[..., 2 * pairs :]
        results.append(result.to(dtype))
    return results


def _on_gpu(heads: list[Tensor], cos: Tensor, sin: Tensor, dtype: torch.dtype, *form: Any) -> list[Tensor]:
    from optforge.kernels.rotary_triton import launch

    results = _like(heads, cos, sin, dtype)
    launch(heads, results, cos, sin, *form)
    return results


def _like(heads: list[Tensor], _cos: Tensor, _sin: Tensor, dtype: torch.dtype, *_: Any) -> list[Tensor]:
    return [torch.empty_like(each, dtype=dtype) for each in heads]


def _variant(heads: list[Tensor], cos: Tensor, _: Tensor, dtype: torch.dtype, *form: Any) -> Variant:
    return len(heads), heads[0].shape[-1], heads[0].dtype, cos.dtype, dtype, RotaryForm(*form)


def _example(
    count: int, size: int, input_dtype: torch.dtype, table_dtype: torch.dtype, dtype: torch.dtype, form: RotaryForm
) -> Any:
    """Returns heads that are laid out as a projection leaves them, with fewer for the keys than for the queries."""
    heads = [torch.randn(2, 3, number, size).to(input_dtype).transpose(1, 2) for number in (4, 2)[:count]]
    cos, sin = torch.randn(2, 2, 3, 2 * form.pairs).to(table_dtype)
    return heads, cos, sin, dtype, *form


ROTATE = Kernel("rotary", fast=_on_gpu, reference=plain_rotation, variant=_variant, example=_example, like=_like)
