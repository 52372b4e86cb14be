"""Gives each record the rotary frequencies that it would get alone, where a model scales them by the length.

With `dynamic` or `longrope` scaling, transformers chooses the frequencies from the largest position in the batch. So a
short record's result would depend on its padding, on its neighbours, and on how the batch is split.

Here the model's own rotary module is called once for all records that are too short for any scaling, and once for each
longer length. Each token then takes its row from the table of its own record. With scaling past 4,096 tokens, records
of 100, 300 and 5,000 tokens make two tables: one of 300 rows for the first two, and one of 5,000 rows for the third.

Like the module itself, this waits for the device, unless the batch's shape shows that no record can be scaled.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from optforge.runtime.trees import tensors_in, with_tensors
from optforge.runtime.world import tracing_alone
from optforge.techniques.huggingface import pretrained_parts
from optforge.techniques.patches import Forward, forward_of
from optforge.techniques.technique import Technique, Transformed
from optforge.techniques.unpad.host_batch import HostBatch
from optforge.techniques.unpad.unpadding import Unpadding

_SCALINGS_BY_LENGTH = ("dynamic", "longrope")


class _Records(NamedTuple):
    """For each token, its position and the length of its record, as they would be with that record alone."""

    positions: np.ndarray
    lengths: np.ndarray


def _apply(target: Transformed) -> None:
    if not isinstance(target.unpadding, Unpadding) or not pretrained_parts(target.model):
        return
    for module in target.model.modules():
        if _scales_by_length(module):
            target.patches.set_forward(module, _forward_by_record(forward_of(module), target.unpadding))


ROTARY_SCALING = Technique("fusion", _apply)


def _scales_by_length(module: nn.Module) -> bool:
    """Returns whether this is a rotary module with such a scaling. Its `rope_type` may be a dict, by type of layer."""
    rope_type = getattr(module, "rope_type", None)
    rope_types = rope_type.values() if isinstance(rope_type, dict) else [rope_type]
    scales = any(scaling in str(name) for name in rope_types for scaling in _SCALINGS_BY_LENGTH)
    return scales and not list(module.children())


def _forward_by_record(plain_forward: Forward, unpadding: Unpadding) -> Forward:
    @torch.compiler.disable
    def forward(module: nn.Module, x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
        unscaled_length = _unscaled_length(module.config)
        records = _find_records(unpadding.batch, position_ids, unscaled_length)
        if records is None:
            return plain_forward(module, x, position_ids, *args, **kwargs)

        # All records that are too short to be scaled share the table of the longest among them.
        lengths = records.lengths
        is_short = lengths <= unscaled_length
        lengths[is_short] = lengths[is_short].max(initial=1)
        table_lengths, table_of_token = np.unique(lengths, return_inverse=True)

        device = position_ids.device
        tables = []  # Each is what the module returns, such as a cosine and a sine of (1, length, size).
        for length in table_lengths:
            # Dynamic scaling remembers the longest input until it meets a short one, so a short call resets it.
            first_position = torch.zeros(1, 1, dtype=position_ids.dtype, device=device)
            plain_forward(module, x, first_position, *args, **kwargs)
            all_positions = torch.arange(int(length), device=device)[None]
            tables.append(plain_forward(module, x, all_positions, *args, **kwargs))

        # The tables are laid end to end, so that one lookup serves all tokens.
        table_starts = np.cumsum(table_lengths) - table_lengths
        host_rows = table_starts[table_of_token.reshape(lengths.shape)] + records.positions
        rows = torch.from_numpy(host_rows).to(device)
        results = []
        for parts in zip(*map(tensors_in, tables), strict=True):  # all the cosines, and then all the sines
            joined = torch.cat(parts, 1)[0]
            results.append(joined[rows])
        return with_tensors(tables[0], results)

    return forward


def _find_records(batch: HostBatch | None, position_ids: Tensor, unscaled_length: int) -> _Records | None:
    """Returns the records behind `position_ids`, or None if none can be scaled or they are not the running batch's."""
    if batch is None or tracing_alone.get() or position_ids.ndim != 2:
        return None
    has_given_positions = "position_ids" in batch.inputs
    if not has_given_positions and batch.shape[1] <= unscaled_length:
        return None

    if batch.is_in_one_row:
        real = None
    elif position_ids.shape[1] != batch.shape[1]:
        return None
    elif batch.real is None and "attention_mask" in batch.inputs:
        real = batch.inputs["attention_mask"].tensor.cpu().numpy() != 0
    else:
        real = batch.real
    return _each_record_alone(position_ids.cpu().numpy(), real, has_given_positions)


def _each_record_alone(positions: np.ndarray, real: np.ndarray | None, has_given_positions: bool) -> _Records:
    """Splits rows into records: runs of real tokens whose positions count up. Each pad is a record of one token.

    Args:
        positions: The position_ids that the rotary module was given.
        real: The tokens that are not padding, or None for all.
        has_given_positions: Whether the positions came with the batch. Then a record keeps its first position. If the
            model has counted them, padding on the left has shifted them, and each record is moved back to zero.
    """
    if real is None:
        real = np.ones(positions.shape, bool)
    positions = np.broadcast_to(positions, real.shape)

    continues_record = np.zeros(real.shape, bool)
    continues_record[:, 1:] = (np.diff(positions) == 1) & real[:, 1:] & real[:, :-1]
    starts = np.flatnonzero(~continues_record)
    sizes = np.diff(starts, append=real.size)

    first_positions = np.repeat(positions.flat[starts], sizes).reshape(real.shape)
    token_counts = np.repeat(sizes, sizes).reshape(real.shape)
    offsets = first_positions * real if has_given_positions else 0
    return _Records(positions=positions - first_positions + offsets, lengths=token_counts + offsets)


def _unscaled_length(config: Any) -> int:
    """Returns a length up to which no record is scaled: the smallest context length that the config names."""
    rope_parameters = getattr(config, "rope_parameters", None) or {}
    by_layer_type = [value for value in rope_parameters.values() if isinstance(value, dict)]
    lengths = [parameters.get("original_max_position_embeddings") for parameters in (rope_parameters, *by_layer_type)]
    lengths.append(getattr(config, "original_max_position_embeddings", None))
    lengths.append(getattr(config, "max_position_embeddings", None))
    return min((length for length in lengths if length), default=0)
