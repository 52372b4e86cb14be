"""A recipe for the transformers Trainer, through the methods of that class and of its Accelerator.

`with_recipe(SFTTrainer, recipe)` makes a class with the bases (_UnderRecipe, SFTTrainer, _ResumesFromHost). The Trainer
leaves wrapping the model, the backward pass and clipping to its Accelerator, so that gets another class too, which
hands them to a `TrainerAdapter`:

    accelerator.prepare_optimizer   applies the recipe, and returns the adapter as the optimizer
    trainer.training_step           adapter.begin, and then the Trainer's own forward pass
    accelerator.backward            adapter.backward
    optimizer.step                  the run's update, which also clips

A recipe that shards or quantizes is chosen because the full model does not fit a GPU. So under such a recipe the
Trainer moves nothing: the weights, the reference model's weights and a resumed optimizer state stay on the host until
the run takes this rank's part of them.
"""

from collections.abc import MutableMapping
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import accelerate
import torch
import transformers
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME

from optforge.api import apply_recipe
from optforge.errors import RecipeError
from optforge.integrations.trainer_adapter import TrainerAdapter, autocast_of, check_recipe_fits_trainer, stays_applied
from optforge.integrations.training_arguments import agreed_recipe, turn_off_checkpointing
from optforge.recipe.recipe import Recipe
from optforge.training.run import Run

if TYPE_CHECKING:
    from transformers import Trainer as _TrainerMixin
else:
    _TrainerMixin = object

# The Trainer builds its optimizer from these of its arguments.
_OPTIMIZER_SETTINGS = (
    "optim",
    "optim_args",
    "learning_rate",
    "weight_decay",
    "adam_beta1",
    "adam_beta2",
    "adam_epsilon",
)


def subclass_of(trainer: type, recipe: Recipe) -> type:
    """Returns the class that `with_recipe` describes. It has the name of `trainer`."""
    if not (isinstance(trainer, type) and issubclass(trainer, transformers.Trainer)):
        raise RecipeError("with_recipe takes a Trainer class, as in with_recipe(SFTTrainer, recipe)(model, args).")
    check_recipe_fits_trainer(recipe, "gradient_accumulation_steps")
    bases: tuple[type, ...]
    if trainer is transformers.Trainer:
        bases = (_UnderRecipe, _ResumesFromHost)
    else:
        bases = (_UnderRecipe, trainer, _ResumesFromHost)
    return type(trainer.__name__, bases, {"recipe": recipe, "__module__": trainer.__module__})


class _ResumesFromHost(transformers.Trainer):
    """Replaces one method of the Trainer itself.

    It comes after the user's class among the bases, so that an override of that method there still runs.
    """

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        """On several GPUs, the Trainer's own method loads the full state onto each. No public method replaces it."""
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


