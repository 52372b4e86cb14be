"""Shows the tensors of quantized files as ordinary floats, which are decoded as each is read.

The layers that transformers builds for these formats are for inference, and need a GPU or another library. Decoded,
the weights are those of an ordinary model, which any recipe can train or quantize in its own way.

A weight is always decoded to the dtype in which the files keep their other tensors, whatever the job's precision. It
therefore has the same values in every job, and a checkpoint can leave it out.
"""

import functools
import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from optforge.checkpoint.published import bnb, fp8, llama4, mxfp4
from optforge.checkpoint.published.encoded import Encoded
from optforge.errors import RecipeError
from optforge.parallel.stored_weights import Stored

# A server uses these to quantize activations and cached keys. They say nothing of the weights.
_ACTIVATION_SCALES = re.compile(
    r"[._](input_scale|input_scale_ub|input_zero_point|output_scale|activation_scale|qscale_act|[qkv]_scale|kv_scale)$"
)
# A weight that was not decoded is not what it seems if one of these lies beside it.
_PARTS_OF_A_WEIGHT = re.compile(r"(?<=weight)(_scale|_scale_inv|_zero_point|_g_idx|_scale_2|_global_scale|\.absmax)$")
_COMPRESSED_FP8_FORMATS = ("float-quantized", "naive-quantized", "mxfp8-quantized", "mixed-precision")


class Dequantized(NamedTuple):
    """The tensors of a model's files, after any quantization is undone.

    Attributes:
        tensors: The tensors by key, without the scales of the weights.
        is_quantized: Whether the files are in a quantized format.
        as_linear_layers: The keys that are (outputs, inputs) even if the model's layer is transposed.
    """

    tensors: dict[str, Stored]
    is_quantized: bool = False
    as_linear_layers: frozenset[str] = frozenset()


def quantization_of(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns how the model of a config.json is quantized, or an empty dict if it is not."""
    text_config = config.get("text_config") or {}
    return config.get("quantization_config") or text_config.get("quantization_config") or {}


def check_can_dequantize(quantization: Mapping[str, Any]) -> None:
    """Refuses a format that cannot be decoded here. It needs only the config, and so comes before any download."""
    method = _method_of(quantization)
    if method == "compressed-tensors":
        other_scheme = _other_than_fp8(quantization)
        if other_scheme:
            raise _unreadable(f"compressed-tensors with {other_scheme}")
    elif method not in ("fp8", "mxfp8", "fbgemm_fp8", "mxfp4", "bitsandbytes"):
        raise _unreadable(method)


def dequantized(stored: Mapping[str, Stored], config: Mapping[str, Any]) -> Dequantized:
    """Lists the files' tensors as floats. `config` is the model's config.json, which says if they are quantized."""
    quantization = quantization_of(config)
    if not quantization:
        # The codes of bitsandbytes may be stored as floats, so that nothing else would give them away.
        if any(bnb.STATE in key for key in stored):
            raise RecipeError(
                "The files are quantized by bitsandbytes, and config.json has no quantization_config. Restore it."
            )
        return Dequantized(dict(stored))
    check_can_dequantize(quantization)
    method = _method_of(quantization)
    if method == "bitsandbytes":
        encoded = bnb.find_weights(stored)
    elif method == "mxfp4":
        encoded = mxfp4.find_weights(stored)
    else:
        encoded = fp8.find_weights(stored, _block_sizes(quantization))
    if method == "fbgemm_fp8" and any(len(weight.shape) > 2 for weight in encoded.values()):
        raise _unreadable("fbgemm_fp8 with stacked experts")  # The shapes of their scales mislead.

    consumed = {key for weight in encoded.values() for key in weight.keys}
    tensors = {key: tensor for key, tensor in stored.items() if key not in consumed}
    for key in tensors:
        if _PARTS_OF_A_WEIGHT.search(key):
            raise _unreadable(f"{method} with a tensor {key}")
    dtype = commonest_dtype(tensors.values()) or torch.bfloat16
    for key, weight in encoded.items():
        tensors[key] = Stored(weight.shape, dtype, functools.partial(_decoded, weight, dtype))

    text_config = config.get("text_config") or config
    if text_config.get("model_type") == "llama4_text":
        tensors = llama4.with_stacked_experts(tensors, text_config["num_local_experts"])
    return Dequantized(tensors, True, frozenset(encoded if method == "bitsandbytes" else ()))


def commonest_dtype(tensors: Iterable[Stored]) -> torch.dtype | None:
    """Returns the dtype of most of the tensors' float values, or None if they have none."""
    values: Counter[torch.dtype] = Counter()
    for tensor in tensors:
        if tensor.dtype is not None:
            values[tensor.dtype] += math.prod(tensor.shape)
    return max(values, key=values.__getitem__, default=None)


def is_activation_scale(key: str) -> bool:
    """Whether a quantized file's tensor serves only to quantize activations, which training does not do."""
    return _ACTIVATION_SCALES.search(key) is not None


def _decoded(encoded: Encoded, dtype: torch.dtype) -> Tensor:
    weight = torch.empty(encoded.shape, dtype=dtype)
    encoded.decode_into(weight)
    return weight


def _method_of(quantization: Mapping[str, Any]) -> str:
    if quantization.get("load_in_4bit") or quantization.get("load_in_8bit"):
        return "bitsandbytes"  # Older configs name no method.
    return str(quantization.get("quant_method") or "a format that its config does not name").lower()


def _weight_schemes(quantization: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Returns how compressed-tensors has quantized the weights of each group of layers."""
    groups = quantization.get("config_groups") or {}
    return [group["weights"] for group in groups.values() if isinstance(group, dict) and group.get("weights")]


def _other_than_fp8(quantization: Mapping[str, Any]) -> str | None:
    """Describes what a compressed-tensors config has beyond FP8 weights, or returns None if it has nothing else."""
    schemes = _weight_schemes(quantization)
    for scheme in schemes:
        if scheme.get("type") != "float" or scheme.get("num_bits") != 8:
            return f"{scheme.get('num_bits')}-bit {scheme.get('type', 'int')} weights"
    if (quantization.get("sparsity_config") or {}).get("format", "dense") != "dense":
        return "sparse weights"
    if quantization.get("transform_config"):
        return "rotated weights"
    if schemes and quantization.get("format") not in _COMPRESSED_FP8_FORMATS:
        return f"the format '{quantization.get('format')}'"
    return None


def _block_sizes(quantization: Mapping[str, Any]) -> list[list[int]]:
    sizes = [quantization.get("weight_block_size")]
    for scheme in _weight_schemes(quantization):
        sizes.append(scheme.get("block_structure"))
        if scheme.get("group_size"):
            sizes.append([1, scheme["group_size"]])
    if "weight_block_size" not in quantization and _method_of(quantization) == "fp8":
        sizes.append([128, 128])  # This is the default of transformers.
    return [size for size in sizes if isinstance(size, list | tuple)]  # type: ignore[misc]


def _unreadable(format_name: str) -> RecipeError:
    return RecipeError(
        f"The model is stored quantized as {format_name}, and only FP8, MXFP4 and bitsandbytes can be read for "
        "training. Use its unquantized version, with quantization=nf4 to save memory."
    )
