"""Tells a user's hooks from those that the libraries put on a model for their own ends."""

import inspect
from collections.abc import Iterable

from torch import nn

from optforge.runtime import private
from optforge.techniques.huggingface import LIBRARY_HOOK_MODULES

# The hooks of these packages gather weights or hand tensors on, and do not care about the tensors' shapes.
_LIBRARIES = ("optforge.", "torch.", "deepspeed.", *LIBRARY_HOOK_MODULES)


def users_hook(modules: Iterable[nn.Module]) -> str | None:
    """Returns the name of the first forward or backward hook on these modules that is not a library's, if any."""
    for hook in private.hooks_that_see_tensors(modules):
        function = inspect.unwrap(hook)
        function = getattr(function, "func", function)  # A `functools.partial` keeps its function there.
        defined_in = str(getattr(function, "__module__", ""))
        if not defined_in.startswith(_LIBRARIES):
            return getattr(function, "__name__", type(function).__name__)
    return None
