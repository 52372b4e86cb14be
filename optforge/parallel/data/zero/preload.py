"""The fork server imports this, so that the seconds that DeepSpeed takes to start are spent once for all ranks."""

from contextlib import suppress
from importlib import import_module

import torch

from optforge.errors import RecipeError
from optforge.parallel.data.zero.engine import import_deepspeed

with suppress(RecipeError, ImportError):  # A rank that needs DeepSpeed will say what is wrong.
    import_deepspeed(torch.device("cpu"), "zero")
    import_module("optforge.parallel.data.zero.backend")
    import_module("deepspeed.runtime.zero.muon.muon_optimizer")  # Its first engine would import this.
