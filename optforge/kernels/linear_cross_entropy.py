"""The cross-entropy of a linear layer's output, a chunk of rows at a time, so that the logits never all exist.

The logits are the largest tensor of a step: 8,192 tokens over 128,000 words take 4.2 GB in fp32, and their gradient as
much again. But a row's loss needs only that row. So for each chunk of about 2,000 rows, the forward pass

1. multiplies the chunk's hidden states by the weight, which gives (2000, 128000) logits,
2. takes each row's loss, and writes the gradient of the logits over the logits,
3. multiplies that gradient out into the gradients of the hidden states, the weight and the bias,
4. and frees the logits.

The backward pass then only scales those three gradients, so nothing is computed twice. Rows without a label can be left
out altogether. Under tensor parallelism, step 2 is vocab_parallel_loss.py's.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from optforge.errors import RecipeError
from optforge.kernels.cross_entropy import cross_entropy_
from optforge.kernels.logit_transform import LogitTransform
from optforge.kernels.sizes import rounded_up
from optforge.kernels.vocab_parallel_loss import (
    LossShards,
    compiled_vocab_parallel_cross_entropy,
    vocab_parallel_cross_entropy_,
)
from optforge.kernels.wide_product import add_product_
from optforge.runtime.collectives import padded
from optforge.runtime.devices import runs_as_gpu
from optforge.runtime.scattered import Scattered, gathered, is_intact

_CHUNK_LOGITS = {"cpu": 3 * 2**23, "cuda": 2**28}
_FEWEST_ROWS = 128  # With fewer rows in a chunk, reading the weight takes longer than multiplying by it.
_CPU_SLICE = 4096  # The weight gradient of this many words stays in a CPU's cache while it is summed.
TILE = 64  # Matmul kernels work on multiples of this.


@dataclass(frozen=True)
class LossOptions:
    """The settings of `chunked_cross_entropy`.

    Attributes:
        dtype: The dtype of the matmuls.
        ignore_index: The label of a row that has no loss.
        mean: Whether the loss is the mean over the labelled rows, and not their sum.
        compiled: Whether torch.compile may be used, which only the vocab-parallel loss on a GPU does.
        skips_unlabelled: Whether rows without a label may be left out, so that shapes depend on the labels.
        most_labels: An upper bound on the labelled rows. A GPU needs it to leave rows out, since counting would wait.
        logit_transform: The scale or softcap between the linear layer and the loss.
        shards: How the logits are spread over model-parallel ranks, if they are.
        saves_memory: Whether smaller chunks are worth some time, as they are under checkpointing.
        cpu_addmm_needs_scratch: Whether this CPU's `addmm_` first makes the full product in memory of its own.
    """

    dtype: torch.dtype
    ignore_index: int
    mean: bool
    compiled: bool
    skips_unlabelled: bool = False
    most_labels: int | None = None
    logit_transform: LogitTransform | None = None
    shards: LossShards | None = None
    saves_memory: bool = False
    cpu_addmm_needs_scratch: bool = False


class Wanted(NamedTuple):
    """Which operands need a gradient."""

    hidden: bool
    weight: bool
    bias: bool


class Gradients(NamedTuple):
    """The gradients of the summed loss, in fp32. One that is not wanted is None."""

    hidden: Tensor | None
    weight: Tensor | None
    bias: Tensor | None


def chunked_cross_entropy(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, options: LossOptions
) -> Tensor:
    """Returns `F.cross_entropy(F.linear(hidden, weight, bias).float(), target)`.

    Args:
        hidden: The hidden states, as (rows, width).
        weight: The head's weight, as (vocabulary, width). Under tensor parallelism it has this rank's words.
        bias: The head's bias, if it has one.
        target: The label of every row, those of the other context-parallel ranks included.
        options: See `LossOptions`.
    """
    own_target = target
    if isinstance(hidden, Scattered) and is_intact(hidden):
        hidden, own_target = hidden.with_labels(target, options.ignore_index, options.dtype)
    elif options.shards is not None:
        hidden, own_target = rows_of_context_rank(hidden, target, options.shards, options.ignore_index)
    with torch.autocast(hidden.device.type, enabled=False):
        return _ChunkedLoss.apply(hidden, weight, bias, own_target, target, options, torch.is_grad_enabled())


def rows_of_context_rank(
    hidden: Tensor, target: Tensor, shards: LossShards, ignore_index: int
) -> tuple[Tensor, Tensor]:
    """Gathers all the rows, and returns an equal part of them and of their labels to each context-parallel rank."""
    context = shards.context
    padding = -len(target) % context.size
    own_hidden = context.local_chunk(padded(gathered(hidden), 0, padding), 0)
    own_target = context.local_chunk(padded(target, 0, padding, ignore_index), 0)
    return own_hidden, own_target


class _ChunkedLoss(torch.autograd.Function):
    """Computes the gradients in its forward pass, while each chunk's logits are at hand.

    losses/infer/ reads a loss's count from this node: `averaged_items`, `options`, and the last saved tensor.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        own_target: Tensor,
        target: Tensor,
        options: LossOptions,
        grad_enabled: bool,
    ) -> Tensor:
        wanted = Wanted(*(grad_enabled and needed for needed in ctx.needs_input_grad[:3]))
        losses, ctx.gradients = score_rows(hidden, weight, bias, own_target, options, wanted)
        total = losses.sum()
        if options.shards is not None:
            total = options.shards.context.all_reduce(total)

        ctx.options = options
        ctx.save_for_backward(hidden, weight, bias, target)
        if not options.mean:
            ctx.averaged_items = "sum"
            return total
        ctx.averaged_items = (target != options.ignore_index).sum()
        return total / ctx.averaged_items

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        options: LossOptions = ctx.options
        shards = options.shards
        # The gradients are scaled in place, so they serve one backward pass only.
        gradients: Gradients | None = ctx.gradients
        ctx.gradients = None

        if gradients is None or torch.is_grad_enabled():
            if shards is not None:
                raise RecipeError("Ranks that share a sample take their loss backward once, and to the first order.")
            return *_plain_gradients(ctx, upstream), None, None, None, None

        factor = upstream
        if options.mean:
            factor = factor / ctx.averaged_items.clamp(min=1)
        if shards is not None:
            # Every model-parallel rank holds this same loss. Summing their equal gradients of it needs no collective.
            factor = factor * (shards.tensor.size * shards.context.size)
        for gradient in gradients:
            if gradient is not None:
                gradient.mul_(factor)
        return *gradients, None, None, None, None


