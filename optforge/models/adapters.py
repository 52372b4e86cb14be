"""Exports a LoRA run: merged into its base, or as an adapter with all that PEFT needs to give the trained model.

An adapter is only right on the base that it was trained on. That is usually the published model, which the adapter
then names. But a job may have changed the base: it grew the vocabulary, started from a fine-tuned checkpoint, or used
PiSSA. So the export takes checksums of the published weights before the job's changes are applied, and if they differ
afterwards, it writes the base beside the adapter:

    export/adapter/   adapter_model.safetensors, adapter_config.json and the tokenizer
    export/base/      only if the base is not the published model
"""

import json
import os
import zlib
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from optforge.errors import RecipeError
from optforge.models import exporters
from optforge.models.bundle import ModelBundle
from optforge.models.gpt import Gpt
from optforge.models.gpt2 import transformers_name
from optforge.models.partial import names_in_modules_to_save
from optforge.techniques.huggingface import PEFT_PREFIX, pretrained_parts, without_peft_wrappers

if TYPE_CHECKING:
    from peft import PeftModel

_TASK_TYPES = {"causal": "CAUSAL_LM", "seq2seq": "SEQ_2_SEQ_LM"}
_WEIGHTS_FILE = "adapter_model.safetensors"
_CONFIG_FILE = "adapter_config.json"


def checksums(model: nn.Module) -> dict[str, int]:
    """Returns a checksum of each tensor in the model's state dict."""
    return {key: _checksum(value) for key, value in model.state_dict().items() if isinstance(value, Tensor)}


def merge_adapters(bundle: ModelBundle) -> None:
    """Folds the adapters into the base weights, and leaves a model without PEFT's wrappers in `bundle`.

    An adapter changes only one use of a tied weight, such as the head and not the embedding. A merge would change
    both, so the weights are untied first.
    """
    wrapped: PeftModel = bundle.model
    model = wrapped.get_base_model()
    tied_name = _first_tied_and_adapted(model)
    if tied_name is not None:
        _untie(model, tied_name)
    bundle.model = wrapped.merge_and_unload()


def export_adapter(
    bundle: ModelBundle, published: dict[str, int], folder: Path, final_folder: Path, dtype: torch.dtype | None
) -> dict[str, str]:
    """Writes the adapter, and its base if that is not the published model. It leaves `bundle` without adapters.

    Args:
        bundle: The trained model, wrapped by PEFT.
        published: The `checksums` of the model as it was published.
        folder: Where to write.
        final_folder: What `folder` will be renamed to. The adapter names its base by this path.
        dtype: The dtype to write, or None to keep the adapter's own and give the base that of its source.

    Returns:
        For each thing that was written, its path within `folder`.
    """
    wrapped: PeftModel = bundle.model
    adapter_folder = folder / "adapter"
    written = {"adapter": "adapter"}

    # PEFT writes the adapter first, and both of its files are amended below.
    wrapped.save_pretrained(adapter_folder, save_embedding_layers=False)
    # PEFT's model card is empty but for the path of the base on this machine.
    (adapter_folder / "README.md").unlink(missing_ok=True)
    tensors = load_file(adapter_folder / _WEIGHTS_FILE)
    config = json.loads((adapter_folder / _CONFIG_FILE).read_bytes())

    has_changed_base = False
    replaced_by_adapter = names_in_modules_to_save(wrapped)
    for key, value in wrapped.state_dict().items():
        name = without_peft_wrappers(key)
        if key in tensors or name in replaced_by_adapter or name not in published:
            continue
        has_changed_base = has_changed_base or _checksum(value) != published[name]
        if name in bundle.source.new:
            # With the new weights in it, the adapter also fits the published model once that has the new shapes.
            tensors[key] = value
    tensors = {key: value.to(dtype or value.dtype, copy=True) for key, value in tensors.items()}

    bundle.model = wrapped.unload()
    if has_changed_base or bundle.source.name is None:
        _save_base(bundle, folder / "base", dtype)
        written["base"] = "base"
        config["base_model_name_or_path"] = _relative_to_working_folder(final_folder / "base")
        config["revision"] = None
        # PiSSA and its like would otherwise change the base once more as they load.
        config["init_lora_weights"] = True
    else:
        source = Path(bundle.source.name)
        config["base_model_name_or_path"] = (
            _relative_to_working_folder(source) if source.is_dir() else bundle.source.name
        )
        config["revision"] = bundle.source.revision

    if isinstance(bundle.model, Gpt) or pretrained_parts(bundle.model):
        config["task_type"] = config.get("task_type") or _TASK_TYPES.get(bundle.interface.objective)
    if isinstance(bundle.model, Gpt):
        tensors = {PEFT_PREFIX + transformers_name(key.removeprefix(PEFT_PREFIX)): t for key, t in tensors.items()}
        _retarget_to_gpt2(config)

    save_file(exporters.without_shared_memory(tensors), adapter_folder / _WEIGHTS_FILE, exporters.METADATA)
    exporters.write_json(adapter_folder / _CONFIG_FILE, config)
    exporters.save_tokenizer(bundle, adapter_folder)
    exporters.save_generation_config(bundle, adapter_folder)
    return written


