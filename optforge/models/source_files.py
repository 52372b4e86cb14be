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

_WEIGHTS = ("*.safetensors", "*.bin", "*.pt", "*.pth", "*.ckpt", "*.h5", "*.msgpack", "*.ot", "*.onnx*", "*.gguf")
_OTHER_BUILDS = ("*.tflite", "*.mlmodel", "*.npz", "*.nemo", "*.index.json", "*quant*config.json", "adapter_*")
_ABOUT_THE_SOURCE = ("README*", "*.png", "*.jpg", "*.pdf", "*_results.json", "trainer_state.json", "events.*")
_WRITTEN_ANEW = ("config.json", "generation_config.json", "chat_template.*", "optforge.json", "labels.json")
_OF_A_SENTENCE_MODEL = ("modules.json", "*sentence*.json")  # they name folders with weights of their own
_LEFT_BEHIND = (".*", *_WEIGHTS, *_OTHER_BUILDS, *_ABOUT_THE_SOURCE, *_WRITTEN_ANEW, *_OF_A_SENTENCE_MODEL)
_OF_THE_TOKENIZER = ("*token*", "vocab.*", "merges.txt", "*.model")
_STALE_KEYS = ("quantization_config", "_name_or_path")


def copy_other_files(name: str, revision: str | None, folder: Path, same_tokenizer: bool) -> None:
    """Such as the licence, and a processor's settings. A file that the export has written itself stays."""
    skipped = _LEFT_BEHIND if same_tokenizer else (*_LEFT_BEHIND, *_OF_THE_TOKENIZER)
    for file in hub.files_of(name, revision, ignored=["*/*", *skipped]):
        if not any(fnmatch(file.name, pattern) for pattern in skipped) and not (folder / file.name).exists():
            shutil.copyfile(file, folder / file.name)


def keep_config_keys(source: dict[str, Any], changed: Collection[str], file: Path) -> None:
    """Adds the source's keys that the config in `file` lacks. `changed` names those that the job has set."""
    saved = json.loads(file.read_bytes())
    still_true = {key: value for key, value in source.items() if key not in changed}
    file.write_text(json.dumps(_merged(still_true, saved), indent=2, sort_keys=True), encoding="utf-8")


def _merged(source: dict[str, Any], saved: dict[str, Any]) -> dict[str, Any]:
    merged = {key: value for key, value in source.items() if key not in _STALE_KEYS} | saved
    for key, value in saved.items():
        if key.endswith("_config") and isinstance(value, dict) and isinstance(source.get(key), dict):
            merged[key] = _merged(source[key], value)
    if "dtype" in saved:
        merged["torch_dtype"] = saved["dtype"]
    rope = saved.get("rope_parameters")
    if isinstance(rope, dict) and "rope_theta" in rope:  # or else each kind of layer has its own, as the source says
        merged |= _in_older_keys(rope, source)
    return merged


def _in_older_keys(rope: dict[str, Any], source: dict[str, Any]) -> dict[str, Any]:
    """The source's own spelling stays where it says the same."""
    keys = {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    scaling = {key: value for key, value in rope.items() if key not in keys}
    if scaling.get("rope_type", "default") == "default" and not scaling.keys() - {"rope_type"}:
        return keys | ({"rope_scaling": None} if "rope_scaling" in source else {})
    as_published = source.get("rope_scaling")
    is_same = as_published and all(scaling.get(key, value) == value for key, value in as_published.items())
    return keys | {"rope_scaling": as_published if is_same else scaling}
