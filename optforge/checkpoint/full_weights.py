"""A run's weights whole, whatever a rank holds of them: as a state dict, both ways, and as a plain model."""

import functools
from collections.abc import Container, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from optforge.checkpoint.module_state import ModuleState
from optforge.checkpoint.saving_guard import SavingGuard
from optforge.errors import RecipeError
from optforge.parallel.backend import Backend
from optforge.recipe.recipe import Recipe
from optforge.runtime import private
from optforge.runtime.trees import map_tensors
from optforge.tracing.weightless import weightless_copy


class Unmatched(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


def plain_twin(model: nn.Module, recipe: Recipe) -> nn.Module | RecipeError | None:
    """Make it before the recipe is applied. A model that keeps its weights as they are needs none."""
    if recipe.sharding.keeps_full_weights and not (
        recipe.pipeline.is_on or recipe.is_model_parallel or recipe.quantization.is_on
    ):
        return None
    try:
        return weightless_copy(model, "Use run.state_dict().")
    except RecipeError as error:  # it matters only to `gathered`
        return RecipeError(str(error).replace("A copy of the model is traced", "run.gathered() needs a copy"))


class FullWeights:
    def __init__(self, backend: Backend, twin: nn.Module | RecipeError | None) -> None:
        self.backend, self.model, self.twin, self.world = backend, backend.model, twin, backend.mesh.all_ranks
        recipe = backend.recipe
        stays_in_parts = recipe.sharding.gathers_weights or recipe.pipeline.is_on or recipe.tensor_parallel > 1
        for module in self.model.modules() if twin is not None else ():
            if next(module.parameters(), None) is not None:
                vars(module)["__deepcopy__"] = _refuse_copy
                if not stays_in_parts:
                    backend.patches.callback(vars(module).pop, "__deepcopy__")
        if stays_in_parts:
            self.model.register_load_state_dict_pre_hook(_refuse_whole_values)
        self.guard = SavingGuard(refuses_reading=not backend.has_dtensors or recipe.pipeline.is_on)
        if stays_in_parts and self.world.size > 1:
            self.guard.protect(self.model)

    def state_dict(self, keep: bool) -> dict[str, Any]:
        self.backend.release()

        @functools.cache  # tied weights stay one tensor
        def copy(tensor: Tensor) -> Tensor | None:
            whole = self._whole(tensor, quantized_layouts)
            return whole.to("cpu", copy=True) if keep else None

        quantized_layouts = self._packings()
        copied = map_tensors(copy, self.model.state_dict(keep_vars=True))
        return copied if keep else {}

    @torch.no_grad()
    def load(self, state: Mapping[str, Any], strict: bool = True) -> Unmatched:
        """Ranks that pass an empty one get the first rank's."""
        self.backend.release()
        own, quantized_layouts, world = ModuleState.of(self.model), self._packings(), self.world
        shards = {key: self.backend.shard_of(tensor) for key, tensor in own.tensors.items()}
        shapes = {key: tuple(shard.shape) for key, shard in shards.items()}
        shapes |= {
            key: (shapes[key][0], quantized_layouts[w].columns)
            for key, w in own.tensors.items()
            if w in quantized_layouts
        }
        shapes |= {alias: shapes[key] for alias, key in own.aliases.items()}
        world.on_each(
            lambda: _check_fits(state, shapes, own.objects, strict) if state != {} or not world.rank else None
        )
        from_first, given = not all(world.gather(len(state))), dict.fromkeys(world.broadcast(list(state)))
        for key, source in {own.aliases.get(key, key): key for key in given if key in shapes}.items():
            whole = world.broadcast(state.get(source)) if from_first else state[source]
            whole = whole.full_tensor() if hasattr(whole, "full_tensor") else whole  # peft shards what it loads
            packing = quantized_layouts.get(own.tensors[key])
            shards[key].fill_from(packing.encode(whole, world.device) if packing else whole)
        if objects := world.broadcast({key: state[key] for key in own.objects if key in state}):
            nn.Module.load_state_dict(self.model, objects, strict=False)
        self.backend.weights_loaded()
        known = shapes | own.objects
        return Unmatched([key for key in known if key not in given], [key for key in given if key not in known])

    @contextmanager
    def gathered(self) -> Iterator[nn.Module]:
        if self.twin is None:
            yield self.model
            return
        with self._filled(self.world.device, skipped=()) as twin:
            versions = {name: private.version(weight) for name, weight in twin.named_parameters()}
            yield twin
            for name in (name for name, w in twin.named_parameters() if private.version(w) != versions[name]):
                raise RecipeError(
                    f"{name} was changed in run.gathered(), which is for reading. Use run.load_state_dict."
                )

    def on_host(self, keep: bool, packed_too: bool) -> AbstractContextManager[nn.Module]:
        """For saving. Only ranks that `keep` get the values."""
        return self._filled(torch.device("cpu") if keep else None, () if packed_too else self.backend.target.quantized)

    @contextmanager
    def _filled(self, device: torch.device | None, skipped: Container[str]) -> Iterator[nn.Module]:
        if not isinstance(twin := self.twin, nn.Module):
            raise twin or RecipeError("The model has its whole weights.")
        self.backend.release()
        quantized_layouts = self._packings()
        for name, module in twin.named_modules():
            live = self.model.get_submodule(name)
            module.training = live.training
            vars(module).update({key: value for key, value in vars(live).items() if key == "generation_config"})
            for key, buffer in live.named_buffers(recurse=False, remove_duplicate=False):
                setattr(module, key, self.backend.whole(buffer).to(device, copy=True))
        for name, weight in twin.named_parameters():
            whole = None if name in skipped else self._whole(self.model.get_parameter(name), quantized_layouts)
            weight.data = weight.new_empty(0) if whole is None or device is None else whole.to(device)
        try:
            yield twin
        finally:
            for weight in twin.parameters():
                weight.data, weight.grad = weight.new_empty(0), None

    def _packings(self) -> dict[Tensor, Any]:
        return {self.model.get_parameter(name): each for name, each in self.backend.target.quantized.items()}

    def _whole(self, tensor: Tensor, quantized_layouts: dict[Tensor, Any]) -> Tensor:
        whole = self.backend.whole(tensor)
        return quantized_layouts[tensor].decode(whole) if tensor in quantized_layouts else whole


def _check_fits(state: Any, shapes: dict[str, tuple[int, ...]], objects: Mapping[str, Any], strict: bool) -> None:
    fix = "Pass what run.state_dict() gave."
    if not isinstance(state, Mapping):
        raise RecipeError(f"run.load_state_dict got a {type(state).__name__}. {fix}")
    for key in dict.fromkeys([*shapes, *objects, *state]):
        if strict and (key not in state or not (key in shapes or key in objects)):
            raise RecipeError(f"{key} is only in the {'state dict' if key in state else 'model'}. {fix}")
        if key in shapes and key in state and (found := tuple(getattr(state[key], "shape", ()))) != shapes[key]:
            raise RecipeError(f"{key} is {found} in the state dict, and {shapes[key]} in the model. {fix}")


def _refuse_copy(_: Any) -> None:
    raise RecipeError(
        "A copy of this model would not have its whole weights. Copy it before apply_recipe, or copy `whole` in "
        "`with run.gathered() as whole`. The same goes for AveragedModel."
    )


def _refuse_whole_values(model: nn.Module, state: Mapping[str, Any], prefix: str, *_: Any) -> None:
    for name, weight in model.named_parameters():
        if isinstance(value := state.get(prefix + name), Tensor):
            is_cut = hasattr(weight, "device_mesh") != hasattr(value, "device_mesh") or value.shape != weight.shape
            if is_cut or hasattr(weight, "on_another_stage"):
                raise RecipeError(f"This rank holds only a part of {name}. Use run.load_state_dict.")
