"""One update from finished gradients: unscale, clip, step, schedule."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from optforge.errors import RecipeError
from optforge.losses.counts import Evaluation, LossCounts
from optforge.optim.joint import JointOptimizer, class_name, members_of
from optforge.parallel.backend import Backend
from optforge.parallel.gradients import scale_gradients
from optforge.parallel.optimizers import needs_closure, parameters_of
from optforge.runtime import private
from optforge.runtime.devices import scalar
from optforge.tracing.weightless import lacks_values


@dataclass(frozen=True)
class StepResult:
    """Over the global batch, and the same on every rank. Tensors, so that nothing waits until they are read."""

    loss: Tensor
    grad_norm: Tensor  # before clipping
    metrics: dict[str, Tensor]
    skipped: bool


class LossScale:
    """GradScaler's rule and constants. GradScaler itself cannot see gradients that DeepSpeed holds."""

    _GROWTH_INTERVAL = 2000

    def __init__(self, device: torch.device) -> None:
        self.value = 2.0**16
        self.tensor = scalar(self.value, device)
        self.good_steps = 0

    def update(self, overflowed: bool) -> None:
        self.good_steps = 0 if overflowed else self.good_steps + 1
        if overflowed or self.good_steps == self._GROWTH_INTERVAL:
            self.set(max(self.value / 2, 2.0**-14) if overflowed else self.value * 2, 0)

    def set(self, value: float, good_steps: int) -> None:
        self.value, self.good_steps = value, good_steps
        self.tensor.fill_(value)


