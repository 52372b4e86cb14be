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

from optforge.errors import RecipeError
from optforge.interface import Tokenizer
from optforge.models import hub


@functools.cache
def load_tokenizer(name: str | None, revision: str | None = None) -> Tokenizer:
    return ByteTokenizer() if name is None else HubTokenizer(hub.location(name, "model.tokenizer"), revision)


class _Chatting:
    """What both have: a chat template, rendered by transformers."""

    _template: str | None = None

    def chat_template(self) -> str | None:
        return self._template

    def with_template(self, source: str | None) -> Any:
        if not source:
            return self
        changed = copy.copy(self)
        changed._template = source if "{{" in source or "{%" in source else _template_from(source)
        return changed

    def render_chat(
        self, messages: Sequence[Mapping[str, Any]], open_reply: bool, tools: list[Any] | None = None
    ) -> str:
        options = {"chat_template": self.chat_template(), "add_generation_prompt": open_reply, "tokenize": False}
        return self._renderer().apply_chat_template(list(messages), tools=tools, **options)

    def _renderer(self) -> Any:
        raise NotImplementedError


class ByteTokenizer(_Chatting):
    vocab_size = 256
    fingerprint = "bytes"

    def hash_of_first(self, count: int) -> str:
        return self.fingerprint

    def special_id(self, role: str) -> None:
        return None

    def opening(self) -> list[int]:
        return []

    def encode(self, texts: Sequence[str], special: bool = False) -> list[Sequence[int]]:
        return [memoryview(text.encode()) for text in texts]

    def encode_framed(self, first: str, second: str | None, limit: int) -> tuple[list[int], list[int], int]:
        one, two = first.encode(), b"" if second is None else b"\n" + second.encode()
        keep_one, keep_two = _shares(len(one), len(two), limit)
        return list(one[:keep_one] + two[:keep_two]), [0] * keep_one + [1] * keep_two, len(one) + len(two)

    def encode_with_ends(self, text: str) -> tuple[Sequence[int], Sequence[int]]:
        ends = (itertools.repeat(end, len(character.encode())) for end, character in enumerate(text, 1))
        return text.encode(), list(itertools.chain.from_iterable(ends))

    def decode(self, ids: Sequence[int], special: bool = False) -> str:
        return bytes(token if token < 256 else ord("?") for token in ids).decode(errors="replace")

    def save(self, folder: Path) -> None:
        _save(_byte_core(), {}, self.chat_template(), folder)

    def _renderer(self) -> Any:
        return _byte_renderer()


class HubTokenizer(_Chatting):
    """Reads tokenizer.json itself, so that plain text does not wait for the import of transformers."""

    def __init__(self, name: str, revision: str | None) -> None:
        self._name, self._revision = name, revision
        self._loaded: list[Any] = []  # shared with the copies that have another template
        with hub.loading(name, "model.tokenizer"):
            file = hub.fetch(name, "tokenizer.json", revision)
            if not file and not any(hub.fetch(name, other, revision) for other in _OTHER_TOKENIZER_FILES):
                raise RecipeError(
                    f"{name} has no tokenizer files. Set model.tokenizer to a hub id or a folder that has."
                )
            self._core = tokenizers.Tokenizer.from_file(str(file)) if file else self._renderer().backend_tokenizer
            self._settings = _json_of(name, "tokenizer_config.json", revision)
        self._core.no_truncation()
        self._core.no_padding()
        self.vocab_size = max(self._core.get_vocab().values()) + 1
        described = self._core.to_str() + repr((self.special_id("eos"), self._settings.get("bos_token")))
        self.fingerprint = hashlib.sha256(described.encode()).hexdigest()

    def _renderer(self) -> Any:
        if not self._loaded:
            import transformers

            with hub.loading(self._name, "model.tokenizer"):
                self._loaded.append(transformers.AutoTokenizer.from_pretrained(self._name, revision=self._revision))
        return self._loaded[0]

    def hash_of_first(self, count: int) -> str:
        tokens = [self._core.id_to_token(number) for number in range(count)]
        sample = self._core.encode(_SAMPLE_TEXT, add_special_tokens=False).ids  # it shows how a text is cut up
        return hashlib.sha256(json.dumps([tokens, sample]).encode()).hexdigest()

    def special_id(self, role: str) -> int | None:
        named = self._settings.get(f"{role}_token")
        names = [named["content"] if isinstance(named, dict) else named] if named else _USUAL_NAMES[role]
        return next((found for name in names if (found := self._core.token_to_id(name)) is not None), None)

    def opening(self) -> list[int]:
        framed = self._core.encode("a")
        added = itertools.takewhile(lambda pair: pair[1], zip(framed.ids, framed.special_tokens_mask, strict=True))
        return [token for token, _ in added if self._core.id_to_token(token) != "[CLS]"]

    def encode(self, texts: Sequence[str], special: bool = False) -> list[Sequence[int]]:
        return [encoding.ids for encoding in self._core.encode_batch_fast(list(texts), add_special_tokens=special)]

    def encode_framed(self, first: str, second: str | None, limit: int) -> tuple[list[int], list[int], int]:
        parts: Any = [self._core.encode(text, add_special_tokens=False) for text in (first, second) if text is not None]
        frame, lengths = self._core.num_special_tokens_to_add(second is not None), [*map(len, parts), 0]
        for part, keep in zip(parts, _shares(lengths[0], lengths[1], max(0, limit - frame)), strict=False):
            part.truncate(keep)
            part.truncate(keep)  # the first call keeps the rest as overflow, which post_process would pair up
        framed = self._core.post_process(*parts)
        return framed.ids[:limit], framed.type_ids[:limit], sum(lengths) + frame

    def encode_with_ends(self, text: str) -> tuple[Sequence[int], Sequence[int]]:
        encoding = self._core.encode(text, add_special_tokens=False)
        return encoding.ids, [end for _, end in encoding.offsets]

    def decode(self, ids: Sequence[int], special: bool = False) -> str:
        return self._core.decode(list(ids), skip_special_tokens=not special)

    def chat_template(self) -> str | None:
        if self._template is None:
            with hub.loading(self._name, "model.tokenizer"):
                self._template = _template_of(self._name, self._revision)
        return self._template or None

    def save(self, folder: Path) -> None:
        for name in (*_OTHER_TOKENIZER_FILES, "merges.txt", "special_tokens_map.json"):
            if file := hub.fetch(self._name, name, self._revision):
                shutil.copyfile(file, folder / name)
        added = {token.content for token in self._core.get_added_tokens_decoder().values()}
        named = {f"{role}_token": name for role, names in _USUAL_TOKENS.items() for name in names if name in added}
        _save(self._core, named | self._settings, self.chat_template(), folder)


