"""Recognises a batch whose rows hold several records, and refuses it for a model that would let them meet."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from optforge.errors import RecipeError
from optforge.techniques.unpad.parity import UnpadParityCheck

_READS_FROM_THE_DEVICE = 3  # each waits for it, so later batches are taken to be like these


class PackedBatches:
    def __init__(self, model_name: str, parity_check: UnpadParityCheck | None) -> None:
        self.model_name = model_name
        self.parity_check = parity_check
        self.was_packed = False
        self._reads_left = _READS_FROM_THE_DEVICE

    def check(self, inputs: Mapping[str, Tensor]) -> bool:
        """Returns whether the batch is packed. `inputs` has its input_ids, position_ids and attention_mask."""
        positions, mask = inputs.get("position_ids"), inputs.get("attention_mask")
        if positions is None:
            return False
        if not positions.is_cpu:
            if not self._reads_left or torch.cuda.is_current_stream_capturing():
                return self.was_packed
            self._reads_left -= 1
        real = np.ones(positions.shape, bool) if mask is None else np.from_dlpack(mask.long().cpu()) != 0
        numbers = np.broadcast_to(np.from_dlpack(positions.cpu()), real.shape)
        # A later record counts 0, 1 after a real token. Padding may have any positions.
        restarts = real[:, :-2] & real[:, 1:-1] & (numbers[:, 1:-1] == 0) & (numbers[:, 2:] == 1)
        self.was_packed = bool(restarts.any())
        if self.was_packed:
            self._check_model()
            joins_padding = ~real[:, :-1] & real[:, 1:] & (np.diff(numbers) == 1)
            if joins_padding.any():
                raise RecipeError("A packed row has padding inside a record, or just before one. Pad on the right.")
        return self.was_packed

    def _check_model(self) -> None:
        if mismatch := mismatch_when_packed(self.parity_check):
            raise RecipeError(
                f"The position_ids start again inside a row, as packed records' do, and {self.model_name} cannot keep "
                f"those apart: {mismatch}. Give each record a row of its own. If the model keeps them apart itself, "
                "pass it a 4D attention_mask, or the positions under another name."
            )


def mismatch_when_packed(parity_check: UnpadParityCheck | None) -> str | None:
    if parity_check is None:
        return "it is no causal transformers model and not optforge's GPT"
    return parity_check.mismatch_when_packed()
