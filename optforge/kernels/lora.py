"""LoRA, `y = x W' + scale * (x A') B'`, with the adapter's part added into the base's product by the matmul itself.

A prime marks a transpose. `x A'` has only `rank` columns, and is called *low* here.

PEFT widens `x` to fp32 for the adapter, autocast narrows it again, and the scaling and the sum each take another pass
over the output. Here there are matmuls only, in the dtype of the base's own, and one kernel that casts the small
matrices.

Layers that read the same `x`, such as the projections of queries, keys and values, form a *group*. Their matrices A are
stacked, so `x` is read once for all of them, forward and backward, and their gradients of `x` are summed in one buffer.

A model calls those layers one after another, and expects each output at once. So a group has two kinds of autograd
node:

    x, W, A, B of every layer --_Group--> a *placeholder* for each layer --_Output--> that layer's y

A placeholder has the shape of `y` and no memory. `_Output` computes `y` when the layer is called, and its backward pass
hands the gradient of `y` to the placeholder unchanged. `_Group` then has the gradients of all the layers that were
called, and does all the work. A layer that was never called gets no gradient.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from optforge.kernels.checked import FirstUseCheck
from optforge.kernels.dequantize import dequantize
from optforge.kernels.higher_order import differentiable_gradients
from optforge.kernels.wide_product import product_as
from optforge.runtime import private


class BaseFormat(NamedTuple):
    """How a frozen weight is stored."""

    is_transposed: bool = False  # Whether it is (inputs, outputs), as in GPT-2.
    bits: int = 0  # The bits of its codes, or 0 if it is not quantized.
    columns: int = 0  # The columns that a quantized one has once it is decoded.

    def matrix(self, weight: Tensor, dtype: torch.dtype) -> Tensor:
        """Returns the stored `weight` as (outputs, inputs) in `dtype`, decoded if it is quantized."""
        values = dequantize(weight, self.bits, self.columns, dtype) if self.bits else weight.to(dtype)
        return values.t() if self.is_transposed else values


class LoraLayer(NamedTuple):
    """The weights of one adapted layer."""

    weight: Tensor  # W, which is frozen
    down: Tensor  # A, of (rank, inputs)
    up: Tensor  # B, of (outputs, rank)
    format: BaseFormat = BaseFormat()


class Prepared(NamedTuple):
    """What a group leaves for one of its layers."""

    placeholder: Tensor
    low: Tensor  # scale * x A'
    up: Tensor  # B, in the dtype of x


def plain_lora(rows: Tensor, dropped: Tensor | None, layer: LoraLayer, scale: float) -> Tensor:
    """Computes one layer plainly. `dropped` is the adapter's input, if dropout has made that differ from `rows`."""
    low = (rows if dropped is None else dropped) @ layer.down.to(rows.dtype).t()
    return rows @ layer.format.matrix(layer.weight, rows.dtype).t() + scale * low @ layer.up.to(rows.dtype).t()


def prepare_group(rows: Tensor, dropped: Tensor | None, layers: Sequence[LoraLayer], scale: float) -> list[Prepared]:
    """Computes `low` for all the layers in one matmul, and returns what each needs for its `lora_output`.

    Args:
        rows: The layers' input, as (tokens, inputs), in the dtype of the arithmetic.
        dropped: The adapters' input, if dropout has made that differ from `rows`.
        layers: The layers that read this input.
        scale: LoRA's `alpha / rank`, which they all have to share.
    """
    formats = [layer.format for layer in layers]
    tensors = [tensor for layer in layers for tensor in (layer.weight, layer.down, layer.up)]
    # Autograd sees only tensors that are passed one by one.
    *placeholders, (lows, ups) = _Group.apply(formats, scale, rows, dropped, *tensors)
    return [Prepared(*parts) for parts in zip(placeholders, lows, ups, strict=True)]


def lora_output(
    rows: Tensor, layer: LoraLayer, bias: Tensor | None, prepared: Prepared, compute: Callable[..., Tensor]
) -> Tensor:
    """Returns the output of one layer of a group.

    `compute(function)` has to return `function()`. It lets selective checkpointing give a result that it has kept.
    """
    product = functools.partial(adapted_product, rows, layer, bias, prepared.low, prepared.up)
    return _Output.apply(prepared.placeholder, bias, functools.partial(compute, product))


def project_down(source: Tensor, layers: Sequence[LoraLayer], scale: float) -> tuple[Tensor, Tensor, list[Tensor]]:
    """Returns `scale * source A'` for all the layers side by side, the stacked A, and each B, in `source`'s dtype."""
    ranks = [len(layer.down) for layer in layers]
    downs = source.new_empty(sum(ranks), source.shape[1])
    ups = [source.new_empty(layer.up.shape) for layer in layers]
    originals = [layer.down for layer in layers] + [layer.up for layer in layers]
    private.copy_each_([*downs.split(ranks), *ups], originals)
    low = source.new_empty(len(source), sum(ranks)).addmm_(source, downs.t(), beta=0, alpha=scale)
    return low, downs, ups


