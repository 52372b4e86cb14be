"""A recipe for the transformers Trainer, through the methods of that and of its Accelerator.

A recipe that shards or quantizes is chosen because the whole model does not fit a GPU. So under such a recipe the
Trainer moves nothing: the weights, the reference model's weights and a resumed optimizer state stay on the host until
the run takes this rank's part of them.
"""

import warnings
from collections.abc import MutableMapping
from contextlib import AbstractContextManager
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import accelerate
import torch
import transformers
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME

from optforge.api import apply_recipe
from optforge.errors import RecipeError
from optforge.integrations.trainer_adapter import TrainerAdapter, autocast_of, check_recipe_fits_trainer, stays_applied
from optforge.recipe.recipe import Recipe
from optforge.training.run import Run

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
_OPTIMIZER_SETTINGS = (
    "optim",
    "optim_args",
    "learning_rate",
    "weight_decay",
    "adam_beta1",
    "adam_beta2",
    "adam_epsilon",
)
_READ_THE_WEIGHTS = ("use_vllm", "sync_ref_model")  # TRL's settings that copy the model's parameters as they lie
_DEFAULT_CLIP = 1.0


def subclass_of(trainer: type, recipe: Recipe) -> Any:
    if not (isinstance(trainer, type) and issubclass(trainer, transformers.Trainer)):
        raise RecipeError("with_recipe takes a Trainer class, as in with_recipe(SFTTrainer, recipe)(model, args).")
    check_recipe_fits_trainer(recipe, "gradient_accumulation_steps")
    own = () if trainer is transformers.Trainer else (trainer,)
    bases = (_UnderRecipe, *own, _ResumesFromHost)
    return type(trainer.__name__, bases, {"recipe": recipe, "__module__": trainer.__module__})


def _agreed(recipe: Recipe, args: Any) -> Recipe:
    """Where one of the two keeps its default, the other holds."""
    for name, instead in _REPLACED.items():
        if getattr(args, name, None):
            raise RecipeError(f"The trainer's {name} would act beside the recipe. Drop it, and use {instead}.")
    _check_weights_can_be_read(recipe, args)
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


def _check_weights_can_be_read(recipe: Recipe, args: Any) -> None:
    for name in _READ_THE_WEIGHTS:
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


def _load_on_host(model: Any, args: Any) -> None:
    """TRL loads a model that is given by its name straight onto the GPU, unless it is told otherwise."""
    if isinstance(model, str) and hasattr(args, "model_init_kwargs"):
        args.model_init_kwargs = {"device_map": None, **(args.model_init_kwargs or {})}


class _ResumesFromHost(transformers.Trainer):
    """It comes after the user's class among the bases, so that this class's additions to the method still run."""

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        """On several GPUs, the Trainer's own method loads the whole state onto each. No public method replaces it."""
        if checkpoint is None:
            return
        optimizer_file = Path(checkpoint, OPTIMIZER_NAME)
        scheduler_file = Path(checkpoint, SCHEDULER_NAME)
        if not (optimizer_file.is_file() and scheduler_file.is_file()):
            super()._load_optimizer_and_scheduler(checkpoint)
            return
        # The file is mapped, so that the ranks of a machine share one copy of it, and each reads only its own shards.
        self.optimizer.load_state_dict(torch.load(optimizer_file, map_location="cpu", mmap=True, weights_only=True))
        self.lr_scheduler.load_state_dict(torch.load(scheduler_file, map_location="cpu", weights_only=True))


