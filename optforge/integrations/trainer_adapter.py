"""A run whose loop is another trainer's. That trainer has its own accumulation, schedulers and checkpoint files."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from optforge.api import apply_managed
from optforge.errors import RecipeError
from optforge.optim.joint import JointOptimizer
from optforge.recipe.recipe import Recipe, check_is_recipe
from optforge.runtime import private
from optforge.runtime.trees import map_tensors
from optforge.training.update import StepResult

_LOSS_SCALE = "optforge_loss_scale"
_READ_ON_HOST = ("attention_mask", "position_ids", "labels")  # the entries from which a run learns the padding


def check_recipe_fits_trainer(recipe: Recipe, accumulation: str) -> None:
    check_is_recipe(recipe)
    if recipe.micro_batch is not None:
        raise RecipeError(f"This trainer splits its own batches. Drop micro_batch, and use its {accumulation}.")
    if recipe.pipeline.is_on or recipe.is_model_parallel or recipe.cuda_graphs.is_on:
        raise RecipeError(
            "This trainer gives each rank its own batch and orders the passes itself, which rules out a pipeline, "
            "tensor_parallel, context_parallel and cuda_graphs=step. Use sharding, or run.step."
        )


def stays_applied(recipe: Recipe) -> bool:
    """Whether the model needs its run after the training too."""
    return not recipe.sharding.keeps_full_weights or recipe.quantization.is_on


def autocast_of(recipe: Recipe, device: torch.device) -> Any:
    """For an evaluation while there is no run."""
    precision = recipe.precision
    return torch.autocast(device.type, getattr(torch, precision.compute_dtype)) if precision.in_half else ExitStack()


def entries_read_on_host(batch: Any) -> dict[str, Tensor]:
    """Those of a language model's batch that a run reads on the host, so that it never waits for the GPU."""
    if not isinstance(batch, Mapping) or "input_ids" not in batch:
        return {}
    return {name: batch[name] for name in _READ_ON_HOST if isinstance(batch.get(name), Tensor)}


class _Summed:
    """Stands for the loss: the trainer has weighted it already."""

    reduction = "sum"


class TrainerAdapter(JointOptimizer):
    """It is also the optimizer that the trainer steps and saves, in the format of the one inside."""

    def __init__(self, model: nn.Module, optimizer: Any, recipe: Recipe, device: torch.device) -> None:
        super().__init__([optimizer])
        whole_batch = {"count_fn": lambda *_: 1, "split_fn": lambda inputs, target, _: [(inputs, target)]}
        self.run = apply_managed(model, optimizer, recipe, loss_fn=_Summed(), device=device, **whole_batch)  # type: ignore[arg-type]
        self.recipe = recipe
        self.last: StepResult | None = None
        self.grad_norm = torch.zeros((), device=device)  # of the last update, for a trainer that asks before it
        self._batch: Iterator[Any] = iter(())
        self._originals: dict[Tensor, tuple[Tensor, int]] = {}  # of device copies, with each copy's version
        self._whole_state: dict[str, Any] | None = None
        self.run.allow_optimizer(self)
        if stays_applied(recipe):
            vars(model)["load_state_dict"] = self._load_weights
            self.run.full_weights.guard.refuses_reading = False  # trainers and PEFT read the keys, and the shapes
            self.run.backend.patches.callback(vars(model).pop, "load_state_dict")

    def note_transfer(self, originals: Mapping[str, Tensor], moved: Any) -> None:
        """The trainer has moved the next batch to the device. `originals` are the entries that it had on the host."""
        self._originals = {}
        for name, tensor in entries_read_on_host(moved).items():
            if name in originals and originals[name].is_cpu:
                self._originals[tensor] = originals[name], private.version(tensor)

    def begin(self, batch: Any) -> Any:
        """Returns it on the device, and copies nothing that is there already. `backward` ends it."""
        on_host = self._host_copies(batch)
        with self.run.reusing_device_copies({host: device for device, host in on_host.items()}):
            self._batch = self.run.microbatches(map_tensors(lambda tensor: on_host.get(tensor, tensor), batch))
            placed = next(self._batch)[0]
        self.run.keep_gradients_at_true_size()
        return placed

    def backward(self, loss: Tensor) -> None:
        self.run.backward(loss / self.run.data_ranks)
        next(self._batch, None)

    @contextmanager
    def running(self) -> Iterator[None]:
        try:
            with self.run.in_scope(), self.run.autocast():
                yield
        except BaseException:
            getattr(self._batch, "close", bool)()
            raise

    def call(self, function: Callable[[], Any]) -> Any:
        """For code that calls the model's parts, and not the model."""

        def in_autocast() -> Any:
            with self.run.autocast():
                return function()

        with self.running():
            return self.run.backend.call(in_autocast)

    def step(self, closure: Any = None) -> Any:  # type: ignore[override]
        loss = closure() if closure else None
        self.last, self._whole_state = self.run.update(), None
        self.grad_norm.copy_(self.last.grad_norm)
        return loss

    def gather_state(self) -> None:
        """Every rank calls it, for a trainer that then asks only the first for `state_dict`."""
        if not self.recipe.sharding.keeps_full_weights:
            self._whole_state = self.run.saver.optimizer_state().full_state_dict()

    def state_dict(self) -> dict[str, Any]:
        scale, state = self.run.loss_scale, self._whole_state
        self._whole_state = None
        state = self.members[0].state_dict() if state is None else state
        return state | ({_LOSS_SCALE: (scale.value, scale.good_steps)} if scale else {})

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.run.saver.optimizer_state().load_full(state_dict)
        if (scale := self.run.loss_scale) and _LOSS_SCALE in state_dict:
            scale.set(*state_dict[_LOSS_SCALE])

    def _host_copies(self, batch: Any) -> dict[Tensor, Tensor]:
        """For each entry on the GPU that the run reads on the host, a tensor there with the same values."""
        originals = self._originals
        self._originals = {}
        copies = {}
        for tensor in entries_read_on_host(batch).values():
            if tensor.is_cpu:
                continue
            original, version = originals.get(tensor, (None, None))
            if original is not None and version == private.version(tensor):
                copies[tensor] = original
            elif self.recipe.fusion.unpad:
                # This rank never had these values on the host. One wait costs less than computing the padding.
                copies[tensor] = tensor.cpu()
        return copies

    def _load_weights(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        return self.run.full_weights.load(state_dict, strict)
