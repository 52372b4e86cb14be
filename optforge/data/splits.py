"""From data settings to a training and a validation set."""

import functools
import hashlib
import itertools
import re
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from optforge.data.custom import load_custom
from optforge.data.mixing import Mixed
from optforge.data.notes import Notes
from optforge.data.read import files
from optforge.data.read.images import Images
from optforge.data.read.sources import Source, find_sources, warn_of_files
from optforge.data.records.columns import Columns, Fields, find_columns, label_of
from optforge.data.records.conversation import is_good
from optforge.data.records.forms import in_usual_form
from optforge.data.records.labels import Classes, Label, number_classes
from optforge.data.samples import Samples, hold_out
from optforge.data.streaming import MOST_VALIDATED, Streamed, Tokenizing, first_rows
from optforge.data.summary import warn_of_notes
from optforge.data.synthetic import Synthetic
from optforge.data.tokens.cached_records import Records
from optforge.data.tokens.encoding import Encoder
from optforge.data.tokens.packing import PackedRows
from optforge.data.tokens.windows import Documents, Windows, tokenize_once
from optforge.errors import RecipeError, suggest
from optforge.interface import Interface, Tokenizer
from optforge.recipe.data import DataSettings, sources_of
from optforge.recipe.defaults import WITHOUT_A_FILE
from optforge.recipe.limits import LONGEST_SEQUENCE

Splits = tuple[Samples | None, Samples | None]
_READS_TEXT = ("causal", "masked", "seq2seq")
_PACKED_ROW = 1024  # tokens at least, under seq_len=auto
_STREAMED_ROW = 8192
_JSON_RECORD = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]+"\s*:')


def build_data(settings: DataSettings, interface: Interface, seq_len: int | None, seed: int) -> Splits:
    """With no `seq_len`, a record is cut only at the model's context. The samples' `seq_len` says what they need."""
    lengths = _Lengths.of(seq_len, interface, settings)
    if settings.kind == "custom":
        return load_custom(settings, lengths.window)
    _check_fit(settings, interface, lengths.window)
    if settings.mix:
        return _mixed(settings, interface, lengths, seed)
    if settings.kind == "synthetic":
        train = Synthetic(settings.samples, interface, lengths.window, (seed, 0))
        return train, Synthetic(256, interface, lengths.window, (seed, 1))
    return _packed(_read(settings, interface, lengths, seed), settings, interface, lengths)


class _Lengths(NamedTuple):
    window: int  # of running text, and the least of a packed row
    record: int  # at which a record is cut
    is_auto: bool = False

    @classmethod
    def of(cls, seq_len: int | None, interface: Interface, settings: DataSettings) -> "_Lengths":
        if seq_len is not None:
            return cls(seq_len, seq_len)
        context = interface.context or LONGEST_SEQUENCE
        if settings.pack and settings.streaming:  # a row's length is needed before any record is read
            return cls(min(context, _STREAMED_ROW), min(context, _STREAMED_ROW))
        return cls(min(context, _PACKED_ROW if settings.pack else WITHOUT_A_FILE["seq_len"]), context, is_auto=True)


def _read(settings: DataSettings, interface: Interface, lengths: _Lengths, seed: int) -> Splits:
    train, validation = getattr(_Builder(settings, interface, lengths, seed), settings.kind)()
    warn_of_notes(train, validation, settings, interface)
    if train is not None and validation is None and not settings.streaming:
        return hold_out(train, settings.val_fraction, shuffle=not isinstance(train, Windows))
    return train, validation


def _packed(splits: Splits, settings: DataSettings, interface: Interface, lengths: _Lengths) -> Splits:
    """A stream packs as it reads."""
    train, validation = splits
    if train is None or not settings.pack or settings.streaming:
        return splits
    return PackedRows(train, interface, max(lengths.window, train.seq_len)), validation


def _mixed(settings: DataSettings, interface: Interface, lengths: _Lengths, seed: int) -> Splits:
    if interface.objective not in _READS_TEXT:
        raise RecipeError("data.mix is for a model that learns text. For a classifier, join the files.")
    sources = sources_of(settings)
    splits = {name: _read(own, interface, lengths, seed) for name, (own, _) in sources.items()}
    seq_len = max(lengths.window, *(part.seq_len for pair in splits.values() for part in pair if part))
    for name, (train, _) in splits.items():
        if train is not None and train.facts.answers:
            splits[name] = _packed(splits[name], settings, interface, lengths._replace(window=seq_len))
    weights = {name: weight for name, (_, weight) in sources.items()}
    parts = ({name: part for name, pair in splits.items() if (part := pair[side])} for side in (0, 1))
    train, validation = (Mixed(each, weights, interface, seq_len) if each else None for each in parts)
    return train, validation