def score_rows(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    options: LossOptions,
    wanted: Wanted,
    factors: Tensor | None = None,
) -> tuple[Tensor, Gradients]:
    """Returns each row's loss, and the gradients of the sum of those losses, each times its entry of `factors`.

    A row without a label has a loss of zero, and is left out where that is possible.
    """
    is_labelled = target != options.ignore_index
    needed = rows_needed(is_labelled, options)
    if needed >= len(target):
        return _score_chunks(hidden, weight, bias, target, options, wanted, factors)

    # Sorting puts the labelled rows first. Unlike `nonzero`, it does not wait for the GPU.
    rows = is_labelled.argsort(descending=True, stable=True)[:needed]
    if factors is not None:
        factors = factors[rows]
    losses, of_rows = _score_chunks(hidden[rows], weight, bias, target[rows], options, wanted, factors)
    d_hidden = None
    if of_rows.hidden is not None:
        d_hidden = of_rows.hidden.new_zeros(hidden.shape).index_copy_(0, rows, of_rows.hidden)
    # If there are more labels than the host was told of, some were left out, and that must not go unnoticed.
    all_losses = torch.where(is_labelled, float("nan"), 0.0).float().index_copy_(0, rows, losses)
    return all_losses, of_rows._replace(hidden=d_hidden)


