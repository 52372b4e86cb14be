"""How long the samples of real data are, and so which shapes stand for its usual and its fullest micro-batch."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from optforge.data.samples import Samples, padded_length
from optforge.recipe.recipe import Recipe

_DRAWS, _MOST_DRAWN, _PACKED_ROWS_READ = 2000, 256, 500


class Shapes(NamedTuple):
    usual: int  # tokens in each row
    fullest: int
    attention_share: float = 1  # of the work of attending within rows of the usual length


@dataclass(frozen=True, eq=False)
class Lengths:
    real: np.ndarray  # the tokens of each sample
    mean_square: float  # of a sample: the squares of its records' lengths, added up
    seq_len: int
    is_packed: bool
    can_unpad: bool  # as far as the model goes

    @classmethod
    def of(cls, samples: Samples, seq_len: int, is_packed: bool, can_unpad: bool) -> "Lengths | None":
        """None for running text, whose samples are all as long."""
        if (real := samples.real_tokens(range(len(samples)))) is None:
            return None
        squares: np.ndarray = np.square(real, dtype=float)
        if is_packed:
            rows = map(samples.whole_row, range(0, len(samples), math.ceil(len(samples) / _PACKED_ROWS_READ)))
            squares = np.array(
                [row.real**2 if row.positions is None else (2 * row.positions + 1).sum() for row in rows]
            )
        return cls(real, float(squares.mean()), seq_len, is_packed, can_unpad)

    def unpads(self, recipe: Recipe) -> bool:
        fusion = recipe.fusion
        return bool(self.can_unpad and fusion.unpad and not fusion.against_unpadding(recipe, not self.is_packed))

    def shapes(self, recipe: Recipe, samples: int, share: int) -> Shapes:
        """For micro-batches of `samples`, out of the `share` that a rank pads together."""
        if self.is_packed:
            return Shapes(self.seq_len, self.seq_len, self.mean_square / self.seq_len**2 if self.unpads(recipe) else 1)
        if not self.unpads(recipe):
            padded = [padded_length(int(longest), self.seq_len) for longest in self._drawn(share).max(1)]
            return Shapes(round(np.mean(padded)), padded_length(int(self.real.max()), self.seq_len))
        usual, longest = max(1, round(self.real.mean())), self.real.max()
        fullest = max(self._drawn(samples).mean(1).max(), usual + (longest - usual) / samples)
        return Shapes(usual, math.ceil(fullest), self.mean_square / usual**2)

    def describe(self, recipe: Recipe) -> str:
        kind = "packed rows" if self.is_packed else "samples"
        padding = "is not computed" if self.unpads(recipe) else "is computed"
        return (
            f"From {len(self.real):,} {kind} of {self.real.mean():,.0f} tokens on average and {self.real.max():,} at "
            f"most; their padding {padding}. The memory is the fullest batch's, and tokens/s counts real tokens."
        )

    def _drawn(self, count: int) -> np.ndarray:
        return np.random.default_rng(0).choice(self.real, (_DRAWS, min(count, _MOST_DRAWN)))
