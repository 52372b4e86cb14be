"""Lets another trainer's loop drive a run. That trainer keeps its accumulation, schedulers and checkpoint files.

Each integration maps its trainer's hooks onto these calls:

    for batch in batches_of_one_update:
        with adapter.running():
            loss = model(**adapter.begin(batch)).loss / accumulation_steps
            adapter.backward(loss)
    adapter.step()

The trainer has already weighted each loss, so the run takes it as a sum and does not normalize it again.
"""

from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from optforge.api import apply_managed
from optforge.errors import RecipeError
from optforge.optim.joint import JointOptimizer
from optforge.recipe.recipe import Recipe, check_is_recipe
from optforge.runtime import private
from optforge.runtime.trees import map_tensors
from optforge.training.update import StepResult

_Result = TypeVar("_Result")
_LOSS_SCALE_KEY = "optforge_loss_scale"
# A run learns a batch's padding from these entries.
_READ_ON_HOST = ("attention_mask", "position_ids", "labels")


def check_recipe_fits_trainer(recipe: Recipe, accumulation: str) -> None:
    """Refuses the options that need optforge's own loop. `accumulation` is the trainer's name for that setting."""
    check_is_recipe(recipe)
    if recipe.micro_batch is not None:
        raise RecipeError(f"This trainer splits its own batches. Drop micro_batch, and use its {accumulation}.")
    if recipe.pipeline.is_on or recipe.is_model_parallel or recipe.cuda_graphs.is_on:
        raise RecipeError(
            "This trainer gives each rank its own batch and orders the passes itself, which rules out a pipeline, "
            "tensor_parallel, context_parallel and cuda_graphs=step. Use sharding, or run.step."
        )


def stays_applied(recipe: Recipe) -> bool:
    """Returns whether the recipe shards or quantizes the weights, so that the model needs its run for good."""
    return not recipe.sharding.keeps_full_weights or recipe.quantization.is_on


def autocast_of(recipe: Recipe, device: torch.device) -> AbstractContextManager[object]:
    """Returns the autocast of the recipe's precision, for an evaluation while there is no run."""
    if not recipe.precision.in_half:
        return nullcontext()
    return torch.autocast(device.type, getattr(torch, recipe.precision.compute_dtype))


def entries_read_on_host(batch: object) -> dict[str, Tensor]:
    """Returns the entries of a language model's batch that a run reads on the host, so as never to wait for the GPU."""
    if not isinstance(batch, Mapping) or "input_ids" not in batch:
        return {}
    return {name: batch[name] for name in _READ_ON_HOST if isinstance(batch.get(name), Tensor)}


class _SummedLoss:
    """Stands in for the loss function, which the run never calls. It only tells the run that losses are sums."""

    reduction = "sum"


class _HostOriginal(NamedTuple):
    """The host tensor from which the trainer has made a tensor on the device."""

    tensor: Tensor
    version_of_copy: int  # If the copy's version differs later, it has been changed in place.


