"""A run's full weights, whatever each rank holds of them: as a state dict, both ways, and as a plain model.

The plain model is a twin, a copy of the model's structure that was made before the recipe was applied. It has no hooks,
no shards and no quantized layers. Its weights are empty, except inside `gathered` and `on_host`.
"""

import functools
from collections.abc import Container, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from optforge.checkpoint.module_state import ModuleState
from optforge.checkpoint.saving_guard import SavingGuard, refuse_copies, refuse_loading_full_weights
from optforge.errors import RecipeError
from optforge.kernels.quantize import QuantizedLayout
from optforge.parallel.backend import Backend
from optforge.parallel.full_tensors import full_tensor, shard_of
from optforge.parallel.shapes import Shape, compare_shapes
from optforge.recipe.recipe import Recipe
from optforge.runtime import private
from optforge.runtime.trees import map_tensors
from optforge.tracing.weightless import weightless_copy

# None if the model needs no twin. A model that cannot be copied has the refusal, which is raised only when it matters.
Twin = nn.Module | RecipeError | None


class Unmatched(NamedTuple):
    """The keys that a load has passed over, as `nn.Module.load_state_dict` returns them."""

    missing_keys: list[str]
    unexpected_keys: list[str]


def plain_twin(model: nn.Module, recipe: Recipe) -> Twin:
    """Makes the model's twin. Call it before the recipe is applied."""
    is_split = not recipe.sharding.keeps_full_weights or recipe.pipeline.is_on or recipe.is_model_parallel
    if not is_split and not recipe.quantization.is_on:
        return None
    try:
        return weightless_copy(model, "Use run.state_dict().")
    except RecipeError as error:
        return RecipeError(str(error).replace("A copy of the model is traced", "run.gathered() needs a copy"))


