"""The attention group: which attention kernel runs, and which mask it gets."""
