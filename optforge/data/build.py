"""From data settings to a training and a validation set."""

import hashlib
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from optforge.data import files, hub
from optforge.data.columns import Columns, find_columns, label_of, number_classes, text_of
from optforge.data.custom import load_custom
from optforge.data.records import Records, RecordSource
from optforge.data.samples import Samples, hold_out
from optforge.data.stream import Documents, Windows, tokenize_once
from optforge.data.synthetic import Synthetic
from optforge.errors import RecipeError
from optforge.interface import Interface, Tokenizer
from optforge.recipe.job import DataSettings

Splits = tuple[Samples | None, Samples | None]
_READS_TEXT = ("causal", "masked", "seq2seq")


def build_data(settings: DataSettings, interface: Interface, seq_len: int, seed: int) -> Splits:
    if settings.kind == "custom":
        return load_custom(settings, seq_len)
    _check_fit(settings, interface, seq_len)
    if settings.kind == "synthetic":
        return Synthetic(settings.samples, interface, seq_len, (seed, 0)), Synthetic(256, interface, seq_len, (seed, 1))
    train, validation = getattr(_Builder(settings, interface, seq_len, seed), settings.kind)()
    if train is not None and validation is None:
        return hold_out(train, settings.val_fraction, shuffle=not isinstance(train, Windows))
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
    def __init__(self, settings: DataSettings, interface: Interface, seq_len: int, seed: int) -> None:
        self.settings, self.interface, self.seq_len, self.seed = settings, interface, seq_len, seed

    def builtin(self) -> Splits:
        from pydoc_data.topics import topics

        text = "\n\n".join(dict.fromkeys(topics[name] for name in sorted(topics)))
        return self._windows("The built-in text", hashlib.sha256(text.encode()).hexdigest(), lambda: [[text]]), None

    def tokens(self) -> Splits:
        folder = Path(self.settings.path or ".").expanduser()
        train = self._token_file(folder / "train.bin") if self.settings.path else None
        other = Path(self.settings.val_path or folder).expanduser()
        return train, self._token_file(other if other.is_file() else other / "val.bin")

    def text(self) -> Splits:
        locations = (self.settings.path, self.settings.val_path)
        found = [files.list_files(location) if location else None for location in locations]
        in_json = {file.suffix.lower() in files.JSON_SUFFIXES for part in found for file in part or []}
        if in_json == {True}:
            sources = [
                self._json_source(str(name), part) if part else None
                for name, part in zip(locations, found, strict=True)
            ]
            return self._from_records(*sources)
        if self.interface.objective not in _READS_TEXT:
            raise RecipeError(
                "A classifier needs labelled records, not plain text. Give JSON Lines with text and label."
            )
        train, validation = (
            part and self._from_files(str(name), part) for name, part in zip(locations, found, strict=True)
        )
        return train, validation  # type: ignore[return-value]

    def hf(self) -> Splits:
        tables = hub.load_splits(self.settings)
        names = (str(self.settings.path), self.settings.val_path or f"{self.settings.path} (validation)")
        if self.interface.objective != "image":
            pairs = zip(tables, names, strict=True)
            return self._from_records(*(None if table is None else hub.as_source(table, name) for table, name in pairs))
        present = [table for table in tables if table is not None]
        if any(isinstance(table, RecordSource) for table in present):
            raise RecipeError(
                "An image model needs an image folder, with a subfolder for each class, or a parquet file."
            )
        columns = find_columns((names[0], dict.fromkeys(present[0].column_names)), self.settings, self.interface)
        labels = {
            label_of((names[0], {"label": value}), "label"): names[0]
            for t in present
            for value in t.unique(columns.target)
        }
        classes = number_classes(labels, self.interface)
        train, validation = (None if t is None else hub.Images(t, columns, classes, self.interface) for t in tables)
        return train, validation

    def _tokenizer(self) -> Tokenizer:
        if self.interface.tokenizer is None:
            raise RecipeError("This model comes with no tokenizer. Set model.tokenizer, or use data=synthetic.")
        return self.interface.tokenizer().with_template(self.settings.template)

    def _windows(self, name: str, content: object, documents: Documents) -> Windows:
        return Windows(
            *tokenize_once(content, documents, self._tokenizer()), name, self.interface, self.seq_len, self.seed
        )

    def _token_file(self, file: Path) -> Windows:
        if not file.is_file():
            raise RecipeError(f"{file} is missing. data=tokens takes a folder with train.bin and val.bin.")
        if file.stat().st_size % 2:
            raise RecipeError(f"{file} has an odd number of bytes, so it is cut short or not uint16. Write it again.")
        return Windows(file, np.uint16, str(file), self.interface, self.seq_len, self.seed)

    def _json_source(self, name: str, paths: list[Path]) -> RecordSource:
        encoding = self.settings.encoding
        content = f"{files.content_hash(paths)} {encoding}"
        return RecordSource(
            name, content, lambda: (r for path in paths for r in files.read_json_records(path, encoding))
        )

    def _from_files(self, name: str, paths: list[Path]) -> Windows:
        encoding, field = self.settings.encoding, self.settings.field or "text"

        def documents() -> Iterator[Iterable[str]]:
            for path in paths:
                if path.suffix.lower() in files.JSON_SUFFIXES:
                    yield from ([text_of(record, field)] for record in files.read_json_records(path, encoding))
                else:
                    yield files.read_chunks(path, encoding)

        return self._windows(name, (files.content_hash(paths), encoding, field), documents)

    def _from_records(self, *sources: RecordSource | None) -> Splits:
        present = [source for source in sources if source]
        firsts = [next(iter(source.read()), None) for source in present]
        for source, first in zip(present, firsts, strict=True):
            if first is None:
                raise RecipeError(f"{source.name} has no records. Give a file with data in it.")
        columns, classes = find_columns(firsts[0], self.settings, self.interface), {}  # type: ignore[arg-type]
        if columns.kind == "labelled":
            labels = {label_of(record, columns.target): record[0] for source in present for record in source.read()}
            classes = number_classes(labels, self.interface)
        train, validation = (self._samples(source, columns, classes) if source else None for source in sources)
        return train, validation

    def _samples(self, source: RecordSource, columns: Columns, classes: dict[int | str, int]) -> Samples:
        if columns.kind != "text":
            return Records(source, columns, classes, self._tokenizer(), self.interface, self.seq_len)
        content = source.content, columns.source
        return self._windows(
            source.name, content, lambda: ([text_of(record, columns.source)] for record in source.read())
        )
