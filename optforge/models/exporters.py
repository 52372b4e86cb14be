"""Writes a model in the forms that other tools load.

    export/pretrained/         for `from_pretrained` or `timm.create_model`, if the model has such a form
    export/model.safetensors   the state dict, for `model.load_state_dict`
    export/labels.json         the class names, for a classifier that has them

Where the file in pretrained/ is the state dict too, model.safetensors is a link to it. Where it is not, a transformers
model can do without that copy, since `from_pretrained` loads it as its own class.
"""

import json
import math
import warnings
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from optforge.checkpoint.safetensors_writer import METADATA, SINGLE_FILE, write_file, write_model_files
from optforge.checkpoint.weight_files import list_weights
from optforge.errors import RecipeError, first_line
from optforge.models.bundle import ModelBundle
from optforge.models.classes import class_names
from optforge.models.file_layout import cast, export_dtypes, published_groups, state_dict_groups
from optforge.models.gpt import Gpt
from optforge.models.gpt2 import gpt2_config, gpt2_weights
from optforge.models.source import EXPORT_NOTES
from optforge.models.source_files import copy_other_files, keep_config_keys
from optforge.models.text_only import is_text_only, whole_config

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

_CONFIG_KEYS_OF_THE_HEAD = ("id2label", "label2id", "num_labels", "_num_labels", "problem_type")


def export_full(
    bundle: ModelBundle, folder: Path, dtype: torch.dtype | None, copies_state_dict: bool
) -> dict[str, str]:
    """Writes the model in the forms that it has, and returns the path of each within `folder`.

    Args:
        bundle: The trained model, without adapters.
        folder: Where to write.
        dtype: The dtype to write, or None to give each weight the one in which its source stores it.
        copies_state_dict: Whether a transformers model's state dict is written even if that takes a second copy.
    """
    written = {}
    if save_pretrained(bundle, folder / "pretrained", dtype):
        written["pretrained"] = "pretrained"

    in_pretrained = Path("pretrained", SINGLE_FILE)
    is_transformers_model = hasattr(bundle.model, "save_pretrained")
    if _is_state_dict(folder / in_pretrained, bundle) and _link(folder / SINGLE_FILE, in_pretrained):
        written["weights"] = SINGLE_FILE
    elif copies_state_dict or not is_transformers_model:
        save_plain(bundle, folder, dtype)
        written["weights"] = SINGLE_FILE
    _save_labels(bundle, folder)
    return written


def save_plain(bundle: ModelBundle, folder: Path, dtype: torch.dtype | None) -> None:
    """Writes the state dict, and the class names of a classifier."""
    for key, value in bundle.model.state_dict().items():
        if not isinstance(value, Tensor):
            raise RecipeError(f"{key} is no tensor, so safetensors cannot hold it. Use run.load and run.state_dict.")
    folder.mkdir(exist_ok=True)
    write_file(state_dict_groups(bundle, dtype), folder / SINGLE_FILE)
    _save_labels(bundle, folder)


def save_pretrained(bundle: ModelBundle, folder: Path, dtype: torch.dtype | None) -> bool:
    """Writes the folder that transformers or timm loads, and returns whether the model has such a form."""
    model = bundle.model
    source = bundle.source
    if source.published is not None:
        _save_as_published(bundle, folder, dtype)
    elif isinstance(model, Gpt):
        _cast(bundle, dtype)
        _save_as_gpt2(model, bundle, folder)
    elif hasattr(model, "save_pretrained"):
        _cast(bundle, dtype)
        _save_transformers(model, bundle, folder)
    elif hasattr(model, "pretrained_cfg"):
        _cast(bundle, dtype)
        _save_timm(bundle, folder)
    else:
        return False
    save_tokenizer(bundle, folder)

    if source.location:
        changed_keys = list(source.changed_keys)
        if source.new:
            # A new head has other classes, whatever the source's config says of them.
            changed_keys += _CONFIG_KEYS_OF_THE_HEAD
        keep_config_keys(source.config, changed_keys, folder / "config.json")
        name, revision = source.location
        copy_other_files(name, revision, folder, source.has_own_tokenizer)
    return True


def save_tokenizer(bundle: ModelBundle, folder: Path) -> None:
    """Writes the tokenizer, and a note if the model was trained to answer prompts."""
    if bundle.interface.tokenizer is not None:
        try:
            tokenizer = bundle.interface.tokenizer()
        except RecipeError as error:  # A model can train without a tokenizer, on data=tokens.
            warnings.warn(f"The export has no tokenizer: {first_line(error)}", stacklevel=2)
            return
        tokenizer.save(folder)
    if bundle.answers:
        write_json(folder / EXPORT_NOTES, {"answers": True})