class TrainerAdapter(JointOptimizer):
    """A run in the form of the optimizer that a trainer steps and saves. Its state dict is that of the one inside.

    Attributes:
        run: The run, which is applied as the adapter is made.
        last_result: The result of the latest update.
        grad_norm: The gradient norm of the latest update. It is one tensor that each update fills in, because the
            transformers Trainer asks for the norm before the update and reads it afterwards.
    """

    def __init__(
        self, model: nn.Module, optimizer: torch.optim.Optimizer, recipe: Recipe, device: torch.device
    ) -> None:
        super().__init__([optimizer])
        self.recipe = recipe
        self.run = apply_managed(
            model,
            optimizer,
            recipe,
            device=device,
            loss_fn=_SummedLoss(),
            # The trainer's batch is one micro-batch, whatever its structure.
            count_fn=lambda inputs, target: 1,
            split_fn=lambda inputs, target, size: [(inputs, target)],
        )
        self.run.allow_optimizer(self)
        self.last_result: StepResult | None = None
        self.grad_norm = torch.zeros((), device=device)
        self._open_batch: Iterator[Any] = iter(())  # This is `run.microbatches`, between `begin` and `backward`.
        self._host_originals: dict[Tensor, _HostOriginal] = {}
        self._gathered_state: dict[str, Any] | None = None

        if stays_applied(recipe):
            # A trainer that resumes loads full weights into the model, which the run has to shard or quantize.
            vars(model)["load_state_dict"] = self._load_full_weights
            self.run.backend.target.patches.callback(vars(model).pop, "load_state_dict")
            # Trainers and PEFT call `state_dict` for its keys and shapes, which is harmless on shards too.
            self.run.full_weights.guard.refuses_reading = False

    def note_transfer(self, originals: Mapping[str, Tensor], moved_batch: object) -> None:
        """Records that the trainer has moved the next batch to the device.

        `originals` are the `entries_read_on_host` from before the move. `begin` reads them in place of their copies.
        """
        self._host_originals = {}
        for name, copy in entries_read_on_host(moved_batch).items():
            if name in originals and originals[name].is_cpu:
                self._host_originals[copy] = _HostOriginal(originals[name], private.version(copy))

    def begin(self, batch: Any) -> Any:
        """Starts a micro-batch, which `backward` ends. Returns it on the device, and copies nothing that is there."""
        host_copies = self._host_copies(batch)
        device_copies = {on_host: on_device for on_device, on_host in host_copies.items()}
        with self.run.reusing_device_copies(device_copies):
            batch_to_read = map_tensors(lambda tensor: host_copies.get(tensor, tensor), batch)
            self._open_batch = self.run.microbatches(batch_to_read)
            inputs, _ = next(self._open_batch)
        self.run.keep_gradients_at_true_size()
        return inputs

    def backward(self, loss: Tensor) -> None:
        """Backpropagates the loss of the micro-batch that `begin` started, and ends that."""
        # The trainer expects the mean over the ranks, as under DDP, and the run adds up a loss that is a sum.
        self.run.backward(loss / self.run.data_ranks)
        next(self._open_batch, None)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Enters the modes in which the model has to be called. An error inside ends the open micro-batch."""
        try:
            with self.run.in_scope(), self.run.autocast():
                yield
        except BaseException:
            if isinstance(self._open_batch, Generator):
                self._open_batch.close()
            raise

    def call(self, function: Callable[[], _Result]) -> _Result:
        """Runs `function` as if it were the model's forward pass, for code that calls the model's parts directly."""

        def in_autocast() -> _Result:
            with self.run.autocast():
                return function()

        with self.running():
            return self.run.backend.call(in_autocast)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:  # type: ignore[override]
        """Makes the run's update, which clips, steps the optimizer and clears the gradients."""
        loss = closure() if closure else None
        self.last_result = self.run.update()
        self.grad_norm.copy_(self.last_result.grad_norm)
        self._gathered_state = None
        return loss

    def gather_state(self) -> None:
        """Gathers a sharded optimizer state for the next `state_dict`.

        Every rank has to call it. It is separate because a trainer may ask only the first rank for `state_dict`.
        """
        if not self.recipe.sharding.keeps_full_weights:
            self._gathered_state = self.run.saver.optimizer_state().full_state_dict()

    def state_dict(self) -> dict[str, Any]:
        """Returns the full optimizer state, which also loads without the recipe. Under fp16 it has the loss scale."""
        state = self._gathered_state
        self._gathered_state = None
        if state is None:
            state = self.members[0].state_dict()
        loss_scale = self.run.loss_scale
        if loss_scale:
            return state | {_LOSS_SCALE_KEY: (loss_scale.value, loss_scale.good_steps)}
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes this rank's part of a full optimizer state."""
        self.run.saver.optimizer_state().load_full(state_dict)
        loss_scale = self.run.loss_scale
        if loss_scale and _LOSS_SCALE_KEY in state_dict:
            value, good_steps = state_dict[_LOSS_SCALE_KEY]
            loss_scale.set(value, good_steps)

    def _host_copies(self, batch: object) -> dict[Tensor, Tensor]:
        """Returns, for each entry on the GPU that the run reads on the host, a tensor there with the same values."""
        originals = self._host_originals
        self._host_originals = {}
        copies = {}
        for tensor in entries_read_on_host(batch).values():
            if tensor.is_cpu:
                continue
            original = originals.get(tensor)
            if original is not None and original.version_of_copy == private.version(tensor):
                copies[tensor] = original.tensor
            elif self.recipe.fusion.unpad:
                # This rank never had these values on the host. One wait costs less than computing the padding.
                copies[tensor] = tensor.cpu()
        return copies

    def _load_full_weights(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        return self.run.full_weights.load(state_dict, strict)
