"""Where PEFT keeps the parts of a LoRA layer. The layers, their names and their weights stay PEFT's.

techniques/huggingface.py has the rest of what the techniques know of PEFT and transformers.
"""

import sys
from typing import Any, NamedTuple

from torch import nn

from optforge.kernels import private


class Adapter(NamedTuple):
    """The parts of a layer that compute `base(x) + up(down(dropout(x))) * scale`."""

    base: Any  # It is an `nn.Linear`, or GPT-2's transposed one.
    down: nn.Linear
    up: nn.Linear
    dropout: nn.Module
    scale: float

    @property
    def drops(self) -> bool:
        """Whether the dropout may now change its input."""
        if isinstance(self.dropout, nn.Dropout):
            return self.dropout.training and self.dropout.p > 0
        return not isinstance(self.dropout, nn.Identity)

    @property
    def has_hooks(self) -> bool:
        """Whether any part has hooks, which would not run in a fused layer."""
        return any(private.has_hooks(part) for part in (self.base, self.down, self.up, self.dropout))


def is_lora_linear(module: nn.Module) -> bool:
    """Whether this is PEFT's LoRA layer around a linear layer, and still runs PEFT's own code."""
    peft_layers = sys.modules.get("peft.tuners.lora.layer")
    return peft_layers is not None and type(module).forward is peft_layers.Linear.forward


def base_layer_of(layer: Any) -> Any:
    """Returns the layer that a LoRA layer wraps."""
    return layer.base_layer


def active_names(layer: Any) -> list[str]:
    """Returns the names of the adapters that a call of the LoRA layer adds to its base."""
    if layer.disable_adapters or layer.merged:
        return []
    return [name for name in layer.active_adapters if name in layer.lora_A]


def plain_adapter(layer: Any) -> Adapter | None:
    """Returns the layer's parts if exactly one adapter is active, and it is plain LoRA and no variant such as DoRA."""
    names = active_names(layer)
    if len(names) != 1 or names[0] in layer.lora_variant:
        return None
    name = names[0]
    return Adapter(
        layer.base_layer, layer.lora_A[name], layer.lora_B[name], layer.lora_dropout[name], layer.scaling[name]
    )