def rows_needed(is_labelled: Tensor, options: LossOptions) -> int:
    """Returns a number of rows that is enough for all the labelled ones, without waiting for a GPU."""
    if not options.skips_unlabelled:
        return len(is_labelled)
    if not runs_as_gpu(is_labelled):
        labels = int(np.from_dlpack(is_labelled).sum())
        return rounded_up(max(1, labels))
    if options.most_labels is None:
        return len(is_labelled)
    return rounded_up(options.most_labels)


def _score_chunks(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    options: LossOptions,
    wanted: Wanted,
    factors: Tensor | None,
) -> tuple[Tensor, Gradients]:
    """Returns what `score_rows` does, and computes all the given rows.

    Nothing has divided the gradients by a token count yet, so fp16 would overflow. They are in fp32 from the matmul on.
    """
    own_words = len(weight)
    on_gpu = runs_as_gpu(hidden)
    is_labelled = target != options.ignore_index
    target = target * is_labelled  # A row without a label gets the label 0, and is masked out below.
    vocab_shards = None
    if options.shards is not None and options.shards.tensor.size > 1:
        vocab_shards = options.shards
    else:
        _refuse_unknown_labels(target, weight)

    hidden = hidden.to(options.dtype)
    weight = weight.to(options.dtype)
    bias = None if bias is None else bias.to(options.dtype)
    if on_gpu and options.logit_transform is None:  # A softcap would turn the padding's -inf into a real logit.
        weight, bias = pad_vocabulary(weight, bias)

    d_hidden = _zero_gradient(hidden, wanted.hidden)
    d_weight = _zero_gradient(weight, wanted.weight)
    d_bias = _zero_gradient(bias, wanted.bias)
    with_gradient = any(wanted)
    factors = is_labelled if factors is None else torch.where(is_labelled, factors, 0)
    losses_by_chunk = []

    chunk_size = rows_of_a_chunk(len(hidden), own_words, options, on_gpu, trains_head=d_weight is not None)
    for start in range(0, len(hidden), chunk_size):
        rows = slice(start, start + chunk_size)
        logits = F.linear(hidden[rows], weight, bias)
        if vocab_shards is None:
            losses = _softmax_step(logits, target[rows], with_gradient, options.logit_transform)
        else:
            is_compiled = options.compiled and on_gpu
            step = compiled_vocab_parallel_cross_entropy() if is_compiled else vocab_parallel_cross_entropy_
            losses = step(logits, target[rows], with_gradient, options.logit_transform, vocab_shards, own_words)
        losses_by_chunk.append(losses)

        # The step has written the gradient over the logits. The mask goes on the other factor, which is far smaller.
        d_logits = logits
        mask = factors[rows, None]
        if d_hidden is not None:
            torch.mul(d_logits @ weight, mask, out=d_hidden[rows])
        if d_weight is not None:
            add_head_gradient(d_weight, d_logits, (hidden[rows] * mask).to(options.dtype), options, on_gpu)
        if d_bias is not None:
            add_head_gradient(d_bias[:, None], d_logits, mask.to(options.dtype), options, on_gpu)
        del logits, d_logits  # Otherwise two chunks' logits would exist at once.

    if d_weight is not None:
        # Autograd adds a tied embedding's gradient into this one in place, unless it is a view of another tensor.
        d_weight = d_weight[:own_words].detach()
    if d_bias is not None:
        d_bias = d_bias[:own_words]
    return torch.where(is_labelled, torch.cat(losses_by_chunk), 0), Gradients(d_hidden, d_weight, d_bias)


def _zero_gradient(operand: Tensor | None, is_wanted: bool) -> Tensor | None:
    if operand is None or not is_wanted:
        return None
    return torch.zeros(operand.shape, device=operand.device)


def _refuse_unknown_labels(target: Tensor, weight: Tensor) -> None:
    """Fails on a label outside the vocabulary, as torch's own loss does.

    torch checks each index that it looks up, and on a GPU it does so without waiting.
    """
    weight[:, 0].gather(0, target)


