"""Gives each record the rotary frequencies that it would get alone, where a model scales them by the length.

With `dynamic` or `longrope` scaling, transformers chooses the frequencies from the largest position in the batch. So
a short record's result would depend on its padding, on its neighbours, and on how the batch is split. Here the
model's own rotary module is called once for the records that are too short for any scaling, and once for each longer
length. Each token then takes its row of its record's table. Like the module itself, this waits for the device,
unless the whole batch is too short for any scaling.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from optforge.runtime.trees import tensors_in, with_tensors
from optforge.techniques.huggingface import pretrained_parts
from optforge.techniques.patches import Forward, forward_of
from optforge.techniques.technique import Technique, Transformed

_BY_LENGTH = ("dynamic", "longrope")


def _apply(target: Transformed) -> None:
    if target.unpadding is None or not pretrained_parts(target.model):
        return
    for module in target.model.modules():
        if _scales_by_length(module):
            target.patches.set_forward(module, _forward_by_record(forward_of(module), target.unpadding))


ROTARY_SCALING = Technique("fusion", _apply)


def _scales_by_length(module: nn.Module) -> bool:
    kinds = getattr(module, "rope_type", None)
    kinds = kinds.values() if isinstance(kinds, dict) else [kinds]
    return any(name in str(kind) for kind in kinds for name in _BY_LENGTH) and not list(module.children())


def _forward_by_record(plain: Forward, unpadding: Any) -> Forward:
    @torch.compiler.disable
    def forward(module: nn.Module, x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
        if unpadding.is_within(_unscaled_length(module.config)):
            return plain(module, x, position_ids, *args, **kwargs)
        layout = unpadding.layout_of_records(position_ids)
        if layout is None:
            return plain(module, x, position_ids, *args, **kwargs)
        positions, lengths = _alone(position_ids.cpu().numpy(), *layout)

        def table_for(length: int) -> Any:
            first = torch.zeros(1, 1, dtype=position_ids.dtype, device=position_ids.device)
            # Dynamic scaling remembers the longest input, until it meets a short one.
            plain(module, x, first, *args, **kwargs)
            return plain(module, x, torch.arange(length, device=position_ids.device)[None], *args, **kwargs)

        is_short = lengths <= _unscaled_length(module.config)
        lengths[is_short] = lengths[is_short].max(initial=1)
        distinct, table_numbers = np.unique(lengths, return_inverse=True)
        tables = [table_for(int(length)) for length in distinct]
        starts = np.cumsum(distinct) - distinct
        rows = torch.from_numpy(starts[table_numbers.reshape(lengths.shape)] + positions).to(position_ids.device)
        joined = (torch.cat(parts, 1)[0] for parts in zip(*map(tensors_in, tables), strict=True))
        return with_tensors(tables[0], (table[rows] for table in joined))

    return forward


def _alone(positions: np.ndarray, real: np.ndarray | None, are_given: bool) -> tuple[np.ndarray, np.ndarray]:
    """For each token its position and its record's length, as they would be with the record alone.

    A record is a run of real tokens whose positions count up. Padding becomes records of one token.
    """
    real = np.ones(positions.shape, bool) if real is None else real
    positions = np.broadcast_to(positions, real.shape)
    continues = np.zeros(real.shape, bool)
    continues[:, 1:] = (np.diff(positions) == 1) & real[:, 1:] & real[:, :-1]
    starts = np.flatnonzero(~continues)
    sizes = np.diff(starts, append=real.size)
    first_positions = np.repeat(positions.flat[starts], sizes).reshape(real.shape)
    offsets = first_positions * real if are_given else 0  # padding on the left has only moved the model's own count
    lengths = np.repeat(sizes, sizes).reshape(real.shape) + offsets
    return positions - first_positions + offsets, lengths


def _unscaled_length(config: Any) -> int:
    """No record that is this short is scaled."""
    parameters = getattr(config, "rope_parameters", None) or {}
    groups = [parameters, *(each for each in parameters.values() if isinstance(each, dict))]
    lengths = [group.get("original_max_position_embeddings") for group in groups]
    lengths += [getattr(config, name, None) for name in ("original_max_position_embeddings", "max_position_embeddings")]
    return min(filter(None, lengths), default=0)
