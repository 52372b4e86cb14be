"""Gives each token its usual position in a decoder that does not take it from position_ids that count from zero.

In a shared row, such a decoder would count on from one record into the next. So the positions are worked out in the
batch's own shape, on the device, and go into the row with their tokens. There are two kinds:

- `CountedTokens`: The decoder follows position_ids, but its own do not start at zero. With 1 as the pad, RoBERTa gives
  the tokens `a b 1 c` the positions `2 3 1 4`.
- `ToldTables`: The decoder ignores position_ids, and looks each column of the row up in a table, as BART does. That
  table is given the positions in the decoder's place.

`numberings_for` only guesses from the decoder's embeddings. The parity check (parity.py) keeps a guess if it is right.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from optforge.techniques.patches import Forward, Patches, forward_of


class CountedTokens(NamedTuple):
    """Positions count the tokens that are not the pad, from `pad_id + 1`. A pad has the position `pad_id`."""

    pad_id: int

    def positions(self, tokens: Tensor, given: Tensor | None, is_packed: bool) -> Tensor:
        """Returns each token's position as (batch, length), from the decoder's tokens and its `given` position_ids."""
        if given is not None and not is_packed:
            return given
        is_counted = torch.ones(tokens.shape[:2], dtype=torch.bool, device=tokens.device)
        if not tokens.is_floating_point():  # Among embeddings, the decoder cannot tell a pad either.
            is_counted = tokens != self.pad_id
        counts = is_counted.cumsum(1)
        if given is None:
            return self.pad_id + counts * is_counted

        starts = _record_starts(given)
        counted_before_record = (counts - is_counted.long()).gather(1, starts)
        counted = self.pad_id + (counts - counted_before_record) * is_counted
        # Positions from zero only mark the records. Any others are meant as they are.
        are_meant = given.gather(1, starts).any()
        return torch.where(are_meant, given, counted)

    def call(self, decoder: nn.Module, forward: Callable[..., Any], positions: Tensor, /, **arguments: Any) -> Any:
        """Returns `forward(**arguments)`, which is the decoder's, with its tokens at these positions."""
        return forward(**{**arguments, "position_ids": positions})


class ToldTables(NamedTuple):
    """A token's position is its column, or in a packed row its index in its record. The tables are told so."""

    names: tuple[str, ...]  # of the tables in the decoder

    def positions(self, tokens: Tensor, given: Tensor | None, is_packed: bool) -> Tensor:
        """See `CountedTokens.positions`."""
        columns = torch.arange(tokens.shape[1], device=tokens.device).expand(len(tokens), -1)
        return columns - _record_starts(given) if is_packed and given is not None else columns

    def call(self, decoder: nn.Module, forward: Callable[..., Any], positions: Tensor, /, **arguments: Any) -> Any:
        """See `CountedTokens.call`. No table is in a block, so none runs again in the backward pass."""
        with Patches() as patches:
            for name in self.names:
                table = decoder.get_submodule(name)
                patches.set_forward(table, functools.partial(_look_up, forward_of(table), positions))
            return forward(**arguments)


Numbering = CountedTokens | ToldTables


def numberings_for(decoder: nn.Module, blocks: Sequence[nn.Module]) -> list[Numbering]:
    """Returns the ways in which this decoder might number its tokens. For most decoders there is none."""
    in_blocks = {module for block in blocks for module in block.modules()}
    embeddings = {
        name: module
        for name, module in decoder.named_modules()
        if isinstance(module, nn.Embedding) and module not in in_blocks
    }
    numberings: list[Numbering] = []

    tables = [name for name, each in embeddings.items() if "position_ids" in inspect.signature(each.forward).parameters]
    if tables:
        numberings.append(ToldTables(tuple(tables)))

    # A decoder that skips pads keeps a row for them in its table of positions, as it does in that of its tokens.
    pad_ids = [each.padding_idx for each in embeddings.values() if each.padding_idx is not None]
    numberings += [CountedTokens(pad_id) for pad_id in sorted(set(pad_ids)) if pad_ids.count(pad_id) > 1]
    return numberings


def _record_starts(packed_positions: Tensor) -> Tensor:
    """Returns the column in which each token's record begins: [[0, 1, 2, 0, 1]] gives [[0, 0, 0, 3, 3]]."""
    begins_record = packed_positions.diff(prepend=packed_positions[:, :1]) != 1
    columns = torch.arange(packed_positions.shape[1], device=packed_positions.device)
    return (columns * begins_record).cummax(1).values


def _look_up(plain: Forward, positions: Tensor, table: nn.Module, /, *args: Any, **kwargs: Any) -> Tensor:
    """Calls a table on `positions`. It takes those of one row, so the rows are laid end to end."""
    vectors = plain(table, *args, **{**kwargs, "position_ids": positions.flatten()})
    return vectors.reshape(*positions.shape, -1)
