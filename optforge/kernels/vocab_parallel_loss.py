"""The cross-entropy of logits whose columns are spread over the tensor-parallel ranks (Shoeybi et al., 2019).

A row's loss is `logsumexp(logits) - logits[label]`. Each rank computes the logsumexp of its own columns, and the
label's logit if it holds that column, or else 0. One all-gather of these two numbers for each row gives every rank the
loss, so the logits themselves are never gathered. With 50,000 words on 2 ranks, a chunk of 4,096 rows has logits of
(4096, 25000) on each rank, and each rank sends (2, 4096).
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from optforge.kernels.logit_transform import LogitTransform
from optforge.runtime.collectives import Ranks


class LossShards(NamedTuple):
    """How the logits of one micro-batch are spread over the model-parallel ranks.

    Attributes:
        tensor: The tensor-parallel ranks, which each have some of the vocabulary.
        context: The context-parallel ranks, which each have some of the rows.
        vocabulary: The size of the full vocabulary.
        start: The first word of this rank's part of the vocabulary.
    """

    tensor: Ranks
    context: Ranks
    vocabulary: int
    start: int


def vocab_parallel_cross_entropy_(
    product: Tensor,
    labels: Tensor,
    with_gradient: bool,
    logit_transform: LogitTransform | None,
    shards: LossShards,
    own_words: int,
) -> Tensor:
    """Returns each row's loss over the full vocabulary.

    Args:
        product: The head's output for this rank's words. It may have further columns of -inf as padding.
        labels: Each row's label, as a word of the full vocabulary.
        with_gradient: Whether to overwrite `product` with its gradient.
        logit_transform: What takes `product` to the logits, if they differ.
        shards: How the vocabulary is spread over the ranks.
        own_words: How many words this rank has.
    """
    logits = product.float()
    if logit_transform is not None:
        logits = logit_transform.of(logits)

    # Another rank's label reads column 0, and counts as 0. A label outside the vocabulary reads past the last column,
    # so that it fails as it does in torch's own loss.
    is_own = (labels >= shards.start) & (labels < shards.start + own_words)
    is_valid = (labels >= 0) & (labels < shards.vocabulary)
    columns = torch.where(is_valid, (labels - shards.start) * is_own, logits.shape[1])[:, None]
    own_numbers = torch.stack([logits.logsumexp(1), logits.gather(1, columns)[:, 0] * is_own])

    log_sums, label_logits = shards.tensor.all_gather(own_numbers[None], 0).unbind(1)  # Each is (ranks, rows).
    log_sum = log_sums.logsumexp(0)

    if with_gradient:
        slope = None if logit_transform is None else logit_transform.slope_at(logits)
        # The gradient of the logits is the softmax, less 1 at the label.
        gradient = logits.sub_(log_sum[:, None]).exp_()
        gradient.scatter_add_(1, columns, -is_own.float()[:, None])
        if slope is not None:
            gradient.mul_(slope)
        product.copy_(gradient)
    return log_sum - label_logits.sum(0)


@functools.cache
def compiled_vocab_parallel_cross_entropy() -> Callable[..., Tensor]:
    """Returns `vocab_parallel_cross_entropy_` under torch.compile."""
    return torch.compile(vocab_parallel_cross_entropy_)
