"""cuda_graphs=step: forward, backward, clipping and the optimizer as one graph."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from optforge.backends.lockstep import Action
from optforge.backends.optimizers import parameters_of
from optforge.errors import RecipeError
from optforge.runtime.devices import scalar
from optforge.training.trainer import Trainer
from optforge.training.update import StepResult
from optforge.transforms.fusion import move_step_counts
from optforge.transforms.graphs import Graphs
from optforge.transforms.masks import assuming_plain, plain_names

_CHANGES_IN_A_ROW = 3


def check_capturable(optimizer: torch.optim.Optimizer, will_fuse: bool) -> None:
    is_sgd = type(optimizer) is torch.optim.SGD
    if is_sgd and (will_fuse or optimizer.defaults.get("fused")):
        return
    if "capturable" not in optimizer.defaults:
        fix = "Use fusion.optimizer=true" if is_sgd else "Use an optimizer with a `capturable` option, such as AdamW"
        raise RecipeError(
            f"cuda_graphs=step would freeze the learning rate and step count of {type(optimizer).__name__}. "
            f"{fix}, or cuda_graphs=none."
        )


class CapturedStep:
    def __init__(self, trainer: Trainer, fused: bool) -> None:
        self.trainer, self.optimizer, self.device = trainer, trainer.updater.optimizer, trainer.world.device
        if trainer.updater.loss_scale is not None and not fused:
            raise RecipeError("cuda_graphs=step with precision=fp16 needs Adam, AdamW or SGD. Use precision=bf16.")
        trainer.split.reads_on_host = False
        for settings in (self.optimizer.defaults, *self.optimizer.param_groups):
            if "capturable" in settings:
                settings["capturable"] = True
        move_step_counts(self.optimizer)
        self.graphs = Graphs(self._step, self.device)
        self._rates: list[Tensor] = []
        self._last_options: list[dict[str, Any]] = []
        self._changes = 0
        self._state = self.optimizer.state
        self._stepped = False
        self._modules = list(trainer.passes.model.modules())

    def __call__(self, inputs: Any, target: Any) -> StepResult:
        groups, updater = self.optimizer.param_groups, self.trainer.updater
        self._rates += [scalar(0, self.device) for _ in groups[len(self._rates) :]]
        for rate, group in zip(self._rates, groups, strict=True):
            rate.fill_(group["lr"])
        if updater.loss_scale is not None and not self._stepped:
            # The optimizer's first real step creates its state, which a step skipped on the device would leave unset.
            result = self.trainer.step(inputs, target)
            self._stepped = not result.skipped
            return result
        cut_as_is = self.trainer.split.split_fn is None
        plain = plain_names(self.trainer.passes.model, inputs) if cut_as_is else frozenset()
        with assuming_plain(plain):
            loss, norm, metrics = self.graphs((inputs, target), (self._frozen_settings(), plain))
        skipped = updater.overflowed(norm)
        updater.conclude(skipped)
        return StepResult(loss, norm, metrics, skipped)

    def _step(self, batch: tuple[Any, Any]) -> tuple[Tensor, Tensor | None, dict[str, Tensor]]:
        trainer, groups = self.trainer, self.optimizer.param_groups
        trainer.accumulate(trainer.start(Action.STEP, *batch))
        assert trainer.tally is not None
        used, tally = trainer.finish_tally(trainer.lockstep.say(Action.UPDATE, 0, trainer.tally.sums))
        host_rates = [group["lr"] for group in groups]
        try:
            for rate, group in zip(self._rates, groups, strict=True):
                group["lr"] = rate
            means, norm = trainer.updater.apply(used, tally, on_device=True)
            return means.loss, norm, means.metrics
        finally:
            for host_rate, group in zip(host_rates, groups, strict=True):
                group["lr"] = host_rate

    def _frozen_settings(self) -> Hashable:
        """What a graph holds as constants. A change gets a new graph; a change at every step is refused."""
        options = [
            {
                key: value
                for key, value in group.items()
                if key not in ("params", "lr") and not isinstance(value, Tensor)
            }
            for group in self.optimizer.param_groups
        ]
        pairs = zip(options, self._last_options, strict=False)
        changed = [key for new, old in pairs for key in new if new[key] != old.get(key)]
        self._last_options, self._changes = options, self._changes + 1 if changed else 0
        if self._changes >= _CHANGES_IN_A_ROW:
            raise RecipeError(
                f"The optimizer's {changed[0]} changes at every step, and a CUDA graph follows only the learning rate. "
                "Keep it fixed (cycle_momentum=False in OneCycleLR), or use cuda_graphs=none."
            )
        if self.optimizer.state is not self._state:  # load_state_dict has replaced the tensors that the graphs update
            self._state = self.optimizer.state
            self.graphs.forget()
        trained = tuple(weight.requires_grad for weight in parameters_of(self.optimizer))
        return repr(options), trained, tuple(module.training for module in self._modules)