def save_generation_config(bundle: ModelBundle, folder: Path) -> None:
    """Writes generation_config.json for a model that generates, with the bundle's stop tokens.

    It is written as plain JSON, since transformers refuses to save some settings that it loads.
    """
    config = getattr(bundle.model, "generation_config", None)
    generates = bundle.interface.objective in ("causal", "seq2seq")
    if not generates or not (config or bundle.stop_ids):
        return
    settings = json.loads(config.to_json_string()) if config else {}
    if len(bundle.stop_ids) > 1:
        settings["eos_token_id"] = list(bundle.stop_ids)
    elif bundle.stop_ids:
        settings["eos_token_id"] = bundle.stop_ids[0]
    # With this key, transformers would let the model's config overrule the file.
    settings.pop("_from_model_config", None)
    write_json(folder / "generation_config.json", settings)


def write_json(file: Path, value: object) -> None:
    """Writes `value` as indented JSON in UTF-8."""
    file.write_text(json.dumps(value, indent=2, ensure_ascii=False), encoding="utf-8")


def _save_labels(bundle: ModelBundle, folder: Path) -> None:
    if bundle.interface.objective in ("classification", "image") and bundle.interface.class_ids:
        write_json(folder / "labels.json", class_names(bundle))


def _is_state_dict(file: Path, bundle: ModelBundle) -> bool:
    """Whether the model can load this file strictly. It cannot if the file omits a tied weight, or renames any."""
    if not file.exists() or isinstance(bundle.model, Gpt):
        return False
    in_file = {key: stored.shape for key, stored in list_weights(file).items()}
    in_model = {key: tuple(getattr(value, "shape", ())) for key, value in bundle.model.state_dict().items()}
    return in_file == in_model


def _link(file: Path, target: Path) -> bool:
    """Makes a symbolic link, and returns whether the file system has them."""
    try:
        file.symlink_to(target)
    except OSError:
        return False
    return True


def _cast(bundle: ModelBundle, dtype: torch.dtype | None) -> None:
    """Gives a model in memory the dtypes that it is exported in."""
    dtypes = export_dtypes(bundle, dtype)
    for name, tensor in bundle.model.state_dict(keep_vars=True).items():
        if name in dtypes:
            tensor.data = cast(name, tensor.data, dtypes[name])


def _save_as_published(bundle: ModelBundle, folder: Path, dtype: torch.dtype | None) -> None:
    """Writes a transformers model one weight at a time, in the layout of its source's files."""
    folder.mkdir()
    groups = published_groups(bundle, dtype)
    write_model_files(groups, folder)

    config: Any = bundle.model.config
    config.architectures = [type(bundle.model).__name__]
    elements: Counter[torch.dtype] = Counter()
    for group in groups:
        for spec in group.specs.values():
            elements[spec.dtype] += math.prod(spec.shape)
    _prepare_config(config, max(elements, key=elements.__getitem__))
    config.save_pretrained(folder)
    if is_text_only(bundle):
        write_json(folder / "config.json", whole_config(bundle, json.loads((folder / "config.json").read_bytes())))
    save_generation_config(bundle, folder)


def _prepare_config(config: "PreTrainedConfig", dtype: torch.dtype) -> None:
    """Sets the dtype, and the cache that was turned off for training, in a config and in those of its parts."""
    config.dtype = dtype
    if hasattr(config, "use_cache"):
        config.use_cache = True
    for name in config.sub_configs:
        part = getattr(config, name, None)
        if part is not None:
            _prepare_config(part, dtype)


def _save_transformers(model: "PreTrainedModel", bundle: ModelBundle, folder: Path) -> None:
    """Writes a transformers model that did not come from safetensors files."""
    if hasattr(getattr(model, "config", None), "use_cache"):
        model.config.use_cache = True  # It was turned off for training.
    # `save_pretrained` might refuse the real generation config, so it gets a blank one, which is overwritten below.
    generation_config = getattr(model, "generation_config", None)
    if generation_config:
        model.generation_config = type(generation_config)()
    model.save_pretrained(folder)
    if generation_config:
        model.generation_config = generation_config
    save_generation_config(bundle, folder)


def _save_timm(bundle: ModelBundle, folder: Path) -> None:
    from timm.models import save_for_hf

    labels = {"label_names": class_names(bundle)} if bundle.interface.class_ids else {}
    save_for_hf(bundle.model, str(folder), model_config=labels, safe_serialization=True)


def _save_as_gpt2(model: Gpt, bundle: ModelBundle, folder: Path) -> None:
    eos_id = bundle.stop_ids[0] if bundle.stop_ids else None
    folder.mkdir()
    write_json(folder / "config.json", gpt2_config(model, eos_id))
    save_file(gpt2_weights(model), folder / "model.safetensors", METADATA)
    save_generation_config(bundle, folder)