def adapted_product(rows: Tensor, layer: LoraLayer, bias: Tensor | None, low: Tensor, up: Tensor) -> Tensor:
    """Returns `rows W' + bias + low B'`. The second matmul adds into the first one's result."""
    matrix = layer.format.matrix(layer.weight, rows.dtype)
    output = torch.mm(rows, matrix.t()) if bias is None else torch.addmm(bias, rows, matrix.t())
    return output.addmm_(low, up.t())


class Called(NamedTuple):
    """A layer of a group in the backward pass, with the gradient `upstream` of its output."""

    layer: LoraLayer
    upstream: Tensor
    low: Tensor
    up: Tensor


class Gradients(NamedTuple):
    """The gradients of a group's one or two inputs, and of the A and the B of each layer that was called."""

    rows: Tensor | None
    dropped: Tensor | None
    downs: Sequence[Tensor]
    ups: Sequence[Tensor]


def group_gradients(
    called: Sequence[Called], source: Tensor, downs: Tensor, scale: float, has_dropout: bool, wants_input: bool
) -> Gradients:
    """Takes a group backward.

    Args:
        called: The layers whose outputs have a gradient.
        source: The adapters' input.
        downs: The stacked A of the layers in `called`.
        scale: LoRA's `alpha / rank`.
        has_dropout: Whether `source` differs from the bases' input, and so gets a gradient of its own.
        wants_input: Whether the inputs need gradients at all.
    """
    ranks = [len(each.layer.down) for each in called]
    d_low = source.new_empty(len(source), sum(ranks))
    d_ups = []
    for each, d_own_low in zip(called, d_low.split(ranks, 1), strict=True):
        d_own_low.addmm_(each.upstream, each.up, beta=0, alpha=scale)
        d_ups.append(product_as(each.layer.up.dtype, each.upstream.t(), each.low))
    d_downs = product_as(called[0].layer.down.dtype, d_low.t(), source).split(ranks)
    if not wants_input:
        return Gradients(None, None, d_downs, d_ups)

    first, *others = called
    d_rows = torch.mm(first.upstream, first.layer.format.matrix(first.layer.weight, source.dtype))
    for each in others:
        d_rows.addmm_(each.upstream, each.layer.format.matrix(each.layer.weight, source.dtype))
    if has_dropout:
        return Gradients(d_rows, torch.mm(d_low, downs), d_downs, d_ups)
    return Gradients(d_rows.addmm_(d_low, downs), None, d_downs, d_ups)


class _Group(torch.autograd.Function):
    """The node from a group's input and weights to its placeholders. `tensors` are W, A and B of each layer."""

    @staticmethod
    def forward(
        ctx: Any, formats: list[BaseFormat], scale: float, rows: Tensor, dropped: Tensor | None, *tensors: Tensor
    ) -> Any:
        layers = _as_layers(formats, tensors)
        source = rows if dropped is None else dropped
        low, downs, ups = project_down(source, layers, scale)
        ctx.save_for_backward(source, low, downs, *ups, *tensors)
        ctx.set_materialize_grads(False)
        ctx.formats = formats
        ctx.scale = scale
        ctx.has_dropout = dropped is not None
        placeholders = [rows.new_empty_strided((len(rows), len(layer.up)), (0, 0)) for layer in layers]
        # Autograd does not look inside a tuple, so these carry no gradient.
        return *placeholders, (low.split([len(layer.down) for layer in layers], 1), ups)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        count = len(ctx.formats)
        source, low, downs, *rest = ctx.saved_tensors
        ups = rest[:count]
        layers = _as_layers(ctx.formats, rest[count:])
        ranks = [len(layer.down) for layer in layers]
        lows = low.split(ranks, 1)
        used = {number: each for number, each in enumerate(upstream[:count]) if each is not None}
        called = [Called(layers[n], each.contiguous(), lows[n], ups[n]) for n, each in used.items()]
        # Each layer has three inputs: W, which gets no gradient, A and B.
        of_layers: list[Tensor | None] = [None] * (3 * count)
        if not called:
            return None, None, None, None, *of_layers

        if torch.is_grad_enabled():
            found = _differentiable_gradients(called, source, ctx.scale, ctx.has_dropout)
        else:
            used_downs = _rows_of(downs, ranks, list(used))
            _, _, needs_rows, needs_dropped = ctx.needs_input_grad[:4]
            wants_input = needs_rows or needs_dropped
            found = group_gradients(called, source, used_downs, ctx.scale, ctx.has_dropout, wants_input)
        for number, d_down, d_up in zip(used, found.downs, found.ups, strict=True):
            of_layers[3 * number + 1] = d_down
            of_layers[3 * number + 2] = d_up
        return None, None, found.rows, found.dropped, *of_layers


