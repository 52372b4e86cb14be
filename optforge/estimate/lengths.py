"""How long the samples of real data are, and so which shapes stand for its usual and its fullest micro-batch.

A trace has one length for all its rows, and real records differ. So two micro-batches are traced: a usual one for the
time, and the fullest for the memory. Both are found by drawing 2,000 random batches.

Attention needs a correction, since its work grows with the square of each record's length. Two unpadded records of 100
and 300 tokens are traced as two rows of 200, but need (100² + 300²) / (2 x 200²) = 1.25 times the attention of those.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from optforge.data.samples import Samples, padded_length
from optforge.recipe.recipe import Recipe

_BATCHES_DRAWN = 2000
_MOST_SAMPLES_DRAWN = 256  # for one batch
_PACKED_ROWS_READ = 500


class RowLengths(NamedTuple):
    """The tokens in each row of the two micro-batches that are traced."""

    usual: int
    fullest: int
    attention_share: float = 1  # the real work of attention, over that in rows of the usual length


@dataclass(frozen=True, eq=False)
class Lengths:
    """The lengths of a data set's samples. A sample is one record, or a packed row of several.

    Attributes:
        real: The tokens of each sample, without padding.
        mean_square: The squared lengths of a sample's records, added up, and averaged over the samples.
        seq_len: The most tokens that a sample can have.
        is_packed: Whether the samples are packed rows.
        can_unpad: Whether the model can run without its padding. The recipe still has to ask for that.
        rows_per_sample: How many rows a sample is, as a pair is two. The lengths above are then means over its rows.
    """

    real: np.ndarray
    mean_square: float
    seq_len: int
    is_packed: bool
    can_unpad: bool
    rows_per_sample: int = 1

    @classmethod
    def of(
        cls, samples: Samples, seq_len: int, is_packed: bool, can_unpad: bool, rows_per_sample: int = 1
    ) -> "Lengths | None":
        """Reads the lengths. Returns None for running text, whose samples are all equally long."""
        real = samples.real_tokens(range(len(samples)))
        if real is None:
            return None
        if samples.sample(0).extra_ids:  # The tokens of all its rows were counted.
            real = -(-real // rows_per_sample)
        squares = _squares_of_packed_rows(samples) if is_packed else np.square(real, dtype=float)
        return cls(real, float(squares.mean()), seq_len, is_packed, can_unpad, rows_per_sample)

    @property
    def mean(self) -> float:
        """The real tokens of the average sample."""
        return float(self.real.mean())

    def unpads(self, recipe: Recipe) -> bool:
        """Tells whether a run under this recipe would skip the padding and use varlen attention."""
        fusion = recipe.fusion
        return bool(self.can_unpad and fusion.unpad and not fusion.against_unpadding(recipe, not self.is_packed))

    def row_lengths(self, recipe: Recipe, samples: int, samples_per_rank: int) -> RowLengths:
        """Returns the lengths to trace for micro-batches of `samples`. A rank pads its `samples_per_rank` together."""
        unpads = self.unpads(recipe)
        longest = int(self.real.max())
        if self.is_packed:
            attention_share = self.mean_square / self.seq_len**2 if unpads else 1
            return RowLengths(self.seq_len, self.seq_len, attention_share)
        if not unpads:
            longest_of_each_batch = self._random_batches(samples_per_rank).max(1)
            is_fixed = recipe.has_fixed_shapes
            padded = [padded_length(int(length), self.seq_len, is_fixed) for length in longest_of_each_batch]
            return RowLengths(round(np.mean(padded)), padded_length(longest, self.seq_len, is_fixed))
        usual = max(1, round(self.mean))
        fullest_drawn = self._random_batches(samples).mean(1).max()
        with_the_longest = usual + (longest - usual) / samples  # in case no draw has met that record
        return RowLengths(usual, math.ceil(max(fullest_drawn, with_the_longest)), self.mean_square / usual**2)

    def describe(self, recipe: Recipe) -> str:
        """Returns the note that tells the user which data an estimate is for."""
        kind = "packed rows" if self.is_packed else "samples"
        if self.rows_per_sample > 1:
            kind = f"samples with {self.rows_per_sample} rows"
        padding = "is not computed" if self.unpads(recipe) else "is computed"
        return (
            f"From {len(self.real):,} {kind} of {self.mean:,.0f} tokens on average and {self.real.max():,} at "
            f"most; their padding {padding}. The memory is the fullest batch's, and tokens/s counts real tokens."
        )

    def _random_batches(self, size: int) -> np.ndarray:
        """Returns the lengths in random batches of this size, one batch in each row."""
        return np.random.default_rng(0).choice(self.real, (_BATCHES_DRAWN, min(size, _MOST_SAMPLES_DRAWN)))


def _squares_of_packed_rows(samples: Samples) -> np.ndarray:
    """Returns, for an even selection of rows, the sum of the squared lengths of each row's records."""
    squares = []
    for index in range(0, len(samples), math.ceil(len(samples) / _PACKED_ROWS_READ)):
        row = samples.sample(index)
        if row.positions is None:
            squares.append(row.real_tokens**2)
        else:  # the positions start again with each record, and 1 + 3 + ... + (2n - 1) is the square of n
            squares.append((2 * row.positions + 1).sum())
    return np.array(squares)
