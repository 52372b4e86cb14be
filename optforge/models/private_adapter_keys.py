"""Spells an adapter's keys so that PEFT finds their layers when it loads them.

PEFT saves a key under the model's name for the layer. As it loads, it applies the renamings with which transformers
reads published files. In a few families these also match the model's own names, and garble them. PEFT then leaves the
adapter of that layer at its start, with only a warning. The name before that renaming arrives where it should:

    saved as                                loaded as
    mlp.shared_experts.up_proj.lora_A       mlp.shared_experts..up_proj.lora_A      lost
    mlp.shared_expert.up_proj.lora_A        mlp.shared_experts.up_proj.lora_A

Where no name arrives, no adapter can be loaded for the layer. The renamings are an unpublished API.
"""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from optforge.techniques.huggingface import PEFT_PREFIX, without_peft_wrappers

_BEFORE_A_FACTOR = ".lora_"  # PEFT renames only the keys that have this.


class AdapterKeys:
    """The keys under which PEFT loads the adapters of one model. Pass the model that PEFT wraps, or is to wrap."""

    def __init__(self, model: nn.Module) -> None:
        self._renamings = _renamings_of(model)
        self._layers = {without_peft_wrappers(f"{name}.") for name, _ in model.named_modules(remove_duplicate=False)}

    def can_load(self, layer_name: str) -> bool:
        """Whether PEFT can load an adapter of this layer under any key."""
        return self.spelling(f"{PEFT_PREFIX}{layer_name}.lora_A.weight") is not None

    def respelled(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Returns the tensors under their `spelling`. A key that has none stays as it is."""
        return {self.spelling(key) or key: tensor for key, tensor in tensors.items()}

    def spelling(self, key: str) -> str | None:
        """Returns the key that PEFT loads as `key`, or None if there is none. That is nearly always `key` itself."""
        layer_name, is_factor, _ = key.partition(_BEFORE_A_FACTOR)
        if not self._renamings or not is_factor or without_peft_wrappers(f"{layer_name}.") not in self._layers:
            return key
        name = key.removeprefix(PEFT_PREFIX)
        # PEFT takes back a renaming that has only removed a prefix.
        if name.endswith(_renamed(name, self._renamings)):
            return key
        for earlier in self._names_before_a_renaming(name):
            if _renamed(earlier, self._renamings) == name:
                return PEFT_PREFIX + earlier
        return None

    def _names_before_a_renaming(self, name: str) -> Iterator[str]:
        """Yields guesses: the name with one renaming reversed, or without a part that a renaming may insert."""
        for renaming in self._renamings:
            yield _renamed(name, [renaming.reverse_transform()])
        parts = name.split(".")
        for index in range(len(parts)):
            yield ".".join(parts[:index] + parts[index + 1 :])


def _renamings_of(model: Any) -> list[Any]:
    model_type = getattr(getattr(model, "config", None), "model_type", None)
    if model_type is None:
        return []

    from transformers.conversion_mapping import get_checkpoint_conversion_mapping, get_model_conversion_mapping
    from transformers.core_model_loading import WeightRenaming

    if get_checkpoint_conversion_mapping(model_type) is None:  # PEFT then renames nothing, even in the model's parts.
        return []
    return [each for each in get_model_conversion_mapping(model) if isinstance(each, WeightRenaming)]


def _renamed(name: str, renamings: list[Any]) -> str:
    for renaming in renamings:
        name, _ = renaming.rename_source_key(name)
    return name
