"""A recipe for the transformers Trainer, through the public methods of that and of its Accelerator."""

import warnings
from contextlib import AbstractContextManager
from dataclasses import fields, replace
from typing import Any

import accelerate
import torch
import transformers
from torch import Tensor, nn

from optforge.api import apply_recipe
from optforge.errors import RecipeError
from optforge.integrations.hosted import Hosted, autocast_of, check_can_be_hosted, stays_applied
from optforge.recipe.recipe import Recipe
from optforge.training.run import Run, whole_weights_of

_REPLACED = {  # the trainer's settings, and what a recipe has in their place
    "fsdp": "sharding=full",
    "deepspeed": "sharding=zero3",
    "parallelism_config": "sharding",
    "torch_compile": "compile_mode=default",
    "auto_find_batch_size": "task=plan",
    "bf16_full_eval": "precision=bf16",
    "fp16_full_eval": "precision=fp16",
}
_CHECKPOINTING = ("activation_checkpointing", "gradient_checkpointing")
_DEFAULT_CLIP = 1.0


def subclass_of(trainer: type, recipe: Recipe) -> Any:
    if not (isinstance(trainer, type) and issubclass(trainer, transformers.Trainer)):
        raise RecipeError("with_recipe takes a Trainer class, as in with_recipe(SFTTrainer, recipe)(model, args).")
    check_can_be_hosted(recipe, "gradient_accumulation_steps")
    return type(trainer.__name__, (_UnderRecipe, trainer), {"recipe": recipe, "__module__": trainer.__module__})


def _agreed(recipe: Recipe, args: Any) -> Recipe:
    """Where one of the two keeps its default, the other holds."""
    for name, instead in _REPLACED.items():
        if getattr(args, name, None):
            raise RecipeError(f"The trainer's {name} would act beside the recipe. Drop it, and use {instead}.")
    precision, clip = recipe.precision, args.max_grad_norm or None
    halves = {"bf16": precision.in_bf16, "fp16": precision.in_half and not precision.in_bf16}
    for name, agrees in (halves | {"tf32": precision.in_tf32 or precision.in_half}).items():
        if getattr(args, name) and not agrees:
            raise RecipeError(
                f"The trainer has {name}=True, and the recipe precision={precision.name}. Use {name}=False or "
                f"precision={name}."
            )
    if recipe.clip_norm and clip not in (recipe.clip_norm, _DEFAULT_CLIP):
        raise RecipeError(f"The trainer's max_grad_norm={clip or 0} is not clip_norm={recipe.clip_norm}. Drop one.")
    if args.n_gpu > 1:
        raise RecipeError("The trainer would use DataParallel. Start it with torchrun, or set CUDA_VISIBLE_DEVICES=0.")
    if any(getattr(args, name, None) for name in _CHECKPOINTING) and not recipe.checkpointing.is_on:
        if not any(each.__module__.startswith("trl.") for each in type(args).__mro__):
            raise RecipeError("The trainer checkpoints activations, and the recipe none. Use checkpointing=full.")
        warnings.warn("TRL checkpoints activations by default, and this recipe has checkpointing=none.", stacklevel=2)
    return replace(recipe, clip_norm=recipe.clip_norm or clip)