class _Output(torch.autograd.Function):
    """The node from one placeholder to its layer's output."""

    @staticmethod
    def forward(ctx: Any, _placeholder: Tensor, _bias: Tensor | None, compute: Callable[[], Tensor]) -> Tensor:
        return compute()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return upstream, upstream.sum(0) if ctx.needs_input_grad[1] else None, None


def _as_layers(formats: list[BaseFormat], tensors: Sequence[Tensor]) -> list[LoraLayer]:
    weights = tensors[0::3]
    downs = tensors[1::3]
    ups = tensors[2::3]
    return [LoraLayer(*parts) for parts in zip(weights, downs, ups, formats, strict=True)]


def _rows_of(downs: Tensor, ranks: list[int], used: list[int]) -> Tensor:
    """Returns the stacked A of the `used` layers. Those are usually the first ones, and then no copy is needed."""
    if used == list(range(len(used))):
        return downs[: sum(ranks[: len(used)])]
    parts = downs.split(ranks)
    return torch.cat([parts[number] for number in used])


def _differentiable_gradients(called: Sequence[Called], source: Tensor, scale: float, has_dropout: bool) -> Gradients:
    """Serves a backward pass with `create_graph`. The base's part is linear in `x`, so it needs no `x`."""

    def adapters(source: Tensor, *matrices: Tensor) -> list[Tensor]:
        pairs = zip(matrices[0::2], matrices[1::2], strict=True)
        return [scale * (source @ down.to(source.dtype).t()) @ up.to(source.dtype).t() for down, up in pairs]

    if not source.requires_grad:
        source = source.detach().requires_grad_()
    matrices = [matrix for each in called for matrix in (each.layer.down, each.layer.up)]
    found: Any = differentiable_gradients(adapters, [source, *matrices], [each.upstream for each in called])
    d_source = found[0]
    d_downs = found[1::2]
    d_ups = found[2::2]
    d_rows: Any = sum(each.upstream @ each.layer.format.matrix(each.layer.weight, source.dtype) for each in called)
    if has_dropout:
        return Gradients(d_rows, d_source, d_downs, d_ups)
    return Gradients(d_rows + d_source, None, d_downs, d_ups)


def _both_passes(rows: Tensor, layers: list[LoraLayer], upstream: list[Tensor], scale: float) -> Any:
    """Runs a group forward and backward, for the check at first use."""
    low, downs, ups = project_down(rows, layers, scale)
    lows = low.split([len(layer.down) for layer in layers], 1)
    called = [Called(*parts) for parts in zip(layers, upstream, lows, ups, strict=True)]
    outputs = [adapted_product(rows, each.layer, None, each.low, each.up) for each in called]
    found = group_gradients(called, rows, downs, scale, has_dropout=False, wants_input=True)
    return outputs, found.rows, found.downs, found.ups


def _both_passes_reference(rows: Tensor, layers: list[LoraLayer], upstream: list[Tensor], scale: float) -> Any:
    """Computes the same in fp32, with the gradients written out."""
    x = rows.float()
    d_x = torch.zeros_like(x)
    outputs = []
    d_downs = []
    d_ups = []
    for layer, d_y in zip(layers, (each.float() for each in upstream), strict=True):
        outputs.append(plain_lora(x, None, layer, scale).to(rows.dtype))
        d_x += d_y @ (layer.weight.float() + scale * layer.up @ layer.down)
        d_downs.append(scale * layer.up.t() @ d_y.t() @ x)
        d_ups.append(scale * d_y.t() @ x @ layer.down.t())
    return outputs, d_x.to(rows.dtype), d_downs, d_ups


def _example(dtype: torch.dtype) -> Any:
    """Returns small integers, which every dtype holds exactly, and TF32 too."""

    def numbers(*shape: int) -> Tensor:
        return torch.randint(-1, 2, shape).float()

    layers = [LoraLayer(numbers(size, 16).to(dtype), numbers(8, 16), numbers(size, 8)) for size in (16, 8)]
    rows = numbers(8, 16).to(dtype)
    upstream = [numbers(8, size).to(dtype) for size in (16, 8)]
    scale = 0.5
    return rows, layers, upstream, scale


CHECK = FirstUseCheck("lora", _both_passes, _both_passes_reference, _example)
