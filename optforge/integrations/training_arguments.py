"""Reconciles the `TrainingArguments` of a transformers Trainer with a recipe.

Both can set the precision, the clipping and more. Where one of the two keeps its default, the other holds. Where they
contradict each other, the trainer is refused.
"""

import warnings
from dataclasses import fields, replace

from transformers import TrainingArguments

from optforge.errors import RecipeError
from optforge.recipe.recipe import Recipe

# The trainer's settings that a recipe replaces, each with what to use in its place.
_REPLACED = {
    "fsdp": "sharding=full",
    "deepspeed": "sharding=zero3",
    "parallelism_config": "sharding",
    "torch_compile": "compile_mode=default",
    "auto_find_batch_size": "task=plan",
    "bf16_full_eval": "precision=bf16",
    "fp16_full_eval": "precision=fp16",
}
_CHECKPOINTING = ("activation_checkpointing", "gradient_checkpointing")
# Under these settings, TRL copies the model's parameters as this rank holds them.
_COPY_THE_WEIGHTS = ("use_vllm", "sync_ref_model")
_DEFAULT_MAX_GRAD_NORM = 1.0


def agreed_recipe(recipe: Recipe, args: TrainingArguments) -> Recipe:
    """Returns the recipe with the trainer's clipping if it has none, and refuses arguments that contradict it."""
    for name, instead in _REPLACED.items():
        if getattr(args, name, None):
            raise RecipeError(f"The trainer's {name} would act beside the recipe. Drop it, and use {instead}.")
    _check_weights_can_be_copied(recipe, args)
    _check_precision(recipe, args)

    max_grad_norm = args.max_grad_norm or None
    if recipe.clip_norm and max_grad_norm not in (recipe.clip_norm, _DEFAULT_MAX_GRAD_NORM):
        raise RecipeError(
            f"The trainer's max_grad_norm={max_grad_norm or 0} is not clip_norm={recipe.clip_norm}. Drop one."
        )
    if args.n_gpu > 1:
        raise RecipeError("The trainer would use DataParallel. Start it with torchrun, or set CUDA_VISIBLE_DEVICES=0.")
    _check_checkpointing(recipe, args)
    return replace(recipe, clip_norm=recipe.clip_norm or max_grad_norm)


def turn_off_checkpointing(args: TrainingArguments) -> None:
    """Keeps the trainer from checkpointing activations, which is left to the recipe."""
    for field in fields(args):
        if field.name in _CHECKPOINTING:
            vars(args)[field.name] = False


def _check_weights_can_be_copied(recipe: Recipe, args: TrainingArguments) -> None:
    for name in _COPY_THE_WEIGHTS:
        if not getattr(args, name, False):
            continue
        if recipe.sharding.gathers_weights:
            raise RecipeError(
                f"{name} copies the model's weights, of which sharding={recipe.sharding.name} leaves each rank only a "
                f"shard. Use sharding=ddp or zero2, or {name}=False."
            )
        if recipe.quantization.is_on:
            raise RecipeError(
                f"{name} copies the model's weights, which quantization={recipe.quantization.name} stores as packed "
                f"bytes. Use quantization=none, or {name}=False."
            )


def _check_precision(recipe: Recipe, args: TrainingArguments) -> None:
    precision = recipe.precision
    agrees_with_recipe = {
        "bf16": precision.in_bf16,
        "fp16": precision.in_half and not precision.in_bf16,
        "tf32": precision.in_tf32 or precision.in_half,
    }
    for name, agrees in agrees_with_recipe.items():
        if getattr(args, name) and not agrees:
            raise RecipeError(
                f"The trainer has {name}=True, and the recipe precision={precision.name}. Use {name}=False or "
                f"precision={name}."
            )


def _check_checkpointing(recipe: Recipe, args: TrainingArguments) -> None:
    trainer_checkpoints = any(getattr(args, name, None) for name in _CHECKPOINTING)
    if not trainer_checkpoints or recipe.checkpointing.is_on:
        return
    # TRL turns it on by default, so there the setting does not show that the user wants it.
    is_trl_config = any(base.__module__.startswith("trl.") for base in type(args).__mro__)
    if not is_trl_config:
        raise RecipeError("The trainer checkpoints activations, and the recipe none. Use checkpointing=full.")
    warnings.warn("TRL checkpoints activations by default, and this recipe has checkpointing=none.", stacklevel=3)
