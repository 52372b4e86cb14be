"""Decides which tensors an export's files hold, under which keys and in which dtypes. It reads none of them.

Servers read the layout that a family is published in, which need not be how transformers holds it. So an export has the
keys of its source's files, and also the tensors there that the model has no place for:

    in the model                           in the files
    mlp.experts.gate_up_proj               mlp.experts.0.gate_proj.weight, mlp.experts.0.up_proj.weight, ...
    lm_head.weight, tied to the embedding  nothing
    nothing                                mtp.fc.weight, copied from the source
"""

import functools
import re

import torch
from torch import Tensor

from optforge.checkpoint.published.weights import PublishedWeights, WeightGroup
from optforge.checkpoint.safetensors_writer import TensorGroup, TensorSpec
from optforge.errors import RecipeError
from optforge.models.bundle import ModelBundle
from optforge.models.text_only import is_text_only
from optforge.models.trained_weights import weights_of
from optforge.parallel.stored_weights import Stored
from optforge.techniques.huggingface import text_config


def export_dtypes(bundle: ModelBundle, dtype: torch.dtype | None) -> dict[str, torch.dtype]:
    """Returns each tensor's dtype in the export: `dtype`, or with None that of its source. Buffers in fp32 stay so."""
    dtypes = {}
    for name, tensor in bundle.model.state_dict(keep_vars=True).items():
        if not isinstance(tensor, Tensor):
            continue
        source_dtype = bundle.source.dtypes.get(name, tensor.dtype)
        is_fp32_buffer = source_dtype == torch.float32 and not isinstance(tensor, torch.nn.Parameter)
        keeps_dtype = is_fp32_buffer or not tensor.is_floating_point()
        dtypes[name] = source_dtype if dtype is None or keeps_dtype else dtype
    return dtypes


def cast(name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns the tensor in `dtype`, and refuses one that would overflow."""
    result = tensor.to(dtype)
    if dtype == torch.float16 and (result.isinf() & tensor.isfinite()).any():
        raise RecipeError(f"{name} has values past the range of fp16. Use export.dtype=bf16 or fp32.")
    return result


def state_dict_groups(bundle: ModelBundle, dtype: torch.dtype | None) -> list[TensorGroup]:
    """Returns the model's state dict. A tied weight is there under every key, as a strict `load_state_dict` wants."""
    dtypes = export_dtypes(bundle, dtype)
    return [_single(name, stored, dtypes[name]) for name, stored in weights_of(bundle).items()]


def published_groups(bundle: ModelBundle, dtype: torch.dtype | None) -> list[TensorGroup]:
    """Returns the tensors of a transformers model in the layout of the files that it was loaded from."""
    published = bundle.source.published
    assert published is not None
    weights = weights_of(bundle)
    dtypes = export_dtypes(bundle, dtype)

    groups = []
    for group in published.groups:
        name = group.names[0]
        key = group.keys[0]
        if name == f"{bundle.model.base_model_prefix}.{key}" and not _has_class_of_source(bundle):
            key = name  # The source is a base model, and this one has a head on top of it.
        if published.weights[name] is published.in_files[group.keys[0]]:  # It was only renamed, and may have grown.
            groups.append(_single(key, weights[name], dtypes[name]))
        else:
            specs = {key: TensorSpec(published.in_files[key].shape, dtypes[name]) for key in group.keys}
            groups.append(TensorGroup(specs, functools.partial(_converted, published, group, weights, dtypes[name])))

    # The source lacks a new head, and a head that a merge has untied.
    written = {id(weights[name]) for group in published.groups for name in group.names}
    for name, stored in weights.items():
        if id(stored) not in written:
            written.add(id(stored))
            groups.append(_single(name, stored, dtypes[name]))

    for key in _untrained_keys(bundle, published):
        stored = published.in_files[key]
        # Integers have no listed dtype, and are few.
        groups.append(_single(key, stored, stored.read().dtype if stored.dtype is None else dtype or stored.dtype))
    return groups


def _single(key: str, stored: Stored, dtype: torch.dtype) -> TensorGroup:
    return TensorGroup({key: TensorSpec(tuple(stored.shape), dtype)}, lambda: {key: cast(key, stored.read(), dtype)})


def _converted(
    published: PublishedWeights, group: WeightGroup, weights: dict[str, Stored], dtype: torch.dtype
) -> dict[str, Tensor]:
    return published.to_files(group, {name: cast(name, weights[name].read(), dtype) for name in group.names})


def _has_class_of_source(bundle: ModelBundle) -> bool:
    """Whether the export is the class that its source names, and not one with another head."""
    class_names = bundle.source.config.get("architectures")
    return not class_names or type(bundle.model).__name__ in class_names or is_text_only(bundle)


def _untrained_keys(bundle: ModelBundle, published: PublishedWeights) -> list[str]:
    """Returns the keys of the source that the model has no place for, and that its config still declares."""
    source_config = bundle.source.config
    if not _has_class_of_source(bundle):
        return []  # They are the head that this model's has replaced.

    config = text_config(bundle.model)
    count_key = config.attribute_map.get("num_hidden_layers", "num_hidden_layers")
    published_count = (source_config.get("text_config") or source_config).get(count_key)
    if published_count in (None, getattr(config, count_key, None)):
        return published.unused
    # `model.config` has dropped layers, whose keys differ from those of the others only in their numbers.
    used = {_without_numbers(key) for group in published.groups for key in group.keys}
    return [key for key in published.unused if _without_numbers(key) not in used]


def _without_numbers(key: str) -> str:
    return re.sub(r"\.\d+\.", ".", key)
