"""The update of one big batch for a loss that couples its samples, such as a contrastive one, over any split.

This is the gradient cache of Gao et al. (2021), for any loss of the model's outputs:

1. Each micro-batch runs without gradients, and only its outputs are kept. The ranks exchange them.
2. The loss is called once, on all outputs joined. Its gradient for each output is the cache.
3. Each micro-batch runs again, with the same random numbers and now with gradients. Its backward pass starts from its
   part of the cache.

So a rank holds one micro-batch's activations and the whole batch's outputs, and pays one more forward pass.
"""

import functools
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from optforge.batches.micro_batches import MicroBatch
from optforge.batches.parts import Part, can_join, joined
from optforge.errors import RecipeError
from optforge.losses.counts import LossCounts
from optforge.losses.rule import Share
from optforge.losses.scoring import Scored, score, zero_from
from optforge.runtime.randomness import random_state, set_random_state
from optforge.runtime.scattered import gathered
from optforge.runtime.trees import as_arguments, tensors_in, with_tensors
from optforge.training.passes import Passes
from optforge.training.update import Updater

BY_GRADIENT_CACHE = "whole batch, by a gradient cache"


class GradientCache:
    def __init__(self, passes: Passes, updater: Updater) -> None:
        self.passes = passes
        self.updater = updater
        self.world = passes.backend.data_group
        self._cache: list[list[Tensor | None]] = []  # for each real micro-batch, the gradient of each output

    def accumulate(self, micro_batches: Sequence[MicroBatch], loss_counts: LossCounts) -> None:
        device = self.world.device
        parts, random_states = self._outputs_of(micro_batches)
        for index, micro_batch in enumerate(micro_batches):
            after_loss = random_state(device)
            set_random_state(random_states[index], device)
            with self.passes.running(micro_batch) as placed:
                # The loss runs inside the first pass, where any weight that it reads is whole and gets its gradient.
                weigh = functools.partial(
                    self._from_cache, index, parts if index == 0 else None, loss_counts, after_loss
                )
                self.passes.backward(self.passes.loss(placed, weigh), last=index == len(micro_batches) - 1)
        self._cache = []

    def evaluate(self, micro_batches: Sequence[MicroBatch], loss_counts: LossCounts) -> None:
        parts, _ = self._outputs_of(micro_batches)
        with torch.no_grad():
            whole = joined(_with_shared_outputs([part for own in parts for part in own]))
            scored = self.passes.backend.call(lambda: self._score(whole))
        loss_counts.add([Share(scored.loss, whole.rows)], scored.metrics, whole.rows, padding=self.world.rank > 0)

    def _outputs_of(self, micro_batches: Sequence[MicroBatch]) -> tuple[list[list[Part]], list[Any]]:
        """For each rank its real micro-batches' outputs, and the random state with which each of this rank's ran."""
        passes, sharing = self.passes, self.passes.backend.sharing
        parts = []
        random_states = []
        with torch.no_grad(), passes.buffers.unchanged(), sharing.rehearsing() if sharing else nullcontext():
            for micro_batch in micro_batches:
                random_states.append(random_state(self.world.device))
                with passes.running(micro_batch) as placed:
                    output = passes.output(*as_arguments(placed.inputs))
                if not micro_batch.padding:
                    learned = [tensor.is_floating_point() for tensor in tensors_in(output)]
                    parts.append(Part(output, placed, learned).portable())
        by_rank = self.world.gather(parts)
        first, *others = (part for own in by_rank for part in own)
        if not all(can_join(first, part) and part.micro_batch.in_rows for part in others):
            raise RecipeError(
                "The loss couples the samples of a batch, and the outputs of its parts have shapes that cannot be "
                "joined. Pad all of them alike, or state the count of a part's own loss with count_fn."
            )
        return by_rank, random_states

    def _from_cache(
        self, index: int, parts: list[list[Part]] | None, loss_counts: LossCounts, random: Any, output: Any
    ) -> Tensor:
        """A number whose gradient for each of this micro-batch's outputs is the cached one."""
        set_random_state(random, self.world.device)  # the generator goes on from where the first passes left it
        output = gathered(output)
        terms = [] if parts is None else [self._fill_cache(parts, output, loss_counts)]
        gradients = self._cache[index] if index < len(self._cache) else []
        for tensor, gradient in zip(tensors_in(output), gradients, strict=False):
            if gradient is not None and tensor.requires_grad:
                # The back end averages over the ranks, and here each rank has a share of one sum.
                terms.append((tensor * gradient).sum(dtype=torch.float32) * self.world.size)
        return sum(terms[1:], terms[0]) if terms and gradients else sum(terms, zero_from(output))

    def _fill_cache(self, by_rank: list[list[Part]], live_output: Any, loss_counts: LossCounts) -> Tensor:
        """Returns the whole batch's loss, whose own backward pass reaches only the weights that the loss reads."""
        learned = [tensor.requires_grad for tensor in tensors_in(live_output)]
        by_rank = [[_with_leaves(part, learned) for part in own] for own in by_rank]
        scored = self._score(joined(_with_shared_outputs([part for own in by_rank for part in own])))
        loss_counts.add([Share(scored.loss, 1)], scored.metrics, 1)
        loss = self.updater.scaled(scored.loss)

        own = [tensors_in(part.output) for part in by_rank[self.world.rank]]
        leaves = [tensor for tensors in own for tensor in tensors if tensor.requires_grad]
        found = iter(torch.autograd.grad(loss, leaves, retain_graph=True, allow_unused=True) if leaves else ())
        self._cache = [[next(found) if tensor.requires_grad else None for tensor in tensors] for tensors in own]
        return loss

    def _score(self, whole: Part) -> Scored:
        with self.passes.dtypes.autocast(for_loss=True):
            return score(whole.output, whole.micro_batch.target, self.passes.loss_fn)


def _with_leaves(part: Part, learned: Sequence[bool]) -> Part:
    pairs = zip(tensors_in(part.output), learned, strict=True)
    tensors = [tensor.detach().requires_grad_(is_learned) for tensor, is_learned in pairs]
    return replace(part, output=with_tensors(part.output, tensors), learned=learned)


def _with_shared_outputs(parts: list[Part]) -> list[Part]:
    """An output that is not by sample, such as a temperature or a balancing loss, becomes its mean over the parts."""
    largest = max(parts, key=lambda part: part.rows)
    rows = sum(part.rows for part in parts)
    by_part = [tensors_in(part.output) for part in parts]
    for place, tensor in enumerate(tensors_in(largest.output)):
        if largest.learned[place] and not largest.has_rows(tensor):
            shares = [tensors[place] * (part.rows / rows) for part, tensors in zip(parts, by_part, strict=True)]
            mean = torch.stack(shares).sum(0)
            for tensors in by_part:
                tensors[place] = mean
    return [replace(part, output=with_tensors(part.output, own)) for part, own in zip(parts, by_part, strict=True)]
