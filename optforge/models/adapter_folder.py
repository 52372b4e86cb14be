"""Loads the weights of a PEFT adapter's folder (`model.adapter`) into the adapters that a job has added.

PEFT does the loading, and with it the renaming of adapters that an older transformers has saved. It passes over a key
that fits nothing, and leaves an adapter that it finds no key for at its random start. Both are refused here.
jobs/adapter_settings.py reads the folder's config.
"""

import pickle
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from optforge.errors import RecipeError, first_line
from optforge.models import hub
from optforge.models.bundle import ModelBundle
from optforge.models.partial import names_in_modules_to_save
from optforge.models.private_adapter_keys import AdapterKeys
from optforge.models.source import EXPORT_NOTES, note_generation, read_json
from optforge.models.text_only import has_text_only_class
from optforge.recipe.settings import ModelSettings
from optforge.techniques.huggingface import PEFT_PREFIX, is_added_by_peft, is_in_lora_adapter, without_peft_wrappers

WEIGHTS_FILE = "adapter_model.safetensors"
_PICKLED_WEIGHTS_FILE = "adapter_model.bin"
_INSIDE_A_WRAPPER = re.compile(r"\.(original_module|modules_to_save)\.")


def read_adapter(folder: str) -> dict[str, Tensor]:
    """Returns the tensors of the adapter in `folder`."""
    try:
        if Path(folder, WEIGHTS_FILE).is_file():
            return load_file(Path(folder, WEIGHTS_FILE))
        if Path(folder, _PICKLED_WEIGHTS_FILE).is_file():
            return torch.load(Path(folder, _PICKLED_WEIGHTS_FILE), map_location="cpu", weights_only=True)
    except (SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError) as error:
        raise RecipeError(f"The adapter in {folder} cannot be read: {first_line(error)}. Copy it again.") from None
    raise RecipeError(f"{folder} has no {WEIGHTS_FILE}. Give a folder in which PEFT saved an adapter.")


def with_class_of_adapter(settings: ModelSettings) -> ModelSettings:
    """Chooses the text-only class of a multimodal base, if the adapter was trained on that. See text_only.py."""
    if not settings.adapter or settings.auto_class or settings.head not in ("auto", "causal"):
        return settings
    name = hub.location(str(settings.name))
    with hub.loading(name):
        config = read_json(name, "config.json", settings.revision)
    if not has_text_only_class(config):
        return settings
    if any(key.startswith(f"{PEFT_PREFIX}model.layers.") for key in read_adapter(settings.adapter)):
        return replace(settings, auto_class="AutoModelForCausalLM")
    return settings


def note_adapter(bundle: ModelBundle, settings: ModelSettings) -> None:
    """Takes over what the adapter's folder says of how the model generates."""
    folder = str(settings.adapter)
    answers = bundle.answers or bool(read_json(folder, EXPORT_NOTES, None).get("answers"))
    if Path(folder, "generation_config.json").is_file():
        note_generation(bundle, folder, None, bundle.source.config)
    bundle.answers = answers
    # An adapter's tokenizer is its base's, at most with added tokens. So the base's other tokenizer files still hold.
    bundle.source.has_own_tokenizer |= settings.tokenizer == folder


def adapter_rows(bundle: ModelBundle, tensors: dict[str, Tensor]) -> int:
    """Returns how many rows the embedding has in the adapter, or 0 if that leaves it to the base."""
    model: Any = bundle.model
    embedding = model.get_input_embeddings().weight
    names = {name for name, weight in model.named_parameters(remove_duplicate=False) if weight is embedding}
    return next((len(tensor) for key, tensor in tensors.items() if without_peft_wrappers(key) in names), 0)


def load_adapter(bundle: ModelBundle, tensors: dict[str, Tensor], folder: str) -> None:
    """Loads the adapter's tensors into the model, which PEFT has wrapped with the adapter's settings."""
    import peft

    model: Any = bundle.model
    # With a grown embedding in `modules_to_save`, PEFT saves the wrapper's original and copy beside what it loads.
    tensors = {key: tensor for key, tensor in tensors.items() if not _INSIDE_A_WRAPPER.search(key)}
    _make_room_for_full_weights(bundle, tensors)
    tensors = AdapterKeys(model.get_base_model()).respelled(tensors)
    fix = "Give the model that it was trained on as model.name, with the adapter as model.adapter."
    try:
        unmatched = peft.set_peft_model_state_dict(model, tensors)
    except (RuntimeError, KeyError) as error:
        cause = str(error).splitlines()[-1].strip()
        if bundle.interface.objective == "classification":
            fix += " For a classifier, give model.classes too."
        raise RecipeError(f"The adapter in {folder} does not fit this model: {cause}\n{fix}") from None

    if unmatched.unexpected_keys:
        raise RecipeError(f"The adapter in {folder} has {unmatched.unexpected_keys[0]}, and this model not. {fix}")
    missing = [key for key in unmatched.missing_keys if is_in_lora_adapter(key)]
    if missing:
        raise RecipeError(f"The adapter in {folder} lacks {missing[0]}, which its config targets. {fix}")


def _make_room_for_full_weights(bundle: ModelBundle, tensors: dict[str, Tensor]) -> None:
    """Takes off the meta device the weights that the adapter holds in full, such as a head or a grown embedding."""
    in_full = {without_peft_wrappers(key) for key in tensors if not is_in_lora_adapter(key)}
    with_copies = names_in_modules_to_save(bundle.model)
    named_weights = list(bundle.model.named_parameters(remove_duplicate=False))
    replaced = set()
    for key, weight in named_weights:
        name = without_peft_wrappers(key)
        if name in in_full and (is_added_by_peft(key) or name not in with_copies):
            replaced.add(weight)

    # Those weights are no longer the published ones, so checkpoints have to hold them.
    bundle.source.unchanged -= {without_peft_wrappers(key) for key, weight in named_weights if weight in replaced}
    for weight in replaced:
        if weight.is_meta:
            empty = torch.empty(weight.shape, dtype=weight.dtype)
            torch.utils.swap_tensors(weight, nn.Parameter(empty, weight.requires_grad))
