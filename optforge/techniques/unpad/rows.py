"""From a padded or a packed batch to the arguments of a decoder that attends record by record, and back."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from optforge.runtime.scattered import Scattered
from optforge.runtime.trees import map_tensors
from optforge.techniques.unpad.record_attention import as_mask

Form = Literal["right", "left", "packed"]  # padded on the right alone, or on the left too
_SIZES_AN_OCTAVE = 16


def rounded_up(count: int) -> int:
    """By 6% at most, so that kernels and compiled graphs meet few shapes."""
    return count + -count % (1 << max(0, count.bit_length() - _SIZES_AN_OCTAVE.bit_length()))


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

    def call(self, decoder: Callable[..., Any], arguments: Mapping[str, Any]) -> Any:
        shape, device = self.real.shape, arguments["input_ids"].device
        kept = np.concatenate([np.flatnonzero(self.real), np.flatnonzero(self.openers)])
        filled = np.pad(kept, (0, rounded_up(len(kept)) - len(kept)), mode="edge")
        numbers = torch.from_numpy(np.concatenate([filled, [0], self.real.sum(1).cumsum(), [len(filled)]]))
        numbers = numbers.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else numbers
        places, bounds = numbers[: len(filled)], numbers[len(filled) :]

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
            return pads.index_copy(0, places[: len(kept)], tensor[: len(kept)])

        row = map_tensors(in_one_row, {**arguments, "attention_mask": None})
        if row.get("position_ids") is None:
            row["position_ids"] = (places % shape[1])[None]
        return map_tensors(padded_again, decoder(**row | {"attention_mask": as_mask(bounds)}))


@dataclass(frozen=True)
class Packed:
    """Rows in which a record begins wherever the positions do not count up. It holds for any with no more records."""

    records: int
    form: Form = "packed"

    def call(self, decoder: Callable[..., Any], arguments: Mapping[str, Any]) -> Any:
        positions = arguments["position_ids"]
        begins = (positions.diff(prepend=positions[:, :1]) != 1).flatten()
        bounds = torch.searchsorted(begins.cumsum(0), torch.arange(1, self.records + 3, device=positions.device))
        return decoder(**{**arguments, "attention_mask": as_mask(bounds)})


def record_lengths(positions: np.ndarray) -> np.ndarray:
    return np.diff(np.flatnonzero(np.diff(positions, prepend=positions[:, :1]) != 1), append=positions.size)
