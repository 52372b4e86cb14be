"""Decides what happens where splitting a batch would change the update: a gradient cache, or a refusal.

A split changes the update if the samples depend on each other, through BatchNorm or through the loss. BatchNorm is
refused before the passes. A loss is found out by the checks in losses/infer/, and then:

| the update is made by | what follows |
|---|---|
| `run.step`, with a `loss_fn` | It is redone with the gradient cache, which every later one uses too. |
| a pipeline, a CUDA graph, the user's own loop, or a loss inside the model | It is refused, unless `allow_resplit`. |
"""

import warnings
from collections.abc import Callable

from torch import nn

from optforge.errors import RecipeError
from optforge.losses.builtin import image_text_loss
from optforge.losses.interface import LossReport
from optforge.losses.method_loss import MethodLoss
from optforge.parallel.sync.batch_norm import batch_norms, uses_batch_statistics
from optforge.runtime.randomness import random_state, set_random_state
from optforge.runtime.world import tracing_alone
from optforge.training.passes import Passes

_FIX = "Use micro_batch=null on one rank, or allow_resplit=true to train on each part's own loss."


class InexactUpdateError(Exception):
    """The gradients are not those of one big batch, and are not applied. The step is redone with the gradient cache."""


class Exactness:
    """Knows whether the current update is split, and what to do if that changes it.

    Attributes:
        always_caches: Whether the loss is known to need the gradient cache.
        was_split: Whether the run has split a batch of this update, into micro-batches or over ranks.
    """

    def __init__(self, passes: Passes) -> None:
        self.passes = passes
        self.recipe = passes.recipe
        self.always_caches = isinstance(passes.loss_fn, MethodLoss) and passes.loss_fn.couples_samples
        self.was_split = False
        self._is_strict = not self.recipe.allow_resplit and not tracing_alone.get()
        self._batch_norms = batch_norms(passes.model)

    def note_split(self, micro_batches: int, is_new_update: bool) -> None:
        """Notes into how many micro-batches each rank has split a batch, and refuses what that is known to change."""
        ranks = self.passes.backend.mesh.data_group.size
        if is_new_update:
            self.was_split = False
        self.was_split |= micro_batches * ranks > 1
        if self.was_split and self._is_strict and self.passes.loss_fn is image_text_loss:
            # Its stated count is trusted, so no check would find that this loss couples its samples.
            raise RecipeError(f"The model's contrastive loss would take its negatives from a part of the batch. {_FIX}")

        # The ranks share their BatchNorm statistics, except under a pipeline.
        norms_see_whole_batch = micro_batches == 1 and (ranks == 1 or not self.recipe.pipeline.is_on)
        if norms_see_whole_batch or not self._is_strict:
            return
        for name, norm in self._batch_norms.items():
            if uses_batch_statistics(norm):
                raise RecipeError(
                    f"{name or 'The model'} is a BatchNorm, which would take each micro-batch's own statistics, so the "
                    "update would not be the whole batch's. Use micro_batch=null and no pipeline, with "
                    "checkpointing=full to save memory, or allow_resplit=true to accept that."
                )

    def check_update(self, report: LossReport, is_step: bool, is_in_doubt: bool) -> None:
        """Raises, before the gradients are applied, if they may not be those of one big batch.

        Args:
            report: What the checks have found.
            is_step: Whether `run.step` makes this update, and not a loop of the user's own.
            is_in_doubt: Whether any rank has had to guess a term's count. Only this update is then redone.
        """
        if not self.was_split or not (report.mismatch or is_in_doubt):
            return
        if is_step and self._can_cache(report):
            self.always_caches = report.mismatch is not None
            raise InexactUpdateError
        if report.mismatch and self._is_strict:
            hint = "" if is_step else " As the loss_fn of run.step it would be exact."
            raise RecipeError(f"{report.mismatch} So micro-batches and ranks would change the update.{hint} {_FIX}")

    def check_evaluation(self, report: LossReport) -> None:
        """Warns of an inexact evaluation. Its batches cannot be read again, so only the later ones are made exact."""
        if report.mismatch and not self.always_caches and self._is_strict:
            self.always_caches = self._can_cache(report)
            warnings.warn(f"{report.mismatch} This evaluation gives the mean of its parts.", stacklevel=2)

    def snapshot(self) -> Callable[[], None]:
        """Returns a function that takes back a try at an update: its random numbers, and its changes to buffers."""
        device = self.passes.device
        loss_fn = self.passes.loss_fn
        random = random_state(device)
        restore_model_buffers = self.passes.buffers.snapshot()
        loss_buffers = list(loss_fn.buffers()) if isinstance(loss_fn, nn.Module) else []
        loss_values = [buffer.clone() for buffer in loss_buffers]

        def restore() -> None:
            set_random_state(random, device)
            restore_model_buffers()
            for buffer, value in zip(loss_buffers, loss_values, strict=True):
                buffer.data.copy_(value)

        return restore

    def _can_cache(self, report: LossReport) -> bool:
        """The cache runs the model twice, and calls the loss on outputs of its own choosing."""
        has_fixed_order = self.recipe.pipeline.is_on or self.recipe.cuda_graphs.is_on
        return not (report.is_in_model or has_fixed_order or tracing_alone.get())
