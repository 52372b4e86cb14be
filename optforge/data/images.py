"""The labelled images of a table."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch

from optforge.data.read.record import Record
from optforge.data.records.columns import Columns
from optforge.data.records.labels import Classes, label_of
from optforge.data.samples import Batch, Facts, Samples
from optforge.errors import RecipeError, first_line
from optforge.interface import Interface

if TYPE_CHECKING:
    from datasets import Dataset


class Images(Samples):
    """Each image is resized, cropped at the centre, and normalized as the model was trained."""

    def __init__(self, table: "Dataset", columns: Columns, classes: Classes, interface: Interface) -> None:
        self.facts = Facts(_content_hash(table, columns), classes.names)
        self.classes_from_data = classes.from_data
        self._table = table
        self._columns = columns
        self._classes = classes
        self._interface = interface

    def __len__(self) -> int:
        return len(self._table)

    def batch(self, indices: Sequence[int]) -> Batch:
        from PIL import ImageOps

        interface = self._interface
        images = []
        labels = []
        for index in indices:
            try:
                row = self._table[index]
            except OSError as error:
                raise RecipeError(f"Image {index + 1} cannot be read: {first_line(error)}. Remove that file.") from None
            image = row[self._columns.source].convert("L" if interface.channels == 1 else "RGB")
            images.append(np.atleast_3d(ImageOps.fit(image, (interface.image_size, interface.image_size))))
            label = label_of(Record(f"row {index + 1}", row), self._columns.target)
            labels.append(self._classes.numbers[label])

        mean = torch.tensor(interface.image_mean[: interface.channels])
        std = torch.tensor(interface.image_std[: interface.channels])
        channels_last = (torch.from_numpy(np.stack(images)) / 255 - mean) / std
        return channels_last.permute(0, 3, 1, 2).contiguous(), torch.tensor(labels)


def _content_hash(table: "Dataset", columns: Columns) -> str:
    """An image that lies in a file counts by its name and size, since reading them all would take an epoch's time."""
    digest = hashlib.sha256()
    for rows in table.with_format("arrow").iter(256):
        for image, label in zip(rows[columns.source].to_pylist(), rows[columns.target].to_pylist(), strict=True):
            stored = image if isinstance(image, dict) else {}
            if stored.get("bytes"):
                digest.update(stored["bytes"])
            else:
                path = Path(stored.get("path") or "")
                size = path.is_file() and path.stat().st_size
                digest.update(repr((path.name, size)).encode())
            digest.update(repr(label).encode())
    return digest.hexdigest()[:32]
