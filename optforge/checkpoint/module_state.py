"""Sorts a module's state dict into what is read in place and what is not, and loads a plain model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from optforge.checkpoint.reader import MODEL, Checkpoint
from optforge.parallel.shards import Shard


@dataclass
class ModuleState:
    tensors: dict[str, Tensor] = field(default_factory=dict)  # the parameters and buffers themselves, once each
    aliases: dict[str, str] = field(default_factory=dict)  # the other keys of tied ones
    objects: dict[str, Any] = field(default_factory=dict)  # extra state, and whatever a state dict hook makes

    @classmethod
    def of(cls, model: nn.Module) -> "ModuleState":
        own = {id(tensor) for tensor in (*model.parameters(), *model.buffers()) if not tensor.is_sparse}
        state, first_keys = cls(), dict[int, str]()
        for key, value in model.state_dict(keep_vars=True).items():
            if id(value) not in own:
                state.objects[key] = value
            elif first_keys.setdefault(id(value), key) == key:
                state.tensors[key] = value
            else:
                state.aliases[key] = first_keys[id(value)]
        return state

    def check_fits(self, checkpoint: Checkpoint, shapes: Mapping[str, Sequence[int]]) -> None:
        checkpoint.check_fits({key: shapes[self.aliases.get(key, key)] for key in (*self.tensors, *self.aliases)})

    def load_objects(self, model: nn.Module, checkpoint: Checkpoint) -> None:
        if self.objects:
            model.load_state_dict(checkpoint.state["objects"], strict=False)


def widen_to(model: nn.Module, checkpoint: Checkpoint) -> None:
    """So that reading the checkpoint rounds nothing."""
    stored = checkpoint.shapes(MODEL)
    for key, weight in model.named_parameters():
        if key in stored and weight.dtype in (torch.bfloat16, torch.float16):
            weight.data = weight.data.to(torch.promote_types(weight.dtype, checkpoint.dtype(MODEL + key)))


def load_plain(model: nn.Module, checkpoint: Checkpoint, rounds_base: bool = True) -> None:
    """Tensors on the meta device are only checked. So is a base that was quantized, without `rounds_base`."""
    widen_to(model, checkpoint)
    state = ModuleState.of(model)
    shards = {key: Shard.whole(tensor) for key, tensor in state.tensors.items()}
    state.check_fits(checkpoint, {key: shard.shape for key, shard in shards.items()})
    real = {key: shard for key, shard in shards.items() if not shard.values.is_meta}
    for key in real.keys() & checkpoint.base.weights.keys():
        as_trained = checkpoint.base.as_trained(key, real.pop(key).values)
        if rounds_base:
            state.tensors[key].data = as_trained
    checkpoint.read_into({MODEL + key: shard for key, shard in real.items()})
    state.load_objects(model, checkpoint)