class _UnderRecipe(_TrainerMixin):
    """The overrides that put a Trainer under a recipe. It comes first among the bases.

    Attributes:
        recipe: The recipe, which takes over the trainer's clipping as the trainer is made.
        adapter: The adapter of the latest run, or None until the recipe is applied.
        reference: The frozen run of TRL's reference model, if there is one.
        is_making_train_loader: Whether the loader that the Accelerator is preparing is that of the training.
    """

    recipe: Recipe
    adapter: TrainerAdapter | None = None
    reference: Run | None = None
    is_making_train_loader = False
    model: nn.Module
    optimizer: torch.optim.Optimizer | None

    _is_run_open = False
    # A trainer whose model has nothing to train gets this run in place of an adapter.
    _frozen_model_run: Run | None = None
    # If the optimizer had to be made before `train`, these are the settings that it was made with.
    _early_optimizer_settings: dict[str, Any] | None = None
    # This is the batch that `adapter.begin` returned, until `compute_loss` takes it.
    _begun_batch: object = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        model = args[0] if args else kwargs.get("model")
        if isinstance(model, str) and stays_applied(self.recipe):
            # TRL loads a model that is given by its name straight onto the GPU, unless it is told otherwise.
            for argument in (*args, *kwargs.values()):
                if isinstance(argument, transformers.TrainingArguments) and hasattr(argument, "model_init_kwargs"):
                    argument.model_init_kwargs = {"device_map": None, **(argument.model_init_kwargs or {})}
        super().__init__(*args, **kwargs)

    @property
    def run(self) -> Run | None:
        """The run that trains the model, or None until the recipe is applied."""
        return self.adapter.run if self.adapter else None

    @property
    def place_model_on_device(self) -> bool:
        """The Trainer sets this attribute, and then moves the full model to the device if it reads as true."""
        return self._wants_model_on_device and not stays_applied(self.recipe)

    @place_model_on_device.setter
    def place_model_on_device(self, wanted: bool) -> None:
        self._wants_model_on_device = wanted

    def create_accelerator_and_postprocess(self) -> None:
        """The Trainer's constructor calls this once it has its arguments, and before it touches the model."""
        self.recipe = agreed_recipe(self.recipe, self.args)
        self._is_run_open = False
        turn_off_checkpointing(self.args)
        super().create_accelerator_and_postprocess()
        if self.accelerator.distributed_type in ("FSDP", "DEEPSPEED"):
            raise RecipeError("The Accelerate config shards the model, beside the recipe. Start it with torchrun.")
        # The Trainer has no argument for the class of its Accelerator.
        self.accelerator.__class__ = _Accelerator
        self.accelerator.trainer = self

    def start_run(self, optimizer: torch.optim.Optimizer) -> TrainerAdapter:
        """Applies the recipe, unless `optimizer` is the adapter of a run that is still open."""
        if self.adapter and self._is_run_open and optimizer is self.adapter:
            return self.adapter
        self._place_reference()
        if isinstance(optimizer, TrainerAdapter):  # It is that of an earlier `train`, whose run is closed.
            optimizer = optimizer.members[0]
        self.adapter = TrainerAdapter(self.model, optimizer, self.recipe, self.args.device)
        self._is_run_open = True
        return self.adapter

    def place_for_evaluation(self, model: nn.Module) -> None:
        """Makes one of the trainer's models ready to run, perhaps before the training has started."""
        if model is self.model:
            self._place_model()
        elif model is getattr(self, "ref_model", None):
            self._place_reference()
        else:  # The recipe does not apply to any other, such as a reward model.
            model.to(self.args.device)

    def get_train_dataloader(self) -> DataLoader:
        self.is_making_train_loader = self.is_in_train
        try:
            return super().get_train_dataloader()
        finally:
            self.is_making_train_loader = False

    def train(self, *args: Any, **kwargs: Any) -> Any:
        """Trains, and then gives the model back as an ordinary one, unless its weights are sharded or quantized."""
        self._check_optimizer_settings()
        try:
            return super().train(*args, **kwargs)
        finally:
            if self.adapter and not stays_applied(self.recipe):
                self._is_run_open = False
                self.adapter.run.close()

    def training_step(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Tensor:
        assert self.adapter is not None
        with self.adapter.running():
            self._begun_batch = self.adapter.begin(inputs)
            return super().training_step(model, self._begun_batch, *args, **kwargs)

    def compute_loss(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """Puts the run's own tensors back into the batch.

        On CPU ranks the Trainer copies the batch on its way here, and unpadding knows its tensors by their identity.
        """
        begun_batch = self._begun_batch
        self._begun_batch = None
        if isinstance(begun_batch, MutableMapping) and isinstance(inputs, MutableMapping):
            for key, original in begun_batch.items():
                copy = inputs.get(key)
                are_tensors = isinstance(original, Tensor) and isinstance(copy, Tensor)
                if are_tensors and original.is_cpu and original.equal(copy):
                    inputs[key] = original
        return super().compute_loss(model, inputs, *args, **kwargs)

    def prediction_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._evaluating():
            return super().prediction_step(*args, **kwargs)

    def compute_ref_log_probs(self, *args: Any, **kwargs: Any) -> Any:
        """Under `precompute_ref_log_probs`, TRL's constructor calls this, and takes the models to be on the device."""
        if getattr(self, "ref_model", None) is None:  # The model is its own reference.
            self._place_model()
        with self._evaluating():
            return super().compute_ref_log_probs(*args, **kwargs)

    def save_model(self, *args: Any, **kwargs: Any) -> None:
        """Has the Trainer save a copy of the model with the full weights, where the run shards or quantizes them."""
        if not (self.adapter and stays_applied(self.recipe)):
            super().save_model(*args, **kwargs)
            return
        if self.is_in_train and not self.args.save_only_model:
            # The Trainer saves the optimizer next, and this is the last call that every rank makes before that.
            self.adapter.gather_state()
        model = self.model
        saves_base = not hasattr(model, "peft_config")  # Of a PEFT model, only the adapters are saved.
        with self.adapter.run.full_weights.on_host(keep=self.args.should_save, quantized_too=saves_base) as full_model:
            self.model = full_model
            try:
                super().save_model(*args, **kwargs)
            finally:
                self.model = model

    def _place_model(self) -> None:
        """Moves the model to the device. A recipe that shards or quantizes does that, and needs the optimizer now."""
        if self.adapter or self._frozen_model_run:
            return
        if not stays_applied(self.recipe):
            self.model.to(self.args.device)
            return
        if not any(weight.requires_grad for weight in self.model.parameters()):
            self._frozen_model_run = self._start_frozen_run(self.model)
            return
        if self.optimizer is None:
            self._early_optimizer_settings = {name: getattr(self.args, name) for name in _OPTIMIZER_SETTINGS}
            self.create_optimizer()
        assert self.optimizer is not None
        self.optimizer = self.start_run(self.optimizer)

    def _place_reference(self) -> None:
        """Gives TRL's reference model the same recipe, frozen, if there is one and it has none yet."""
        reference_model = getattr(self, "ref_model", None)
        if self.reference or not isinstance(reference_model, nn.Module):
            return
        if getattr(self.args, "sync_ref_model", False):
            # TRL writes into its weights, so they have to stay ordinary ones.
            reference_model.to(self.args.device)
        else:
            self.reference = self._start_frozen_run(reference_model)

    def _start_frozen_run(self, model: nn.Module) -> Run:
        sharding = replace(self.recipe.sharding, check_order=False)
        return apply_recipe(model, None, replace(self.recipe, sharding=sharding), device=self.args.device)

    def _check_optimizer_settings(self) -> None:
        """Refuses a change to the optimizer's settings that came too late to have any effect."""
        for name, value in (self._early_optimizer_settings or {}).items():
            if getattr(self.args, name) != value:
                raise RecipeError(
                    f"The trainer's {name} has changed since the model first ran, which is when a recipe that shards "
                    "or quantizes makes the optimizer. Set it before the trainer is made."
                )
        self._early_optimizer_settings = None

    def _evaluating(self) -> AbstractContextManager[object]:
        if self.adapter and self._is_run_open:
            return self.adapter.running()
        return autocast_of(self.recipe, self.args.device)


class _Accelerator(accelerate.Accelerator):
    """An Accelerator that still divides the data among the ranks and gathers the metrics. The run does the rest."""

    trainer: _UnderRecipe

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> nn.Module:
        """Returns the model unwrapped. One that trains is placed together with its optimizer."""
        if evaluation_mode:
            self.trainer.place_for_evaluation(model)
        return model

    def prepare_optimizer(
        self, optimizer: torch.optim.Optimizer, device_placement: bool | None = None
    ) -> TrainerAdapter:
        return self.trainer.start_run(optimizer)

    def prepare_data_loader(
        self, data_loader: DataLoader, device_placement: bool | None = None, **options: Any
    ) -> DataLoader:
        """Leaves training batches on the host, where the run reads their padding before it moves them."""
        if self.trainer.is_making_train_loader and not self._first_rank_sends_batches(data_loader):
            device_placement = False
        return super().prepare_data_loader(data_loader, device_placement, **options)

    def backward(self, loss: Tensor, **_: object) -> None:
        self._adapter.backward(loss)

    def clip_grad_norm_(self, *_: object, **__: object) -> Tensor:
        """Clips nothing. The update does that, and fills in the returned tensor before the Trainer logs it."""
        return self._adapter.grad_norm

    @property
    def optimizer_step_was_skipped(self) -> bool:
        result = self._adapter.last_result
        return result is not None and result.skipped

    @property
    def _adapter(self) -> TrainerAdapter:
        assert self.trainer.adapter is not None
        return self.trainer.adapter

    def _first_rank_sends_batches(self, data_loader: DataLoader) -> bool:
        """Returns whether the first rank reads for all. It can send the others their batches only from GPU to GPU."""
        if self.dispatch_batches is not None:
            return bool(self.dispatch_batches)
        return self.num_processes > 1 and isinstance(data_loader.dataset, IterableDataset)