def _check_fit(settings: DataSettings, interface: Interface, seq_len: int) -> None:
    if interface.objective == "custom":
        raise RecipeError(
            f"data={settings.kind} has to know what the model takes. Set model.head=causal or classification, or "
            "bring the data too with data=custom."
        )
    if interface.context is not None and seq_len > interface.context:
        raise RecipeError(
            f"seq_len={seq_len} is past the model's context of {interface.context} tokens. "
            f"Use seq_len={interface.context} or less."
        )
    usable = {"classification": ("text", "hf"), "image": ("hf",), "image_text": ()}.get(interface.objective)
    if usable is not None and settings.kind not in (*usable, "synthetic"):
        choices = ", ".join(f"data={kind}" for kind in ("synthetic", *usable))
        raise RecipeError(
            f"data={settings.kind} is plain text, which this model does not train on. Use {choices} or data=custom."
        )


class _Builder:
    def __init__(self, settings: DataSettings, interface: Interface, lengths: _Lengths, seed: int) -> None:
        self.settings = settings
        self.interface = interface
        self.lengths = lengths
        self.seed = seed

    def builtin(self) -> Splits:
        from pydoc_data.topics import topics

        text = "\n\n".join(dict.fromkeys(topics[name] for name in sorted(topics)))
        return self._windows("The built-in text", hashlib.sha256(text.encode()).hexdigest(), lambda _: [[text]]), None

    def tokens(self) -> Splits:
        folder = Path(self.settings.path or ".").expanduser()
        train = self._token_file(folder / "train.bin") if self.settings.path else None
        other = Path(self.settings.val_path or folder).expanduser()
        return train, self._token_file(other if other.is_file() else other / "val.bin")

    def text(self) -> Splits:
        images = self.interface.objective == "image"
        sources = [source and self._of_one_kind(source) for source in find_sources(self.settings, images)]
        present = {source.name: (source, self._columns(source)) for source in sources if source}
        if self.settings.streaming:
            return self._streamed(*(source and present[source.name] for source in sources))
        classes = self._classes(present.values()) if self.interface.objective not in _READS_TEXT else Classes({})
        train, validation = (self._samples(s, present[s.name][1], classes) if s else None for s in sources)
        return train, validation

    hf = text

    def _streamed(self, train: Any, validation: Any) -> Splits:
        """Each is a source with its columns, or None."""
        streamed = train and Streamed(train[0], self._tokenizing(*train), self.seed, holds_out=not validation)
        if not validation:
            return streamed, streamed.held_out
        rows, has_more = first_rows(validation[0], self._tokenizing(*validation))
        if has_more:
            name = validation[0].name
            warnings.warn(f"{name}: a streamed job validates on its first {MOST_VALIDATED:,} records.", stacklevel=2)
        return streamed, rows

    def _tokenizing(self, source: Source, columns: Columns | None) -> Tokenizing:
        settings, objective, tokenizer = self.settings, self.interface.objective, self._tokenizer()
        has_answers = columns is not None and columns.kind == "conversation"
        if objective != "causal" and not (objective == "seq2seq" and has_answers and not settings.pack):
            raise RecipeError(
                "data.streaming is for a causal model, or for a seq2seq model on unpacked prompts with answers. "
                "Use data.streaming=false."
            )
        encoder = None
        seq_len = self.lengths.window
        if columns and has_answers:
            seq_len = self.lengths.record
            encoder = Encoder(columns, Classes({}), settings, tokenizer, objective, seq_len)
        text_of = functools.partial(self._text_of, columns)
        return Tokenizing(source.name, settings, self.interface, tokenizer, seq_len, encoder, text_of)

    def _tokenizer(self) -> Tokenizer:
        if self.interface.tokenizer is None:
            raise RecipeError("This model comes with no tokenizer. Set model.tokenizer, or use data=synthetic.")
        return self.interface.tokenizer().with_template(self.settings.template)

    def _windows(self, name: str, content: object, documents: Documents) -> Windows:
        tokens = tokenize_once(content, documents, self._tokenizer(), self.interface.objective == "causal")
        return Windows(*tokens, name, self.interface, self.lengths.window, self.seed, tokenized=True)

    def _token_file(self, file: Path) -> Windows:
        if not file.is_file():
            raise RecipeError(f"{file} is missing. data=tokens takes a folder with train.bin and val.bin.")
        if file.stat().st_size % 2:
            raise RecipeError(f"{file} has an odd number of bytes, so it is cut short or not uint16. Write it again.")
        return Windows(file, np.uint16, str(file), self.interface, self.lengths.window, self.seed)

    def _columns(self, source: Source) -> Columns | None:
        """None for plain text."""
        if self.interface.objective == "image":  # a row would decode its image
            first = (source.name, dict.fromkeys(source.table.column_names))
            return find_columns(first, self.settings, "image")
        if record := next(source.records(Notes()), None):
            if self.interface.objective in _READS_TEXT:
                record = in_usual_form(record, self.settings, Notes())
            columns = find_columns(record, self.settings, self.interface.objective)
            self._check_context_fields(source, record)
            return columns
        if not source.plain_files:
            raise RecipeError(f"{source.name} has no records. Give a file with data in it.")
        if self.interface.objective not in _READS_TEXT:
            raise RecipeError("A classifier needs labelled records, not plain text. Give a table with text and label.")
        return None

    def _check_context_fields(self, source: Source, first: files.Record) -> None:
        """Some record has to have each. Reading stops at the first that does."""
        for name in self.settings.context_fields:
            records = itertools.islice(
                source.records(Notes()), self.settings.shuffle_buffer if self.settings.streaming else None
            )
            if not any(Fields(record).find(name, filled=False) for record in records):
                raise RecipeError(
                    f"data.context_fields names '{name}', which no record of {source.name} has. "
                    f"{suggest(name, first[1])}"
                )

    def _of_one_kind(self, source: Source) -> Source:
        """Without the files of a mixed folder that cannot be part of the data, such as an index beside documents."""
        by_format: dict[str, list[files.File]] = {}
        for file in source.files:
            by_format.setdefault(files.format_of(file) or "text", []).append(file)
        if len(by_format) < 2:
            return source
        kinds: dict[str, str] = {}
        errors: dict[str, RecipeError] = {}
        for name, group in by_format.items():
            try:
                columns = self._columns(replace(source, name=str(group[0]), files=tuple(group)))
                kinds[name] = columns.kind if columns else "text"
            except RecipeError as error:
                errors[name] = error
        if not kinds or ("json" in errors and set(kinds) == {"text"}):
            raise next(errors[name] for name in sorted(errors, key="text".__eq__))
        others = {name: str(e).partition(": ")[2].partition(". ")[0] or "no records" for name, e in errors.items()}
        if set(kinds.values()) != {"text"}:
            others |= {name: "plain text beside records with answers" for name, kind in kinds.items() if kind == "text"}
        passed_over = {file: why for name, why in others.items() for file in by_format[name]}
        warn_of_files(passed_over)
        return replace(source, files=tuple(file for file in source.files if file not in passed_over))

    def _classes(self, sources: Iterable[tuple[Source, Any]]) -> Classes:
        found: dict[Label, list[Any]] = {}
        stored: dict[Label, str] = {}
        for source, columns in sources:
            stored = stored or dict(enumerate(source.class_names(columns.target)))
            table = None if source.table is None else source.table.select_columns(columns.target)
            labelled = replace(source, table=table)
            for record in labelled.records(Notes()):
                found.setdefault(label_of(record, columns.target), [0, record[0]])[0] += 1
        return number_classes(found, stored, self.interface)

    def _samples(self, source: Source, columns: Columns | None, classes: Classes) -> Samples:
        settings, objective = self.settings, self.interface.objective
        if columns and objective == "image":
            return Images(source.table, columns, classes, self.interface)
        reading = replace(settings, kind="text", path=None, val_path=None, val_fraction=0, workers=None, template=None)
        reading = replace(reading, pack=False, shuffle_buffer=1)
        if columns and columns.kind != "text":
            encoder = Encoder(columns, classes, settings, self._tokenizer(), objective, self.lengths.record)
            return Records(source, reading, encoder, self.interface, fits_length=self.lengths.is_auto)
        content = source.content(), columns and (columns, reading, objective)
        return self._windows(source.name, content, lambda notes: self._documents(source, columns, notes))

    def _documents(self, source: Source, columns: Columns | None, notes: Notes) -> Iterator[Iterable[str]]:
        for part in [replace(source, files=(file,)) for file in source.files] or [source]:
            if part.plain_files:
                yield _noted(files.read_chunks(part.files[0], source.encoding), notes)
            yield from ([text] for record in part.records(notes) if (text := self._text_of(columns, record, notes)))

    def _text_of(self, columns: Columns | None, record: files.Record, notes: Notes) -> str | None:
        """None for a record that is left out."""
        assert columns is not None
        fields = Fields(record, self.settings.ignore_fields)
        text = "\n\n".join([*fields.texts(*self.settings.context_fields), fields.text(columns.source)])
        if not text:
            notes.leave_out("its text is empty", fields.where)
        elif self.interface.objective == "masked" or is_good(fields, self.settings, notes, on_answer=False):
            fields.note_unused(notes, [text])
            notes.check_accents(text, fields.where)
            return text
        return None


def _noted(chunks: Iterable[str], notes: Notes) -> Iterator[str]:
    """The notes name no file, since copies of a text share their tokens."""
    for number, chunk in enumerate(chunks):
        if not number and _JSON_RECORD.match(chunk):
            notes.remark("A file looks like JSON, but is learned as raw text. For records, end its name in .jsonl.", "")
        notes.check_accents(chunk, "")
        yield chunk
