"""Moved to optforge.parallel.sequence.split."""

from optforge.parallel.sequence.split import SequenceSplit

__all__ = ["SequenceSplit"]
