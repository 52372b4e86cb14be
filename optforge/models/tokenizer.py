"""The two tokenizers: bytes, and one from the hub or a folder."""

import copy
import functools
import hashlib
import itertools
import json
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tokenizers

from optforge.errors import RecipeError, import_extra
from optforge.interface import Tokenizer
from optforge.models import hub


@functools.cache
def load_tokenizer(name: str | None, revision: str | None = None) -> Tokenizer:
    return ByteTokenizer() if name is None else HubTokenizer(hub.location(name, "model.tokenizer"), revision)


class ByteTokenizer:
    vocab_size = 256
    fingerprint = "bytes"

    def special_id(self, role: str) -> None:
        return None

    def encode(self, texts: Sequence[str], special: bool = False) -> list[Sequence[int]]:
        return [memoryview(text.encode()) for text in texts]

    def encode_with_ends(self, text: str) -> tuple[Sequence[int], Sequence[int]]:
        ends = (itertools.repeat(end, len(character.encode())) for end, character in enumerate(text, 1))
        return text.encode(), list(itertools.chain.from_iterable(ends))

    def decode(self, ids: Sequence[int]) -> str:
        return bytes(token if token < 256 else ord("?") for token in ids).decode(errors="replace")

    def chat_template(self) -> None:
        return None

    def with_template(self, source: str | None) -> Tokenizer:
        if source:
            raise RecipeError("data.template needs a tokenizer, and this model reads bytes. Set model.tokenizer.")
        return self

    def render_chat(self, messages: Sequence[Mapping[str, Any]], open_reply: bool) -> str:
        raise RecipeError("Bytes have no chat template. Set model.tokenizer to one that has.")

    def save(self, folder: Path) -> None:
        # A byte-level vocabulary spells the printable bytes as themselves, and the rest in order from U+0100.
        alphabet = set(tokenizers.pre_tokenizers.ByteLevel.alphabet())
        stand_ins = map(chr, itertools.count(256))
        vocabulary = {chr(byte) if chr(byte) in alphabet else next(stand_ins): byte for byte in range(256)}
        core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
        core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        core.decoder = tokenizers.decoders.ByteLevel()
        _save(core, {}, folder)


class HubTokenizer:
    """Reads tokenizer.json itself, so that plain text needs no transformers."""

    def __init__(self, name: str, revision: str | None) -> None:
        self._name, self._revision = name, revision
        with hub.loading(name, "model.tokenizer"):
            file = hub.fetch(name, "tokenizer.json", revision)
            if not file and not any(hub.fetch(name, other, revision) for other in _OTHER_TOKENIZER_FILES):
                raise RecipeError(
                    f"{name} has no tokenizer files. Set model.tokenizer to a hub id or a folder that has."
                )
            self._core = tokenizers.Tokenizer.from_file(str(file)) if file else self._full.backend_tokenizer
            settings = hub.fetch(name, "tokenizer_config.json", revision)
            self._settings = json.loads(settings.read_text(encoding="utf-8-sig")) if settings else {}
        self._core.no_truncation()
        self._core.no_padding()
        self.vocab_size = max(self._core.get_vocab().values()) + 1
        described = self._core.to_str() + repr(self.special_id("eos"))
        self.fingerprint = hashlib.sha256(described.encode()).hexdigest()

    @functools.cached_property
    def _full(self) -> Any:
        transformers = import_extra("transformers", "transformers", "This tokenizer or its chat template")
        with hub.loading(self._name, "model.tokenizer"):
            return transformers.AutoTokenizer.from_pretrained(self._name, revision=self._revision)

    def special_id(self, role: str) -> int | None:
        named = self._settings.get(f"{role}_token")
        names = [named["content"] if isinstance(named, dict) else named] if named else _USUAL_NAMES[role]
        return next((found for name in names if (found := self._core.token_to_id(name)) is not None), None)

    def encode(self, texts: Sequence[str], special: bool = False) -> list[Sequence[int]]:
        return [encoding.ids for encoding in self._core.encode_batch_fast(list(texts), add_special_tokens=special)]

    def encode_with_ends(self, text: str) -> tuple[Sequence[int], Sequence[int]]:
        encoding = self._core.encode(text, add_special_tokens=False)
        return encoding.ids, [end for _, end in encoding.offsets]

    def decode(self, ids: Sequence[int]) -> str:
        return self._core.decode(list(ids))

    def chat_template(self) -> str | None:
        template = self._settings.get("chat_template")
        if not template and (file := hub.fetch(self._name, "chat_template.jinja", self._revision)):
            template = file.read_text(encoding="utf-8")
        return str(template) if template else None

    def with_template(self, source: str | None) -> Tokenizer:
        if not source:
            return self
        changed = copy.copy(self)
        changed._settings = self._settings | {"chat_template": source}
        return changed

    def render_chat(self, messages: Sequence[Mapping[str, Any]], open_reply: bool) -> str:
        return self._full.apply_chat_template(
            list(messages), chat_template=self.chat_template(), tokenize=False, add_generation_prompt=open_reply
        )

    def save(self, folder: Path) -> None:
        for name in (*_OTHER_TOKENIZER_FILES, "merges.txt", "special_tokens_map.json"):
            if file := hub.fetch(self._name, name, self._revision):
                shutil.copyfile(file, folder / name)
        if template := self.chat_template():
            (folder / "chat_template.jinja").write_text(template, encoding="utf-8")
        added = {token.content for token in self._core.get_added_tokens_decoder().values()}
        named = {f"{role}_token": name for role, names in _USUAL_TOKENS.items() for name in names if name in added}
        _save(self._core, named | self._settings, folder)


def _save(core: tokenizers.Tokenizer, settings: dict[str, Any], folder: Path) -> None:
    core.save(str(folder / "tokenizer.json"))
    # The class that reads tokenizer.json as it is, whatever the model beside it.
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", **settings}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2), encoding="utf-8")


_OTHER_TOKENIZER_FILES = ("vocab.json", "vocab.txt", "tokenizer.model", "spiece.model")
_USUAL_NAMES = {"eos": ["<|endoftext|>", "</s>", "[SEP]"], "mask": ["[MASK]", "<mask>"]}
_USUAL_TOKENS = {**_USUAL_NAMES, "pad": ["[PAD]", "<pad>"], "unk": ["[UNK]", "<unk>"]}
