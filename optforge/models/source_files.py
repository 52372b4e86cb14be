"""Carries the files and config keys of a published model over into its export, where they still hold.

transformers writes a config in the keys of its own version. An older reader, such as llama.cpp's converter, looks for
the older ones: without `rope_theta` it takes a default, and silently computes another model.
"""

import json
import shutil
from collections.abc import Collection
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from optforge.models import hub

# Patterns of the files that an export does not take over from its source.
_WEIGHTS = ("*.safetensors", "*.bin", "*.pt", "*.pth", "*.ckpt", "*.h5", "*.msgpack", "*.ot", "*.onnx*", "*.gguf")
_OTHER_BUILDS = ("*.tflite", "*.mlmodel", "*.npz", "*.nemo", "*.index.json", "*quant*config.json", "adapter_*")
_ABOUT_THE_SOURCE = ("README*", "*.png", "*.jpg", "*.pdf", "*_results.json", "trainer_state.json", "events.*")
_WRITTEN_ANEW = ("config.json", "generation_config.json", "chat_template.*", "optforge.json", "labels.json")
_OF_A_SENTENCE_MODEL = ("modules.json", "*sentence*.json")  # They name folders with weights of their own.
_LEFT_BEHIND = (".*", *_WEIGHTS, *_OTHER_BUILDS, *_ABOUT_THE_SOURCE, *_WRITTEN_ANEW, *_OF_A_SENTENCE_MODEL)
_OF_THE_TOKENIZER = ("*token*", "vocab.*", "merges.txt", "*.model")

# These keys of the source's config never hold for an export.
_STALE_KEYS = ("quantization_config", "_name_or_path")


def copy_other_files(name: str, revision: str | None, folder: Path, same_tokenizer: bool) -> None:
    """Copies the source's other files into `folder`, such as its licence and the settings of a processor.

    A file that the export has written itself stays. The tokenizer's files are copied only with `same_tokenizer`.
    """
    skipped = _LEFT_BEHIND if same_tokenizer else (*_LEFT_BEHIND, *_OF_THE_TOKENIZER)
    for file in hub.files_of(name, revision, ignored=["*/*", *skipped]):
        destination = folder / file.name
        is_skipped = any(fnmatch(file.name, pattern) for pattern in skipped)
        if not is_skipped and not destination.exists():
            shutil.copyfile(file, destination)


def keep_config_keys(source: dict[str, Any], changed: Collection[str], file: Path) -> None:
    """Adds to the config in `file` the keys of the `source` config that it lacks, except the `changed` ones."""
    saved = json.loads(file.read_bytes())
    still_true = {key: value for key, value in source.items() if key not in changed}
    file.write_text(json.dumps(_merged(still_true, saved), indent=2, sort_keys=True), encoding="utf-8")


def _merged(source: dict[str, Any], saved: dict[str, Any]) -> dict[str, Any]:
    """Returns the saved config on top of the source's, with the older spellings of its keys beside the newer."""
    merged = {key: value for key, value in source.items() if key not in _STALE_KEYS}
    merged |= saved
    for key, value in saved.items():
        is_sub_config = key.endswith("_config") and isinstance(value, dict)
        if is_sub_config and isinstance(source.get(key), dict):
            merged[key] = _merged(source[key], value)
    if "dtype" in saved:
        merged["torch_dtype"] = saved["dtype"]
    rope = saved.get("rope_parameters")
    # Without `rope_theta` at the top, each kind of layer has its own parameters, and the source's keys say the same.
    if isinstance(rope, dict) and "rope_theta" in rope:
        merged |= _older_rope_keys(rope, source)
    return merged


def _older_rope_keys(rope: dict[str, Any], source: dict[str, Any]) -> dict[str, Any]:
    """Spells `rope_parameters` in the older keys, and keeps the source's `rope_scaling` if that says the same.

    {"rope_theta": 1e4, "rope_type": "linear", "factor": 2} becomes
    {"rope_theta": 1e4, "rope_scaling": {"rope_type": "linear", "factor": 2}}.
    """
    older: dict[str, Any] = {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    scaling = {key: value for key, value in rope.items() if key not in older}
    if scaling in ({}, {"rope_type": "default"}):
        if "rope_scaling" in source:
            older["rope_scaling"] = None
        return older
    published = source.get("rope_scaling")
    is_as_published = published and all(scaling.get(key, value) == value for key, value in published.items())
    older["rope_scaling"] = published if is_as_published else scaling
    return older
