"""Runs transformers' conversions between the tensors of a model's files and its weights, one weight at a time.

transformers describes them in a mapping for each family, but offers only to apply all of them at once. This file makes
the same calls as its loader does, and is the only one that uses that unpublished API.

A mapping has renamings, which all apply to a key in turn, and converters, of which at most one applies after them:

    in the files          block_sparse_moe.experts.0.w1.weight
    after the renamings   mlp.experts.0.w1.weight
    after the converter   mlp.experts.gate_up_proj
"""

import copy
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from optforge.techniques.huggingface import without_peft_wrappers


@dataclass
class Conversion:
    """How some tensors of the files become one or more weights.

    Attributes:
        name: The name of the first weight that they become.
        converter: transformers' converter, or None if one tensor is only renamed.
        patterns: The converter's pattern that each key of the files has matched, in the order of merging.
    """

    name: str
    converter: Any
    patterns: dict[str, str | None] = field(default_factory=dict)


@dataclass
class _Shapes:
    """Stands in for the model in a conversion. By the time that a weight is read, the model itself may be sharded."""

    config: Any
    base_model_prefix: str
    tensors: dict[str, Tensor]  # They are on the meta device.

    def get_parameter(self, name: str) -> Tensor:
        return _look_up(self.tensors, name, self.base_model_prefix)


class ConversionMapping:
    """The conversions of one transformers model."""

    def __init__(self, model: Any) -> None:
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightConverter

        tensors = {
            without_peft_wrappers(name): torch.empty(value.shape, dtype=value.dtype, device="meta")
            for name, value in model.state_dict().items()
            if isinstance(value, Tensor)
        }
        self._shapes = _Shapes(model.config, model.base_model_prefix, tensors)
        self._base_model_prefix = model.base_model_prefix
        self._transforms = get_model_conversion_mapping(model)
        self._converters = [each for each in self._transforms if isinstance(each, WeightConverter)]
        self._renamings = [each for each in self._transforms if not isinstance(each, WeightConverter)]

    def conversions_of(self, keys: Iterable[str]) -> list[Conversion]:
        """Sorts the keys of the files by the weights that they become. A key that becomes none is left out."""
        from transformers.core_model_loading import dot_natural_key, rename_source_key

        tensors = self._shapes.tensors
        prefix = self._base_model_prefix
        converter_of = {pattern: each for each in self._converters for pattern in each.source_patterns}
        conversions: dict[str, Conversion] = {}
        # In the natural order, expert 2 is stacked before expert 10.
        for key in sorted(keys, key=dot_natural_key):
            name, pattern = rename_source_key(key, self._renamings, self._converters, prefix, tensors)
            if name not in tensors and key in tensors:
                name = key
                pattern = None
            if name not in tensors:
                continue
            conversion = conversions.setdefault(name, Conversion(name, converter_of.get(pattern)))
            if conversion.converter is not None or not conversion.patterns:
                conversion.patterns[key] = pattern
        return list(conversions.values())

    def to_model(self, conversion: Conversion, read: Callable[[str], Tensor]) -> dict[str, Tensor]:
        """Returns the weights that a conversion makes, by name. `read` gives the tensor of one key."""
        if conversion.converter is None:
            [key] = conversion.patterns
            return {conversion.name: read(key)}
        converter = copy.deepcopy(conversion.converter)  # A converter holds the tensors that it is given.
        for key, pattern in conversion.patterns.items():
            converter.add_tensor(conversion.name, key, pattern, read(key))
        return _run(converter, conversion.name, self._shapes)

    def to_files(
        self, conversion: Conversion, weights: Mapping[str, Tensor], shapes: Mapping[str, tuple[int, ...]]
    ) -> dict[str, Tensor]:
        """Undoes `to_model`. `shapes` has the shape that each of the conversion's keys has in the files."""
        from transformers.core_model_loading import rename_source_key

        if conversion.converter is None:
            [key] = conversion.patterns
            return {key: weights[conversion.name]}

        # A renaming can lose information, so the keys are renamed forwards, and the converter alone is undone.
        renamed = {key: rename_source_key(key, self._renamings, [])[0] for key in conversion.patterns}
        # An operation that splits unevenly, or transposes only some files, asks for the shape that it is to give.
        targets = {renamed[key]: torch.empty(shape, device="meta") for key, shape in shapes.items()}
        converter = conversion.converter.reverse_transform()
        for name, weight in weights.items():
            first_target, pattern = converter.rename_source_key(name)
            converter.add_tensor(first_target, name, pattern, weight)

        wanted = _Shapes(self._shapes.config, self._base_model_prefix, targets)
        reverted = _run(converter, first_target, wanted)
        return {key: _look_up(reverted, name, self._base_model_prefix) for key, name in renamed.items()}

    def save_as_loaded(self, model: Any) -> None:
        """Makes `save_pretrained` undo the conversions that the files needed, as after `from_pretrained`."""
        model._weight_conversions = [each for each in self._transforms if each.was_used()]


def _run(converter: Any, name: str, shapes: _Shapes) -> dict[str, Tensor]:
    results = converter.convert(name, model=shapes, config=shapes.config)
    return {name: value[0] if isinstance(value, list) else value for name, value in results.items()}


def _look_up(tensors: Mapping[str, Tensor], name: str, base_model_prefix: str) -> Tensor:
    """Files may hold a base model where the model has a head on top of it, or the other way round."""
    for spelling in (name, f"{base_model_prefix}.{name}", name.removeprefix(f"{base_model_prefix}.")):
        if spelling in tensors:
            return tensors[spelling]
    raise KeyError(name)
