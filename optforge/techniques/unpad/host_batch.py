"""What the host knows of the running micro-batch: where its padding and its labels are.

This is read from the batch before it is copied to the GPU. So choosing the shapes of an unpadded pass never waits for
the device.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from optforge.runtime import private
from optforge.runtime.trees import tensors_in
from optforge.techniques.unpad.rows import Packed

_DECODER_INPUTS = ("input_ids", "attention_mask", "position_ids")


class DeviceInput(NamedTuple):
    """One of the batch's tensors on the device. Its version counter shows whether it is changed in place later."""

    tensor: Tensor
    version: int


@dataclass
class HostBatch:
    """The facts about one micro-batch. Each mask is (batch, length), or None if the host cannot know it."""

    inputs: dict[str, DeviceInput]  # what the decoder should be given
    real: np.ndarray | None  # the tokens that are not padding
    labelled: np.ndarray | None  # the positions whose outputs have a label
    has_known_loss: bool  # whether the run's loss is known to read only the labelled positions
    has_data: bool  # false for a dummy micro-batch, which only keeps the ranks in step
    has_packed_rows: bool
    packed: Packed | None  # the limits for varlen attention, if packed rows may use it

    # These change while the micro-batch runs.
    is_scored_by_run: bool = False  # The run's loss scores it, and not code in the user's own loop.
    is_in_one_row: bool = False  # The decoder has been given the batch without its padding.
    computed_tokens: int | None = None  # the number of positions that the decoder then computed

    @property
    def shape(self) -> torch.Size:
        """The shape of the input_ids."""
        return self.inputs["input_ids"].tensor.shape

    @property
    def has_padding(self) -> bool:
        """Whether it is known to have both padding and tokens."""
        return self.real is not None and not self.real.all() and bool(self.real.any())

    @property
    def reads_only_labelled(self) -> bool:
        """Whether the outputs will go to a loss that is known to read only the labelled positions."""
        return self.has_known_loss and self.is_scored_by_run

    def describes(self, arguments: dict[str, Any]) -> bool:
        """Returns whether a call of the decoder gets this very batch, unchanged, and nothing that cannot be unpadded.

        The model's code around the decoder may add a prompt, change the mask or pass a cache. The facts on the host
        would then be about other tensors.
        """
        if arguments.get("use_cache") or "past_key_values" in arguments:
            return False
        if set(self.inputs) != set(_DECODER_INPUTS) & set(arguments):
            return False
        for name, given in self.inputs.items():
            if arguments[name] is not given.tensor or private.version(given.tensor) != given.version:
                return False

        # Any other tensor has to be a scalar, or to have one entry for each token or for each column.
        shape = self.shape
        return all(tensor.shape in ((), shape, (1, shape[1])) for tensor in tensors_in(arguments))


def decoder_inputs(inputs: Any) -> dict[str, Tensor]:
    """Returns a batch's input_ids, attention_mask and position_ids, as far as it has them.

    A bare tensor counts as the input_ids. The result is empty unless the batch has integer input_ids, and all three
    have two dimensions.
    """
    named = inputs if isinstance(inputs, Mapping) else {"input_ids": inputs}
    found = {name: named[name] for name in _DECODER_INPUTS if isinstance(named.get(name), Tensor)}
    tokens = found.get("input_ids")
    if tokens is None or not tokens.numel() or tokens.is_floating_point():
        return {}
    if any(tensor.ndim != 2 for tensor in found.values()):
        return {}
    return found


def read_on_host(tensor: Any, shape: torch.Size) -> np.ndarray | None:
    """Returns the values of a plain CPU tensor of this `shape` as integers, and None for anything else."""
    if type(tensor) is not Tensor or not tensor.is_cpu or tensor.shape != shape:
        return None
    return np.from_dlpack(tensor.detach().long())  # This can only view host memory, so it can never wait for a GPU.
