"""Switches PEFT's adapters off for a pass, which makes the model its own reference.

PEFT's public `disable_adapter` also changes which weights require a gradient, and FSDP2 and DeepSpeed have planned
their collectives by that. A pass without gradients needs only the flag that each adapted layer reads.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

_FLAG = "_disable_adapters"


class AdapterSwitch:
    """The flags of one model's adapted layers, and of its trained copies under `modules_to_save`."""

    def __init__(self, model: nn.Module) -> None:
        self._layers = [module for module in model.modules() if hasattr(type(module), _FLAG) or _FLAG in vars(module)]

    @contextmanager
    def off(self) -> Iterator[None]:
        """In this context the model computes as its base does."""
        were_off = [getattr(layer, _FLAG) for layer in self._layers]
        for layer in self._layers:
            vars(layer)[_FLAG] = True
        try:
            yield
        finally:
            for layer, was_off in zip(self._layers, were_off, strict=True):
                vars(layer)[_FLAG] = was_off
