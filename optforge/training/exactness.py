"""Decides what happens where a split of the batch would change the update: a gradient cache, or a refusal."""

import warnings
from collections.abc import Callable

from torch import nn

from optforge.errors import RecipeError
from optforge.losses.normalizer import LossNormalizer
from optforge.parallel.sync.batch_norm import batch_norms, uses_batch_statistics
from optforge.runtime.randomness import random_state, set_random_state
from optforge.runtime.world import tracing_alone
from optforge.training.passes import Passes

_FIX = "Use micro_batch=null on one rank, or allow_resplit=true to train on each part's own loss."


class InexactUpdateError(Exception):
    """The gradients are not those of one big batch, and are not applied. The step is redone with the gradient cache."""


class Exactness:
    def __init__(self, passes: Passes) -> None:
        self.passes = passes
        self.recipe = passes.backend.recipe
        self.always_caches = False  # once the loss is known to need it
        self.was_split = False  # whether the run has cut a batch of this update, by micro-batches or by ranks
        self._is_strict = not self.recipe.allow_resplit and not tracing_alone.get()
        self._norms = batch_norms(passes.model)

    def note_split(self, micro_batches: int, is_new_update: bool) -> None:
        ranks = self.passes.backend.data_group.size
        self.was_split = micro_batches * ranks > 1 or (self.was_split and not is_new_update)
        is_one_batch = micro_batches == 1 and (ranks == 1 or not self.recipe.pipeline.is_on)
        if is_one_batch or not self._is_strict:
            return
        for name, norm in self._norms.items():
            if uses_batch_statistics(norm):
                raise RecipeError(
                    f"{name or 'The model'} is a BatchNorm, which would take each micro-batch's own statistics, so the "
                    "update would not be the whole batch's. Use micro_batch=null and no pipeline, with "
                    "checkpointing=full to save memory, or allow_resplit=true to accept that."
                )

    def can_cache(self, normalizer: LossNormalizer) -> bool:
        """The run has to be able to call the loss on outputs of its own choosing."""
        has_own_order = self.recipe.pipeline.is_on or self.recipe.cuda_graphs.is_on
        return not (normalizer.is_in_model or has_own_order or tracing_alone.get())

    def check_update(self, normalizer: LossNormalizer, is_step: bool, is_in_doubt: bool) -> None:
        """Before the gradients are applied. `is_in_doubt` says that a rank has had to guess a term's count."""
        mismatch = normalizer.checks.mismatch
        if not self.was_split or not (mismatch or is_in_doubt):
            return
        if is_step and self.can_cache(normalizer):
            self.always_caches = mismatch is not None
            raise InexactUpdateError
        if mismatch and self._is_strict:
            in_step = "" if is_step else " As the loss_fn of run.step it would be exact."
            raise RecipeError(f"{mismatch} So micro-batches and ranks would change the update.{in_step} {_FIX}")

    def check_evaluation(self, normalizer: LossNormalizer) -> None:
        """An evaluation's batches cannot be read again, so only the later ones are made exact."""
        if normalizer.checks.mismatch and not self.always_caches and self._is_strict:
            self.always_caches = self.can_cache(normalizer)
            warnings.warn(f"{normalizer.checks.mismatch} This evaluation gives the mean of its parts.", stacklevel=2)

    def snapshot(self) -> Callable[[], None]:
        """Returns what takes back a try at an update: its random numbers, and its changes to buffers."""
        device = self.passes.backend.device
        random = random_state(device)
        restore_buffers = self.passes.buffers.snapshot()
        loss_fn = self.passes.loss_fn
        of_loss = [(buffer, buffer.clone()) for buffer in loss_fn.buffers()] if isinstance(loss_fn, nn.Module) else []

        def restore() -> None:
            set_random_state(random, device)
            restore_buffers()
            for buffer, value in of_loss:
                buffer.data.copy_(value)

        return restore
