"""`data.mix`: several sources, from which the samples are drawn by weight.

Independent draws would give a short job other shares than it asked for, and a resumed job would have to repeat them
all. So the samples come in rounds of 10,000, in which each source has exactly its quota, evenly spread. With weights of
3 and 1, every stretch looks much like `a a b a  a b a a`. A round follows from the seed and its number alone.
"""

import bisect
import copy
import itertools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from optforge.data.loader import training_order
from optforge.data.samples import Collator, Facts, Sample, Samples

_ROUND = 10_000  # samples


class Mixed(Samples):
    """The samples of all sources, indexed one source after the other.

    Attributes:
        parts: The dataset of each source, by its name.
        shares: The weight of each source, scaled so that they add up to 1.
    """

    def __init__(
        self, parts: Mapping[str, Samples], weights: Mapping[str, float], collator: Collator, seq_len: int
    ) -> None:
        self.parts = dict(parts)
        self.collator = collator
        self.seq_len = seq_len
        largest = max(weights[name] for name in parts)
        scaled = {name: weights[name] / largest for name in parts}  # The sum of the weights themselves may overflow.
        self.shares = {name: weight / sum(scaled.values()) for name, weight in scaled.items()}
        self._datasets = list(parts.values())
        self._quotas = [max(1, round(share * _ROUND)) for share in self.shares.values()]
        self._starts = [0, *itertools.accumulate(map(len, self._datasets))]

        facts = [part.facts for part in self._datasets]
        self.facts = Facts(
            content=f"{[each.content for each in facts]}:{self._quotas}",
            template=next((each.template for each in facts if each.template), None),
            answers=any(each.answers for each in facts),
        )

    def __len__(self) -> int:
        return self._starts[-1]

    def with_parts(self, parts: Mapping[str, Samples]) -> "Mixed":
        """Returns the same mix over other datasets, which have the names and the lengths of this one's."""
        mixed = copy.copy(self)
        mixed.parts = dict(parts)
        mixed._datasets = list(parts.values())
        return mixed

    def source_of(self, index: int) -> int:
        """Returns the number of the source that a sample belongs to."""
        return bisect.bisect_right(self._starts, index) - 1

    def sample(self, index: int) -> Sample:
        source = self.source_of(index)
        return self._datasets[source].sample(index - self._starts[source])

    def real_tokens(self, indices: Sequence[int]) -> np.ndarray:
        return np.array([self.sample(index).real_tokens for index in indices])

    def sources(self, seed: int, start: int) -> Iterator[int]:
        """Yields the number of the source of each sample of a training, from the sample `start` on and without end."""
        first_round, skipped = divmod(start, sum(self._quotas))
        for number in itertools.count(first_round):
            yield from self._round(seed, number)[skipped:].tolist()
            skipped = 0

    def order(self, batch_size: int, total: int, seed: int, start: int) -> Iterator[list[int]]:
        """Yields the batches of the samples from `start` to `total`. Each source goes through epochs of its own."""
        full_rounds, into_round = divmod(start, sum(self._quotas))
        taken_in_round = np.bincount(self._round(seed, full_rounds)[:into_round], minlength=len(self._datasets))
        orders = []
        for source, dataset in enumerate(self._datasets):
            taken = full_rounds * self._quotas[source] + int(taken_in_round[source])
            orders.append(training_order(len(dataset), 1, total, seed + source, taken))

        batch = []
        for source in itertools.islice(self.sources(seed, start), total - start):
            (index_in_source,) = next(orders[source])
            batch.append(self._starts[source] + index_in_source)
            if len(batch) == batch_size:
                yield batch
                batch = []
        if batch:
            yield batch

    def _round(self, seed: int, number: int) -> np.ndarray:
        """Gives each source one random time in each of `quota` equal intervals, and sorts the samples by time."""
        generator = np.random.default_rng([seed, number])
        times = np.concatenate([(np.arange(quota) + generator.random(quota)) / quota for quota in self._quotas])
        sources = np.repeat(np.arange(len(self._quotas)), self._quotas)
        return sources[np.argsort(times)]


def parts_of(samples: Samples) -> dict[str, Samples]:
    """Returns the datasets of a mix by name. Any other dataset is its own only part, with an empty name."""
    return samples.parts if isinstance(samples, Mixed) else {"": samples}
