"""What a model tells the data about the samples that it takes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Protocol

IGNORE = -100  # a label that the loss leaves out, as in torch and transformers

Objective = Literal["causal", "masked", "seq2seq", "classification", "image", "image_text", "custom"]


class Tokenizer(Protocol):
    vocab_size: int
    fingerprint: str  # equal for two tokenizers that give the same tokens

    def special_id(self, role: Literal["eos", "mask"]) -> int | None: ...

    def encode(self, texts: Sequence[str], special: bool = False) -> list[Sequence[int]]:
        """`special` adds what the model expects around a text, such as [CLS] and [SEP]."""

    def opening(self) -> list[int]:
        """BOS, if the tokenizer puts one before a text."""

    def encode_framed(self, first: str, second: str | None, limit: int) -> tuple[list[int], list[int], int]:
        """One text or two with their special tokens, the longer cut first: ids, token types, and the uncut length."""

    def hash_of_first(self, count: int) -> str:
        """Differs between tokenizers in which the first `count` ids stand for other tokens."""

    def encode_with_ends(self, text: str) -> tuple[Sequence[int], Sequence[int]]:
        """The tokens, and the position in the text at which each ends."""

    def decode(self, ids: Sequence[int], special: bool = False) -> str: ...

    def chat_template(self) -> str | None: ...

    def with_template(self, source: str | None) -> "Tokenizer":
        """With the chat template of a Jinja file or a model, or given as Jinja text. None changes nothing."""

    def render_chat(
        self, messages: Sequence[Mapping[str, Any]], open_reply: bool, tools: list[Any] | None = None
    ) -> str: ...

    def save(self, folder: Path) -> None:
        """Writes the files that transformers loads it from."""


@dataclass(frozen=True)
class Interface:
    objective: Objective
    vocab_size: int | None = None
    context: int | None = None
    classes: int | None = None
    class_ids: Mapping[str, int] = field(default_factory=dict)
    tokenizer: Callable[[], Tokenizer] | None = None  # not called for synthetic data, which needs no download
    pad_id: int = 0
    image_size: int = 224
    channels: int = 3
    image_mean: tuple[float, ...] = (0.5, 0.5, 0.5)
    image_std: tuple[float, ...] = (0.5, 0.5, 0.5)
    token_types: bool = False  # whether it takes token_type_ids, which tell two texts apart
    needs_mask: bool = False  # a causal model gets none, unless a balancing loss has to leave out the padding
