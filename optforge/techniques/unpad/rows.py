"""From a padded or a packed batch to the arguments of a decoder that attends record by record, and back."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from optforge.kernels.sizes import SIZES_AN_OCTAVE, rounded_up
from optforge.kernels.varlen_attention import as_mask
from optforge.runtime.scattered import Scattered
from optforge.runtime.trees import map_tensors

Form = Literal["right", "left", "packed"]  # padded on the right alone, or on the left too


@dataclass(frozen=True)
class Padded:
    """Made on the host."""

    real: np.ndarray  # (batch, length), true where there is a token

    @property
    def form(self) -> Form:
        return "left" if self.openers.any() else "right"

    @property
    def longest(self) -> int:
        return int(self.real.sum(1).max())

    @property
    def openers(self) -> np.ndarray:
        """The pads before a token. Their outputs predict it, so they run too, and attend to nothing as before."""
        return ~self.real & np.pad(self.real[:, 1:], ((0, 0), (0, 1)))

    @property
    def computed(self) -> np.ndarray:
        return self.real | self.openers

    @property
    def has_holes(self) -> bool:
        return bool((self.openers & (self.real.cumsum(1) > 0)).any())

    def cu_seqlens(self, total: int) -> np.ndarray:
        """For one row of `total` tokens: the real records, and then the openers and the filler.

        Those last ones are cut into short records, since the longest record sizes the workspace of all. How many there
        are follows from the batch size alone, so a compiled block meets one shape.
        """
        real_ends = self.real.sum(1).cumsum()
        spare_records = len(self.real) // SIZES_AN_OCTAVE + 1
        spare_ends = real_ends[-1] + (total - real_ends[-1]) * np.arange(1, spare_records + 1) // spare_records
        return np.concatenate([[0], real_ends, spare_ends])

    def call(self, decoder: Callable[..., Any], arguments: Mapping[str, Any]) -> Any:
        shape = self.real.shape
        device = arguments["input_ids"].device
        kept = np.concatenate([np.flatnonzero(self.real), np.flatnonzero(self.openers)])
        filled = np.pad(kept, (0, rounded_up(len(kept)) - len(kept)), mode="edge")
        offsets = self.cu_seqlens(len(filled))

        numbers = torch.from_numpy(np.concatenate([filled, offsets]))  # joined, so that they travel in one copy
        if device.type == "cuda":
            numbers = numbers.pin_memory().to(device, non_blocking=True)
        places, cu_seqlens = numbers.split([len(filled), len(offsets)])
        # Nothing reads the filler's outputs, so only openers have to be kept from attending.
        attending = cu_seqlens[len(self.real)] if self.form == "left" else None
        bounds = as_mask(cu_seqlens, int(np.diff(offsets).max()), attending)

        def in_one_row(tensor: Tensor) -> Tensor:
            return tensor.expand(shape).flatten()[places][None] if tensor.ndim else tensor

        def padded_again(tensor: Tensor) -> Tensor:
            if isinstance(tensor, Scattered):
                return tensor.rearranged(padded_again)
            if tensor.shape[:2] == (1, len(places)):
                return padded_again(tensor[0]).unflatten(0, shape)
            if tensor.shape[:1] != places.shape:
                return tensor
            # The pads repeat a real output, since a loss may divide by them before it masks them.
            pads = tensor[:1].detach().expand(self.real.size, *tensor.shape[1:])
            with torch.autocast(device.type, enabled=False):  # a CPU's fp16 autocast refuses bf16 here, and vice versa
                return pads.index_copy(0, places[: len(kept)], tensor[: len(kept)])

        row = map_tensors(in_one_row, {**arguments, "attention_mask": None})
        if row.get("position_ids") is None:
            row["position_ids"] = (places % shape[1])[None]
        return map_tensors(padded_again, decoder(**row | {"attention_mask": bounds}))


@dataclass(frozen=True)
class Packed:
    """Rows in which a record begins wherever the positions do not count up.

    The records are found on the device, so that a CUDA graph serves any batch within these two limits.
    """

    records: int  # at most
    longest: int  # no record has more tokens
    form: Form = "packed"

    def call(self, decoder: Callable[..., Any], arguments: Mapping[str, Any]) -> Any:
        positions = arguments["position_ids"]
        begins = (positions.diff(prepend=positions[:, :1]) != 1).flatten()
        numbers = torch.arange(1, self.records + 2, device=positions.device)
        cu_seqlens = torch.searchsorted(begins.cumsum(0), numbers, out_int32=True)
        bounds = as_mask(cu_seqlens, min(self.longest, positions.shape[1]))
        return decoder(**{**arguments, "attention_mask": bounds})


def record_lengths(positions: np.ndarray) -> np.ndarray:
    return np.diff(np.flatnonzero(np.diff(positions, prepend=positions[:, :1]) != 1), append=positions.size)
