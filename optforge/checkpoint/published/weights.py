"""The weights of a transformers model, as they come out of its published files.

A file's tensor takes two steps to become a weight. Each happens only when that weight is read, so that loading needs
room for one weight and never for the model. For Qwen3-MoE in FP8:

    stored      experts.0.gate_proj.weight, experts.0.gate_proj.weight_scale_inv, ...   codes and scales
    in_files    experts.0.gate_proj.weight, experts.0.up_proj.weight, ...               dequantized
    weights     experts.gate_up_proj                                                    renamed and merged

Here a "key" names a tensor of the files, and a "name" a tensor of the model's state dict, without PEFT's wrappers.
"""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from optforge.checkpoint.published.private_conversion import Conversion, ConversionMapping
from optforge.checkpoint.published.quantized import Dequantized, is_activation_scale
from optforge.errors import RecipeError, first_line
from optforge.parallel.stored_weights import Stored
from optforge.techniques.huggingface import is_transposed_linear, without_peft_wrappers


class WeightGroup(NamedTuple):
    """The weights `names`, which are made from the tensors `keys`. Most groups have one of each."""

    names: tuple[str, ...]
    keys: tuple[str, ...]


class PublishedWeights:
    """Matches a model's files to its weights. Making one reads no weight.

    Args:
        model: The transformers model, which may be on the meta device.
        files: The tensors of its files, from `dequantized`.

    Attributes:
        in_files: Every tensor of the files by its key, dequantized, and without the scales.
        weights: The model's tensors that the files have, by name. A tied weight has only the names of the files.
        groups: Which tensors make which weights.
        unused: The keys for which the model has no place, such as those of Qwen3.5's `mtp` layer.
        is_quantized: Whether the files are in a quantized format.
    """

    def __init__(self, model: Any, files: Dequantized) -> None:
        self.in_files = dict(files.tensors)
        self.is_quantized = files.is_quantized
        self.weights: dict[str, Stored] = {}
        self._mapping = ConversionMapping(model)
        self._conversions: dict[WeightGroup, Conversion] = {}

        transposed_weights = {
            without_peft_wrappers(f"{name}.weight")
            for name, module in model.named_modules()
            if is_transposed_linear(module)
        }
        for conversion in self._mapping.conversions_of(self.in_files):
            for key in conversion.patterns:
                # bitsandbytes replaces GPT-2's transposed layers by its own, which are (outputs, inputs).
                if key in files.as_linear_layers and conversion.name in transposed_weights:
                    self.in_files[key] = _transposed(self.in_files[key])
            weights = self._list_converted(conversion)
            self.weights |= weights
            self._conversions[WeightGroup(tuple(weights), tuple(conversion.patterns))] = conversion
        self.groups = list(self._conversions)

        used = {key for group in self.groups for key in group.keys}
        self.unused = []
        for key in files.tensors:
            if key in used:
                continue
            if self.is_quantized and is_activation_scale(key):
                del self.in_files[key]
            else:
                self.unused.append(key)

    def to_files(self, group: WeightGroup, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Returns a group's weights as the files would hold them, by key. No two of the results share memory."""
        shapes = {key: self.in_files[key].shape for key in group.keys}
        in_order = {name: weights[name] for name in group.names}
        try:
            tensors = self._mapping.to_files(self._conversions[group], in_order, shapes)
        except (KeyError, NotImplementedError):  # A conversion that decodes its tensors has no reverse.
            raise RecipeError(
                f"transformers cannot write {group.names[0]} as this model's files hold it. Train the model's "
                "unquantized version, or export a LoRA adapter without merging it."
            ) from None
        if len(tensors) == 1:
            return {key: tensor.contiguous() for key, tensor in tensors.items()}
        return {key: tensor.clone(memory_format=torch.contiguous_format) for key, tensor in tensors.items()}

    def save_as_published(self, model: Any) -> None:
        """Makes the model's `save_pretrained` write the keys and the layout of these files."""
        self._mapping.save_as_loaded(model)

    def _list_converted(self, conversion: Conversion) -> dict[str, Stored]:
        """Lists the weights that a conversion makes. Their shapes come from running it on the meta device."""
        sources = {key: self.in_files[key] for key in conversion.patterns}
        if conversion.converter is None:
            [stored] = sources.values()
            return {conversion.name: stored}

        # Codes stay integers through a merge, and so are known afterwards. Only a conversion that decodes gives floats.
        has_codes = any(stored.is_quantized for stored in sources.values())

        def on_meta(key: str) -> Tensor:
            return torch.empty(sources[key].shape, dtype=torch.int8 if has_codes else sources[key].dtype, device="meta")

        try:
            results = self._mapping.to_model(conversion, on_meta)
        except (RuntimeError, ValueError) as error:
            raise RecipeError(
                f"The files' tensors for {conversion.name} do not fit together ({first_line(error)}). "
                "Download the model again."
            ) from None

        weights = {}
        for name, result in results.items():
            is_quantized = not result.is_floating_point()
            read = functools.partial(self._read_converted, conversion, name)
            weights[name] = Stored(tuple(result.shape), None if is_quantized else result.dtype, read, is_quantized)
        return weights

    def _read_converted(self, conversion: Conversion, name: str) -> Tensor:
        def read(key: str) -> Tensor:
            stored = self.in_files[key]
            # A tensor straight from a file keeps a mapping of that whole file, and a merge holds hundreds at once.
            return stored.read().clone() if stored.file_dtype else stored.read()

        return self._mapping.to_model(conversion, read)[name]


def _transposed(stored: Stored) -> Stored:
    return stored._replace(shape=stored.shape[::-1], read=lambda: stored.read().T.contiguous())
