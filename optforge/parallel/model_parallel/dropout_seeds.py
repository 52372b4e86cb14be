"""Moved to optforge.parallel.sequence.dropout_seeds."""

from optforge.parallel.sequence.dropout_seeds import dropout_rates

__all__ = ["dropout_rates"]
