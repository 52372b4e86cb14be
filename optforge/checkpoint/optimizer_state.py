"""An optimizer's state by the name of each weight, in one form whichever back end holds it.

State that has a value for each element of its weight is stored in shards, as the weight is. The rest is equal on all
ranks, and is stored once. For AdamW and the weight `wte.weight`:

    in shards:    optimizer.model.wte.weight.exp_avg and optimizer.model.wte.weight.exp_avg_sq
    in state.pt:  "model.wte.weight": {"sharded": ["exp_avg", "exp_avg_sq"], "rest": {"step": tensor(100.)}}

In this file a `parameter` is what the optimizer steps. Under ZeRO that is a flat view of part of the model's weight.
"""

import itertools
from collections import defaultdict
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from optforge.checkpoint.reader import MODEL, Checkpoint
from optforge.errors import RecipeError
from optforge.optim.elementwise import is_per_element
from optforge.optim.joint import class_name
from optforge.parallel.backend import Backend
from optforge.parallel.full_tensors import full_tensor, shard_of
from optforge.parallel.shards import Shard
from optforge.runtime.trees import local, map_tensors
from optforge.techniques.fusions.optimizer import move_step_counts

# These keys of a group say how this run computes, and not what, so they are neither stored nor loaded.
_KEYS_OF_THIS_RUN = ("params", "param_names", "fused", "foreach", "capturable", "differentiable")
_START_OVER = "To start over from its weights alone, use model.weights, or weights= in Python."


