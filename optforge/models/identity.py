"""Checks that a checkpoint's weights mean the same in this model as in the one that was trained.

Some settings change what a model computes and leave every shape as it is: the number of heads, `lora_alpha`,
`rope_theta`, or the ids that the tokenizer gives. The weights would load without an error and give a wrong loss. So a
checkpoint's manifest records these settings, and a job that loads it compares them with its own.
checkpoint/base_weights.py does the same for the frozen weights that a checkpoint leaves out.
"""

import copy
import re
from collections.abc import Mapping
from typing import Any

from optforge.checkpoint.reader import MODEL, Checkpoint
from optforge.errors import RecipeError
from optforge.models.bundle import ModelBundle
from optforge.recipe.defaults import PEFT_ALPHA
from optforge.recipe.schema import unparse
from optforge.recipe.settings import ModelSettings

# The arguments of peft.LoraConfig that scale an adapter's output, with PEFT's defaults.
_LORA_SCALING = {"lora_alpha": PEFT_ALPHA, "use_rslora": False, "alpha_pattern": {}}
# These keys of a config leave what the model computes in an evaluation as it is.
_HARMLESS_KEYS = re.compile(
    r".*(dropout|pdrop|drop_rate|layerdrop).*|output_.*|return_dict|use_cache|router_aux_loss_coef|initializer_range"
    r"|(bos|eos|pad)_token_id|(torch_)?dtype|transformers_version|_name_or_path|architectures|id2label|label2id"
)


def has_adapters(checkpoint: Checkpoint) -> bool:
    """Returns whether the checkpoint is of a LoRA run."""
    return any("lora_" in key for key in checkpoint.shapes(MODEL))


def identity_notes(settings: ModelSettings, bundle: ModelBundle, tokenizes: bool) -> dict[str, Any]:
    """Returns the notes for a checkpoint's manifest that the checks below read.

    `tokenizes` says whether the job's data goes through the model's tokenizer.
    """
    notes: dict[str, Any] = {"model": _shapeless_settings(unparse(settings)), "base_config": bundle.source.config}
    if tokenizes and bundle.interface.tokenizer and bundle.interface.objective != "image":
        tokenizer = bundle.interface.tokenizer()
        notes["tokenizer"] = {"size": tokenizer.vocab_size, "hash": tokenizer.hash_of_first(tokenizer.vocab_size)}
    return notes


def check_same_model(
    settings: ModelSettings, bundle: ModelBundle, checkpoint: Checkpoint, resumes: bool = False
) -> None:
    """Refuses a model whose settings or config differ from those with which `checkpoint` was trained.

    A job that only starts from the weights may change keys of `model.config` on purpose, as for a longer context. A
    job that `resumes` may not.
    """
    _check_settings(settings, checkpoint)
    _check_config(settings, bundle, checkpoint, resumes)


def check_tokenizer(bundle: ModelBundle, checkpoint: Checkpoint) -> None:
    """Refuses a tokenizer that gives other ids than the one with which `checkpoint` was trained.

    Tokens that were added after those of the checkpoint are allowed, since they change nothing that it has learned.
    """
    stored = checkpoint.manifest["notes"].get("tokenizer")
    if not stored or bundle.interface.tokenizer is None:
        return
    try:
        tokenizer = bundle.interface.tokenizer()
    except RecipeError:  # Whatever needs the tokenizer will report that it cannot be loaded.
        return
    if tokenizer.hash_of_first(stored["size"]) != stored["hash"]:
        raise RecipeError(
            f"The checkpoint {checkpoint.folder} was trained with a tokenizer that gives other ids than this one. "
            "Set model.tokenizer to the one that it was trained with."
        )


def _check_settings(settings: ModelSettings, checkpoint: Checkpoint) -> None:
    notes = checkpoint.manifest["notes"]
    noted = notes.get("model", {})
    stored = {key: value for key, value in noted.items() if value is not None}
    # Older checkpoints noted fewer settings, and None for an alpha that was left to PEFT.
    if notes.get("model_settings"):
        stored = _shapeless_settings(notes["model_settings"]) | stored
    elif "lora_alpha" in noted:
        stored.setdefault("lora_alpha", PEFT_ALPHA)
    if not has_adapters(checkpoint):
        # The weights of a plain run can be the base of any adapters.
        stored = {key: value for key, value in stored.items() if key not in _LORA_SCALING}

    for key, value in _shapeless_settings(unparse(settings)).items():
        if key in stored and stored[key] != value:
            raise _mismatch(checkpoint, key, stored[key], value)


def _check_config(settings: ModelSettings, bundle: ModelBundle, checkpoint: Checkpoint, resumes: bool) -> None:
    notes = checkpoint.manifest["notes"]
    stored_settings = notes.get("model_settings")
    if not stored_settings:
        return
    stored_base_config = notes.get("base_config") or bundle.source.config
    stored_config = stored_base_config | (stored_settings.get("config") or {})
    own_config = bundle.source.config | settings.config

    changed_on_purpose = set() if resumes else set(settings.config)
    if any("rope" in key for key in changed_on_purpose):
        # transformers gathers `rope_theta` and `rope_scaling` under this key.
        changed_on_purpose.add("rope_parameters")
    for key, (there, here) in _config_differences(stored_config, own_config).items():
        if key not in changed_on_purpose:
            raise _mismatch(checkpoint, key, there, here)


def _shapeless_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Returns those of a model's settings that change what it computes without changing a shape."""
    found = {}
    if settings["kind"] in ("tiny_gpt", "encoder"):
        found["heads"] = settings["heads"]
    lora = settings.get("lora")
    lora_arguments = lora if isinstance(lora, dict) else {}
    for key, default in _LORA_SCALING.items():
        found[key] = lora_arguments.get(key, default)
    return found


def _config_differences(stored: dict[str, Any], own: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
    """Returns the stored value and this model's for each key that matters and in which two configs differ."""
    if stored == own:
        return {}
    if stored.get("model_type") == own.get("model_type") and _is_known_to_transformers(stored):
        stored = _as_transformers_reads(stored)
        own = _as_transformers_reads(own)
        # Every key that the model reads has a default, so a key that only one config has is not read.
        keys = stored.keys() & own.keys()
    else:
        keys = stored.keys() | own.keys()
    return {
        key: (stored.get(key), own.get(key))
        for key in sorted(keys)
        if stored.get(key) != own.get(key) and not _HARMLESS_KEYS.fullmatch(key)
    }


def _is_known_to_transformers(config: dict[str, Any]) -> bool:
    """Returns False for our own models, and for one that is built by its own Python files."""
    if "model_type" not in config:
        return False
    import transformers

    return config["model_type"] in transformers.CONFIG_MAPPING


def _as_transformers_reads(config: dict[str, Any]) -> dict[str, Any]:
    """Versions of transformers write the same setting under different keys. This gives those of the installed one."""
    import transformers

    return transformers.AutoConfig.for_model(**copy.deepcopy(config)).to_dict()


def _mismatch(checkpoint: Checkpoint, key: str, there: object, here: object) -> RecipeError:
    return RecipeError(
        f"The checkpoint {checkpoint.folder} has {key}={there}, and this model {key}={here}.\n{checkpoint.advice()}"
    )