def _save_base(bundle: ModelBundle, folder: Path, dtype: torch.dtype | None) -> None:
    exporters.set_dtypes(bundle, dtype)
    if not exporters.save_pretrained(bundle, folder):
        exporters.save_plain(bundle, folder)


def _retarget_to_gpt2(config: dict[str, Any]) -> None:
    """Changes the config of an adapter for our GPT so that it loads on the GPT-2 of transformers."""
    config["fan_in_fan_out"] = True  # That model holds its matrices transposed.
    config["auto_mapping"] = {"base_model_class": "GPT2LMHeadModel", "parent_library": "transformers"}
    targets = config["target_modules"]
    if isinstance(targets, str):
        # A string is a regular expression that has to match a module's full name.
        config["target_modules"] = rf"(?:transformer\.)?(?:{targets})"


def _relative_to_working_folder(folder: Path) -> str:
    """PEFT looks for a base from the working folder. An absolute path would tie the adapter to this machine."""
    return os.path.relpath(folder.resolve())


def _first_tied_and_adapted(model: nn.Module) -> str | None:
    """Returns the published name of a weight that PEFT has wrapped and that another module uses too."""
    uses = Counter(weight for module in model.modules() for weight in module.parameters(recurse=False))
    for module_name, module in model.named_modules():
        if not module_name.endswith((".base_layer", ".original_module")):
            continue
        for weight_name, weight in module.named_parameters():
            if uses[weight] > 1:
                return without_peft_wrappers(f"{module_name}.{weight_name}")
    return None


def _untie(model: nn.Module, tied_name: str) -> None:
    """Gives each use of a tied weight its own copy. A model that would be tied again as it loads is refused."""
    config: Any = getattr(model, "config", None)
    config_can_untie = hasattr(config, "tie_word_embeddings") and not getattr(config, "is_encoder_decoder", False)
    if not (config_can_untie or isinstance(model, Gpt)):
        raise RecipeError(
            f"{tied_name} is tied to another weight, which merging its adapter would change too, and this model cannot "
            "be loaded untied. Drop export.merge, to export the adapter."
        )
    seen = set()
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            if weight in seen:
                setattr(module, name, nn.Parameter(weight.detach().clone(), weight.requires_grad))
            seen.add(weight)
    if config_can_untie:
        config.tie_word_embeddings = False
        config.get_text_config().tie_word_embeddings = False


def _checksum(tensor: Tensor) -> int:
    as_bytes = tensor.detach().to_dense().contiguous().view(-1).view(torch.uint8)
    return zlib.crc32(as_bytes.numpy())
