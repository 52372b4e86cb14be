"""From the labels in the data to class numbers, and their names."""

import re
import unicodedata
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from optforge.errors import RecipeError
from optforge.interface import Interface

Label = int | str
Found = Mapping[Label, Sequence]  # for each label, how often it is found and where first


@dataclass(frozen=True)
class Classes:
    numbers: dict[Label, int]
    names: tuple[str, ...] = ()  # by number; empty where the labels are numbers
    from_data: bool = False  # numbered by the names that the data happens to have


def known_names(interface: Interface) -> tuple[str, ...]:
    """The model's own, by number. transformers' stand-ins, such as LABEL_0, are none."""
    by_number = {int(number): str(name) for name, number in interface.class_ids.items()}
    if all(re.fullmatch(r"LABEL_\d+", name) for name in by_number.values()):
        return ()
    return tuple(by_number.get(number, f"LABEL_{number}") for number in range(max(by_number) + 1))


def number_classes(found: Found, stored: Mapping[Label, str], interface: Interface) -> Classes:
    """Numbers stay. Names take the model's own numbers if it knows them all, and else count up in sorted order.

    `stored` has the names that a table keeps beside its class numbers.
    """
    names = {label: stored.get(label, str(label)) for label in found}
    exact = {str(name): int(number) for name, number in interface.class_ids.items()}
    folded = {_folded(name): number for name, number in exact.items()}
    unknown = [label for label, name in names.items() if _folded(name) not in folded]
    numbered = all(isinstance(label, int) for label in found)
    if numbered and (unknown or not stored):
        classes = Classes({label: int(label) for label in found}, tuple(stored.values()))
    elif not unknown:
        numbers = {label: exact.get(name, folded[_folded(name)]) for label, name in names.items()}
        classes = Classes(numbers, known_names(interface))
    else:
        classes = _counted_up(found)
        if known := known_names(interface):
            warnings.warn(
                f"{found[unknown[0]][1]}: the label {unknown[0]!r} is not among the model's ({', '.join(known[:8])}), "
                "so the classes are numbered anew from the data.",
                stacklevel=2,
            )
    needed = max(classes.numbers.values()) + 1
    if interface.classes is not None and needed > interface.classes:
        listed = f" ({', '.join(classes.names[:8])})" if classes.names else ""
        raise RecipeError(
            f"The data has {needed} classes{listed} and the model {interface.classes}. Set model.classes={needed}."
        )
    return classes


def _counted_up(found: Found) -> Classes:
    spellings: dict[str, list[Label]] = {}
    for label in sorted(found, key=lambda label: (found[label][0], str(label)), reverse=True):  # the commonest leads
        spellings.setdefault(_folded(str(label)), []).append(label)
    merged = [group for group in spellings.values() if group[1:]]
    groups = sorted(spellings.values(), key=lambda group: _folded(str(group[0])) if merged else str(group[0]))
    if merged:
        listed = "; ".join(" and ".join(map(repr, group)) for group in merged[:5])
        warnings.warn(
            f"{found[merged[0][-1]][1]}: labels that differ only in letter case or a period count as one: {listed}. "
            "If they are different classes, rename them.",
            stacklevel=2,
        )
    if any(isinstance(label, int) for label in found):  # more often a stray "n/a" than digits among letters
        name = next(label for label in found if isinstance(label, str))
        warnings.warn(
            f"{found[name][1]}: the label {name!r} is a name, and others are numbers. All count as names, which "
            f"makes {len(groups)} classes. If it stands for a missing label, remove the record.",
            stacklevel=2,
        )
    numbers = {label: number for number, group in enumerate(groups) for label in group}
    return Classes(numbers, tuple(str(group[0]) for group in groups), from_data=True)


def _folded(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split()).removesuffix(".")
