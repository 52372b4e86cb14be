"""The names of a classifier's classes."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from optforge.models.bundle import ModelBundle

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


def name_classes(bundle: ModelBundle, names: Sequence[str]) -> None:
    """Gives class `n` the name `names[n]`. There may be fewer names than the model has outputs."""
    class_ids = {name: number for number, name in enumerate(names)}
    if not class_ids or class_ids == bundle.interface.class_ids:
        return
    bundle.interface = replace(bundle.interface, class_ids=class_ids)
    bundle.source.name = None  # The published config has other names, so it does not build this model.
    config = getattr(bundle.model, "config", None)
    if hasattr(config, "id2label"):
        set_labels(config, class_names(bundle))


def class_names(bundle: ModelBundle) -> list[str]:
    """Returns a name for each output. A class without one gets the placeholder of transformers, as in LABEL_2."""
    known = {number: name for name, number in bundle.interface.class_ids.items()}
    class_count = bundle.interface.classes or len(known)
    return [known.get(number, f"LABEL_{number}") for number in range(class_count)]


def set_labels(config: "PreTrainedConfig", names: Sequence[str]) -> None:
    """Writes the class names into a transformers config, which also sets its number of labels."""
    config.id2label = dict(enumerate(names))
    config.label2id = {name: number for number, name in enumerate(names)}
