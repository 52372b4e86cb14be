"""Makes one update from finished gradients: reduce, correct, unscale, clip, step, and then schedule.

The gradients need three factors: the correction to the global count of valid tokens (see losses/counts.py), one over
the fp16 loss scale, and the clipping. They are multiplied into one number first, so the gradients are scaled once, or
not at all if the optimizer can apply that number as it reads them.
"""

import functools
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from optforge.errors import RecipeError
from optforge.losses.counts import LossCounts
from optforge.optim.joint import JointOptimizer, class_name, members_of
from optforge.parallel.backend import Backend
from optforge.parallel.gradients import scale_gradients, sum_over_tensor_ranks
from optforge.parallel.optimizers import needs_closure, parameters_of
from optforge.runtime import private
from optforge.runtime.devices import scalar
from optforge.tracing.weightless import lacks_values
from optforge.training.loss_scale import LossScale


@dataclass(frozen=True)
class StepResult:
    """The figures of one update. They are over the global batch, and the same on every rank.

    All but `skipped` are detached tensors, so nothing waits for the device until they are read.

    Attributes:
        loss: The loss of the global batch, before the update.
        grad_norm: The norm of the gradients of the optimizer's parameters, before clipping.
        metrics: The means that the loss function returned beside the loss, by name.
        skipped: Whether the gradients overflowed in fp16, so that the weights were left as they were.
    """

    loss: Tensor
    grad_norm: Tensor
    metrics: dict[str, Tensor]
    skipped: bool


class ForeignUpdate(NamedTuple):
    """An update of another run, whose backward pass has reached this run's weights (see other_runs.py)."""

    updater: "Updater"
    loss_counts: LossCounts


