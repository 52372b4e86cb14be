"""A recipe as a Lightning strategy.

Its base, DDPStrategy, starts the ranks and divides the data among them, but never wraps the module. Lightning's hooks
go to a `TrainerAdapter`:

    strategy.setup                   applies the recipe
    strategy.training_step           adapter.begin, and then the module's own training_step
    precision_plugin.backward        adapter.backward
    precision_plugin.optimizer_step  the run's update, which also clips
"""

import functools
import sys
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from optforge.errors import RecipeError, import_extra
from optforge.integrations.trainer_adapter import (
    TrainerAdapter,
    autocast_of,
    check_recipe_fits_trainer,
    entries_read_on_host,
    stays_applied,
)
from optforge.recipe.recipe import Recipe
from optforge.runtime import private
from optforge.training.run import Run

# Lightning is published as two packages whose classes do not mix, so this takes the one that the user has imported.
_USES_STANDALONE_PACKAGE = "pytorch_lightning" in sys.modules and "lightning.pytorch" not in sys.modules
_PACKAGE = "pytorch_lightning" if _USES_STANDALONE_PACKAGE else "lightning.pytorch"
lightning = import_extra(_PACKAGE, "lightning", "lightning_strategy")


class RecipeStrategy(lightning.strategies.DDPStrategy):  # type: ignore[name-defined]
    """The strategy that `lightning_strategy` returns.

    Attributes:
        recipe: The recipe as it was given.
        run: The run of the latest `fit`, or None before the first.
        adapter: The adapter of that run while it is open. A run that shards or quantizes stays open after `fit`.
    """

    precision_plugin: Any

    def __init__(self, recipe: Recipe) -> None:
        check_recipe_fits_trainer(recipe, "accumulate_grad_batches")
        super().__init__()
        self.recipe = recipe
        self.run: Run | None = None
        self.adapter: TrainerAdapter | None = None

    def setup(self, trainer: Any) -> None:
        """Applies the recipe for `fit`. For any other stage, it only makes sure that the module is on the device."""
        self.accelerator.setup(trainer)
        self._check_precision(trainer.precision)
        if self.world_size == 1:
            private.keep_samplers(trainer)
        if trainer.state.fn != "fit":
            if not self.adapter:
                self.model_to_device()
            return

        module = self.lightning_module
        if not module.automatic_optimization:
            raise RecipeError("The strategy needs automatic optimization. For a loop of your own, use apply_recipe.")
        clip_norm = _agreed_clip_norm(self.recipe, trainer.gradient_clip_val, trainer.gradient_clip_algorithm)
        if self.world_size > 1 and private.syncs_batch_norm(self):
            raise RecipeError("Drop sync_batchnorm, and convert the module with SyncBatchNorm.convert_sync_batchnorm.")

        with _ParametersStay():
            module.to(self.root_device)
        self.setup_optimizers(trainer)
        recipe = replace(self.recipe, clip_norm=clip_norm)
        self.adapter = TrainerAdapter(module, self.optimizers[0], recipe, self.root_device)
        self.run = self.adapter.run
        self._original_plugin = self.precision_plugin
        self.precision_plugin = _RunPrecision(self.adapter)

    def batch_to_device(self, batch: Any, *args: Any, **kwargs: Any) -> Any:
        """Moves the batch, as hooks and callbacks expect, and keeps the host's tensors for the run to read."""
        originals = entries_read_on_host(batch)  # The move changes a tokenizer's batch in place, so this comes first.
        moved = super().batch_to_device(batch, *args, **kwargs)
        trainer = self.lightning_module.trainer
        if self.adapter and trainer.training and not _has_own_transfer(trainer):
            self.adapter.note_transfer(originals, moved)
        return moved

    def training_step(self, batch: Any, *args: Any, **kwargs: Any) -> Any:
        assert self.adapter is not None
        batch = self.adapter.begin(batch)
        output = self.adapter.call(functools.partial(self.lightning_module.training_step, batch, *args, **kwargs))
        if output is None:
            # The module skips this batch, so Lightning will not call `backward`. The run still has to end it.
            self.adapter.backward(torch.zeros((), device=self.root_device, requires_grad=True))
        return output

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._evaluate(functools.partial(self.lightning_module.validation_step, *args, **kwargs))

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._evaluate(functools.partial(self.lightning_module.test_step, *args, **kwargs))

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._evaluate(functools.partial(self.lightning_module.predict_step, *args, **kwargs))

    def lightning_module_state_dict(self) -> dict[str, Any]:
        """Returns the full weights, on the first rank, for a checkpoint."""
        if self.adapter and stays_applied(self.recipe):
            return self.adapter.run.state_dict(rank0_only=True)
        return super().lightning_module_state_dict()

    def optimizer_state(self, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
        """Returns the full optimizer state for a checkpoint. Lightning calls it on every rank."""
        if not self.adapter:
            return super().optimizer_state(optimizer)
        self.adapter.gather_state()
        return self.adapter.state_dict()

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        assert self.adapter is not None
        self.adapter.load_state_dict(checkpoint["optimizer_states"][0])

    def teardown(self) -> None:
        """Gives the module back as an ordinary one, unless its weights are sharded or quantized."""
        if self.adapter and stays_applied(self.recipe):
            return  # The weights stay where they are, for a later test or prediction.
        if self.adapter:
            self.adapter.run.close()
            self.adapter = None
            self.precision_plugin = self._original_plugin
        super().teardown()

    def _evaluate(self, step: Callable[[], Any]) -> Any:
        autocast = nullcontext() if self.adapter else autocast_of(self.recipe, self.root_device)
        # Lightning evaluates in inference mode, but weights that are gathered here must not be inference tensors.
        with torch.inference_mode(False), torch.no_grad(), autocast:
            return self.adapter.call(step) if self.adapter else step()

    def _check_precision(self, trainer_precision: str) -> None:
        """Allows Lightning's default precision, and its name for that of the recipe."""
        precision = self.recipe.precision
        allowed = ["32-true"]
        if precision.in_half:
            dtype = "bf16" if precision.in_bf16 else "16"
            allowed.append(f"{dtype}-true" if precision.stores_half else f"{dtype}-mixed")
        if trainer_precision not in allowed:
            raise RecipeError(
                f"The trainer's precision={trainer_precision} is not the recipe's precision={precision.name}. Drop it."
            )


class _RunPrecision(lightning.plugins.Precision):  # type: ignore[name-defined]
    """Lightning leaves the backward pass, clipping and the optimizer's step to this plugin, and so to the run."""

    def __init__(self, adapter: TrainerAdapter) -> None:
        self.adapter = adapter

    def backward(self, tensor: Tensor, *_: object, **__: object) -> None:
        self.adapter.backward(tensor)

    def optimizer_step(
        self, optimizer: torch.optim.Optimizer, model: nn.Module, closure: Callable[[], Any], **kwargs: Any
    ) -> Any:
        return super().optimizer_step(self.adapter, model, closure, **kwargs)

    def clip_gradients(
        self, optimizer: torch.optim.Optimizer, clip_val: float = 0.0, gradient_clip_algorithm: str = "norm"
    ) -> None:
        """Passes the limit on to the update, which clips. A module may set its own in configure_gradient_clipping."""
        if clip_val:
            self.adapter.run.set_clip_norm(_agreed_clip_norm(self.adapter.recipe, clip_val, gradient_clip_algorithm))


class _ParametersStay(TorchFunctionMode):
    """Inside it, `module.to(device)` moves everything but the parameters, which the run places one block at a time.

    That call is still needed, because it sets a LightningModule's `device` and moves the state of its metrics.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.to and isinstance(args[0], nn.Parameter):
            return args[0]
        return func(*args, **(kwargs or {}))


def _agreed_clip_norm(recipe: Recipe, trainer_limit: float | None, algorithm: str | None) -> float | None:
    """Returns the limit that the trainer or the recipe sets, and refuses two different ones."""
    if not trainer_limit:
        return recipe.clip_norm
    if algorithm not in (None, "norm"):
        raise RecipeError("A run clips the norm of the gradients. Use gradient_clip_algorithm='norm'.")
    if recipe.clip_norm not in (None, trainer_limit):
        raise RecipeError(
            f"The trainer's gradient_clip_val={trainer_limit} is not clip_norm={recipe.clip_norm}. Drop one."
        )
    return trainer_limit


def _has_own_transfer(trainer: Any) -> bool:
    """Returns whether the user's code moves the batches, and so may change their values on the way."""
    default = lightning.core.hooks.DataHooks.transfer_batch_to_device
    for owner in (trainer.lightning_module, trainer.datamodule):
        if owner is not None and getattr(owner.transfer_batch_to_device, "__func__", None) is not default:
            return True
    return False