def rows_of_a_chunk(
    rows: int, own_words: int, options: LossOptions, on_gpu: bool, trains_head: bool, heads: int = 1
) -> int:
    """Returns the size of about equal chunks, whose logits of that many `heads` stay within the budget."""
    budget = _CHUNK_LOGITS["cuda" if on_gpu else "cpu"] // heads
    # Each chunk reads the whole head. Under checkpointing the logits are the peak, and that price is worth paying.
    if on_gpu and options.saves_memory and not trains_head:
        budget //= 4

    words = own_words
    if options.shards is not None:
        # The ranks' parts of the vocabulary may differ in size. Their chunks must not, so all go by the largest part.
        words = math.ceil(options.shards.vocabulary / options.shards.tensor.size)

    most_rows = max(_FEWEST_ROWS, budget // words)
    chunks = math.ceil(rows / most_rows)
    size = math.ceil(rows / chunks)
    if size <= TILE:
        return size
    return math.ceil(size / TILE) * TILE


def add_head_gradient(total: Tensor, d_logits: Tensor, factor: Tensor, options: LossOptions, on_gpu: bool) -> None:
    """Adds `d_logits.t() @ factor` to `total`, without making a second tensor of the head's size."""
    cpu_adds_in_place = factor.is_cpu and factor.dtype == torch.float32 and not options.cpu_addmm_needs_scratch
    if on_gpu or cpu_adds_in_place:
        add_product_(total, d_logits.t(), factor)
        return
    if factor.dtype == torch.float16:  # The sum over a chunk may pass fp16's largest value.
        factor = factor.float()
    for part, d_part in zip(total.split(_CPU_SLICE), d_logits.split(_CPU_SLICE, dim=1), strict=True):
        part += d_part.to(factor.dtype).t() @ factor


def pad_vocabulary(weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Pads a head to a multiple of 64 words, since tensor cores are far slower on an odd size.

    The added words get a bias of -inf, so they change no probability.
    """
    padding = -len(weight) % TILE
    if not padding:
        return weight, bias
    if bias is None:
        bias = weight.new_zeros(len(weight))
    return F.pad(weight, (0, 0, 0, padding)), F.pad(bias, (0, padding), value=float("-inf"))


def _softmax_step(
    product: Tensor, target: Tensor, with_gradient: bool, logit_transform: LogitTransform | None
) -> Tensor:
    """Returns each row's loss, from the head's output. With `with_gradient`, `product` becomes its own gradient."""
    scale, softcap = (logit_transform or LogitTransform()).as_scale_and_softcap()
    if scale != 1:
        product *= scale
    losses = cross_entropy_(product, target, softcap, with_gradient)
    if scale != 1 and with_gradient:
        product *= scale  # This is the chain rule for the scaling above.
    return losses


def _plain_gradients(ctx: Any, upstream: Tensor) -> list[Tensor | None]:
    """Computes the loss again with all its logits, for a second backward pass or a second derivative."""
    *saved_operands, target = ctx.saved_tensors
    options: LossOptions = ctx.options
    create_graph = torch.is_grad_enabled()

    with torch.enable_grad():
        # A view stands for this one use of an operand, so a tied weight gets no gradient from its other uses here.
        operands = [None if tensor is None else tensor.view_as(tensor) for tensor in saved_operands]
        hidden, weight, bias = (None if tensor is None else tensor.to(options.dtype) for tensor in operands)
        logits = F.linear(hidden, weight, bias).float()  # type: ignore[arg-type]
        if options.logit_transform is not None:
            logits = options.logit_transform.of(logits)
        reduction = "mean" if options.mean else "sum"
        loss = F.cross_entropy(logits, target, ignore_index=options.ignore_index, reduction=reduction)

    wanted = ctx.needs_input_grad[:3]
    inputs = [operand for operand, is_wanted in zip(operands, wanted, strict=True) if is_wanted and operand is not None]
    gradients = iter(torch.autograd.grad(loss, inputs, upstream, create_graph=create_graph))
    return [next(gradients) if is_wanted else None for is_wanted in wanted]
