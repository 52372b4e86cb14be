"""Random samples with a pattern to learn, in the shape that a model takes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from optforge.data.samples import Batch, Samples, text_batch
from optforge.interface import IGNORE, Interface

_CAPTION_TOKENS = 20


class Synthetic(Samples):
    def __init__(self, count: int, interface: Interface, seq_len: int, seed: tuple[int, int]) -> None:
        self.count, self.interface, self.seq_len, self.seed = count, interface, seq_len, seed

    def __len__(self) -> int:
        return self.count

    def batch(self, indices: Sequence[int]) -> Batch:
        interface = self.interface
        generators = [np.random.default_rng([*self.seed, index]) for index in indices]
        if interface.objective not in ("image", "image_text"):
            return text_batch([self._text(generator) for generator in generators], interface, self.seq_len)
        labels = torch.tensor([generator.integers(interface.classes or 1) for generator in generators])
        shape = (interface.channels, interface.image_size, interface.image_size)
        images = torch.from_numpy(np.stack([generator.standard_normal(shape, np.float32) for generator in generators]))
        if interface.objective == "image":  # each class has a colour
            return images + torch.sin(labels[:, None] * torch.arange(1, shape[0] + 1))[..., None, None], labels
        captions = torch.from_numpy(np.stack([self._counting(generator, _CAPTION_TOKENS) for generator in generators]))
        return {"input_ids": captions, "pixel_values": images, "return_loss": True}, None

    def _text(self, generator: Any) -> tuple[Any, Any]:
        interface, length = self.interface, self.seq_len
        if interface.objective == "classification":  # each class has a token that fills a quarter of the text
            label, vocabulary = generator.integers(interface.classes or 2), interface.vocab_size or 256
            ids = generator.integers(vocabulary, size=generator.integers(length // 2, length) + 1)
            ids[generator.random(len(ids)) < 0.25] = (label + 1) % vocabulary
            return ids, [label]
        ids = self._counting(generator, length + 1)
        if interface.objective == "masked":
            hidden = np.arange(length) % 7 == generator.integers(min(7, length))
            return np.where(hidden, 0, ids[:-1]), np.where(hidden, ids[:-1], IGNORE)
        return ids[:-1], ids[1:]

    def _counting(self, generator: Any, length: int) -> Any:
        vocabulary = self.interface.vocab_size or 256
        return (generator.integers(vocabulary) + generator.integers(1, 4, size=length).cumsum()) % vocabulary
