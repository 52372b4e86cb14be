"""`data=synthetic`: random samples with a pattern to learn, in the shape that a model takes."""

from collections.abc import Sequence

import numpy as np
import torch

from optforge.data.pipeline import DataMethod
from optforge.data.samples import Batch, Collator, Sample, Samples
from optforge.interface import IGNORE, Interface

_CAPTION_TOKENS = 20
_MASKED_EVERY = 7  # tokens


class Synthetic(Samples):
    """`count` random samples. Each is drawn from the numbers in `seed` and its own index."""

    def __init__(self, count: int, interface: Interface, method: DataMethod, seq_len: int, seed: Sequence[int]) -> None:
        self.collator = Collator(method.collate, interface)
        self.seq_len = seq_len
        self._count = count
        self._interface = interface
        self._method = method
        self._seed = seed
        self._vocab_size = interface.vocab_size or 256

    def __len__(self) -> int:
        return self._count

    def sample(self, index: int) -> Sample:
        generator = self._generator(index)
        if self._interface.objective == "classification":
            sample = self._labelled_text(generator)
        elif self._interface.objective == "masked":
            sample = self._masked_text(generator)
        else:
            tokens = self._counting_up(generator, self.seq_len + 1)
            sample = Sample(ids=tokens[:-1], labels=tokens[1:])
        return self._method.from_random_tokens(sample)

    def batch(self, indices: Sequence[int]) -> Batch:
        interface = self._interface
        if interface.objective not in ("image", "image_text"):
            return super().batch(indices)
        generators = [self._generator(index) for index in indices]
        labels = torch.tensor([generator.integers(interface.classes or 1) for generator in generators])
        shape = (interface.channels, interface.image_size, interface.image_size)
        images = torch.from_numpy(np.stack([generator.standard_normal(shape, np.float32) for generator in generators]))
        if interface.objective == "image":
            colours = torch.sin(labels[:, None] * torch.arange(1, interface.channels + 1))  # Each class has its own.
            return images + colours[..., None, None], labels
        captions = np.stack([self._counting_up(generator, _CAPTION_TOKENS) for generator in generators])
        return {"input_ids": torch.from_numpy(captions), "pixel_values": images, "return_loss": True}, None

    def _generator(self, index: int) -> np.random.Generator:
        return np.random.default_rng([*self._seed, index])

    def _labelled_text(self, generator: np.random.Generator) -> Sample:
        """Each class has a token that fills a quarter of its texts."""
        label = generator.integers(self._interface.classes or 2)
        length = generator.integers(self.seq_len // 2, self.seq_len) + 1
        ids = generator.integers(self._vocab_size, size=length)
        ids[generator.random(length) < 0.25] = (label + 1) % self._vocab_size
        return Sample(ids, labels=np.array([label]))

    def _masked_text(self, generator: np.random.Generator) -> Sample:
        tokens = self._counting_up(generator, self.seq_len + 1)[:-1]
        first_masked = generator.integers(min(_MASKED_EVERY, self.seq_len))
        is_masked = np.arange(self.seq_len) % _MASKED_EVERY == first_masked
        return Sample(ids=np.where(is_masked, 0, tokens), labels=np.where(is_masked, tokens, IGNORE))

    def _counting_up(self, generator: np.random.Generator, length: int) -> np.ndarray:
        """Each token is 1, 2 or 3 more than the one before it."""
        start = generator.integers(self._vocab_size)
        return (start + generator.integers(1, 4, size=length).cumsum()) % self._vocab_size
