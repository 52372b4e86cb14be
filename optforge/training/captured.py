"""cuda_graphs=step: forward, backward, clipping and the optimizer as one graph."""

from collections.abc import Hashable
from contextlib import ExitStack
from typing import Any

from torch import Tensor

from optforge.errors import RecipeError
from optforge.parallel.optimizers import parameters_of
from optforge.runtime.devices import scalar
from optforge.techniques.attention.masks import assuming_plain, plain_names
from optforge.techniques.fusions.switches import move_step_counts
from optforge.techniques.graphs import Graphs
from optforge.training.trainer import Trainer
from optforge.training.update import StepResult

_CHANGES_IN_A_ROW = 3


class CapturedStep:
    def __init__(self, trainer: Trainer, fused: bool) -> None:
        self.trainer, self.optimizer, self.device = trainer, trainer.updater.optimizer, trainer.device
        if trainer.updater.loss_scale is not None and not fused:
            raise RecipeError("cuda_graphs=step with precision=fp16 needs Adam, AdamW or SGD. Use precision=bf16.")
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
        unpadding = self.trainer.passes.unpadding
        packed = unpadding.packing_of(inputs) if cut_as_is else None
        with assuming_plain(plain), unpadding.assuming(packed):
            loss, norm, metrics = self.graphs((inputs, target), (self._frozen_settings(), plain, packed))
        return updater.conclude(StepResult(loss, norm, metrics, skipped=updater.overflowed(norm)))

    def _step(self, batch: tuple[Any, Any]) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        with ExitStack() as restore:
            for rate, group in zip(self._rates, self.optimizer.param_groups, strict=True):
                restore.callback(group.update, lr=group["lr"])
                group["lr"] = rate
            result = self.trainer.step_on_device(*batch, captured=True)
        return result.loss, result.grad_norm, result.metrics

    def _frozen_settings(self) -> Hashable:
        """What a graph holds as constants. A change gets a new graph; a change at every step is refused."""
        groups, moving = self.optimizer.param_groups, ("params", "lr")
        options = [{k: v for k, v in each.items() if k not in moving and not isinstance(v, Tensor)} for each in groups]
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
