"""Imported by the fork server, so that the seconds that DeepSpeed takes to start are spent once for all ranks."""

from contextlib import suppress
from importlib import import_module

import torch

from optforge.errors import RecipeError
from optforge.parallel.data.zero.backend import import_deepspeed

with suppress(RecipeError, ImportError):  # a rank that needs it will say what is wrong
    import_deepspeed(torch.device("cpu"), "zero")
    import_module("deepspeed.runtime.zero.muon.muon_optimizer")  # which its first engine imports