class _UnderRecipe:
    recipe: Recipe
    adapter: TrainerAdapter | None = None
    reference: Run | None = None
    is_making_train_loader = False
    _frozen_model: Run | None = None  # of a trainer that only evaluates
    _early_settings: dict[str, Any] | None = None  # that the optimizer was made with, if that was before `train`
    _placed: Any = None
    args: Any
    model: Any
    optimizer: Any
    is_in_train: bool

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if stays_applied(self.recipe):
            model = args[0] if args else kwargs.get("model")
            for argument in (*args, *kwargs.values()):
                if isinstance(argument, transformers.TrainingArguments):
                    _load_on_host(model, argument)
        super().__init__(*args, **kwargs)

    @property
    def run(self) -> Run | None:
        """From the start of the training."""
        return self.adapter.run if self.adapter else None

    @property
    def place_model_on_device(self) -> bool:
        """The Trainer sets this attribute, and then moves the whole model if it is true."""
        return self._wants_model_on_device and not stays_applied(self.recipe)

    @place_model_on_device.setter
    def place_model_on_device(self, wanted: bool) -> None:
        self._wants_model_on_device = wanted

    def create_accelerator_and_postprocess(self) -> None:
        self.recipe, self._is_open = _agreed(self.recipe, self.args), False
        names = {field.name for field in fields(self.args)}
        vars(self.args).update(dict.fromkeys(names.intersection(_CHECKPOINTING), False))
        super().create_accelerator_and_postprocess()  # type: ignore[misc]
        self.accelerator: Any
        if self.accelerator.distributed_type in ("FSDP", "DEEPSPEED"):
            raise RecipeError("The Accelerate config shards the model, beside the recipe. Start it with torchrun.")
        self.accelerator.__class__, self.accelerator.trainer = _Accelerator, self

    def start_run(self, optimizer: Any) -> TrainerAdapter:
        if self.adapter and self._is_open and optimizer is self.adapter:
            return self.adapter
        self._place_reference()
        plain = optimizer.members[0] if isinstance(optimizer, TrainerAdapter) else optimizer
        self.adapter, self._is_open = TrainerAdapter(self.model, plain, self.recipe, self.args.device), True
        return self.adapter

    def place_for_evaluation(self, model: nn.Module) -> None:
        """`model` is about to run, perhaps before the training has started."""
        if model is self.model:
            self._place_model()
        elif model is getattr(self, "ref_model", None):
            self._place_reference()
        else:  # such as a reward model, to which the recipe does not apply
            model.to(self.args.device)

    def get_train_dataloader(self) -> Any:
        self.is_making_train_loader = self.is_in_train
        try:
            return super().get_train_dataloader()  # type: ignore[misc]
        finally:
            self.is_making_train_loader = False

    def train(self, *args: Any, **kwargs: Any) -> Any:
        self._check_optimizer_settings()
        try:
            return super().train(*args, **kwargs)  # type: ignore[misc]
        finally:
            if self.adapter and not stays_applied(self.recipe):
                self._is_open = False
                self.adapter.run.close()

    def training_step(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Tensor:
        assert self.adapter is not None
        with self.adapter.running():
            self._placed = self.adapter.begin(inputs)
            return super().training_step(model, self._placed, *args, **kwargs)  # type: ignore[misc]

    def compute_loss(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """On CPU ranks the trainer copies the batch, and unpadding knows it by identity."""
        placed = self._placed
        self._placed = None
        if isinstance(placed, MutableMapping) and isinstance(inputs, MutableMapping):
            for key, own in placed.items():
                theirs = inputs.get(key)
                if isinstance(own, Tensor) and own.is_cpu and isinstance(theirs, Tensor) and own.equal(theirs):
                    inputs[key] = own
        return super().compute_loss(model, inputs, *args, **kwargs)  # type: ignore[misc]

    def prediction_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._evaluating():
            return super().prediction_step(*args, **kwargs)  # type: ignore[misc]

    def compute_ref_log_probs(self, *args: Any, **kwargs: Any) -> Any:
        """Under `precompute_ref_log_probs`, TRL's constructor calls this, and takes the models to be on the device."""
        if getattr(self, "ref_model", None) is None:  # the model is its own reference
            self._place_model()
        with self._evaluating():
            return super().compute_ref_log_probs(*args, **kwargs)  # type: ignore[misc]

    def save_model(self, *args: Any, **kwargs: Any) -> None:
        if not (self.adapter and stays_applied(self.recipe)):
            return super().save_model(*args, **kwargs)  # type: ignore[misc]
        if self.is_in_train and not self.args.save_only_model:
            self.adapter.gather_state()
        model, weights = self.model, self.adapter.run.full_weights
        with weights.on_host(keep=self.args.should_save, packed_too=not hasattr(model, "peft_config")) as self.model:
            try:
                super().save_model(*args, **kwargs)  # type: ignore[misc]
            finally:
                self.model = model

    def _place_model(self) -> None:
        """Shards or quantizes the model now if the recipe does so, which needs the optimizer early too."""
        if self.adapter or self._frozen_model:
            return
        if not stays_applied(self.recipe):
            self.model.to(self.args.device)
        elif not any(weight.requires_grad for weight in self.model.parameters()):
            self._frozen_model = self._frozen_run(self.model)
        else:
            if self.optimizer is None:
                self._early_settings = {name: getattr(self.args, name) for name in _OPTIMIZER_SETTINGS}
                self.create_optimizer()  # type: ignore[attr-defined]
            self.optimizer = self.start_run(self.optimizer)

    def _place_reference(self) -> None:
        reference = getattr(self, "ref_model", None)
        if self.reference or not isinstance(reference, nn.Module):
            return
        if getattr(self.args, "sync_ref_model", False):  # TRL writes into its weights, so they stay as they are
            reference.to(self.args.device)
        else:
            self.reference = self._frozen_run(reference)

    def _frozen_run(self, model: nn.Module) -> Run:
        unchecked = replace(self.recipe, sharding=replace(self.recipe.sharding, check_order=False))
        return apply_recipe(model, None, unchecked, device=self.args.device)

    def _check_optimizer_settings(self) -> None:
        for name, value in (self._early_settings or {}).items():
            if getattr(self.args, name) != value:
                raise RecipeError(
                    f"The trainer's {name} has changed since the model first ran, which is when a recipe that shards "
                    "or quantizes makes the optimizer. Set it before the trainer is made."
                )
        self._early_settings = None

    def _evaluating(self) -> AbstractContextManager[Any]:
        return self.adapter.running() if self.adapter and self._is_open else autocast_of(self.recipe, self.args.device)


class _Accelerator(accelerate.Accelerator):
    """It still shares out the data and gathers the metrics. The run does the rest."""

    trainer: Any

    def prepare_model(self, model: nn.Module, device_placement: Any = None, evaluation_mode: bool = False) -> nn.Module:
        if evaluation_mode:
            self.trainer.place_for_evaluation(model)
        return model

    def prepare_data_loader(self, data_loader: DataLoader, device_placement: Any = None, **options: Any) -> Any:
        """Training batches stay on the host, where the run reads their padding before it moves them."""
        if self.trainer.is_making_train_loader and not self._sends_batches(data_loader):
            device_placement = False
        return super().prepare_data_loader(data_loader, device_placement, **options)

    def _sends_batches(self, data_loader: DataLoader) -> bool:
        """Whether the first rank reads for all. It can only send the others their batches from GPU to GPU."""
        if self.dispatch_batches is not None:
            return bool(self.dispatch_batches)
        return self.num_processes > 1 and isinstance(data_loader.dataset, IterableDataset)

    def prepare_optimizer(self, optimizer: Any, device_placement: Any = None) -> TrainerAdapter:
        return self.trainer.start_run(optimizer)

    def backward(self, loss: Tensor, **_: Any) -> None:
        self.trainer.adapter.backward(loss)

    def clip_grad_norm_(self, *_: Any, **__: Any) -> torch.Tensor:
        """The update clips, and fills this in before the trainer logs it."""
        return self.trainer.adapter.grad_norm

    @property
    def optimizer_step_was_skipped(self) -> bool:
        return self.trainer.adapter.last.skipped
