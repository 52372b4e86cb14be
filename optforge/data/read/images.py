"""Labelled images of a table."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from optforge.data.records.columns import Columns, label_of
from optforge.data.records.labels import Classes
from optforge.data.samples import Batch, Facts, Samples
from optforge.errors import RecipeError, first_line
from optforge.interface import Interface


class Images(Samples):
    """Resized, cropped at the centre and normalised as the model was trained."""

    def __init__(self, table: Any, columns: Columns, classes: Classes, interface: Interface) -> None:
        self.table, self.columns, self.classes, self.interface = table, columns, classes, interface
        self.facts = Facts(_content_hash(table, columns), classes.names)
        self.classes_from_data = classes.from_data

    def __len__(self) -> int:
        return len(self.table)

    def batch(self, indices: Sequence[int]) -> Batch:
        from PIL import ImageOps

        images, labels, interface = [], [], self.interface
        for index in indices:
            try:
                row = self.table[index]
            except OSError as error:
                raise RecipeError(f"Image {index + 1} cannot be read: {first_line(error)}. Remove that file.") from None
            image = row[self.columns.source].convert("L" if interface.channels == 1 else "RGB")
            images.append(np.atleast_3d(ImageOps.fit(image, (interface.image_size,) * 2)))
            labels.append(self.classes.numbers[label_of((f"row {index + 1}", row), self.columns.target)])
        mean, std = (torch.tensor(each[: interface.channels]) for each in (interface.image_mean, interface.image_std))
        pixels = (torch.from_numpy(np.stack(images)) / 255 - mean) / std
        return pixels.permute(0, 3, 1, 2).contiguous(), torch.tensor(labels)


def _content_hash(table: Any, columns: Columns) -> str:
    """An image that lies in a file counts by its name and size, since reading them all would take an epoch's time."""
    digest = hashlib.sha256()
    for rows in table.with_format("arrow").iter(256):
        for image, label in zip(rows[columns.source].to_pylist(), rows[columns.target].to_pylist(), strict=True):
            stored = image if isinstance(image, dict) else {}
            path = Path(stored.get("path") or "")
            digest.update(stored.get("bytes") or repr((path.name, path.is_file() and path.stat().st_size)).encode())
            digest.update(repr(label).encode())
    return digest.hexdigest()[:32]
