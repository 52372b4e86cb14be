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
from optforge.techniques.unpad.rows import Packed, tokens_of
from optforge.techniques.unpad.varlen_masks import DeferredMask, MaskDeferral, deferred_masks_in

_DECODER_INPUTS = ("input_ids", "attention_mask", "position_ids")
_CACHES = ("cache", "past_key_values", "cache_params")  # Each is a name that transformers has had for it.


class DeviceInput(NamedTuple):
    """One of the batch's tensors on the device. Its version counter shows whether it is changed in place later."""

    tensor: Tensor
    version: int


@dataclass
class HostBatch:
    """The facts about one micro-batch. Each mask is (batch, length), or None if the host cannot know it."""

    inputs: dict[str, DeviceInput]  # what the decoder should be given
    has_data: bool  # false for a dummy micro-batch, which only keeps the ranks in step
    has_only_text: bool  # whether it has no images, token types or other inputs of the kind
    real: np.ndarray | None = None  # the tokens that are not padding
    labelled: np.ndarray | None = None  # the positions whose outputs have a label
    has_known_loss: bool = False  # whether the run's loss is known to read only the labelled positions
    is_full: bool = False  # whether it is known that no mask hides a token, and that the positions count up in each row
    has_packed_rows: bool = False
    packed: Packed | None = None  # the limits for varlen attention, if packed rows may use it
    host_positions: np.ndarray | None = None  # the position_ids. A CUDA graph must not depend on them, and has none.
    shared_lengths: np.ndarray | None = None  # what each row begins with like the one before, if the loss asks for that

    # These change while the micro-batch runs.
    is_scored_by_run: bool = False  # The run's loss scores it, and not code in the user's own loop.
    is_in_one_row: bool = False  # The decoder has been given the batch without its padding.
    computed_tokens: int | None = None  # the number of positions that the decoder then computed
    deferral: MaskDeferral | None = None  # It is set while the model around the decoder runs on this very batch.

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

    def is_given(self, arguments: dict[str, Any]) -> bool:
        """Returns whether a call gets this very batch, unchanged, and asks for no cache.

        The model's code around the decoder may add a prompt, change the mask or pass a cache. The facts on the host
        would then be about other tensors.
        """
        if arguments.get("use_cache") or has_cache(arguments):
            return False
        if set(self.inputs) != set(_DECODER_INPUTS) & set(arguments):
            return False
        return all(self.is_own(name, arguments[name]) for name in self.inputs)

    def is_own(self, name: str, value: Any) -> bool:
        """Returns whether `value` is the batch's input of this name, unchanged. None stands for one that it lacks."""
        given = self.inputs.get(name)
        if given is None:
            return value is None
        return value is given.tensor and private.version(given.tensor) == given.version

    def describes(self, arguments: dict[str, Any]) -> bool:
        """Returns whether a call of the decoder is on this batch, and gets nothing that cannot be unpadded."""
        is_this_batch = self.is_given(arguments) if self.deferral is None else self._is_handed_on(arguments)
        logits_to_keep = arguments.get("logits_to_keep", 0)  # Gemma 4's decoder then drops the earlier tokens itself.
        if not is_this_batch or isinstance(logits_to_keep, Tensor) or logits_to_keep:
            return False
        if "encoder_hidden_states" in arguments:  # These belong to other tokens, even if they have the batch's shape.
            return False

        # Any other tensor has to be a scalar, or to have an entry for each token or for each column.
        batch, length = self.shape
        picks_tokens = any(getattr(value, "dtype", None) == torch.bool for value in _beside_mask(arguments).values())
        for name, value in _beside_mask(arguments).items():
            if isinstance(value, Tensor):
                sizes = value.shape[-2:] if name == "position_ids" else value.shape[:2]
                if sizes not in ((), (batch, length), (1, length)):
                    return False
            # Qwen3-VL passes lists of features with a row for each token that a mask picks. Those keep their order.
            elif not all(picks_tokens and tensor.ndim == 2 for tensor in tensors_in(value)):
                return False
        return True

    def _is_handed_on(self, arguments: dict[str, Any]) -> bool:
        """Returns whether the model, which was given this batch, calls its decoder on the same tokens."""
        if has_cache(without_empty_cache(arguments)) or not {"input_ids", "inputs_embeds"} & set(arguments):
            return False
        if tokens_of(arguments).shape[:2] != self.shape:
            return False
        if self.has_packed_rows and not self.is_own("position_ids", arguments.get("position_ids")):
            return False

        mask = arguments.get("attention_mask")
        deferred = deferred_masks_in(mask)
        if not deferred:
            return self.is_own("attention_mask", mask)
        others = [each for each in tensors_in(mask) if not isinstance(each, DeferredMask)]
        return all(each.pattern is not None for each in deferred) and all(each.ndim == 2 for each in others)


def has_cache(arguments: Mapping[str, Any]) -> bool:
    """Returns whether a call gets a key/value cache."""
    return any(name in arguments for name in _CACHES)


def without_cache(arguments: dict[str, Any]) -> dict[str, Any]:
    """Returns a call's arguments without its cache."""
    return {name: value for name, value in arguments.items() if name not in _CACHES}


def without_empty_cache(arguments: dict[str, Any]) -> dict[str, Any]:
    """Drops a cache that holds nothing yet, such as the one that SmolVLM makes for its decoder without being asked."""
    caches = [arguments[name] for name in _CACHES if name in arguments]
    are_empty = all(hasattr(cache, "get_seq_length") and cache.get_seq_length() == 0 for cache in caches)
    return without_cache(arguments) if are_empty else arguments


def _beside_mask(arguments: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if name not in ("attention_mask", *_CACHES)}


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
