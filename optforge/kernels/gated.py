"""The middle of a gated MLP, `activation(gate) * up`, as one kernel forward and one backward. They are Liger's.

The activation is not kept for the backward pass, which computes it again. That pass writes the two gradients over
`gate` and `up`, so it needs no memory of its own. It works on copies where anything else may still read them.

The *projections* are `[gate, up]`, or one tensor that has the gate's features and then the others, as in Phi-3.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from optforge.kernels import private
from optforge.kernels.checked import Kernel, Variant
from optforge.kernels.higher_order import differentiable_gradients

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
}
_WIDEST_PIECE = 4096  # Liger holds a full row in one block's registers, so a wider row is split into pieces.
_WIDEST_JOINED = 16384  # A row that has both the gate and the others cannot be split.
_ALIGNMENT = 16


def gated_activation(projections: list[Tensor], activation: str, may_overwrite: bool) -> Tensor:
    """Returns `activation(gate) * up`.

    Args:
        projections: `[gate, up]`, or one tensor with both halves.
        activation: A key of `ACTIVATIONS`.
        may_overwrite: A promise that nothing reads the projections once the backward pass has come to them.
    """
    if len(projections) == 1 and not _has_joined_kernel(projections[0], activation):
        projections = list(projections[0].chunk(2, -1))
    return _Gated.apply(activation, may_overwrite, *(each.contiguous() for each in projections))


def plain_gated_activation(projections: list[Tensor], activation: str) -> Tensor:
    """Computes the same as `gated_activation`, with torch's operators and their autograd."""
    gate, up = _gate_and_up(projections)
    return ACTIVATIONS[activation](gate) * up


def _has_joined_kernel(joined: Tensor, activation: str) -> bool:
    return activation == "silu" and joined.shape[-1] <= 2 * _WIDEST_JOINED


def _gate_and_up(projections: list[Tensor]) -> tuple[Tensor, ...]:
    return projections[0].chunk(2, -1) if len(projections) == 1 else tuple(projections)


class _Gated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, activation: str, may_overwrite: bool, *projections: Tensor) -> Tensor:
        ctx.save_for_backward(*projections)
        ctx.activation = activation
        ctx.may_overwrite = may_overwrite
        # Liger returns a view, and autograd forbids changing in place a view that a Function has made.
        return FORWARD(list(projections), activation).detach()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        projections = list(ctx.saved_tensors)
        if torch.is_grad_enabled():

            def plain(*operands: Tensor) -> Tensor:
                return plain_gated_activation(list(operands), ctx.activation)

            return None, None, *differentiable_gradients(plain, projections, upstream)
        if ctx.may_overwrite and not private.keeps_graph():
            gradients = [each.detach() for each in projections]
        else:
            gradients = [each.clone() for each in projections]
        BACKWARD(gradients, upstream.contiguous(), ctx.activation)
        return None, None, *gradients


def _forward_reference(projections: list[Tensor], activation: str) -> Tensor:
    gate, up = _gate_and_up(projections)
    return ACTIVATIONS[activation](gate).mul_(up)


def _backward_reference(projections: list[Tensor], upstream: Tensor, activation: str) -> None:
    """Turns the projections into their gradients."""
    gate, up = _gate_and_up(projections)
    activated = ACTIVATIONS[activation](gate)
    d_activated = up.mul_(upstream)
    if activation == "silu":
        torch.ops.aten.silu_backward.grad_input(d_activated, gate, grad_input=gate)
    else:
        gate.copy_(torch.ops.aten.gelu_backward(d_activated, gate, approximate="tanh"))
    torch.mul(activated, upstream, out=up)


@functools.cache
def _piece_width(width: int) -> int:
    """Returns the widest aligned piece that divides a row. Each element stands alone, so a piece serves as a row."""
    for piece in range(_WIDEST_PIECE, _WIDEST_PIECE // 16, -_ALIGNMENT):
        if width % piece == 0:
            return piece
    return width


def _in_pieces(*tensors: Tensor) -> list[Tensor]:
    return [tensor.view(-1, _piece_width(tensor.shape[-1])) for tensor in tensors]


def _forward_on_gpu(projections: list[Tensor], activation: str) -> Tensor:
    from liger_kernel.ops import geglu, swiglu

    # Liger's functions return their inputs first, and the result last.
    if len(projections) == 1:
        return swiglu.swiglu_fused_gate_up_forward(projections[0])[-1]
    kernel = swiglu.swiglu_forward if activation == "silu" else geglu.geglu_forward
    return kernel(*_in_pieces(*projections))[-1].view(projections[0].shape)


def _backward_on_gpu(projections: list[Tensor], upstream: Tensor, activation: str) -> None:
    from liger_kernel.ops import geglu, swiglu

    if len(projections) == 1:
        swiglu.swiglu_fused_gate_up_backward(projections[0], upstream, in_place=True)
        return
    kernel = swiglu.swiglu_backward if activation == "silu" else geglu.geglu_backward
    kernel(*_in_pieces(*projections, upstream))


def _forward_like(projections: list[Tensor], activation: str) -> Tensor:
    gate, _ = _gate_and_up(projections)
    return gate.new_empty(gate.shape)


def _variant(projections: list[Tensor], *rest: Any) -> Variant:
    activation = rest[-1]
    return len(projections), projections[0].shape[-1], projections[0].dtype, activation


def _forward_example(count: int, width: int, dtype: torch.dtype, activation: str) -> Any:
    return [torch.randn(1, 2, width).to(dtype) for _ in range(count)], activation


def _backward_example(count: int, width: int, dtype: torch.dtype, activation: str) -> Any:
    projections, _ = _forward_example(count, width, dtype, activation)
    return projections, _forward_like(projections, activation).normal_(), activation


FORWARD = Kernel(
    "gated_activation",
    fast=_forward_on_gpu,
    reference=_forward_reference,
    variant=_variant,
    example=_forward_example,
    like=_forward_like,
)
BACKWARD = Kernel(
    "gated_activation_backward",
    fast=_backward_on_gpu,
    reference=_backward_reference,
    variant=_variant,
    example=_backward_example,
    writes=("projections",),
)