class FullWeights:
    """Gathers and loads the full weights of a run. All ranks have to call each method together.

    Making one also guards the model, so that a rank's part of it is not copied, saved or loaded as if it were all.
    """

    def __init__(self, backend: Backend, twin: Twin) -> None:
        self._backend = backend
        self._model = backend.model
        self._twin = twin
        self._world = backend.mesh.all_ranks

        recipe = backend.target.recipe
        # These stay split even after the run is closed, so their guards stay too.
        stays_split = recipe.sharding.gathers_weights or recipe.pipeline.is_on or recipe.tensor_parallel > 1
        if twin is not None:
            refuse_copies(self._model, until_closed=None if stays_split else backend.target.patches)
        if stays_split:
            refuse_loading_full_weights(self._model)
        self.guard = SavingGuard(refuses_reading=not backend.has_dtensors or recipe.pipeline.is_on)
        if stays_split and self._world.size > 1:
            self.guard.protect(self._model)

    def state_dict(self, keep: bool) -> dict[str, Any]:
        """Returns a copy on the host of the plain model's state dict. A rank that does not `keep` it gets {}."""
        self._backend.release()
        quantized = self._quantized_layouts()

        @functools.cache  # Tied weights stay one tensor.
        def copy_to_host(tensor: Tensor) -> Tensor | None:
            full = self._decoded_full_tensor(tensor, quantized)
            return full.to("cpu", copy=True) if keep else None

        state = map_tensors(copy_to_host, self._model.state_dict(keep_vars=True))
        return state if keep else {}

    @torch.no_grad()
    def load(self, state: Mapping[str, Any], strict: bool = True) -> Unmatched:
        """Loads a state dict of the plain model. If any rank passes an empty one, all ranks get the first rank's."""
        self._backend.release()
        world = self._world
        own = ModuleState.of(self._model)
        quantized = self._quantized_layouts()
        shards = {key: shard_of(self._backend, tensor) for key, tensor in own.tensors.items()}

        shapes: dict[str, Shape | None] = {}
        for key, shard in shards.items():
            layout = quantized.get(own.tensors[key])
            shapes[key] = (*shard.shape[:-1], layout.columns) if layout else tuple(shard.shape)
        for alias, key in own.aliases.items():
            shapes[alias] = shapes[key]
        for key in own.objects:
            shapes[key] = None

        def check() -> Unmatched | None:
            leaves_it_to_first_rank = world.rank > 0 and state == {}
            return None if leaves_it_to_first_rank else _check_fits(state, shapes, strict)

        unmatched, *_ = world.on_each(check)
        only_first_has_it = not all(world.gather(len(state)))

        # A tied weight is loaded once, from the last of its keys.
        given_keys = [key for key in world.broadcast(list(state)) if key in own.tensors or key in own.aliases]
        given_key_of = {own.aliases.get(key, key): key for key in given_keys}
        for key, given_key in given_key_of.items():
            value = world.broadcast(state.get(given_key)) if only_first_has_it else state[given_key]
            if hasattr(value, "full_tensor"):  # PEFT shards what it loads.
                value = value.full_tensor()
            layout = quantized.get(own.tensors[key])
            shards[key].fill_from(layout.encode(value, world.device) if layout else value)

        objects = world.broadcast({key: state[key] for key in own.objects if key in state})
        if objects:
            nn.Module.load_state_dict(self._model, objects, strict=False)
        self._backend.weights_loaded()
        return unmatched

    @contextmanager
    def gathered(self) -> Iterator[nn.Module]:
        """Gives the plain model with its full weights on the run's device, for reading."""
        if self._twin is None:
            yield self._model
            return
        with self._filled_twin(self._world.device, skipped=()) as twin:
            versions = {name: private.version(weight) for name, weight in twin.named_parameters()}
            yield twin
            for name, weight in twin.named_parameters():
                if private.version(weight) != versions[name]:
                    raise RecipeError(
                        f"{name} was changed in run.gathered(), which is for reading. Use run.load_state_dict."
                    )

    def on_host(self, keep: bool, quantized_too: bool) -> AbstractContextManager[nn.Module]:
        """Gives the plain model with its full weights on the host, for saving.

        Args:
            keep: Whether this rank gets the values. The others only take part in the gathers.
            quantized_too: Whether the quantized weights are decoded too. Otherwise they stay empty.
        """
        device = torch.device("cpu") if keep else None
        skipped = () if quantized_too else self._backend.target.quantized
        return self._filled_twin(device, skipped)

    @contextmanager
    def _filled_twin(self, device: torch.device | None, skipped: Container[str]) -> Iterator[nn.Module]:
        twin = self._twin
        if twin is None:
            raise RecipeError("The model has its whole weights.")
        if isinstance(twin, RecipeError):
            raise twin
        self._backend.release()

        for name, module in twin.named_modules():
            live = self._model.get_submodule(name)
            module.training = live.training
            if "generation_config" in vars(live):
                vars(module)["generation_config"] = live.generation_config
            for attribute, buffer in live.named_buffers(recurse=False, remove_duplicate=False):
                setattr(module, attribute, full_tensor(self._backend, buffer).to(device, copy=True))

        quantized = self._quantized_layouts()
        for name, weight in twin.named_parameters():
            weight.data = weight.new_empty(0)
            if name not in skipped:
                full = self._decoded_full_tensor(self._model.get_parameter(name), quantized)
                if device is not None:
                    weight.data = full.to(device)
        try:
            yield twin
        finally:
            for weight in twin.parameters():
                weight.data = weight.new_empty(0)
                weight.grad = None

    def _quantized_layouts(self) -> dict[Tensor, QuantizedLayout]:
        return {self._model.get_parameter(name): layout for name, layout in self._backend.target.quantized.items()}

    def _decoded_full_tensor(self, tensor: Tensor, quantized: dict[Tensor, QuantizedLayout]) -> Tensor:
        full = full_tensor(self._backend, tensor)
        return quantized[tensor].decode(full) if tensor in quantized else full


def _check_fits(state: object, shapes: Mapping[str, Shape | None], strict: bool) -> Unmatched:
    """Refuses a state dict that cannot be loaded, and otherwise returns the keys that will be passed over."""
    fix = "Pass what run.state_dict() gave."
    if not isinstance(state, Mapping):
        raise RecipeError(f"run.load_state_dict got a {type(state).__name__}. {fix}")
    differences = compare_shapes({key: getattr(value, "shape", ()) for key, value in state.items()}, shapes)
    if strict and differences.missing:
        raise RecipeError(f"{differences.missing[0]} is only in the model. {fix}")
    if differences.mismatched:
        key, stored, in_model = differences.mismatched[0]
        raise RecipeError(f"{key} is {stored} in the state dict, and {in_model} in the model. {fix}")
    if strict and differences.unexpected:
        raise RecipeError(f"{differences.unexpected[0]} is only in the state dict. {fix}")
    return Unmatched(differences.missing, differences.unexpected)
