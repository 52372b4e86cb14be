"""data.mix: several sources, of which each sample's is drawn by weight."""

import bisect
import itertools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from optforge.data.loader import training_order
from optforge.data.samples import Batch, Facts, Row, Samples, rows_batch
from optforge.interface import Interface

_ROUND = 10_000  # samples, in which each source has exactly its share


class Mixed(Samples):
    """The sources' samples one after the other."""

    def __init__(
        self, parts: Mapping[str, Samples], weights: Mapping[str, float], interface: Interface, seq_len: int
    ) -> None:
        self.parts, self.interface, self.seq_len = dict(parts), interface, seq_len
        largest = max(weights[name] for name in parts)
        scaled = {name: weights[name] / largest for name in parts}  # their own sum may overflow
        self.shares = {name: weight / sum(scaled.values()) for name, weight in scaled.items()}
        self._quotas = [max(1, round(share * _ROUND)) for share in self.shares.values()]
        self._starts = [0, *itertools.accumulate(map(len, parts.values()))]
        facts = [part.facts for part in parts.values()]
        template = next((each.template for each in facts if each.template), None)
        content = f"{[each.content for each in facts]}:{self._quotas}"
        self.facts = Facts(content, (), template, any(each.answers for each in facts))

    def __len__(self) -> int:
        return self._starts[-1]

    def source_of(self, index: int) -> int:
        return bisect.bisect_right(self._starts, index) - 1

    def whole_row(self, index: int) -> Row:
        source = self.source_of(index)
        return list(self.parts.values())[source].whole_row(index - self._starts[source])

    def batch(self, indices: Sequence[int]) -> Batch:
        return rows_batch([self.whole_row(index) for index in indices], self.interface, self.seq_len)

    def real_tokens(self, indices: Sequence[int]) -> np.ndarray:
        return np.array([self.whole_row(index).real for index in indices])

    def sources(self, seed: int, start: int) -> Iterator[int]:
        """Of the samples from `start` on."""
        first, within = divmod(start, sum(self._quotas))
        drawn = (source for number in itertools.count(first) for source in self._round(seed, number).tolist())
        return itertools.islice(drawn, within, None)

    def order(self, batch_size: int, total: int, seed: int, start: int) -> Iterator[list[int]]:
        """Each source goes through epochs of its own."""
        rounds, within = divmod(start, sum(self._quotas))
        begun = np.bincount(self._round(seed, rounds)[:within], minlength=len(self.parts))
        orders = [
            training_order(len(part), 1, total, seed + number, rounds * quota + int(taken))
            for number, (part, quota, taken) in enumerate(zip(self.parts.values(), self._quotas, begun, strict=True))
        ]
        sources = itertools.islice(self.sources(seed, start), total - start)
        indices = (self._starts[source] + next(orders[source])[0] for source in sources)
        return iter(lambda: list(itertools.islice(indices, batch_size)), [])

    def _round(self, seed: int, number: int) -> np.ndarray:
        """Evenly spread, so that a short job gets the shares too."""
        generator = np.random.default_rng([seed, number])
        times = np.concatenate([(np.arange(quota) + generator.random(quota)) / quota for quota in self._quotas])
        return np.repeat(np.arange(len(self._quotas)), self._quotas)[np.argsort(times)]
