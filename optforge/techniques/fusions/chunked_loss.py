"""Cross-entropy of a linear layer's output, a few rows at a time."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from optforge.errors import RecipeError
from optforge.runtime.collectives import Ranks, padded
from optforge.runtime.devices import runs_as_gpu
from optforge.runtime.scattered import Scattered, gathered, is_intact
from optforge.techniques.cpu.matmul import adds_product_in_place
from optforge.techniques.unpad.rows import rounded_up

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


class Bend(NamedTuple):
    """The logits are `after * tanh(before * product)`, or with no `after` just `before * product`."""

    before: float = 1.0
    after: float | None = None

    def of(self, product: Tensor) -> Tensor:
        scaled = product if self.before == 1 else product * self.before
        return scaled if self.after is None else scaled.tanh() * self.after


@dataclass(frozen=True)
class LossOptions:
    dtype: torch.dtype  # of the matmuls
    ignore_index: int
    mean: bool
    compiled: bool
    skips_unlabelled: bool = False
    most_labels: int | None = None  # on a GPU, where counting them would wait
    bend: Bend | None = None
    shards: LossShards | None = None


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
    if not options.skips_unlabelled or count is None or count >= len(target):
        return _sum_over_chunks(hidden, weight, bias, target, options, needs)
    rows = kept.argsort(descending=True, stable=True)[: rounded_up(count)]
    total, (d_rows, *others) = _sum_over_chunks(hidden[rows], weight, bias, target[rows], options, needs)
    d_hidden = None if d_rows is None else d_rows.new_zeros(hidden.shape).index_copy_(0, rows, d_rows)
    # Should a loss have labels that the host has not seen, it must not go unnoticed.
    return total.masked_fill(kept.sum() > len(rows), float("nan")), [d_hidden, *others]


def _sum_over_chunks(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, options: LossOptions, needs: list[bool]
) -> tuple[Tensor, list[Tensor | None]]:
    d_hidden, d_weight, d_bias = (
        torch.zeros(tensor.shape, device=tensor.device) if need and tensor is not None else None
        for tensor, need in zip((hidden, weight, bias), needs, strict=True)
    )
    vocabulary, on_gpu = len(weight), runs_as_gpu(hidden)
    hidden, weight = hidden.to(options.dtype), weight.to(options.dtype)
    bias = None if bias is None else bias.to(options.dtype)
    if on_gpu and not options.bend:
        weight, bias = pad_vocabulary(weight, bias)
    kept = target != options.ignore_index
    target = target * kept
    softmax_step = _compiled_step() if options.compiled and on_gpu else _bent_step
    # The tensor ranks' parts of the vocabulary may differ in size, and their chunks must not.
    width = -(-options.shards.vocabulary // options.shards.tensor.size) if options.shards else vocabulary
    shards = options.shards if options.shards and options.shards.tensor.size > 1 else None
    chunks = -(-len(hidden) // max(_FEWEST_ROWS, _CHUNK_LOGITS["cuda" if on_gpu else "cpu"] // width))
    size = -(-len(hidden) // chunks)
    size += -size % _TILE if size > _TILE else 0
    total = torch.zeros((), device=hidden.device)
    for start in range(0, len(hidden), size):
        rows = slice(start, start + size)
        losses, d_logits = softmax_step(
            F.linear(hidden[rows], weight, bias), target[rows], any(needs), options.bend, shards, vocabulary
        )
        total += torch.where(kept[rows], losses, 0).sum()
        if d_hidden is not None:
            d_hidden[rows] = (d_logits @ weight) * kept[rows, None]
        if d_weight is not None:
            _add_product(d_weight, d_logits, hidden[rows] * kept[rows, None], on_gpu)
        if d_bias is not None:
            d_bias += (kept[rows].to(options.dtype) @ d_logits)[:vocabulary]
        del d_logits
    return total, [d_hidden, d_weight, d_bias]


def _add_product(d_weight: Tensor, d_logits: Tensor, hidden: Tensor, on_gpu: bool) -> None:
    if not on_gpu and adds_product_in_place(hidden):
        d_weight.addmm_(d_logits.t(), hidden)
        return
    width = d_logits.shape[1] if on_gpu else _CPU_SLICE
    for part, d_part in zip(d_weight.split(width), d_logits.split(width, dim=1), strict=True):
        part += (d_part.t() @ hidden)[: len(part)]


def pad_vocabulary(weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Tensor cores are far slower on an odd size. The added logits are -inf, so they change no probability."""
    extra = -len(weight) % _TILE
    if not extra:
        return weight, bias
    bias = weight.new_zeros(len(weight)) if bias is None else bias
    return F.pad(weight, (0, 0, 0, extra)), F.pad(bias, (0, extra), value=float("-inf"))


