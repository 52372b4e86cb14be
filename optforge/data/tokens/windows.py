"""Running text: tokenized once into a flat file, and read as windows through a memory map."""

import functools
import itertools
import json
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from optforge.data.notes import Notes
from optforge.data.samples import Batch, Counts, Facts, Row, Samples, check_vocabulary, text_batch
from optforge.errors import RecipeError
from optforge.interface import IGNORE, Interface, Tokenizer
from optforge.runtime.cache import cached

Documents = Callable[[Notes], Iterable[Iterable[str]]]  # each document in parts of any size

_PIECE = 2**15  # characters
_PIECES_AT_ONCE = 8
_ANCHOR = "a"
# No tokenizer joins a word to the space or line break that follows it, so text can be cut there.
_LAST_WORD_END = re.compile(r".*[^\W_](?=[ \n])", re.DOTALL)
_MASKED_SHARE = 0.15
_NOTES = "notes.json"


def tokenize_once(content: object, documents: Documents, tokenizer: Tokenizer, causal: bool) -> tuple[Path, Any]:
    """The file of tokens and their dtype. Beside it lie the number of documents and the notes on them."""
    dtype = np.uint16 if tokenizer.vocab_size <= 2**16 else np.uint32
    opening = tokenizer.opening() if causal else []  # the others frame a window, not a document

    def build(folder: Path) -> None:
        notes, numbers = Notes(), itertools.count()
        counted = (document for document, _ in zip(documents(notes), numbers, strict=False))
        with (folder / "tokens.bin").open("wb") as file:
            for ids in _encoded(counted, tokenizer, opening):
                file.write(np.asarray(ids, dtype=dtype).tobytes())
        (folder / _NOTES).write_text(json.dumps({"documents": next(numbers), "notes": vars(notes)}))

    return cached(("documents", content, tokenizer.fingerprint, opening), build) / "tokens.bin", dtype


def document_tokens(text: str, tokenizer: Tokenizer) -> list[int]:
    """With what opens and ends it."""
    end = tokenizer.special_id("eos")
    tokens = [token for ids in _encoded([[text]], tokenizer, tokenizer.opening()) for token in ids]
    return [*tokens, *(tokenizer.encode(["\n\n"])[0] if end is None else [end])]


def _encoded(documents: Iterable[Iterable[str]], tokenizer: Tokenizer, opening: list[int]) -> Iterator[Sequence[int]]:
    end = tokenizer.special_id("eos")
    separator = [*(tokenizer.encode(["\n\n"])[0] if end is None else [end]), *opening]
    # Some tokenizers mark the start of a text. After a cut, an anchor word takes that mark, and is then dropped.
    anchor_length = len(tokenizer.encode([_ANCHOR])[0])
    pending: list[tuple[bool, bool, str]] = []

    def flush() -> Iterator[Sequence[int]]:
        encoded = tokenizer.encode([_ANCHOR + text if anchored else text for _, anchored, text in pending])
        for (separated, anchored, _), ids in zip(pending, encoded, strict=True):
            if separated:
                yield separator
            yield ids[anchor_length:] if anchored else ids
        pending.clear()

    started, size = False, 0
    yield opening
    for document in documents:
        for index, text in enumerate(_pieces(document)):
            pending.append((started and index == 0, index > 0 and text[0] in " \n", text))
            started, size = True, size + len(text)
            if size >= _PIECE * _PIECES_AT_ONCE:
                yield from flush()
                size = 0
    yield from flush()


def _pieces(parts: Iterable[str]) -> Iterator[str]:
    """Cut after a word, so that the tokens are those of the whole text; by force if there is no word end in reach."""
    rest = ""
    for part in parts:
        text, start = rest + part, 0
        while len(text) - start > 2 * _PIECE:
            word = _LAST_WORD_END.match(text, start, start + 2 * _PIECE)
            end = word.end() if word else start + 2 * _PIECE
            yield text[start:end]
            start = end
        rest = text[start:]
    if rest:
        yield rest


