"""Recognises transformers models without importing transformers."""

import re
import sys
from typing import Any

from torch import nn

from optforge.techniques.patches import Patches

PEFT_PREFIX = "base_model.model."
_PEFT_WRAPPERS = re.compile(r"^base_model\.model\.|\.(base_layer|original_module|modules_to_save\.default)(?=\.)")


def pretrained_parts(model: nn.Module) -> list[Any]:
    """The transformers models in `model`, outermost first."""
    modeling = sys.modules.get("transformers.modeling_utils")
    return [module for module in model.modules() if modeling and isinstance(module, modeling.PreTrainedModel)]


def causal_part(model: nn.Module) -> Any:
    """The transformers model in `model` that predicts each next token, if there is one."""
    for part in pretrained_parts(model)[:1]:
        named = any(cls.__name__.endswith(("ForCausalLM", "LMHeadModel")) for cls in type(part).__mro__)
        if named and not getattr(part.config, "is_encoder_decoder", False):
            return part
    return None


def drop_generation_cache(model: nn.Module, patches: Patches) -> None:
    """A recomputed block would add its keys to the cache twice, and a compiled one recompile for each layer."""
    for part in pretrained_parts(model):
        if getattr(part.config, "use_cache", False):
            patches.set_attribute(part.config, "use_cache", False)


def initialise(model: Any, module: nn.Module) -> None:
    """Gives one module of a transformers model its first values."""
    model._init_weights(module)


def is_transposed_linear(module: nn.Module) -> bool:
    """transformers' linear layer in GPT-2."""
    return (type(module).__module__, type(module).__name__) == ("transformers.pytorch_utils", "Conv1D")


def without_peft_wrappers(name: str) -> str:
    """Returns the name that a weight has in the model before PEFT wraps it."""
    return _PEFT_WRAPPERS.sub("", name)