def _bent_step(
    product: Tensor, target: Tensor, with_gradient: bool, bend: Bend | None, shards: LossShards | None, held: int
) -> tuple[Tensor, Tensor]:
    """Each row's loss, and the gradient of `product`, whose columns past the first `held` are padding."""
    logits = bend.of(product.float()) if bend else product
    slope: Any = bend and bend.before
    if bend and bend.after is not None and with_gradient:
        slope = logits.square().mul_(-bend.before / bend.after).add_(bend.before * bend.after)
    step = functools.partial(_sharded_step, shards, held) if shards else _softmax_step
    losses, gradient = step(logits, target, with_gradient)
    return losses, product.copy_(gradient.mul_(slope)) if bend and with_gradient else gradient


def _sharded_step(
    shards: LossShards, held: int, logits: Tensor, target: Tensor, with_gradient: bool
) -> tuple[Tensor, Tensor]:
    """One collective tells each rank the others' log-sums, and the logit of the label."""
    wide, is_own = logits.float(), (target >= shards.start) & (target < shards.start + held)
    is_valid = (target >= 0) & (target < shards.vocabulary)  # a label past the end still fails
    places = torch.where(is_valid, (target - shards.start) * is_own, wide.shape[1])[:, None]
    own = torch.stack([wide.logsumexp(1), wide.gather(1, places)[:, 0] * is_own])
    log_sums, chosen = shards.tensor.gather(own[None], 0).unbind(1)
    log_sum = log_sums.logsumexp(0)
    if with_gradient:
        logits.copy_(wide.sub_(log_sum[:, None]).exp_().scatter_add_(1, places, -is_own.float()[:, None]))
    return log_sum - chosen.sum(0), logits


def _softmax_step(logits: Tensor, target: Tensor, with_gradient: bool) -> tuple[Tensor, Tensor]:
    if torch.compiler.is_compiling():
        log_probabilities = F.log_softmax(logits, -1, dtype=torch.float32)
        chosen = torch.arange(logits.shape[1], device=logits.device) == target[:, None]
        losses = -torch.where(chosen, log_probabilities, 0).sum(-1)
        return losses, (log_probabilities.exp() - chosen.float()).to(logits.dtype) if with_gradient else logits
    wide = logits.float()
    log_probabilities = torch.log_softmax(wide, -1, out=wide)
    losses = -log_probabilities.gather(1, target[:, None])
    if not with_gradient:
        return losses[:, 0], logits
    gradient = log_probabilities.exp_().scatter_add_(1, target[:, None], torch.full_like(losses, -1))
    return losses[:, 0], logits.copy_(gradient)


@functools.cache
def _compiled_step() -> Any:
    return torch.compile(_bent_step)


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
        logits = options.bend.of(logits) if options.bend else logits
        loss = F.cross_entropy(logits, target, ignore_index=options.ignore_index, reduction=reduction)
    wanted = [tensor for tensor, need in zip(operands, needs, strict=True) if need]
    found = iter(torch.autograd.grad(loss, wanted, upstream, create_graph=higher_order))
    return [next(found) if need else None for need in needs]
