"""Running text as samples: windows of a flat file of tokens, read through a memory map.

For the tokens a b c d e f g h i and a `seq_len` of 4:

    causal     a b c d -> b c d e        e f g h -> f g h i
    seq2seq    a b c d -> e f g h
    masked     [CLS] a [MASK] [SEP] -> b
"""

import functools
import zlib
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from optforge.data.cache import TokenFile
from optforge.data.notes import Notes
from optforge.data.samples import Collator, Facts, Sample, Samples, check_vocabulary
from optforge.data.stats import Counts
from optforge.errors import RecipeError
from optforge.interface import IGNORE, Interface

_MASKED_SHARE = 0.15


class Windows(Samples):
    """The windows of a file of tokens. `seed` decides which tokens a masked model predicts."""

    def __init__(self, tokens: TokenFile, name: str, collator: Collator, seq_len: int, seed: int) -> None:
        interface = collator.interface
        self.file = tokens.path
        self.dtype = tokens.dtype
        self.collator = collator
        self.seq_len = seq_len
        self._seed = seed

        # A window starts every `_stride` tokens, and takes `_span` of them for its ids and its labels together.
        self._masking = None
        self._stride = seq_len
        learned_in_window = seq_len
        if interface.objective == "masked":
            self._masking = _Masking.of(interface, seq_len)
            self._stride = seq_len - len(self._masking.opening) - len(self._masking.closing)
            self._span = self._stride
            learned_in_window = _masked_count(self._span)
        elif interface.objective == "seq2seq":
            self._span = 2 * seq_len
        else:
            self._span = seq_len + 1

        token_count = self.file.stat().st_size // np.dtype(self.dtype).itemsize
        if token_count < self._span:
            raise RecipeError(
                f"{name} is too short: it has {token_count} tokens, and one sample at seq_len={seq_len} takes "
                f"{self._span}. Use more text or a smaller seq_len."
            )
        further_windows, tokens_left = divmod(token_count - self._span, self._stride)
        self._length = 1 + further_windows

        scan = _scan(tokens)
        check_vocabulary(scan.largest_token, interface, name)
        self.facts = Facts(f"{scan.checksum:08x}-{token_count}")
        self.counts = Counts(
            name,
            records=tokens.documents,
            samples=self._length,
            tokens=self._length * seq_len,
            learned_tokens=self._length * learned_in_window,
            cut_tokens=tokens_left,
            notes=tokens.notes or Notes(),
        )

    def __len__(self) -> int:
        return self._length

    def sample(self, index: int) -> Sample:
        start = index * self._stride
        window = np.array(self._tokens[start : start + self._span], dtype=np.int64)
        if self._masking:
            return self._masking.sample_of(window, np.random.default_rng([self._seed, index]))
        return Sample(ids=window[: self.seq_len], labels=window[-self.seq_len :])

    @functools.cached_property
    def _tokens(self) -> np.ndarray:
        return np.memmap(self.file, dtype=self.dtype, mode="r")


@dataclass(frozen=True)
class _Masking:
    """BERT's masking, and the special tokens that go around each window."""

    mask_id: int
    opening: np.ndarray
    closing: np.ndarray

    @classmethod
    def of(cls, interface: Interface, seq_len: int) -> "_Masking":
        tokenizer = interface.tokenizer() if interface.tokenizer else None
        mask_id = tokenizer.special_id("mask") if tokenizer else None
        if tokenizer is None or mask_id is None:
            raise RecipeError("A masked model needs a tokenizer with a mask token. Set model.tokenizer.")
        frame = np.array(tokenizer.encode([""], special=True)[0], dtype=np.int64)
        if len(frame) >= seq_len:
            raise RecipeError(f"seq_len={seq_len} has no room beside the special tokens. Use a larger seq_len.")
        return cls(mask_id, opening=frame[: len(frame) // 2], closing=frame[len(frame) // 2 :])

    def sample_of(self, window: np.ndarray, generator: np.random.Generator) -> Sample:
        """Of the tokens that are predicted, 80% are masked, 10% are swapped for another, and 10% are kept."""
        chosen = generator.choice(len(window), _masked_count(len(window)), replace=False)
        labels = np.full_like(window, IGNORE)
        labels[chosen] = window[chosen]
        draws = generator.random(len(chosen))
        ids = window.copy()
        ids[chosen[draws < 0.8]] = self.mask_id
        ids[chosen[draws > 0.9]] = generator.choice(window)
        return Sample(
            ids=np.concatenate([self.opening, ids, self.closing]),
            labels=np.pad(labels, (len(self.opening), len(self.closing)), constant_values=IGNORE),
        )


class _Scan(NamedTuple):
    largest_token: int
    checksum: int


def _scan(tokens: TokenFile) -> _Scan:
    """Reads the file and does not map it, so that it does not count as the process's memory."""
    largest = 0
    checksum = 0
    with tokens.path.open("rb") as stream:
        while block := stream.read(2**22):
            largest = max(largest, int(np.frombuffer(block, dtype=tokens.dtype).max()))
            checksum = zlib.crc32(block, checksum)
    return _Scan(largest, checksum)


def _masked_count(window_length: int) -> int:
    return max(1, round(window_length * _MASKED_SHARE))
