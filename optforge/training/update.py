"""One update from finished gradients: unscale, clip, step, schedule."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from optforge.errors import RecipeError
from optforge.parallel.backend import Backend
from optforge.parallel.gradients import scale_gradients
from optforge.parallel.optimizers import needs_closure, parameters_of
from optforge.runtime import private
from optforge.runtime.devices import scalar
from optforge.tracing.weightless import lacks_values
from optforge.training.loss_counts import Evaluation, LossCounts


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
        # A fused optimizer divides the gradients as it reads them, which saves a pass over them.
        self._folds_factor = fused and not backend.has_dtensors and not recipe.sharding.offloads

    def scaled(self, loss: Tensor) -> Tensor:
        """Tensor ranks add up their gradients, and each has the whole loss."""
        if (ranks := self.backend.mesh.layout.tensor) > 1:
            loss = loss / ranks
        return loss if self.loss_scale is None else loss * self.loss_scale.tensor

    def _measure(self, loss_counts: LossCounts) -> tuple[Evaluation, Tensor, Tensor | None]:
        """The means, the true gradient norm, and the one factor that corrects, unscales and clips the gradients."""
        norm, totals = self.backend.norm_and_totals(parameters_of(self.optimizer), loss_counts.totals)
        means, factor = loss_counts.finish(totals)
        if self.loss_scale is not None:
            factor = (1.0 if factor is None else factor) / self.loss_scale.tensor
        norm = norm if factor is None else norm * factor
        if self.clip_norm is not None:
            clip = (self.clip_norm / (norm + 1e-6)).clamp(max=1.0)
            factor = clip if factor is None else factor * clip
        return means, norm, factor

    def apply(self, used: bytes, loss_counts: LossCounts, on_device: bool = False) -> StepResult:
        """With `on_device` the optimizer itself skips an overflow. One that takes a closure gets its gradients."""
        results = []

        def step() -> None:
            self.backend.sum_over_tensor_ranks()
            means, norm, factor = self._measure(loss_counts)
            results.append(StepResult(means.loss, norm, means.metrics, False))
            extras = {}
            if self.loss_scale is not None and on_device:
                extras["found_inf"] = (~norm.isfinite()).float()
            elif self._overflowed(norm):
                return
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

        self.backend.step(used, step)
        if not self.needs_closure:
            self.backend.clear_gradients()
        if results:
            return results[0]
        means = loss_counts.finish()[0]  # the back end has found an overflow
        return StepResult(means.loss, scalar(float("inf"), self.backend.device), means.metrics, True)

    def conclude(self, result: StepResult) -> StepResult:
        skipped = result.skipped or self._overflowed(result.grad_norm)
        self.steps += 1
        if self.loss_scale is not None:
            self.loss_scale.update(skipped)
        if skipped:
            self.skipped_steps += 1
        elif self.scheduler is not None:
            self.scheduler.step()
        return replace(result, skipped=skipped)

    def _overflowed(self, norm: Tensor) -> bool:
        """A traced step never does."""
        return self.loss_scale is not None and not lacks_values(norm) and not norm.isfinite().item()

    def state(self) -> dict[str, Any]:
        scale, scheduler = self.loss_scale, self.scheduler
        if scheduler is not None and not hasattr(scheduler, "state_dict"):
            raise RecipeError(f"{type(scheduler).__name__} cannot be saved. Give it state_dict and load_state_dict.")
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

    def _scheduler_class(self) -> str | None:
        return None if self.scheduler is None else type(self.scheduler).__name__