def _shares(first: int, second: int, room: int) -> tuple[int, int]:
    """How many tokens each of two texts keeps."""
    keep_first = min(first, max(room - second, (room + (first > second)) // 2))
    return keep_first, min(second, room - keep_first)


def _byte_core() -> tokenizers.Tokenizer:
    # A byte-level vocabulary spells the printable bytes as themselves, and the rest in order from U+0100.
    alphabet = set(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    stand_ins = map(chr, itertools.count(256))
    vocabulary = {chr(byte) if chr(byte) in alphabet else next(stand_ins): byte for byte in range(256)}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    return core


@functools.cache
def _byte_renderer() -> Any:
    import transformers

    return transformers.PreTrainedTokenizerFast(tokenizer_object=_byte_core())


def _json_of(name: str, file: str, revision: str | None) -> dict[str, Any]:
    path = hub.fetch(name, file, revision)
    return json.loads(path.read_text(encoding="utf-8-sig")) if path else {}


def _template_from(source: str) -> str:
    path = Path(source).expanduser()
    if not path.is_file() and path.suffix.lower() in (".jinja", ".jinja2", ".j2", ".txt"):
        raise RecipeError(f"data.template={source} does not exist (looked from {Path.cwd()}).")
    name = str(path.parent) if path.is_file() else hub.location(source, "data.template")
    with hub.loading(name, "data.template"):
        if not path.is_file():
            template = _template_of(name, None)
        elif path.suffix.lower() == ".json":
            template = _joined(_json_of(name, path.name, None).get("chat_template"))
        else:
            template = path.read_text(encoding="utf-8-sig")
    if "{{" not in template:
        raise RecipeError(f"data.template={source} holds no chat template. Give a Jinja file or a chat model's name.")
    return template


def _template_of(name: str, revision: str | None) -> str:
    """From the places that transformers looks in, in its order. Empty if there is none."""
    if file := hub.fetch(name, "chat_template.jinja", revision):
        paths = {"default": file, "tool_use": hub.fetch(name, "additional_chat_templates/tool_use.jinja", revision)}
        return _joined({key: path.read_text(encoding="utf-8-sig") for key, path in paths.items() if path})
    stored = (_json_of(name, file, revision) for file in ("tokenizer_config.json", "chat_template.json"))
    return _joined(next((settings["chat_template"] for settings in stored if settings.get("chat_template")), ""))


def _joined(stored: Any) -> str:
    """Some models have one template for chats with tools and one for the rest."""
    named = {entry["name"]: entry["template"] for entry in stored} if isinstance(stored, list) else stored
    if not isinstance(named, dict):
        return str(named or "")
    if "default" not in named or "tool_use" not in named:
        return str(named.get("default") or next(iter(named.values()), ""))
    with_tools, default = (named[key].removesuffix("\n") for key in ("tool_use", "default"))  # as Jinja reads them
    return f"{{% if tools %}}\n{with_tools}{{% else %}}\n{default}{{% endif %}}"


def _save(core: tokenizers.Tokenizer, settings: dict[str, Any], template: str | None, folder: Path) -> None:
    if template:
        (folder / "chat_template.jinja").write_text(template, encoding="utf-8")
        # The published settings may hold another template, and some servers read only this one.
        settings = settings | {"chat_template": template}
    core.save(str(folder / "tokenizer.json"))
    # The class that reads tokenizer.json as it is, whatever the model beside it.
    settings = {key: value for key, value in settings.items() if key != "name_or_path"}  # it may be a local folder
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", **settings}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2), encoding="utf-8")


_SAMPLE_TEXT = "The caf\u00e9's 1234 unremarkable Things, and then more."
_OTHER_TOKENIZER_FILES = ("vocab.json", "vocab.txt", "tokenizer.model", "spiece.model")
_USUAL_NAMES = {"eos": ["<|endoftext|>", "</s>", "[SEP]"], "mask": ["[MASK]", "<mask>"]}
_USUAL_TOKENS = {**_USUAL_NAMES, "pad": ["[PAD]", "<pad>"], "unk": ["[UNK]", "<unk>"]}
