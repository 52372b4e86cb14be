"""The names of a classifier's classes."""

from collections.abc import Sequence
from dataclasses import replace

from optforge.models.built import Built


def name_classes(built: Built, names: Sequence[str]) -> None:
    """`names` are by number, and may be fewer than the model has outputs."""
    ids = {name: number for number, name in enumerate(names)}
    if not ids or ids == built.interface.class_ids:
        return
    built.interface, built.source.name = replace(built.interface, class_ids=ids), None
    if hasattr(config := getattr(built.model, "config", None), "id2label"):
        set_labels(config, class_names(built))


def class_names(built: Built) -> list[str]:
    """One for each output, with the placeholder of transformers where there is none."""
    known = {number: name for name, number in built.interface.class_ids.items()}
    return [known.get(number, f"LABEL_{number}") for number in range(built.interface.classes or len(known))]


def set_labels(config: object, names: Sequence[str]) -> None:
    config.id2label = dict(enumerate(names))  # type: ignore[attr-defined]
    config.label2id = {name: number for number, name in enumerate(names)}  # type: ignore[attr-defined]