class Updater:
    """Owns the one update sequence, the loss scale, the scheduler and the count of steps.

    `apply` is the part on the device, which a graph can capture. `conclude` is the part on the host.
    """

    def __init__(self, backend: Backend, scheduler: Any, fused: bool) -> None:
        recipe = backend.recipe
        self.backend, self.optimizer, self.scheduler = backend, backend.optimizer, scheduler
        self.clip_norm, self.needs_closure = recipe.clip_norm, needs_closure(self.optimizer)
        self.loss_scale = LossScale(backend.device) if recipe.precision.scales_loss else None
        self.steps = self.skipped_steps = 0
        self.loss_counts: LossCounts | None = None  # of the update in progress
        self.is_stepping = False
        self.failed_in_step = False  # so that some weights may be updated, and others not
        # The gradients that other runs' backward passes have brought, by the update of theirs that weighted them.
        self.foreign_gradients: dict[tuple[Updater, LossCounts], dict[Tensor, Tensor]] = {}
        self._unstepped: dict[Tensor, Tensor | None] = {}  # with the gradients that they had before this update
        self._epochs: list[Any] = []  # of the schedulers, as this run left them
        # Some optimizers divide the gradients by `grad_scale` as they read them, which saves a pass over them. torch's
        # fused ones cannot mix that plain tensor with DTensors. An offloaded gradient is not on the factor's device.
        is_fused_by_torch = fused and not isinstance(self.optimizer, JointOptimizer) and not backend.has_dtensors
        takes_grad_scale = is_fused_by_torch or getattr(self.optimizer, "takes_grad_scale", False)
        self._folds_factor = takes_grad_scale and not recipe.sharding.offloads

    def scaled(self, loss: Tensor) -> Tensor:
        """Tensor ranks add up their gradients, and each has the whole loss."""
        if (ranks := self.backend.mesh.layout.tensor) > 1:
            loss = loss / ranks
        return loss if self.loss_scale is None else loss * self.loss_scale.tensor

    def begin(self, loss_counts: LossCounts) -> None:
        """Earlier gradients of weights that the run does not step are set aside, or they would be rescaled too."""
        if self._epochs and self._read_epochs() > self._epochs:
            raise RecipeError(
                f"The loop steps {class_name(self.scheduler)}, and so does the run, after every update. Drop "
                "scheduler.step() from the loop. To step it once an epoch, leave it out of apply_recipe."
            )
        self.loss_counts = loss_counts
        self._unstepped = {weight: weight.grad for weight in self.backend.unstepped_weights()}
        for weight, gradient in self._unstepped.items():
            if gradient is not None and self.backend.weight_group.size > 1 and not self.backend.has_dtensors:
                self._unstepped[weight] = gradient.clone()  # it lies in DDP's bucket
            weight.grad = None

    def discard(self) -> None:
        self.loss_counts = None
        self.foreign_gradients.clear()
        self.backend.discard_gradients()
        self._restore_unstepped(keeps_new=False)

    def steps_now(self, optimizer: torch.optim.Optimizer) -> bool:
        return self.is_stepping and any(optimizer is own for own in (self.optimizer, *members_of(self.optimizer)))

    @contextmanager
    def stepping(self) -> Iterator[None]:
        before, self.is_stepping = self.is_stepping, True
        try:
            yield
        except BaseException:
            self.failed_in_step = True
            raise
        finally:
            self.is_stepping = before

    def apply(self, used: bytes, on_device: bool = False) -> StepResult:
        """Makes the update, unless the gradients overflowed. An optimizer that takes a closure only gets them.

        Under fp16 this waits for the norm, once. With `on_device` it does not: the optimizer itself skips an overflow,
        and the caller asks `overflowed` afterwards.
        """
        loss_counts, self.loss_counts, results = self.loss_counts, None, []
        assert loss_counts is not None

        def step() -> None:
            self.backend.sum_over_tensor_ranks(list(self._unstepped))
            self._add_visitors(loss_counts)
            means, norm, factor = self._measure(loss_counts)
            skipped = not on_device and self.overflowed(norm)
            results.append(StepResult(means.loss, norm, means.metrics, skipped))
            if skipped:
                return
            extras = {}
            if self.loss_scale is not None and on_device:
                extras["found_inf"] = (~norm.isfinite()).float()
            if self._unstepped and loss_counts.correction is not None:
                scale_gradients((w.grad for w in self._unstepped if w.grad is not None), loss_counts.correction)
            self._restore_unstepped(keeps_new=True)
            if factor is not None and self._folds_factor and not private.has_step_hooks(self.optimizer):
                extras["grad_scale"] = 1 / factor
            elif factor is not None:
                scale_gradients((w.grad for w in parameters_of(self.optimizer) if w.grad is not None), factor)
            vars(self.optimizer).update(extras)  # how GradScaler talks to a fused optimizer
            try:
                if not self.needs_closure:
                    self.optimizer.step()
            finally:
                for name in extras:
                    delattr(self.optimizer, name)

        with self.stepping():
            self.backend.step(used, step)
        self._restore_unstepped(keeps_new=False)  # after an overflow
        if not self.needs_closure:
            self.backend.clear_gradients()
        if results:
            return results[0]
        means = loss_counts.finish()[0]  # the back end has found an overflow
        return StepResult(means.loss, scalar(float("inf"), self.backend.device), means.metrics, True)

    def _measure(self, loss_counts: LossCounts) -> tuple[Evaluation, Tensor, Tensor | None]:
        """The means, the true gradient norm, and the one factor that corrects, unscales and clips the gradients."""
        norm, totals = self.backend.norm_and_totals(parameters_of(self.optimizer), loss_counts.totals)
        means, factor = loss_counts.finish(totals)
        factor = loss_counts.correction = self._unscaling(factor)
        norm = norm if factor is None else norm * factor
        if self.clip_norm is not None:
            clip = (self.clip_norm / (norm + 1e-6)).clamp(max=1.0)
            factor = clip if factor is None else factor * clip
        return means, norm, factor

    def _unscaling(self, factor: Tensor | None) -> Tensor | None:
        return factor if self.loss_scale is None else (1.0 if factor is None else factor) / self.loss_scale.tensor

    def _correction_so_far(self, loss_counts: LossCounts) -> Tensor | float:
        factor = loss_counts.correction
        if factor is None:
            factor = self._unscaling(loss_counts.finish(loss_counts.world.sum(loss_counts.totals.clone()))[1])
        return 1.0 if factor is None else factor

    def _add_visitors(self, loss_counts: LossCounts) -> None:
        backend, ranks = self.backend, self.backend.weight_group
        for (other, theirs), sums in self.foreign_gradients.items():
            factor = other._correction_so_far(theirs) / self._correction_so_far(loss_counts) / ranks.size
            for weight in (each for each in backend.model.parameters() if each.grad is not None):
                own = (
                    sums[weight]
                    if weight in sums
                    else torch.zeros(weight.shape, dtype=weight.dtype, device=ranks.device)
                )
                weight.grad.add_(backend.state_like(weight, ranks.sum(own * factor)))  # type: ignore[union-attr]
        self.foreign_gradients.clear()

    def _restore_unstepped(self, keeps_new: bool) -> None:
        for weight, old in self._unstepped.items():
            new = weight.grad if keeps_new else None
            weight.grad = old if new is None else new if old is None else new.add_(old)
        self._unstepped = {}

    def conclude(self, result: StepResult) -> StepResult:
        """Counts the step, and moves the loss scale and the scheduler."""
        self.steps += 1
        if self.loss_scale is not None:
            self.loss_scale.update(result.skipped)
        if result.skipped:
            self.skipped_steps += 1
        elif self.scheduler is not None:
            self._step_scheduler()
        return result

    def _step_scheduler(self) -> None:
        self.scheduler.step()
        self._epochs = self._read_epochs()

    def _read_epochs(self) -> list[Any]:
        return [getattr(member, "last_epoch", 0) for member in members_of(self.scheduler)]

    def overflowed(self, norm: Tensor) -> bool:
        """Under fp16 this waits for the GPU. A traced step never overflows."""
        return self.loss_scale is not None and not lacks_values(norm) and not math.isfinite(norm.item())

    def state(self) -> dict[str, Any]:
        scale, scheduler = self.loss_scale, self.scheduler
        for member in (each for each in members_of(scheduler) if not hasattr(each, "state_dict")):
            raise RecipeError(f"{type(member).__name__} cannot be saved. Give it state_dict and load_state_dict.")
        return {
            "steps": self.steps,
            "skipped_steps": self.skipped_steps,
            "loss_scale": scale and (scale.value, scale.good_steps),
            "scheduler_class": self._scheduler_class(),
            "scheduler": None if scheduler is None else scheduler.state_dict(),
        }

    def check_fits(self, state: dict[str, Any], source: object) -> None:
        if state["scheduler_class"] != self._scheduler_class():
            raise RecipeError(
                f"The scheduler of {source} is {state['scheduler_class']}, and this run's is "
                f"{self._scheduler_class()}. Pass the same one to apply_recipe."
            )

    def set_state(self, state: dict[str, Any]) -> None:
        self.steps, self.skipped_steps = state["steps"], state["skipped_steps"]
        if self.loss_scale is not None and state["loss_scale"]:
            self.loss_scale.set(*state["loss_scale"])
        if self.scheduler is not None:
            self.scheduler.load_state_dict(state["scheduler"])
            self._epochs = []

    def _scheduler_class(self) -> str | None:
        return class_name(self.scheduler) or None
