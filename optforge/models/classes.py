"""The names of a classifier's classes."""

from collections.abc import Sequence
from dataclasses import replace

from optforge.models.bundle import ModelBundle


def name_classes(bundle: ModelBundle, names: Sequence[str]) -> None:
    """`names` are by number, and may be fewer than the model has outputs."""
    ids = {name: number for number, name in enumerate(names)}
    if not ids or ids == bundle.interface.class_ids:
        return
    bundle.interface, bundle.source.name = replace(bundle.interface, class_ids=ids), None
    if hasattr(config := getattr(bundle.model, "config", None), "id2label"):
        set_labels(config, class_names(bundle))


def class_names(bundle: ModelBundle) -> list[str]:
    """One for each output, with the placeholder of transformers where there is none."""
    known = {number: name for name, number in bundle.interface.class_ids.items()}
    return [known.get(number, f"LABEL_{number}") for number in range(bundle.interface.classes or len(known))]


def set_labels(config: object, names: Sequence[str]) -> None:
    config.id2label = dict(enumerate(names))  # type: ignore[attr-defined]
    config.label2id = {name: number for number, name in enumerate(names)}  # type: ignore[attr-defined]
