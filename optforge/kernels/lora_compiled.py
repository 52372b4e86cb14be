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
    """Returns one layer's output. `dropped` is the adapter's input, if dropout has made that differ from `rows`."""
    output, *_ = _forward(rows, dropped, layer.weight, layer.down, layer.up, bias, scale, *layer.format)
    return output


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
    """Returns the output, and what the backward pass takes: `scale * x A'`, and A and B in the dtype of `x`."""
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
    """Returns the gradients of A and B, and then those of the one or two inputs, if they are wanted."""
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
    operands = [down, up]
    if wants_input:
        operands += [source, source] if has_dropout else [source]
    return [each.new_empty(each.shape) for each in operands]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    rows, dropped, weight, down, up, _bias, scale, *base_format = inputs
    _, low, cast_down, cast_up = output
    ctx.scale = scale
    ctx.format = base_format
    ctx.has_dropout = dropped is not None
    source = rows if dropped is None else dropped
    ctx.save_for_backward(source, weight, down, up, low, cast_down, cast_up)
    ctx.mark_non_differentiable(low, cast_down, cast_up)


def _gradients(ctx: Any, upstream: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
    needs_rows, needs_dropped, _weight, _down, _up, needs_bias = ctx.needs_input_grad[:6]
    wants_input = needs_rows or needs_dropped
    found = _backward(upstream, list(ctx.saved_tensors), ctx.scale, ctx.has_dropout, wants_input, *ctx.format)
    d_down, d_up, *of_inputs = found
    d_rows = of_inputs.pop(0) if of_inputs else None
    d_dropped = of_inputs.pop(0) if of_inputs else None
    d_bias = upstream.sum(0) if needs_bias else None
    return d_rows, d_dropped, None, d_down, d_up, d_bias, None, None, None, None


_forward.register_autograd(_gradients, setup_context=_save)
