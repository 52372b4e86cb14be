"""The one check of stored weights against the shapes of a model.

It serves `weights=`, `run.load` and `run.load_state_dict`. They differ only in which of the differences they can
accept, and in the fix that they name.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

Shape = tuple[int, ...]


class ShapeMismatch(NamedTuple):
    """A key that has one shape where it is stored, and another in the model."""

    key: str
    stored: Shape
    in_model: Shape


class ShapeDifferences(NamedTuple):
    """How stored weights differ from a model.

    Attributes:
        missing: The keys that only the model has.
        unexpected: The keys that are only stored.
        mismatched: The keys that both have, with different shapes.
    """

    missing: list[str]
    unexpected: list[str]
    mismatched: list[ShapeMismatch]


def compare_shapes(stored: Mapping[str, Sequence[int]], model: Mapping[str, Sequence[int] | None]) -> ShapeDifferences:
    """Compares the full shapes by key. A None in `model` stands for an entry that may have any shape."""
    missing = []
    mismatched = []
    for key, shape in model.items():
        if key not in stored:
            missing.append(key)
        elif shape is not None and tuple(stored[key]) != tuple(shape):
            mismatched.append(ShapeMismatch(key, tuple(stored[key]), tuple(shape)))
    unexpected = [key for key in stored if key not in model]
    return ShapeDifferences(missing, unexpected, mismatched)