class Windows(Samples):
    """A causal model predicts each next token, an encoder the masked ones, a seq2seq model the next window."""

    def __init__(
        self,
        file: Path,
        dtype: Any,
        source: str,
        interface: Interface,
        seq_len: int,
        seed: int,
        tokenized: bool = False,
    ) -> None:
        """`tokenized` says that the file is from `tokenize_once`, and not the user's."""
        self.file, self.dtype, self.interface, self.seq_len, self.seed = file, dtype, interface, seq_len, seed
        tokens = file.stat().st_size // np.dtype(dtype).itemsize
        self.stride = seq_len
        if interface.objective == "masked":
            self._prepare_masking()
        self.span = {"causal": seq_len + 1, "seq2seq": 2 * seq_len}.get(interface.objective, self.stride)
        if tokens < self.span:
            raise RecipeError(
                f"{source} is too short: it has {tokens} tokens, and one sample at seq_len={seq_len} takes "
                f"{self.span}. Use more text or a smaller seq_len."
            )
        self.count = (tokens - self.span) // self.stride + 1
        largest, checksum = _scanned(file, dtype)
        check_vocabulary(largest, interface, source)
        self.facts = Facts(f"{checksum:08x}-{tokens}")
        stored = json.loads(file.with_name(_NOTES).read_text()) if tokenized else {"documents": None, "notes": {}}
        notes = Notes(**stored["notes"])
        records = stored["documents"] and stored["documents"] + sum(count for count, _ in notes.left_out.values())
        learned = max(1, round(self.span * _MASKED_SHARE)) if interface.objective == "masked" else seq_len
        rest = (tokens - self.span) % self.stride
        inputs, targets = self.count * seq_len, self.count * learned
        self.counts = Counts(source, records, self.count, inputs, targets, cut_tokens=rest, notes=notes)

    def __len__(self) -> int:
        return self.count

    @functools.cached_property
    def _tokens(self) -> Any:
        return np.memmap(self.file, dtype=self.dtype, mode="r")

    def batch(self, indices: Sequence[int]) -> Batch:
        return text_batch([self._row(index) for index in indices], self.interface, self.seq_len)

    def whole_row(self, index: int) -> Row:
        return Row(*self._row(index), self.seq_len)

    def _row(self, index: int) -> tuple[Any, Any]:
        window = self._tokens[index * self.stride :][: self.span].astype(np.int64)
        if self.interface.objective != "masked":
            return window[: self.seq_len], window[-self.seq_len :]
        generator = np.random.default_rng([self.seed, index])
        chosen = generator.choice(len(window), max(1, round(len(window) * _MASKED_SHARE)), replace=False)
        labels = np.full_like(window, IGNORE)
        labels[chosen] = window[chosen]
        fate = generator.random(len(chosen))  # as in BERT: 80% masked, 10% swapped, 10% kept
        window[chosen[fate < 0.8]] = self.mask_id
        window[chosen[fate > 0.9]] = generator.choice(self._tokens[index * self.stride :][: self.span])
        ids = np.concatenate([self.opening, window, self.closing])
        return ids, np.pad(labels, (len(self.opening), len(self.closing)), constant_values=IGNORE)

    def _prepare_masking(self) -> None:
        tokenizer = self.interface.tokenizer() if self.interface.tokenizer else None
        self.mask_id = tokenizer.special_id("mask") if tokenizer else None
        if tokenizer is None or self.mask_id is None:
            raise RecipeError("A masked model needs a tokenizer with a mask token. Set model.tokenizer.")
        frame = list(tokenizer.encode([""], special=True)[0])
        self.opening, self.closing = frame[: len(frame) // 2], frame[len(frame) // 2 :]
        self.stride = self.seq_len - len(frame)
        if self.stride < 1:
            raise RecipeError(f"seq_len={self.seq_len} has no room beside the special tokens. Use a larger seq_len.")


def _scanned(file: Path, dtype: Any) -> tuple[int, int]:
    """The largest token and a checksum. Read and not mapped, so that it does not count as the process's memory."""
    largest = checksum = 0
    with file.open("rb") as stream:
        while block := stream.read(2**22):
            largest, checksum = max(largest, int(np.frombuffer(block, dtype=dtype).max())), zlib.crc32(block, checksum)
    return largest, checksum
