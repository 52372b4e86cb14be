"""Cross-entropy of a linear layer's output, a few rows at a time."""

import functools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from optforge.errors import RecipeError
from optforge.kernels.cross_entropy import cross_entropy_
from optforge.kernels.sizes import rounded_up
from optforge.kernels.wide_product import add_product_
from optforge.runtime.collectives import Ranks, padded
from optforge.runtime.devices import runs_as_gpu
from optforge.runtime.scattered import Scattered, gathered, is_intact
from optforge.techniques.cpu.matmul import adds_product_in_place

_CHUNK_LOGITS = {"cpu": 3 * 2**23, "cuda": 2**28}
_FEWEST_ROWS = 128  # with fewer, reading the weight takes longer than multiplying by it
_CPU_SLICE = 4096  # vocabulary entries whose weight gradient stays in the cache while it is summed
_TILE = 64  # matmul kernels work on multiples of this


class LossShards(NamedTuple):
    """Tensor ranks each have some of the vocabulary, and context ranks some of the rows."""

    tensor: Ranks
    context: Ranks
    vocabulary: int
    start: int  # of this rank's part of it


class LogitTransform(NamedTuple):
    """The logits are `after * tanh(before * product)`, or with no `after` just `before * product`."""

    before: float = 1.0
    after: float | None = None

    def of(self, product: Tensor) -> Tensor:
        scaled = product if self.before == 1 else product * self.before
        return scaled if self.after is None else scaled.tanh() * self.after

    def slope_at(self, logits: Tensor) -> Tensor | float:
        """The derivative of the logits by the product."""
        if self.after is None:
            return self.before
        return logits.square().mul_(-self.before / self.after).add_(self.before * self.after)

    def as_scale_and_softcap(self) -> tuple[float, float | None]:
        """The same logits as `softcap * tanh(scale * product / softcap)`. Gemma's scale is 1."""
        if self.after is None:
            return self.before, None
        scale = self.before * self.after
        return 1.0 if math.isclose(scale, 1) else scale, abs(self.after)


@dataclass(frozen=True)
class LossOptions:
    dtype: torch.dtype  # of the matmuls
    ignore_index: int
    mean: bool
    compiled: bool
    skips_unlabelled: bool = False
    most_labels: int | None = None  # on a GPU, where counting them would wait
    logit_transform: LogitTransform | None = None
    shards: LossShards | None = None
    saves_memory: bool = False


def chunked_cross_entropy(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, options: LossOptions
) -> Tensor:
    """Equals F.cross_entropy(F.linear(hidden, weight, bias).float(), target)."""
    own, shards = target, options.shards
    if isinstance(hidden, Scattered) and is_intact(hidden):
        hidden, own = hidden.with_labels(target, options.ignore_index, options.dtype)
    elif shards:
        extra = -len(target) % shards.context.size
        hidden = shards.context.own(padded(gathered(hidden), 0, extra), 0)
        own = shards.context.own(padded(target, 0, extra, options.ignore_index), 0)
    with torch.autocast(hidden.device.type, enabled=False):
        return _ChunkedLoss.apply(hidden, weight, bias, own, target, options, torch.is_grad_enabled())


