"""All that the LoRA fusion knows of PEFT's layers. The layers, their names and their weights stay PEFT's."""

import sys
from typing import Any, NamedTuple

from torch import nn

from optforge.kernels import private


class Adapter(NamedTuple):
    """The parts of a layer that compute `base(x) + up(down(dropout(x))) * scale`."""

    base: Any
    down: Any
    up: Any
    dropout: Any
    scale: float

    @property
    def drops(self) -> bool:
        if isinstance(self.dropout, nn.Dropout):
            return self.dropout.training and self.dropout.p > 0
        return not isinstance(self.dropout, nn.Identity)

    @property
    def has_hooks(self) -> bool:
        return any(private.has_hooks(part) for part in (self.base, self.down, self.up, self.dropout))


def is_lora_linear(module: nn.Module) -> bool:
    layers = sys.modules.get("peft.tuners.lora.layer")
    return layers is not None and type(module).forward is layers.Linear.forward


def active_names(layer: Any) -> list[str]:
    """Of the adapters that a call of the layer adds to its base."""
    if layer.disable_adapters or layer.merged:
        return []
    return [name for name in layer.active_adapters if name in layer.lora_A]


def plain_adapter(layer: Any) -> Adapter | None:
    """None unless exactly one adapter is active, and it is plain LoRA and no variant such as DoRA."""
    names = active_names(layer)
    if len(names) != 1 or names[0] in layer.lora_variant:
        return None
    name = names[0]
    return Adapter(
        layer.base_layer, layer.lora_A[name], layer.lora_B[name], layer.lora_dropout[name], layer.scaling[name]
    )