class Updater:
    """Owns the update, the loss scale, the scheduler and the count of steps.

    An update is `begin`, the backward passes, `apply` and `conclude`. `apply` is the part on the device, which a CUDA
    graph can capture, and `conclude` is the part on the host.

    Attributes:
        steps: The updates so far, skipped ones included.
        loss_counts: The totals of the update in progress, and None between updates.
        is_stepping: Whether the run itself is calling the optimizer.
        failed_in_step: Whether an error has interrupted the optimizer, so that only some weights may be updated.
        foreign_gradients: For each update of another run, the gradients that it has brought, by weight.
    """

    def __init__(self, backend: Backend, scheduler: Any, is_fused: bool) -> None:
        recipe = backend.target.recipe
        self.backend = backend
        self.optimizer = backend.optimizer
        self.scheduler = scheduler
        self.device = backend.target.device
        self.clip_norm = recipe.clip_norm
        self.needs_closure = needs_closure(self.optimizer)
        self.loss_scale = LossScale(self.device) if recipe.precision.scales_loss else None
        self.steps = 0
        self.skipped_steps = 0
        self.loss_counts: LossCounts | None = None
        self.is_stepping = False
        self.failed_in_step = False
        self.foreign_gradients: dict[ForeignUpdate, dict[Tensor, Tensor]] = {}
        # The trainable weights that the optimizer lacks, each with the gradient that it had before this update.
        self._unstepped: dict[Tensor, Tensor | None] = {}
        self._scheduler_epochs: list[Any] = []  # As this run left them.
        self._result: StepResult | None = None

        # Some optimizers divide the gradients by `grad_scale` as they read them, which saves a pass over them. torch's
        # fused ones cannot mix that plain tensor with DTensors, and an offloaded gradient is on another device than it.
        is_fused_by_torch = is_fused and not isinstance(self.optimizer, JointOptimizer) and not backend.has_dtensors
        takes_grad_scale = is_fused_by_torch or getattr(self.optimizer, "takes_grad_scale", False)
        self._optimizer_applies_factor = takes_grad_scale and not recipe.sharding.offloads

    def begin(self, loss_counts: LossCounts) -> None:
        """Starts an update, before its first forward pass."""
        if self._scheduler_epochs and self._read_scheduler_epochs() > self._scheduler_epochs:
            raise RecipeError(
                f"The loop steps {class_name(self.scheduler)}, and so does the run, after every update. Drop "
                "scheduler.step() from the loop. To step it once an epoch, leave it out of apply_recipe."
            )
        self.loss_counts = loss_counts
        self._set_aside_unstepped_gradients()

    def scaled(self, loss: Tensor) -> Tensor:
        """Returns the loss as the backward pass needs it, with the fp16 loss scale."""
        tensor_ranks = self.backend.mesh.layout.tensor
        if tensor_ranks > 1:  # Each of them has the full loss, and they add up their gradients.
            loss = loss / tensor_ranks
        return loss if self.loss_scale is None else loss * self.loss_scale.tensor

    def apply(self, used_weights: bytes, on_device: bool = False) -> StepResult:
        """Makes the update, unless the gradients overflowed. For an optimizer with a closure, it only finishes them.

        Args:
            used_weights: For each parameter, whether any rank has given it a gradient.
            on_device: Under fp16, the host waits for the norm to see an overflow. With this it does not: the optimizer
                itself skips the update, and the caller asks `overflowed` afterwards.
        """
        loss_counts = self.loss_counts
        assert loss_counts is not None
        self.loss_counts = None
        with self.stepping():
            # The back end makes the call, since under DeepSpeed the gradients are in reach only inside its own step.
            self.backend.step(used_weights, functools.partial(self._reduce_clip_and_step, loss_counts, on_device))
        self._restore_unstepped_gradients(keeps_new=False)  # After an overflow they are still set aside.
        if not self.needs_closure:
            self.backend.clear_gradients()

        result = self._result
        self._result = None
        if result is None:  # The back end has found an overflow by itself.
            means = loss_counts.finish().means
            return StepResult(means.loss, scalar(math.inf, self.device), means.metrics, skipped=True)
        return result

    def _reduce_clip_and_step(self, loss_counts: LossCounts, on_device: bool) -> None:
        tensor_group = self.backend.mesh.tensor_group
        if tensor_group.size > 1:
            sum_over_tensor_ranks([*parameters_of(self.optimizer), *self._unstepped], tensor_group)
        self._add_foreign_gradients(loss_counts)

        # One all-reduce gives the gradient norm, the global count of valid tokens, and the loss to report.
        weights = parameters_of(self.optimizer)
        raw_norm, global_totals = self.backend.norm_and_totals(weights, loss_counts.totals)
        means, correction = loss_counts.finish(global_totals)
        correction = self._with_loss_scale_undone(correction)
        loss_counts.applied_correction = correction
        grad_norm = raw_norm if correction is None else raw_norm * correction

        factor = correction
        if self.clip_norm is not None:
            clipping = (self.clip_norm / (grad_norm + 1e-6)).clamp(max=1.0)
            factor = clipping if factor is None else factor * clipping

        skipped = not on_device and self.overflowed(grad_norm)
        self._result = StepResult(means.loss, grad_norm, means.metrics, skipped)
        if skipped:
            return

        if self._unstepped and correction is not None:  # They are corrected, but only the stepped ones are clipped.
            scale_gradients(_gradients_of(self._unstepped), correction)
        self._restore_unstepped_gradients(keeps_new=True)

        # A fused optimizer looks for these two attributes on itself. That is how GradScaler talks to it.
        attributes = {}
        if self.loss_scale is not None and on_device:
            attributes["found_inf"] = (~grad_norm.isfinite()).float()
        # A user's step hook has to see the finished gradients, so with one the optimizer cannot apply the factor.
        if factor is not None and self._optimizer_applies_factor and not private.has_step_hooks(self.optimizer):
            attributes["grad_scale"] = 1 / factor
        elif factor is not None:
            scale_gradients(_gradients_of(weights), factor)

        if not self.needs_closure:
            with _temporary_attributes(self.optimizer, attributes):
                self.optimizer.step()

    def conclude(self, result: StepResult) -> StepResult:
        """Counts the step, and moves the loss scale and the scheduler. Returns `result`."""
        self.steps += 1
        if self.loss_scale is not None:
            self.loss_scale.update(result.skipped)
        if result.skipped:
            self.skipped_steps += 1
        elif self.scheduler is not None:
            self.scheduler.step()
            self._scheduler_epochs = self._read_scheduler_epochs()
        return result

    def discard(self) -> None:
        """Drops a half-finished update, so that nothing of it reaches the next one."""
        self.loss_counts = None
        self._result = None
        self.foreign_gradients.clear()
        self.backend.discard_gradients()
        self._restore_unstepped_gradients(keeps_new=False)

    def overflowed(self, grad_norm: Tensor) -> bool:
        """Returns whether the fp16 gradients overflowed, which waits for the GPU. A traced step never overflows."""
        if self.loss_scale is None or lacks_values(grad_norm):
            return False
        return not math.isfinite(grad_norm.item())

    @contextmanager
    def stepping(self) -> Iterator[None]:
        """The context in which the run itself calls the optimizer."""
        was_stepping = self.is_stepping
        self.is_stepping = True
        try:
            yield
        except BaseException:
            self.failed_in_step = True
            raise
        finally:
            self.is_stepping = was_stepping

    def owns(self, optimizer: torch.optim.Optimizer) -> bool:
        """Returns whether `optimizer` is the run's, or one of its list."""
        return optimizer is self.optimizer or any(optimizer is member for member in members_of(self.optimizer))

    def state(self) -> dict[str, Any]:
        """Returns what a checkpoint stores of the update: the counts of steps, the loss scale and the scheduler."""
        for member in members_of(self.scheduler):
            if not hasattr(member, "state_dict"):
                raise RecipeError(f"{type(member).__name__} cannot be saved. Give it state_dict and load_state_dict.")
        scale = self.loss_scale
        return {
            "steps": self.steps,
            "skipped_steps": self.skipped_steps,
            "loss_scale": None if scale is None else (scale.value, scale.good_steps),
            "scheduler_class": self._scheduler_class(),
            "scheduler": None if self.scheduler is None else self.scheduler.state_dict(),
        }

    def check_fits(self, state: dict[str, Any], source: object) -> None:
        """Refuses the `state` of the checkpoint `source` if it has another kind of scheduler."""
        if state["scheduler_class"] != self._scheduler_class():
            raise RecipeError(
                f"The scheduler of {source} is {state['scheduler_class']}, and this run's is "
                f"{self._scheduler_class()}. Pass the same one to apply_recipe."
            )

    def set_state(self, state: dict[str, Any]) -> None:
        """Continues from what `state` returned."""
        self.steps = state["steps"]
        self.skipped_steps = state["skipped_steps"]
        if self.loss_scale is not None and state["loss_scale"]:
            self.loss_scale.set(*state["loss_scale"])
        if self.scheduler is not None:
            self.scheduler.load_state_dict(state["scheduler"])
            self._scheduler_epochs = []

    def _with_loss_scale_undone(self, correction: Tensor | None) -> Tensor | None:
        if self.loss_scale is None:
            return correction
        return (1.0 if correction is None else correction) / self.loss_scale.tensor

    def _correction_so_far(self, loss_counts: LossCounts) -> Tensor | float:
        """The factor that the gradients of this update need. It takes an all-reduce if the update is not made yet."""
        correction = loss_counts.applied_correction
        if correction is None:
            global_totals = loss_counts.world.sum(loss_counts.totals.clone())
            correction = self._with_loss_scale_undone(loss_counts.finish(global_totals).correction)
        return 1.0 if correction is None else correction

    def _add_foreign_gradients(self, loss_counts: LossCounts) -> None:
        """Adds them scaled, so that after this update's correction they have that of the run they came from."""
        ranks = self.backend.mesh.weight_group
        for foreign, gradients in self.foreign_gradients.items():
            their_correction = foreign.updater._correction_so_far(foreign.loss_counts)
            factor = their_correction / self._correction_so_far(loss_counts) / ranks.size
            for weight in self.backend.model.parameters():
                if weight.grad is None:
                    continue
                local = gradients.get(weight)
                if local is None:  # Another rank may have one, so this rank still takes part in the all-reduce.
                    local = torch.zeros(weight.shape, dtype=weight.dtype, device=ranks.device)
                weight.grad.add_(self.backend.state_like(weight, ranks.sum(local * factor)))
        self.foreign_gradients.clear()

    def _set_aside_unstepped_gradients(self) -> None:
        """Weights that another optimizer steps may have earlier gradients, which must not be corrected again."""
        lie_in_ddp_buckets = self.backend.mesh.weight_group.size > 1 and not self.backend.has_dtensors
        self._unstepped = {}
        if not self.backend.leaves_gradients:
            return
        stepped = set(parameters_of(self.optimizer))
        for weight in self.backend.model.parameters():
            if not weight.requires_grad or weight in stepped:
                continue
            earlier = weight.grad
            if earlier is not None and lie_in_ddp_buckets:  # The next backward pass overwrites those.
                earlier = earlier.clone()
            self._unstepped[weight] = earlier
            weight.grad = None

    def _restore_unstepped_gradients(self, keeps_new: bool) -> None:
        for weight, earlier in self._unstepped.items():
            if not keeps_new or weight.grad is None:
                weight.grad = earlier
            elif earlier is not None:
                weight.grad.add_(earlier)
        self._unstepped = {}

    def _read_scheduler_epochs(self) -> list[Any]:
        return [getattr(member, "last_epoch", 0) for member in members_of(self.scheduler)]

    def _scheduler_class(self) -> str | None:
        return class_name(self.scheduler) or None


def _gradients_of(weights: Iterable[Tensor]) -> list[Tensor]:
    return [weight.grad for weight in weights if weight.grad is not None]


@contextmanager
def _temporary_attributes(owner: object, attributes: dict[str, Tensor]) -> Iterator[None]:
    vars(owner).update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            delattr(owner, name)