class _ChunkedLoss(torch.autograd.Function):
    """Takes each chunk's gradients while its logits are at hand, so that nothing is computed twice."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        own_target: Tensor,
        target: Tensor,
        options: LossOptions,
        train: bool,
    ) -> Tensor:
        needs = [train and need for need in ctx.needs_input_grad[:3]]
        total, ctx.gradients = _sum_over_labelled(hidden, weight, bias, own_target, options, needs)
        total = options.shards.context.sum(total) if options.shards else total
        ctx.averaged_items = (target != options.ignore_index).sum() if options.mean else "sum"
        ctx.options = options
        ctx.save_for_backward(hidden, weight, bias, target)
        return total / ctx.averaged_items if options.mean else total

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients, shards = ctx.gradients, None, ctx.options.shards
        if gradients is None or torch.is_grad_enabled():
            if shards:
                raise RecipeError("Ranks that share a sample take their loss backward once, and to the first order.")
            return *_plain_gradients(ctx, upstream), None, None, None, None
        factor = upstream / ctx.averaged_items.clamp(min=1) if ctx.options.mean else upstream
        if shards:  # each of them has this loss, and so the same gradient of it
            factor = factor * (shards.tensor.size * shards.context.size)
        return *(None if each is None else each.mul_(factor) for each in gradients), None, None, None, None


def _sum_over_labelled(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, options: LossOptions, needs: list[bool]
) -> tuple[Tensor, list[Tensor | None]]:
    kept = target != options.ignore_index
    count = options.most_labels
    if options.skips_unlabelled and not runs_as_gpu(target):
        count = max(1, int(np.from_dlpack(kept).sum()))
    if not options.skips_unlabelled or count is None or rounded_up(count) >= len(target):
        return _sum_over_chunks(hidden, weight, bias, target, options, needs)
    rows = kept.argsort(descending=True, stable=True)[: rounded_up(count)]
    total, (d_rows, *others) = _sum_over_chunks(hidden[rows], weight, bias, target[rows], options, needs)
    d_hidden = None if d_rows is None else d_rows.new_zeros(hidden.shape).index_copy_(0, rows, d_rows)
    # Should a loss have labels that the host has not seen, it must not go unnoticed.
    return total.masked_fill(kept.sum() > len(rows), float("nan")), [d_hidden, *others]


def _sum_over_chunks(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, options: LossOptions, needs: list[bool]
) -> tuple[Tensor, list[Tensor | None]]:
    """The gradients are sums over the rows that nothing has divided yet. So they are in fp32, from the matmul on."""
    vocabulary = len(weight)
    on_gpu = runs_as_gpu(hidden)
    kept = target != options.ignore_index
    target = target * kept
    shards = options.shards if options.shards and options.shards.tensor.size > 1 else None
    if shards is None:
        _refuse_unknown_labels(target, weight)
    hidden = hidden.to(options.dtype)
    weight = weight.to(options.dtype)
    bias = None if bias is None else bias.to(options.dtype)
    if on_gpu and not options.logit_transform:
        weight, bias = pad_vocabulary(weight, bias)
    d_hidden, d_weight, d_bias = (
        torch.zeros(tensor.shape, device=tensor.device) if need and tensor is not None else None
        for tensor, need in zip((hidden, weight, bias), needs, strict=True)
    )

    size = _rows_of_a_chunk(len(hidden), vocabulary, options, on_gpu, trains_head=d_weight is not None)
    total = torch.zeros((), device=hidden.device)
    for start in range(0, len(hidden), size):
        rows = slice(start, start + size)
        logits = F.linear(hidden[rows], weight, bias)
        if shards is None:
            losses = _softmax_step(logits, target[rows], any(needs), options.logit_transform)
        else:
            step = _compiled_sharded_step() if options.compiled and on_gpu else _sharded_step
            losses = step(logits, target[rows], any(needs), options.logit_transform, shards, vocabulary)
        d_logits = logits  # the step has written the gradient over them
        total += torch.where(kept[rows], losses, 0).sum()
        if d_hidden is not None:
            torch.mul(d_logits @ weight, kept[rows, None], out=d_hidden[rows])
        if d_weight is not None:
            _add_product(d_weight, d_logits, hidden[rows] * kept[rows, None], on_gpu)
        if d_bias is not None:
            _add_product(d_bias[:, None], d_logits, kept[rows, None].to(options.dtype), on_gpu)
        del logits, d_logits
    without_padding = [None if each is None else each[:vocabulary] for each in (d_weight, d_bias)]
    return total, [d_hidden, *without_padding]


def _refuse_unknown_labels(target: Tensor, weight: Tensor) -> None:
    """Fails as torch's own loss does, and on a GPU with no wait, since torch checks each index that it looks up."""
    weight[:, 0].gather(0, target)


