"""Tells a user's hooks from those that the libraries put on a model for their own ends."""

import inspect
from collections.abc import Iterable
from typing import Any

from torch import nn

from optforge.runtime import private

# Their hooks gather weights, or hand tensors on, whatever their shape. NEFTune's is not among them.
_LIBRARIES = (
    *("optforge.", "torch.", "deepspeed.", "peft.", "accelerate."),
    *("transformers.utils.", "transformers.modeling_utils"),
)


def users_hook(modules: Iterable[nn.Module]) -> str | None:
    """The name of the first one on these modules."""
    for hook in private.hooks_that_see_tensors(modules):
        function: Any = inspect.unwrap(hook)
        function = getattr(function, "func", function)  # of a partial
        if not str(getattr(function, "__module__", "")).startswith(_LIBRARIES):
            return getattr(function, "__name__", type(function).__name__)
    return None
