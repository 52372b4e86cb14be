"""What the user has to be told about their data. It is counted while the data is read, and told once."""

import unicodedata
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

Subject = TypeVar("Subject", bound=Hashable)


class Occurrences(NamedTuple):
    """How often something came up, and where it did first."""

    times: int
    first: str


@dataclass
class Notes:
    """The warnings about one source. In each method, `where` names the record, as in "chats.jsonl, line 7"."""

    left_out: dict[str, Occurrences] = field(default_factory=dict)  # records, by the reason
    unused: dict[str, Occurrences] = field(default_factory=dict)  # fields that hold text, by their name
    remarks: dict[str, Occurrences] = field(default_factory=dict)  # all else, by its text

    @classmethod
    def from_json(cls, stored: dict[str, dict[str, Any]]) -> "Notes":
        """Rebuilds the notes whose `vars` were written as JSON."""
        kinds = {}
        for kind, subjects in stored.items():
            kinds[kind] = {subject: Occurrences(*values) for subject, values in subjects.items()}
        return cls(**kinds)

    @property
    def records_left_out(self) -> int:
        """The number of records that were left out, for any reason."""
        return sum(occurrences.times for occurrences in self.left_out.values())

    def leave_out(self, reason: str, where: str) -> None:
        """Notes a record that is not trained on. `reason` completes the sentence "left out, since ..."."""
        count_occurrence(self.left_out, reason, where)

    def note_unused_field(self, name: str, where: str) -> None:
        """Notes a field whose text is neither learned nor shown to the model."""
        count_occurrence(self.unused, name, where)

    def remark(self, text: str, where: str) -> None:
        """Notes a warning that is told as it is."""
        count_occurrence(self.remarks, text, where)

    def check_accents(self, text: str, where: str) -> None:
        """Remarks on text whose accents are separate characters, as macOS and some PDF tools write them."""
        if not text.isascii() and len(unicodedata.normalize("NFC", text)) < len(text):
            self.remark(
                "Accents are stored as separate characters (Unicode NFD), which most tokenizers read as other tokens "
                "than typed text. They are kept as they are; convert the file to NFC if that is not meant.",
                where,
            )

    def add(self, other: "Notes") -> None:
        """Adds the notes of another reader to these."""
        kinds = [(self.left_out, other.left_out), (self.unused, other.unused), (self.remarks, other.remarks)]
        for own, others in kinds:
            for subject, occurrences in others.items():
                count_occurrence(own, subject, occurrences.first, occurrences.times)


def count_occurrence(counted: dict[Subject, Occurrences], subject: Subject, where: str, times: int = 1) -> None:
    """Adds to the count of a subject, and keeps the place at which it came up first."""
    so_far = counted.get(subject, Occurrences(0, where))
    counted[subject] = Occurrences(so_far.times + times, so_far.first)
