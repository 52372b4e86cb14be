"""The private torch API that only the mixers use. tests/techniques/test_mixers.py holds it."""

from collections.abc import Callable

import torch


def after_this_backward_pass(callback: Callable[[], None]) -> None:
    """Has `callback` called when the running backward pass ends. No public hook tells that."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)
