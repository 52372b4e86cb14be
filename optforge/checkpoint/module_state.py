"""Sorts a module's state dict into what is read in place and what is not, and loads a plain model from a checkpoint."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from optforge.checkpoint.reader import MODEL, Checkpoint
from optforge.parallel.shards import Shard
from optforge.parallel.stored_weights import HALVES


@dataclass
class ModuleState:
    """The entries of a state dict, by key.

    Attributes:
        tensors: The dense parameters and buffers themselves, each under its first key. They are read in place.
        aliases: The first key of a tied tensor, by each of its other keys.
        objects: Extra state, and whatever a state dict hook makes. They go through `load_state_dict`.
    """

    tensors: dict[str, Tensor] = field(default_factory=dict)
    aliases: dict[str, str] = field(default_factory=dict)
    objects: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, model: nn.Module) -> "ModuleState":
        """Sorts the model's state dict, and copies nothing."""
        dense = {id(tensor) for tensor in (*model.parameters(), *model.buffers()) if not tensor.is_sparse}
        state = cls()
        first_keys: dict[int, str] = {}
        for key, value in model.state_dict(keep_vars=True).items():
            if id(value) not in dense:
                state.objects[key] = value
            elif id(value) in first_keys:
                state.aliases[key] = first_keys[id(value)]
            else:
                first_keys[id(value)] = key
                state.tensors[key] = value
        return state

    def check_fits(self, checkpoint: Checkpoint, shapes: Mapping[str, Sequence[int]]) -> None:
        """Refuses a checkpoint of another model. `shapes` has the full shape of each of `tensors`."""
        shapes_of_aliases = {alias: shapes[key] for alias, key in self.aliases.items()}
        checkpoint.check_fits({**shapes, **shapes_of_aliases})

    def load_objects(self, model: nn.Module, checkpoint: Checkpoint) -> None:
        """Loads the checkpoint's `objects` into the model."""
        if self.objects:
            model.load_state_dict(checkpoint.state["objects"], strict=False)


def widen_to(model: nn.Module, checkpoint: Checkpoint) -> None:
    """Widens the model's half-precision weights to the checkpoint's dtypes, so that reading it rounds nothing."""
    stored = checkpoint.shapes(MODEL)
    for key, weight in model.named_parameters():
        if key in stored and weight.dtype in HALVES:
            weight.data = weight.data.to(torch.promote_types(weight.dtype, checkpoint.dtype(MODEL + key)))


def load_plain(model: nn.Module, checkpoint: Checkpoint, rounds_base: bool = True) -> None:
    """Loads a checkpoint's weights into a model that is in no run.

    Args:
        model: The model, with the published values of any weights that the checkpoint leaves out. Its tensors on the
            meta device are only checked for their shapes.
        checkpoint: The checkpoint.
        rounds_base: Whether the weights that were quantized in training are rounded as they were then. Otherwise they
            are only checked.
    """
    widen_to(model, checkpoint)
    state = ModuleState.of(model)
    state.check_fits(checkpoint, {key: tensor.shape for key, tensor in state.tensors.items()})

    to_read = {}
    for key, tensor in state.tensors.items():
        if tensor.is_meta:
            continue
        if key in checkpoint.base.weights:
            as_trained = checkpoint.base.as_trained(key, tensor.detach())
            if rounds_base:
                tensor.data = as_trained
        else:
            to_read[MODEL + key] = Shard.full(tensor)
    checkpoint.read_into(to_read)
    state.load_objects(model, checkpoint)
