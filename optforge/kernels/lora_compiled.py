"""The LoRA of lora.py for torch.compile: one layer's forward pass as one operator, and its backward pass as another.

The compiler would turn each matmul that adds in place into a copy and a matmul, and would keep a decoded weight for the
backward pass. It does not look inside an operator. Layers form no groups here, since a group is Python state that
passes from one call to the next.
"""

from typing import Any

import torch
from torch import Tensor

from optforge.kernels.lora import BaseFormat, Called, LoraLayer, adapted_product, group_gradients, project_down


def compiled_lora(rows: Tensor, dropped: Tensor | None, layer: LoraLayer, bias: Tensor | None, scale: float) -> Tensor:
    return _forward(rows, dropped, layer.weight, layer.down, layer.up, bias, scale, *layer.format)[0]


@torch.library.custom_op("optforge::lora", mutates_args=())
def _forward(
    rows: Tensor,
    dropped: Tensor | None,
    weight: Tensor,
    down: Tensor,
    up: Tensor,
    bias: Tensor | None,
    scale: float,
    is_transposed: bool,
    bits: int,
    columns: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The output, and what the backward pass takes: `scale * x A'`, and A and B in the dtype of `x`."""
    layer = LoraLayer(weight, down, up, BaseFormat(is_transposed, bits, columns))
    low, cast_down, (cast_up,) = project_down(rows if dropped is None else dropped, [layer], scale)
    return adapted_product(rows, layer, bias, low, cast_up), low, cast_down, cast_up


@_forward.register_fake
def _forward_like(rows: Tensor, _dropped: Any, _weight: Tensor, down: Tensor, up: Tensor, *_: Any) -> Any:
    shapes = (rows.shape[0], up.shape[0]), (rows.shape[0], down.shape[0]), down.shape, up.shape
    return tuple(rows.new_empty(shape) for shape in shapes)


@torch.library.custom_op("optforge::lora_backward", mutates_args=())
def _backward(
    upstream: Tensor,
    saved: list[Tensor],
    scale: float,
    has_dropout: bool,
    wants_input: bool,
    is_transposed: bool,
    bits: int,
    columns: int,
) -> list[Tensor]:
    """The gradients of A and B, and then those of the one or two inputs, if they are wanted."""
    source, weight, down, up, low, cast_down, cast_up = saved
    layer = LoraLayer(weight, down, up, BaseFormat(is_transposed, bits, columns))
    called = [Called(layer, upstream.contiguous(), low, cast_up)]
    found = group_gradients(called, source, cast_down, scale, has_dropout, wants_input)
    of_inputs = [each for each in (found.rows, found.dropped) if each is not None]
    return [found.downs[0], found.ups[0], *of_inputs]


@_backward.register_fake
def _backward_like(
    _upstream: Tensor, saved: list[Tensor], _: float, has_dropout: bool, wants_input: bool, *__: Any
) -> Any:
    source, _weight, down, up = saved[:4]
    inputs = [source] * (1 + has_dropout) if wants_input else []
    return [each.new_empty(each.shape) for each in (down, up, *inputs)]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    rows, dropped, weight, down, up, _bias, ctx.scale, *ctx.format = inputs
    ctx.has_dropout = dropped is not None
    ctx.save_for_backward(dropped if ctx.has_dropout else rows, weight, down, up, *output[1:])
    ctx.mark_non_differentiable(*output[1:])


def _gradients(ctx: Any, upstream: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
    wants_input = any(ctx.needs_input_grad[:2])
    found = _backward(upstream, list(ctx.saved_tensors), ctx.scale, ctx.has_dropout, wants_input, *ctx.format)
    d_down, d_up = found[:2]
    d_rows = found[2] if wants_input else None
    d_dropped = found[3] if wants_input and ctx.has_dropout else None
    d_bias = upstream.sum(0) if ctx.needs_input_grad[5] else None
    return d_rows, d_dropped, None, d_down, d_up, d_bias, None, None, None, None


_forward.register_autograd(_gradients, setup_context=_save)