class OptimizerState:
    """Reads and writes the state of a run's optimizer. `keys` has the checkpoint's key of each weight."""

    def __init__(self, backend: Backend, keys: dict[Tensor, str]) -> None:
        self._backend = backend
        self._optimizer = backend.optimizer
        self._keys: dict[Tensor, str] = {}  # It has the optimizer's parameters, in their order.
        for parameter, weight in backend.weights_behind_optimizer().items():
            if weight not in keys:
                raise RecipeError(
                    f"The optimizer trains a tensor of shape {tuple(weight.shape)} that no checkpoint would hold. "
                    "Put it in the model's state dict, or give it to the optimizer before apply_recipe."
                )
            self._keys[parameter] = keys[weight]

    # To and from a checkpoint.

    def collect(self) -> tuple[dict[str, Shard], dict[str, Any]]:
        """Returns this rank's shards by key, and the rest as it goes into state.pt. All ranks have to call it."""
        shards: dict[str, Shard] = {}
        own_entries = {}
        for parameter, key in self._keys.items():
            state = self._optimizer.state.get(parameter)
            if not state:
                continue
            sharded = []
            rest = {}
            for name, value in state.items():
                if is_per_element(parameter, name, value):
                    sharded.append(name)
                    shards[_state_key(key, name)] = self._shard_of_state(parameter, value)
                else:
                    rest[name] = value
            rest = map_tensors(lambda tensor: full_tensor(self._backend, tensor).cpu(), rest)
            own_entries[key] = {"sharded": sharded, "rest": rest}

        # A rank has no state for the weights of another stage or partition. Where several have it, the first counts.
        entries = {}
        for their_entries in reversed(self._backend.mesh.all_ranks.gather(own_entries)):
            entries.update(their_entries)

        groups = [
            {"weights": self._keys_in(group), "options": _stored_options(group)}
            for group in self._optimizer.param_groups
        ]
        return shards, {"class": class_name(self._optimizer), "groups": groups, "state": entries}

    def check_fits(self, checkpoint: Checkpoint) -> None:
        """Refuses a checkpoint of another class of optimizer, or with other parameter groups."""
        stored = checkpoint.state["optimizer"]
        name = class_name(self._optimizer)
        if stored["class"] != name:
            raise RecipeError(
                f"{checkpoint.folder} was trained with {stored['class'] or 'none'}, not {name or 'none'}. {_START_OVER}"
            )

        stored_groups = _group_of_each([group["weights"] for group in stored["groups"]])
        own_groups = _group_of_each([self._keys_in(group) for group in self._optimizer.param_groups])
        for key in own_groups | stored_groups:
            there = stored_groups.get(key, "not trained")
            here = own_groups.get(key, "not trained")
            if there != here:
                raise RecipeError(
                    f"{key.removeprefix(MODEL)} is {there} in {checkpoint.folder}, and {here} in this "
                    f"optimizer. Use the same parameter groups. {_START_OVER}"
                )

    def load(self, checkpoint: Checkpoint) -> None:
        """Replaces the optimizer's state and options with the checkpoint's."""
        stored = checkpoint.state["optimizer"]
        self._optimizer.state = defaultdict(dict)  # A new object also tells a captured step to capture again.
        shards = {}
        for parameter, key in self._keys.items():
            entry = stored["state"].get(key)
            if entry is None or not self._backend.holds(parameter):
                continue
            state = self._placed_with(parameter, dict(entry["rest"]))
            for name in entry["sharded"]:
                # State that had its weight's dtype follows the weight, whose precision may be another in this run.
                dtype = checkpoint.dtype(_state_key(key, name))
                if dtype == checkpoint.dtype(key):
                    dtype = parameter.dtype
                state[name] = torch.zeros_like(parameter, dtype=dtype)
                shards[_state_key(key, name)] = self._shard_of_state(parameter, state[name])
            self._optimizer.state[parameter] = state
        checkpoint.read_into(shards)
        self._set_options([group["options"] for group in stored["groups"]])

    # To and from the state dict of an optimizer over the plain model, which a trainer stores.

    def full_state_dict(self) -> dict[str, Any]:
        """Gathers that state dict over the data-parallel ranks. Only the first gets the tensors that were sharded."""
        shards, stored = self.collect()
        ranks = self._backend.mesh.weight_group
        own_kinds = {key: (shard.shape, shard.values.dtype) for key, shard in shards.items()}
        kinds = {}
        for their_kinds in ranks.gather(own_kinds):
            kinds.update(their_kinds)

        state: dict[int, Any] = {}
        for number, (parameter, key) in enumerate(self._keys.items()):
            entry = stored["state"].get(key)
            if entry is None:
                continue
            state[number] = entry["rest"]
            # Each element must come from one rank alone. The ranks of the first replica are the first of the group.
            is_in_first_replica = ranks.rank < ranks.size // self._backend.copies_of(parameter)
            for name in entry["sharded"]:
                state_key = _state_key(key, name)
                shape, dtype = kinds[state_key]
                full = torch.zeros(shape, dtype=dtype, device=ranks.device)
                if is_in_first_replica and state_key in shards:
                    shards[state_key].write_into(full)
                ranks.merge_parts(full)
                state[number][name] = full.cpu() if ranks.rank == 0 else None

        numbers = itertools.count()
        groups = [
            group | {"params": [next(numbers) for _ in group["params"]]} for group in self._optimizer.param_groups
        ]
        return {"state": state, "param_groups": groups}

    def load_full(self, stored: dict[str, Any]) -> None:
        """Replaces the optimizer's state and options with those of such a state dict, which every rank has."""
        stored_sizes = [len(group["params"]) for group in stored["param_groups"]]
        own_sizes = [len(group["params"]) for group in self._optimizer.param_groups]
        if stored_sizes != own_sizes:
            raise RecipeError(
                f"The stored optimizer has groups of {stored_sizes} weights, and this one of {own_sizes}."
            )

        self._optimizer.state = defaultdict(dict)
        numbers = [number for group in stored["param_groups"] for number in group["params"]]
        for parameter, number in zip(self._keys, numbers, strict=True):
            if not self._backend.holds(parameter):
                continue
            like_full_weight = torch.empty(shard_of(self._backend, parameter).shape, device="meta")
            for name, value in stored["state"].get(number, {}).items():
                if is_per_element(like_full_weight, name, value):
                    dtype = parameter.dtype if value.is_floating_point() else value.dtype
                    own = torch.zeros_like(parameter, dtype=dtype)
                    self._shard_of_state(parameter, own).fill_from(value)
                else:
                    own = self._placed_with(parameter, value)
                self._optimizer.state[parameter][name] = own
        self._set_options([_stored_options(group) for group in stored["param_groups"]])

    def _set_options(self, options_by_group: list[dict[str, Any]]) -> None:
        groups = self._optimizer.param_groups
        for group, options in zip(groups, options_by_group, strict=False):
            for name, value in options.items():
                if isinstance(group.get(name), Tensor):  # A captured step reads the learning rate from this tensor.
                    group[name].copy_(torch.as_tensor(value))
                else:
                    group[name] = value
        if any(group.get("fused") or group.get("capturable") for group in groups):
            move_step_counts(self._optimizer)

    def _placed_with(self, parameter: Tensor, state: Any) -> Any:
        """Returns a copy of state that is not stored in shards, in which the tensors can be used with `parameter`."""

        def place(tensor: Tensor) -> Tensor:
            return self._backend.state_like(parameter, tensor) if tensor.ndim else tensor.clone()

        return map_tensors(place, state)

    def _keys_in(self, group: dict[str, Any]) -> list[str]:
        return [self._keys[parameter] for parameter in group["params"]]

    def _shard_of_state(self, parameter: Tensor, value: Tensor) -> Shard:
        """State with a value for each element covers the same boxes as its parameter."""
        return replace(shard_of(self._backend, parameter), values=local(value))


def _state_key(weight_key: str, name: str) -> str:
    return f"optimizer.{weight_key}.{name}"


def _stored_options(group: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in group.items() if name not in _KEYS_OF_THIS_RUN}


def _group_of_each(keys_by_group: list[list[str]]) -> dict[str, str]:
    """Returns, for each key, the words that say which group it is in."""
    return {key: f"in group {index}" for index, keys in enumerate(keys_by_group) for key in keys}
