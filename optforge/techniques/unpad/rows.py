"""Calls a decoder with varlen attention, on a padded batch (`Padded`) or on a packed one (`Packed`).

A padded batch is flattened into one row of its real tokens, and the outputs are put back into the padded shape. With
"." for padding:

    input_ids    a b c .        input_ids       a b c d e f
                 d e . .   ->   position_ids    0 1 2 0 1 0
                 f . . .        cu_seqlens      0 3 5 6

Two kinds of token may follow the real ones in that row:

- A *leading pad* is the pad just before a record that is padded on the left. Its output predicts the record's first
  token, so a loss may read it. It runs too, and attends to nothing, as it does under the padded mask.
- *Filler* rounds the row's length up, by 6% at most, so that kernels and compiled graphs meet few shapes. Its outputs
  are dropped.

A packed batch keeps its shape. It only gets cu_seqlens, which follow from its position_ids.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from optforge.kernels.sizes import SIZES_AN_OCTAVE, rounded_up
from optforge.kernels.varlen_attention import varlen_mask
from optforge.runtime.scattered import Scattered
from optforge.runtime.trees import map_tensors

# A batch is padded on the right only, or has padding on the left too, or is packed. Each form has its own parity check.
Form = Literal["right", "left", "packed"]


@dataclass(frozen=True)
class Padded:
    """A padded batch, as the host knows it. Nothing here waits for the GPU."""

    real: np.ndarray  # (batch, length), true for a token and false for padding

    @property
    def form(self) -> Form:
        """Whether any row is padded on the left."""
        return "left" if self.leading_pads.any() else "right"

    @property
    def longest(self) -> int:
        """The number of tokens in the longest record."""
        return int(self.real.sum(1).max())

    @property
    def leading_pads(self) -> np.ndarray:
        """A mask of the pads that a real token follows."""
        next_is_real = np.pad(self.real[:, 1:], ((0, 0), (0, 1)))
        return ~self.real & next_is_real

    @property
    def computed(self) -> np.ndarray:
        """A mask of the positions whose outputs are the same with and without the padding."""
        return self.real | self.leading_pads

    @property
    def has_holes(self) -> bool:
        """Whether a row has padding between two of its tokens."""
        follows_a_token = self.real.cumsum(1) > 0
        return bool((self.leading_pads & follows_a_token).any())

    def cu_seqlens(self, total: int) -> np.ndarray:
        """Returns cu_seqlens for a row of `total` tokens: the real records, and then the leading pads and the filler.

        That tail is split into several short records, since the longest record sizes the kernel's workspace for all.
        Their number follows from the batch size alone, so that a compiled block meets one shape of cu_seqlens.
        """
        record_ends = self.real.sum(1).cumsum()
        real_tokens = record_ends[-1]
        tail_records = len(self.real) // SIZES_AN_OCTAVE + 1
        tail_ends = real_tokens + (total - real_tokens) * np.arange(1, tail_records + 1) // tail_records
        return np.concatenate([[0], record_ends, tail_ends])

    def call(self, decoder: Callable[..., Any], arguments: Mapping[str, Any]) -> Any:
        """Returns `decoder(**arguments)` in the padded shape, computed on one row without the padding."""
        batch, length = self.real.shape
        device = arguments["input_ids"].device

        # For each token of the row, this is its index in the flattened batch. The filler repeats the last token.
        kept = np.concatenate([np.flatnonzero(self.real), np.flatnonzero(self.leading_pads)])
        host_indices = np.pad(kept, (0, rounded_up(len(kept)) - len(kept)), mode="edge")
        host_cu_seqlens = self.cu_seqlens(len(host_indices))
        indices, cu_seqlens = _to_device_in_one_copy([host_indices, host_cu_seqlens], device)

        # Nothing reads the filler's outputs, so only leading pads have to be kept from attending.
        attending = cu_seqlens[batch] if self.form == "left" else None
        mask = varlen_mask(cu_seqlens, int(np.diff(host_cu_seqlens).max()), attending)

        def unpad(tensor: Tensor) -> Tensor:
            if tensor.ndim == 0:
                return tensor
            return tensor.expand(batch, length).flatten()[indices][None]

        def repad(tensor: Tensor) -> Tensor:
            if isinstance(tensor, Scattered):
                return tensor.rearranged(repad)
            if tensor.shape[:2] == (1, len(indices)):  # hidden states
                return repad(tensor[0]).unflatten(0, (batch, length))
            if tensor.shape[:1] != indices.shape:  # Router logits are flat, and anything else is not by token.
                return tensor
            # The pads repeat a real output and are not zero, since a loss may divide by them before it masks them.
            pads = tensor[:1].detach().expand(batch * length, *tensor.shape[1:])
            # On a CPU, index_copy under fp16 autocast refuses bf16, and the other way round.
            with torch.autocast(device.type, enabled=False):
                return pads.index_copy(0, indices[: len(kept)], tensor[: len(kept)])

        row = map_tensors(unpad, {**arguments, "attention_mask": None})
        row["attention_mask"] = mask
        if row.get("position_ids") is None:
            row["position_ids"] = (indices % length)[None]  # Each token keeps the position of its column.
        return map_tensors(repad, decoder(**row))


@dataclass(frozen=True)
class Packed:
    """Upper limits for a packed batch, in whose rows a record begins wherever the position_ids do not count up.

    cu_seqlens is computed on the device, so one CUDA graph serves any batch that is within these limits.
    """

    records: int  # The batch has no more records than this.
    longest: int  # No record has more tokens than this.
    form: Form = "packed"

    def call(self, decoder: Callable[..., Any], arguments: Mapping[str, Any]) -> Any:
        """Returns `decoder(**arguments)`, with a varlen mask in the place of the attention mask."""
        positions = arguments["position_ids"]
        begins_record = (positions.diff(prepend=positions[:, :1]) != 1).flatten()
        record_of_token = begins_record.cumsum(0)  # It counts from 1.

        # A record that the batch does not have begins at the end of the batch, and so is empty.
        record_numbers = torch.arange(1, self.records + 2, device=positions.device)
        cu_seqlens = torch.searchsorted(record_of_token, record_numbers, out_int32=True)
        mask = varlen_mask(cu_seqlens, min(self.longest, positions.shape[1]))
        return decoder(**{**arguments, "attention_mask": mask})


def record_lengths(positions: np.ndarray) -> np.ndarray:
    """Returns the length of each record in packed rows: the position_ids [[0, 1, 2, 0, 1]] give [3, 2]."""
    begins_record = np.diff(positions, prepend=positions[:, :1]) != 1
    return np.diff(np.flatnonzero(begins_record), append=positions.size)


def _to_device_in_one_copy(arrays: list[np.ndarray], device: torch.device) -> tuple[Tensor, ...]:
    joined = torch.from_numpy(np.concatenate(arrays))
    if device.type == "cuda":
        joined = joined.pin_memory().to(device, non_blocking=True)
    return joined.split([len(array) for array in arrays])