class _UnderRecipe:
    recipe: Recipe
    hosted: Hosted | None = None
    reference: Run | None = None
    _placed: Any = None
    args: Any
    model: Any

    @property
    def run(self) -> Run | None:
        """From the start of the training."""
        return self.hosted.run if self.hosted else None

    def create_accelerator_and_postprocess(self) -> None:
        self.recipe, self._is_open = _agreed(self.recipe, self.args), False
        names = {field.name for field in fields(self.args)}
        off = [*_CHECKPOINTING, *["place_model_on_device"] * stays_applied(self.recipe)]
        vars(self.args).update(dict.fromkeys(names.intersection(off), False))
        super().create_accelerator_and_postprocess()  # type: ignore[misc]
        self.accelerator: Any
        if self.accelerator.distributed_type in ("FSDP", "DEEPSPEED"):
            raise RecipeError("The Accelerate config shards the model, beside the recipe. Start it with torchrun.")
        self.accelerator.__class__, self.accelerator.trainer = _Accelerator, self

    def start_run(self, optimizer: Any) -> Hosted:
        if self.hosted and self._is_open and optimizer is self.hosted:
            return self.hosted
        reference, device = getattr(self, "ref_model", None), self.args.device
        follows = getattr(self.args, "sync_ref_model", False)
        if follows and self.recipe.sharding.gathers_weights:
            raise RecipeError("sync_ref_model reads the policy's whole weights. Drop it, or use sharding=ddp or zero2.")
        if isinstance(reference, nn.Module) and not self.reference and not follows:
            unchecked = replace(self.recipe, sharding=replace(self.recipe.sharding, check_order=False))
            self.reference = apply_recipe(reference, None, unchecked, device=device)
        plain = optimizer.members[0] if isinstance(optimizer, Hosted) else optimizer
        self.hosted, self._is_open = Hosted(self.model, plain, self.recipe, device), True
        return self.hosted

    def train(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().train(*args, **kwargs)  # type: ignore[misc]
        finally:
            if self.hosted and not stays_applied(self.recipe):
                self._is_open = False
                self.hosted.run.close()

    def training_step(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Tensor:
        assert self.hosted is not None
        with self.hosted.running():
            self._placed = self.hosted.begin(inputs)
            return super().training_step(model, self._placed, *args, **kwargs)  # type: ignore[misc]

    def compute_loss(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """On CPU ranks the trainer copies the batch, and unpadding knows it by identity."""
        placed, self._placed = self._placed, None
        for key, own in placed.items() if isinstance(placed, dict) and isinstance(inputs, dict) else ():
            if (
                isinstance(own, Tensor)
                and own.is_cpu
                and isinstance(inputs.get(key), Tensor)
                and own.equal(inputs[key])
            ):
                inputs[key] = own
        return super().compute_loss(model, inputs, *args, **kwargs)  # type: ignore[misc]

    def prediction_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._evaluating():
            return super().prediction_step(*args, **kwargs)  # type: ignore[misc]

    def save_model(self, *args: Any, **kwargs: Any) -> None:
        if not (self.hosted and stays_applied(self.recipe)):
            return super().save_model(*args, **kwargs)  # type: ignore[misc]
        if self.is_in_train and not self.args.save_only_model:  # type: ignore[attr-defined]
            self.hosted.gather_state()
        model, weights = self.model, whole_weights_of(self.hosted.run)
        with weights.on_host(keep=self.args.should_save, packed_too=not hasattr(model, "peft_config")) as self.model:
            try:
                super().save_model(*args, **kwargs)  # type: ignore[misc]
            finally:
                self.model = model

    def _evaluating(self) -> AbstractContextManager[Any]:
        return self.hosted.running() if self.hosted and self._is_open else autocast_of(self.recipe, self.args.device)


class _Accelerator(accelerate.Accelerator):
    """It still shares out the data and gathers the metrics. The run does the rest."""

    trainer: Any

    def prepare_model(self, model: nn.Module, device_placement: Any = None, evaluation_mode: bool = False) -> nn.Module:
        return model.to(self.device) if evaluation_mode and not self.trainer.hosted else model

    def prepare_optimizer(self, optimizer: Any, device_placement: Any = None) -> Hosted:
        return self.trainer.start_run(optimizer)

    def backward(self, loss: Tensor, **_: Any) -> None:
        self.trainer.hosted.backward(loss)

    def clip_grad_norm_(self, *_: Any, **__: Any) -> torch.Tensor:
        """The update clips, and fills this in before the trainer logs it."""
        return self.trainer.hosted.grad_norm

    @property
    def optimizer_step_was_skipped(self) -> bool:
        return self.trainer.hosted.last.skipped
