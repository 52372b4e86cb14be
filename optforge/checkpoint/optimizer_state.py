"""An optimizer's state by parameter name, the same whichever back end holds it."""

import functools
import itertools
from collections import defaultdict
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from optforge.checkpoint.reader import Checkpoint
from optforge.errors import RecipeError
from optforge.optim.elementwise import is_per_element
from optforge.optim.joint import class_name
from optforge.parallel.backend import Backend
from optforge.parallel.shards import Shard
from optforge.runtime.trees import local, map_tensors
from optforge.techniques.fusions.switches import move_step_counts

_PREFIX = "optimizer."
_OF_THIS_RUN = ("params", "param_names", "fused", "foreach", "capturable", "differentiable")  # how it computes
_START_OVER = "To start over from its weights alone, use model.weights, or weights= in Python."


class OptimizerState:
    def __init__(self, backend: Backend, keys: dict[Tensor, str]) -> None:
        """`keys` has the checkpoint's key of each weight."""
        self.backend, self.optimizer = backend, backend.optimizer
        weights = backend.weights_behind_optimizer()
        missing = [weight for weight in weights.values() if weight not in keys]
        if missing:
            raise RecipeError(
                f"The optimizer trains a tensor of shape {tuple(missing[0].shape)} that no checkpoint would hold. "
                "Put it in the model's state dict, or give it to the optimizer before apply_recipe."
            )
        self.keys = {held: keys[weight] for held, weight in weights.items()}

    def collect(self) -> tuple[dict[str, Shard], dict[str, Any]]:
        """What has a value for each element, as shards, and the rest, which is whole on every rank."""
        shards: dict[str, Shard] = {}
        values = {}
        for held, key in self.keys.items():
            own = self.optimizer.state.get(held, {})
            sharded = [name for name, value in own.items() if is_per_element(held, name, value)]
            shards |= {f"{_PREFIX}{key}.{name}": self._shard(held, own[name]) for name in sharded}
            rest = {name: value for name, value in own.items() if name not in sharded}
            if own:
                values[key] = {"sharded": sharded, "rest": map_tensors(lambda t: self.backend.whole(t).cpu(), rest)}
        by_rank = self.backend.mesh.all_ranks.gather(values)
        merged = {key: value for each in reversed(by_rank) for key, value in each.items()}
        groups = [
            {"weights": self._keys_of(group), "options": {k: v for k, v in group.items() if k not in _OF_THIS_RUN}}
            for group in self.optimizer.param_groups
        ]
        return shards, {"class": class_name(self.optimizer), "groups": groups, "state": merged}

    def check_fits(self, checkpoint: Checkpoint) -> None:
        stored, name = checkpoint.state["optimizer"], class_name(self.optimizer)
        if stored["class"] != name:
            raise RecipeError(
                f"{checkpoint.folder} was trained with {stored['class'] or 'none'}, not {name or 'none'}. {_START_OVER}"
            )
        there = {key: index for index, group in enumerate(stored["groups"]) for key in group["weights"]}
        here = {key: index for index, group in enumerate(self.optimizer.param_groups) for key in self._keys_of(group)}
        for key in (key for key in here | there if here.get(key) != there.get(key)):
            places = [f"in group {each[key]}" if key in each else "not trained" for each in (there, here)]
            raise RecipeError(
                f"{key.removeprefix('model.')} is {places[0]} in {checkpoint.folder}, and {places[1]} in this "
                f"optimizer. Use the same parameter groups. {_START_OVER}"
            )

    def load(self, checkpoint: Checkpoint) -> None:
        stored, shards = checkpoint.state["optimizer"], {}
        self.optimizer.state = defaultdict(dict)  # a new one, which also tells a captured step to capture again
        for held, key in self.keys.items():
            if key not in stored["state"] or not self.backend.holds(held):
                continue
            rest = stored["state"][key]["rest"]
            own = map_tensors(functools.partial(self._placed, held), dict(rest))
            for name in stored["state"][key]["sharded"]:
                dtype = checkpoint.dtype(f"{_PREFIX}{key}.{name}")
                own[name] = torch.zeros_like(held, dtype=held.dtype if dtype == checkpoint.dtype(key) else dtype)
                shards[f"{_PREFIX}{key}.{name}"] = self._shard(held, own[name])
            self.optimizer.state[held] = own
        checkpoint.read_into(shards)
        self._set_options([saved["options"] for saved in stored["groups"]])

    def full_state_dict(self) -> dict[str, Any]:
        """As an optimizer over the plain model gives it, for data ranks. Only the first gets the tensors."""
        (shards, facts), ranks = self.collect(), self.backend.weight_group
        kinds = {
            k: v
            for each in ranks.gather({k: (s.shape, s.values.dtype) for k, s in shards.items()})
            for k, v in each.items()
        }
        state: dict[int, Any] = {}
        for index, (held, key) in enumerate(self.keys.items()):
            for name in facts["state"].get(key, {}).get("sharded", ()):
                shape, dtype = kinds[path := f"{_PREFIX}{key}.{name}"]
                whole = torch.zeros(shape, dtype=dtype, device=ranks.device)
                if path in shards and ranks.rank < ranks.size // self.backend.copies_of(held):
                    shards[path].write_into(whole)
                ranks.merge_parts(whole)
                facts["state"][key]["rest"][name] = None if ranks.rank else whole.cpu()
            state |= {index: facts["state"][key]["rest"]} if key in facts["state"] else {}
        numbers = itertools.count()
        groups = [group | {"params": [next(numbers) for _ in group["params"]]} for group in self.optimizer.param_groups]
        return {"state": state, "param_groups": groups}

    def load_full(self, stored: dict[str, Any]) -> None:
        """From the state dict of an optimizer over the plain model."""
        sizes = [
            [len(group["params"]) for group in groups]
            for groups in (stored["param_groups"], self.optimizer.param_groups)
        ]
        if sizes[0] != sizes[1]:
            raise RecipeError(f"The stored optimizer has groups of {sizes[0]} weights, and this one of {sizes[1]}.")
        self.optimizer.state = defaultdict(dict)
        for held, number in zip(
            self.keys, (n for group in stored["param_groups"] for n in group["params"]), strict=True
        ):
            whole = torch.empty(self.backend.shard_of(held).shape, device="meta")
            for name, value in stored["state"].get(number, {}).items() if self.backend.holds(held) else ():
                if is_per_element(whole, name, value):
                    own = torch.zeros_like(held, dtype=None if value.is_floating_point() else value.dtype)
                    self._shard(held, own).fill_from(value)
                else:
                    own = map_tensors(functools.partial(self._placed, held), value)
                self.optimizer.state[held][name] = own
        self._set_options(
            [{k: v for k, v in group.items() if k not in _OF_THIS_RUN} for group in stored["param_groups"]]
        )

    def _set_options(self, groups: list[dict[str, Any]]) -> None:
        for group, options in zip(self.optimizer.param_groups, groups, strict=False):
            for name, value in options.items():
                if isinstance(group.get(name), Tensor):
                    group[name].copy_(torch.as_tensor(value))
                else:
                    group[name] = value
        if any(group.get("fused") or group.get("capturable") for group in self.optimizer.param_groups):
            move_step_counts(self.optimizer)

    def _placed(self, held: Tensor, value: Tensor) -> Tensor:
        return self.backend.state_like(held, value) if value.ndim else value.clone()

    def _keys_of(self, group: dict[str, Any]) -> list[str]:
        return [self.keys[held] for held in group["params"]]

    def _shard(self, held: Tensor, value: Tensor) -> Shard:
        return replace(self.backend.shard_of(held), values=local(value))