def _rows_of_a_chunk(rows: int, vocabulary: int, options: LossOptions, on_gpu: bool, trains_head: bool) -> int:
    logits = _CHUNK_LOGITS["cuda" if on_gpu else "cpu"]
    # Each chunk reads the whole head. Under checkpointing the logits are the peak, and that price is worth paying.
    if on_gpu and options.saves_memory and not trains_head:
        logits //= 4
    # The tensor ranks' parts of the vocabulary may differ in size, and their chunks must not.
    width = -(-options.shards.vocabulary // options.shards.tensor.size) if options.shards else vocabulary
    chunks = -(-rows // max(_FEWEST_ROWS, logits // width))
    size = -(-rows // chunks)
    return size + -size % _TILE if size > _TILE else size


def _add_product(total: Tensor, d_logits: Tensor, factor: Tensor, on_gpu: bool) -> None:
    """Adds `d_logits' @ factor`."""
    if on_gpu or adds_product_in_place(factor):
        add_product_(total, d_logits.t(), factor)
        return
    if factor.dtype == torch.float16:  # the sum over a chunk may pass its largest value
        factor = factor.float()
    for part, d_part in zip(total.split(_CPU_SLICE), d_logits.split(_CPU_SLICE, dim=1), strict=True):
        part += d_part.to(factor.dtype).t() @ factor


def pad_vocabulary(weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Tensor cores are far slower on an odd size. The added logits are -inf, so they change no probability."""
    extra = -len(weight) % _TILE
    if not extra:
        return weight, bias
    bias = weight.new_zeros(len(weight)) if bias is None else bias
    return F.pad(weight, (0, 0, 0, extra)), F.pad(bias, (0, extra), value=float("-inf"))


def _softmax_step(
    product: Tensor, target: Tensor, with_gradient: bool, logit_transform: LogitTransform | None
) -> Tensor:
    """Each row's loss. With `with_gradient`, `product` becomes its gradient."""
    scale, softcap = (logit_transform or LogitTransform()).as_scale_and_softcap()
    if scale != 1:
        product *= scale
    losses = cross_entropy_(product, target, softcap, with_gradient)
    if scale != 1 and with_gradient:
        product *= scale
    return losses


def _sharded_step(
    product: Tensor,
    target: Tensor,
    with_gradient: bool,
    logit_transform: LogitTransform | None,
    shards: LossShards,
    held: int,
) -> Tensor:
    """The same for this rank's `held` columns. One collective brings the others' log-sums, and the label's logit."""
    logits = logit_transform.of(product.float()) if logit_transform else product.float()
    is_own = (target >= shards.start) & (target < shards.start + held)
    is_valid = (target >= 0) & (target < shards.vocabulary)  # a label past the end still fails
    places = torch.where(is_valid, (target - shards.start) * is_own, logits.shape[1])[:, None]
    own = torch.stack([logits.logsumexp(1), logits.gather(1, places)[:, 0] * is_own])
    log_sums, chosen = shards.tensor.gather(own[None], 0).unbind(1)
    log_sum = log_sums.logsumexp(0)
    if with_gradient:
        slope = logit_transform.slope_at(logits) if logit_transform else None
        gradient = logits.sub_(log_sum[:, None]).exp_().scatter_add_(1, places, -is_own.float()[:, None])
        product.copy_(gradient if slope is None else gradient.mul_(slope))
    return log_sum - chosen.sum(0)


@functools.cache
def _compiled_sharded_step() -> Any:
    return torch.compile(_sharded_step)


def _plain_gradients(ctx: Any, upstream: Tensor) -> list[Tensor | None]:
    """For a second backward pass or a second derivative."""
    *operands, target = ctx.saved_tensors
    options, higher_order = ctx.options, torch.is_grad_enabled()
    needs = ctx.needs_input_grad[:3]
    with torch.enable_grad():
        # Views, so that a tied weight gets the gradient of this use alone.
        operands = [None if tensor is None else tensor.view_as(tensor) for tensor in operands]
        hidden, weight, bias = (tensor if tensor is None else tensor.to(options.dtype) for tensor in operands)
        reduction = "mean" if options.mean else "sum"
        logits = F.linear(hidden, weight, bias).float()  # type: ignore[arg-type]
        logits = options.logit_transform.of(logits) if options.logit_transform else logits
        loss = F.cross_entropy(logits, target, ignore_index=options.ignore_index, reduction=reduction)
    wanted = [tensor for tensor, need in zip(operands, needs, strict=True) if need]
    found = iter(torch.autograd.grad(loss, wanted, upstream, create_graph=higher_order))
    return [next(found) if need else None for need in needs]
