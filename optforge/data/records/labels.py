"""From the labels in the data to class numbers, and their names."""

import re
import unicodedata
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field

from optforge.data.notes import Occurrences
from optforge.data.read.record import Record
from optforge.data.records.fields import Fields
from optforge.errors import RecipeError
from optforge.interface import Interface

Label = int | str


@dataclass(frozen=True)
class Classes:
    """The classes of a classifier's data.

    Attributes:
        numbers: The class number of each label that the data has.
        names: The name of each class, by its number. It is empty where the labels are numbers.
        from_data: Whether the numbers follow from the names that the data happens to have, and not from the model.
    """

    numbers: dict[Label, int] = field(default_factory=dict)
    names: tuple[str, ...] = ()
    from_data: bool = False


def label_of(record: Record, name: str) -> Label:
    """Reads the field `name` as a class number from 0 up, or as the name of a class."""
    value = Fields(record).value(name)
    text = str(int(value) if isinstance(value, bool) else value).strip()
    digits = text.removesuffix(".0")  # pandas writes a column of integers with a gap as floats.
    if digits.isdecimal() and len(text) < 10:
        return int(digits)
    is_other_number = text.lstrip("-").replace(".", "").isdecimal()
    if not isinstance(value, str) or not text or is_other_number:
        raise RecipeError(
            f"{record.where}: the label {value!r:.60} is neither a name nor a class number from 0 up. Correct it."
        )
    return text


def known_names(interface: Interface) -> tuple[str, ...]:
    """Returns the model's own class names, by number. The placeholders of transformers, such as LABEL_0, are none."""
    by_number = {int(number): str(name) for name, number in interface.class_ids.items()}
    if all(re.fullmatch(r"LABEL_\d+", name) for name in by_number.values()):
        return ()
    return tuple(by_number.get(number, f"LABEL_{number}") for number in range(max(by_number) + 1))


def number_classes(
    found: Mapping[Label, Occurrences], stored_names: Mapping[Label, str], interface: Interface
) -> Classes:
    """Gives each label its class number.

    Numbers stay as they are. Names take the model's own numbers if it knows them all, and otherwise count up in
    sorted order.

    Args:
        found: The labels that the data has.
        stored_names: The names that a table keeps beside its class numbers, if it does.
        interface: The model, with its class names and its number of classes.
    """
    names = {label: stored_names.get(label, str(label)) for label in found}
    model_numbers = {str(name): int(number) for name, number in interface.class_ids.items()}
    model_numbers_folded = {_folded(name): number for name, number in model_numbers.items()}
    unknown = [label for label, name in names.items() if _folded(name) not in model_numbers_folded]
    are_numbers = all(isinstance(label, int) for label in found)

    if are_numbers and (unknown or not stored_names):
        classes = Classes({label: int(label) for label in found}, tuple(stored_names.values()))
    elif not unknown:
        numbers = {label: model_numbers.get(name, model_numbers_folded[_folded(name)]) for label, name in names.items()}
        classes = Classes(numbers, known_names(interface))
    else:
        classes = _counted_up(found)
        known = known_names(interface)
        if known:
            warnings.warn(
                f"{found[unknown[0]].first}: the label {unknown[0]!r} is not among the model's "
                f"({', '.join(known[:8])}), so the classes are numbered anew from the data.",
                stacklevel=2,
            )

    needed = max(classes.numbers.values()) + 1
    if interface.classes is not None and needed > interface.classes:
        listed = f" ({', '.join(classes.names[:8])})" if classes.names else ""
        raise RecipeError(
            f"The data has {needed} classes{listed} and the model {interface.classes}. Set model.classes={needed}."
        )
    return classes


def _counted_up(found: Mapping[Label, Occurrences]) -> Classes:
    """Numbers the names in sorted order. Spellings of one name are one class, which is named by the commonest."""
    spellings_by_name: dict[str, list[Label]] = {}
    for label in sorted(found, key=lambda label: (found[label].times, str(label)), reverse=True):
        spellings_by_name.setdefault(_folded(str(label)), []).append(label)
    merged = [spellings for spellings in spellings_by_name.values() if len(spellings) > 1]
    if merged:
        groups = [spellings_by_name[name] for name in sorted(spellings_by_name)]
        listed = "; ".join(" and ".join(map(repr, spellings)) for spellings in merged[:5])
        rarest_spelling = merged[0][-1]
        warnings.warn(
            f"{found[rarest_spelling].first}: labels that differ only in letter case or a period count as one: "
            f"{listed}. If they are different classes, rename them.",
            stacklevel=2,
        )
    else:
        groups = [[label] for label in sorted(found, key=str)]

    if any(isinstance(label, int) for label in found):  # A stray "n/a" is likelier than digits among letters.
        name = next(label for label in found if isinstance(label, str))
        warnings.warn(
            f"{found[name].first}: the label {name!r} is a name, and others are numbers. All count as names, which "
            f"makes {len(groups)} classes. If it stands for a missing label, remove the record.",
            stacklevel=2,
        )
    numbers = {label: number for number, spellings in enumerate(groups) for label in spellings}
    return Classes(numbers, tuple(str(spellings[0]) for spellings in groups), from_data=True)


def _folded(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split()).removesuffix(".")
