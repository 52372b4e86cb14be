"""Whether a checkpoint's weights mean the same in this model: its settings, its base's config and its tokenizer.

None of these changes a shape, so the weights would load all the same. checkpoint/base_weights.py checks the base's
weights.
"""

import copy
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from optforge.checkpoint.reader import MODEL, Checkpoint
from optforge.errors import RecipeError
from optforge.models.bundle import ModelBundle
from optforge.recipe.defaults import PEFT_ALPHA
from optforge.recipe.job import ModelSettings
from optforge.recipe.schema import unparse

_LORA_SCALING = {"lora_alpha": PEFT_ALPHA, "use_rslora": False, "alpha_pattern": {}}
# These keys of a config leave what the model computes in an evaluation as it is.
_HARMLESS = re.compile(
    r".*(dropout|pdrop|drop_rate|layerdrop).*|output_.*|return_dict|use_cache|router_aux_loss_coef|initializer_range"
    r"|(bos|eos|pad)_token_id|(torch_)?dtype|transformers_version|_name_or_path|architectures|id2label|label2id"
)


def has_adapters(checkpoint: Checkpoint) -> bool:
    return any("lora_" in key for key in checkpoint.shapes(MODEL))


def identity_notes(settings: ModelSettings, bundle: ModelBundle, tokenizes: bool) -> dict[str, Any]:
    """For a checkpoint's manifest."""
    notes: dict[str, Any] = {"model": _meaning(unparse(settings)), "base_config": bundle.source.config}
    if tokenizes and bundle.interface.tokenizer and bundle.interface.objective != "image":
        tokenizer = bundle.interface.tokenizer()
        notes["tokenizer"] = {"size": tokenizer.vocab_size, "hash": tokenizer.hash_of_first(tokenizer.vocab_size)}
    return notes


def check_same_model(
    settings: ModelSettings, bundle: ModelBundle, checkpoint: Checkpoint, resumes: bool = False
) -> None:
    """A job that only starts from the weights may change the config on purpose, as for a longer context."""
    notes = checkpoint.manifest["notes"]
    stored_settings = notes.get("model_settings", {})
    stored = {key: value for key, value in notes.get("model", {}).items() if value is not None}
    if stored_settings:
        stored = _meaning(stored_settings) | stored
    elif "lora_alpha" in notes.get("model", {}):
        stored.setdefault("lora_alpha", PEFT_ALPHA)
    if not has_adapters(checkpoint):
        stored = {key: value for key, value in stored.items() if key not in _LORA_SCALING}
    for key, value in _meaning(unparse(settings)).items():
        if stored.get(key, value) != value:
            raise _differs(checkpoint, key, stored[key], value)

    stored_changes = stored_settings.get("config") or {}
    stored_config = (notes.get("base_config") or bundle.source.config) | stored_changes
    own_config = bundle.source.config | settings.config
    on_purpose = () if resumes else settings.config
    if stored_settings:
        for key, (there, here) in _config_differences(stored_config, own_config).items():
            if key not in on_purpose and not (key == "rope_parameters" and any("rope" in k for k in on_purpose)):
                raise _differs(checkpoint, key, there, here)


def check_tokenizer(bundle: ModelBundle, checkpoint: Checkpoint) -> None:
    """Tokens that were added after those of the checkpoint change nothing that it has learned."""
    stored = checkpoint.manifest["notes"].get("tokenizer")
    tokenizer = None
    if stored and bundle.interface.tokenizer:
        with suppress(RecipeError):  # a job that needs it says that it is missing
            tokenizer = bundle.interface.tokenizer()
    if tokenizer and tokenizer.hash_of_first(stored["size"]) != stored["hash"]:
        raise RecipeError(
            f"The checkpoint {checkpoint.folder} was trained with a tokenizer that gives other ids than this one. "
            "Set model.tokenizer to the one that it was trained with."
        )


def _meaning(settings: Mapping[str, Any]) -> dict[str, Any]:
    meaning = {"heads": settings["heads"]} if settings["kind"] in ("tiny_gpt", "encoder") else {}
    lora = settings.get("lora")
    given = lora if isinstance(lora, dict) else {}
    return meaning | {key: given.get(key, usual) for key, usual in _LORA_SCALING.items()}


def _config_differences(stored: dict[str, Any], own: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
    """Both are read by today's transformers, since its versions write the same setting under different keys."""
    if stored == own:
        return {}
    if "model_type" in stored and stored["model_type"] == own.get("model_type"):
        import transformers

        stored, own = (transformers.AutoConfig.for_model(**copy.deepcopy(each)).to_dict() for each in (stored, own))
        keys = stored.keys() & own.keys()  # a key that only one has is none that the model reads
    else:
        keys = stored.keys() | own.keys()
    differing = [key for key in sorted(keys) if stored.get(key) != own.get(key) and not _HARMLESS.fullmatch(key)]
    return {key: (stored.get(key), own.get(key)) for key in differing}


def _differs(checkpoint: Checkpoint, key: str, there: Any, here: Any) -> RecipeError:
    return RecipeError(
        f"The checkpoint {checkpoint.folder} has {key}={there}, and this model {key}={here}.\n{checkpoint.advice()}"
    )
