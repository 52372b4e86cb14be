"""Puts off Python's full garbage collections until a job has started, and spares a prediction the last one.

Importing torch and transformers and building a model make a million objects that all stay. Python looks through every
one of them each time that their number has grown by a quarter, which takes two seconds of a fine-tune's start. Young
objects are collected as usual meanwhile, and `gc.collect()` still collects everything.
"""

import atexit
import gc
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

_YOUNGER_COLLECTIONS_FOR_A_FULL_ONE = 1000  # Python's own number is 10.

_until_started = ExitStack()


@contextmanager
def starting_up() -> Iterator[None]:
    """Makes full collections rare, until `note_started` or the end of the block."""
    young, middle, old = gc.get_threshold()
    with _until_started:
        _until_started.callback(gc.set_threshold, young, middle, old)
        gc.set_threshold(young, middle, _YOUNGER_COLLECTIONS_FOR_A_FULL_ONE)
        yield


def note_started() -> None:
    """Lets Python collect as usual again, since the garbage of a long training may hold tensors."""
    _until_started.close()


def skip_collection_at_exit() -> None:
    """Saves the second that Python takes to collect everything as it exits.

    A file that only garbage still holds is then not flushed, so this is not for a job that runs a user's training.
    """
    atexit.register(gc.freeze)
