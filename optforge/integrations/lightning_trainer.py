"""A recipe as a Lightning strategy. DDPStrategy starts the ranks and shares out the data, and the run does the rest."""

import functools
import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack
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

# The same code has two names, whose classes do not mix.
_OLDER_NAME = "pytorch_lightning" in sys.modules and "lightning.pytorch" not in sys.modules
lightning = import_extra("pytorch_lightning" if _OLDER_NAME else "lightning.pytorch", "lightning", "lightning_strategy")


class _Precision(lightning.plugins.Precision):  # type: ignore[name-defined]
    def __init__(self, adapter: TrainerAdapter) -> None:
        self.adapter = adapter

    def backward(self, tensor: Tensor, *_: Any, **__: Any) -> None:
        self.adapter.backward(tensor)

    def optimizer_step(self, optimizer: Any, model: Any, closure: Any, **kwargs: Any) -> Any:
        return super().optimizer_step(self.adapter, model, closure, **kwargs)

    def clip_gradients(self, optimizer: Any, clip_val: float = 0.0, gradient_clip_algorithm: Any = "norm") -> None:
        """The update clips. A module may ask for that itself, in configure_gradient_clipping."""
        if clip_val:
            self.adapter.run.set_clip_norm(_agreed_clip(self.adapter.recipe, clip_val, gradient_clip_algorithm))


def _agreed_clip(recipe: Recipe, limit: float | None, algorithm: Any) -> float | None:
    if limit and algorithm not in (None, "norm"):
        raise RecipeError("A run clips the norm of the gradients. Use gradient_clip_algorithm='norm'.")
    if limit and recipe.clip_norm not in (None, limit):
        raise RecipeError(f"The trainer's gradient_clip_val={limit} is not clip_norm={recipe.clip_norm}. Drop one.")
    return limit or recipe.clip_norm


class _WeightsStay(TorchFunctionMode):
    """Inside it, `module.to(device)` moves everything but the parameters, which the run places one block at a time.

    That call is also what sets a LightningModule's `device`, and what moves the state of its metrics.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.to and isinstance(args[0], nn.Parameter):
            return args[0]
        return func(*args, **(kwargs or {}))


def _has_own_transfer(trainer: Any) -> bool:
    """Whether the user's code moves the batches, and so may change their values on the way."""
    default = lightning.core.hooks.DataHooks.transfer_batch_to_device
    for owner in (trainer.lightning_module, trainer.datamodule):
        if owner is not None and getattr(owner.transfer_batch_to_device, "__func__", None) is not default:
            return True
    return False


class RecipeStrategy(lightning.strategies.DDPStrategy):  # type: ignore[name-defined]
    precision_plugin: Any

    def __init__(self, recipe: Recipe) -> None:
        check_recipe_fits_trainer(recipe, "accumulate_grad_batches")
        super().__init__()
        self.recipe = recipe
        self.adapter: TrainerAdapter | None = None
        self.run: Run | None = None  # from the start of the training

    def setup(self, trainer: Any) -> None:
        self.accelerator.setup(trainer)
        module, recipe = self.lightning_module, self.recipe
        self._check_precision(trainer.precision)
        if self.world_size == 1:
            private.keep_samplers(trainer)
        if trainer.state.fn != "fit":
            if not self.adapter:
                self.model_to_device()
            return
        if not module.automatic_optimization:
            raise RecipeError("The strategy needs automatic optimization. For a loop of your own, use apply_recipe.")
        clip = _agreed_clip(recipe, trainer.gradient_clip_val, trainer.gradient_clip_algorithm)
        if self.world_size > 1 and private.syncs_batch_norm(self):
            raise RecipeError("Drop sync_batchnorm, and convert the module with SyncBatchNorm.convert_sync_batchnorm.")
        with _WeightsStay():
            module.to(self.root_device)
        self.setup_optimizers(trainer)
        self.adapter = TrainerAdapter(module, self.optimizers[0], replace(recipe, clip_norm=clip), self.root_device)
        self.run, self._given_plugin = self.adapter.run, self.precision_plugin
        self.precision_plugin = _Precision(self.adapter)

    def batch_to_device(self, batch: Any, *args: Any, **kwargs: Any) -> Any:
        """Hooks and callbacks expect the batch on the device, so Lightning moves it, and the run keeps the original."""
        originals = entries_read_on_host(batch)  # before the move, which changes a tokenizer's batch in place
        moved = super().batch_to_device(batch, *args, **kwargs)
        trainer = self.lightning_module.trainer
        if self.adapter and trainer.training and not _has_own_transfer(trainer):
            self.adapter.note_transfer(originals, moved)
        return moved

    def training_step(self, batch: Any, *args: Any, **kwargs: Any) -> Any:
        assert self.adapter is not None
        step = self.lightning_module.training_step
        output = self.adapter.call(functools.partial(step, self.adapter.begin(batch), *args, **kwargs))
        if output is None:  # the module skips this batch
            self.adapter.backward(torch.zeros((), device=self.root_device, requires_grad=True))
        return output

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._evaluated(functools.partial(self.lightning_module.validation_step, *args, **kwargs))

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._evaluated(functools.partial(self.lightning_module.test_step, *args, **kwargs))

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._evaluated(functools.partial(self.lightning_module.predict_step, *args, **kwargs))

    def lightning_module_state_dict(self) -> dict[str, Any]:
        if self.adapter and stays_applied(self.recipe):
            return self.adapter.run.state_dict(rank0_only=True)
        return super().lightning_module_state_dict()

    def optimizer_state(self, optimizer: Any) -> dict[str, Any]:
        if not self.adapter:
            return super().optimizer_state(optimizer)
        self.adapter.gather_state()
        return self.adapter.state_dict()

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        assert self.adapter is not None
        self.adapter.load_state_dict(checkpoint["optimizer_states"][0])

    def teardown(self) -> None:
        if self.adapter and stays_applied(self.recipe):
            return  # the shards stay where they are, for a test or a prediction
        if self.adapter:
            self.adapter.run.close()
            self.adapter, self.precision_plugin = None, self._given_plugin
        super().teardown()

    def _evaluated(self, step: Callable[[], Any]) -> Any:
        autocast = ExitStack() if self.adapter else autocast_of(self.recipe, self.root_device)
        with torch.inference_mode(False), torch.no_grad(), autocast:  # gathered weights must not be inference tensors
            return self.adapter.call(step) if self.adapter else step()

    def _check_precision(self, theirs: str) -> None:
        own = self.recipe.precision
        kind = "bf16" if own.in_bf16 else "16"
        if theirs not in ("32-true", own.in_half and f"{kind}-{'true' if own.stores_half else 'mixed'}"):
            raise RecipeError(f"The trainer's precision={theirs} is not the recipe's precision={own.name}. Drop it.")
