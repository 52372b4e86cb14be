"""What has to be said about the data: counted while it is read, and told once."""

import unicodedata
from dataclasses import dataclass, field
from typing import Any

LossCounts = dict[str, list[Any]]  # for each subject, how often it came up and where first


@dataclass
class Notes:
    left_out: LossCounts = field(default_factory=dict)  # records, by reason
    unused: LossCounts = field(default_factory=dict)  # fields that hold text, by name
    remarks: LossCounts = field(default_factory=dict)

    def leave_out(self, reason: str, where: str) -> None:
        _count(self.left_out, reason, where)

    def pass_over(self, name: str, where: str) -> None:
        _count(self.unused, name, where)

    def remark(self, text: str, where: str) -> None:
        _count(self.remarks, text, where)

    def check_accents(self, text: str, where: str) -> None:
        if not text.isascii() and len(unicodedata.normalize("NFC", text)) < len(text):
            self.remark(
                "Accents are stored as separate characters (Unicode NFD), which most tokenizers read as other tokens "
                "than typed text. They are kept as they are; convert the file to NFC if that is not meant.",
                where,
            )

    def add(self, other: "Notes") -> None:
        for name, loss_counts in vars(other).items():
            for subject, (count, where) in loss_counts.items():
                _count(vars(self)[name], subject, where, count)


def _count(loss_counts: LossCounts, subject: str, where: str, count: int = 1) -> None:
    loss_counts.setdefault(subject, [0, where])[0] += count
