"""Silences the log of a library whose failures the caller reports itself."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def no_logging() -> Iterator[None]:
    """Disables all of Python's `logging` within the block."""
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        yield
    finally:
        logging.disable(before)
