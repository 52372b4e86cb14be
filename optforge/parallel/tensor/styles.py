"""The styles of a tensor plan, as torch's `parallelize_module` applies them."""

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor.parallel import ParallelStyle, parallelize_module
from torch.nn import functional as F

from optforge.errors import RecipeError
from optforge.parallel.model_parallel import dropout_seeds
from optforge.parallel.model_parallel.sequence_parallel import SequenceSplit
from optforge.parallel.tensor.shard_spec import ShardSpec
from optforge.runtime.scattered import gathered
from optforge.techniques.experts import group_experts, hidden_features
from optforge.techniques.patches import Patches, forward_of
from optforge.techniques.precision.float8 import bias_of

_HEAD_COUNTS = re.compile(r"(n|num)_?(attention_|kv_|key_value_|local_)?heads?(_kv)?|(kv_)?heads")
_PARTS = {"packed_colwise": 2, "qkv_colwise": 3}


@dataclass
class TensorSharder:
    """Changes how the modules compute, and notes how their weights are to be cut."""

    model: nn.Module
    split: SequenceSplit
    patches: Patches
    cuts: dict[Tensor, ShardSpec] = field(default_factory=dict)

    def apply(self, styles: dict[str, str], mesh: Any) -> None:
        self.ranks, self.names = self.split.tensor, {module: name for name, module in self.model.named_modules()}
        self._sizes: dict[str, int] = {}  # that the ranks have to divide, by what they count
        self._counts: dict[tuple[nn.Module, str], int] = {}
        modules = {self.model.get_submodule(name): style for name, style in styles.items()}
        self._regions = {m: child for block in self.split.blocks for child in block.children() for m in child.modules()}
        # Experts work on a list of tokens, so the sum over the ranks waits until that is a sequence again.
        self._sums_late = {self._regions.get(module, module) for module, style in modules.items() if style == "experts"}
        plan = {name: _Style(self, style) for name, style in styles.items()}
        if mesh is None:
            for name, style in plan.items():
                style.cut(self.model.get_submodule(name))
        else:
            parallelize_module(self.model, mesh, plan)  # type: ignore[arg-type]
        for region in dict.fromkeys(self._regions[module] for module in modules if module in self._regions):
            self.patches.enter_context(region.register_forward_pre_hook(self.split.gather_input, with_kwargs=True))
        for region in self._sums_late:
            self._after(region, self._summing(region))
        self._check(modules)
        for (owner, attribute), count in self._counts.items():
            self.patches.set_attribute(owner, attribute, count // self.ranks.size)

    def colwise(self, module: nn.Module, parts: int, gathers: bool) -> None:
        layers = [layer for role, layer in self._layers(module) if role != "lora_A"]
        size, parent = layers[0].weight.shape[isinstance(layers[0], nn.Embedding)], self._parent(module)
        for layer in layers:
            self._cut(layer.weight, int(isinstance(layer, nn.Embedding)), parts)
            self._cut(getattr(layer, "bias", None), 0, parts)
        if gathers:
            self._after(module, functools.partial(self.ranks.gather_features, size=size))
            return
        self._sizes[f"outputs of {self.names[module]}"] = size // parts
        self._note_heads(parent)
        if dropout_seeds.has_dropout(parent):
            self._after(module, self.split.between_cut_layers)

    def rowwise(self, module: nn.Module, splits_input: bool) -> None:
        layers = self._layers(module)
        if isinstance(layers[0][1], nn.Embedding):
            for _, layer in layers:
                self._cut_vocabulary(layer)
            return
        self._sizes[f"inputs of {self.names[module]}"] = layers[0][1].weight.shape[1]
        for role, layer in layers:
            if role != "lora_B":
                self._cut(layer.weight, 1)
            if layer.bias is not None:  # each rank adds its share, so the sum has it once
                self._set(layer, "bias_share", 1 / self.ranks.size)
                self.patches.set_forward(layer, lambda layer, input: F.linear(input, layer.weight, bias_of(layer)))
        if splits_input:
            own = self.ranks.own
            self.patches.enter_context(module.register_forward_pre_hook(lambda _, args: (own(args[0], -1), *args[1:])))
        if self._regions.get(module) not in self._sums_late:
            self._after(module, self._summing(module))

    def experts(self, module: Any) -> None:
        for weight, dim, parts in hidden_features(module, self.names[module]):
            self._cut(weight, dim, parts)
            self._sizes[f"hidden features of {self.names[module]}"] = min(
                weight.shape[dim] // parts, self._sizes.get(f"hidden features of {self.names[module]}", 2**62)
            )
        if getattr(self._parent(module), "jitter_noise", 0):
            raise RecipeError("Each tensor rank would draw other noise for the router. Set router_jitter_noise=0.")
        self._set(module, "bias_share", 1 / self.ranks.size)
        group_experts(module, self.patches)

    def _cut_vocabulary(self, layer: Any) -> None:
        if layer.sparse or layer.max_norm or layer.scale_grad_by_freq:
            raise RecipeError(f"{self.names[layer]} is no plain embedding, so it cannot be cut. Drop it from the plan.")
        self._cut(layer.weight, 0)
        size, ((start, length),), plain = len(layer.weight), self.cuts[layer.weight].spans, forward_of(layer)
        if layer.padding_idx is not None:
            place = layer.padding_idx - start
            self.patches.set_attribute(layer, "padding_idx", place if 0 <= place < length else None)

        def forward(module: nn.Module, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            is_own, is_valid = (input >= start) & (input < start + length), (input >= 0) & (input < size)
            rows = torch.where(is_valid, (input - start) * is_own, size)  # an id past the end still fails
            return self.split.sum_embeddings(plain(module, rows, *args, **kwargs) * is_own[..., None])

        self.patches.set_forward(layer, forward)

    def _summing(self, module: nn.Module) -> Callable[[Tensor], Tensor]:
        in_block, has_dropout = module in self._regions, dropout_seeds.has_dropout(self._parent(module))
        return functools.partial(self.split.sum_output, in_block, has_dropout)

    def _after(self, module: nn.Module, change: Callable[[Tensor], Tensor]) -> None:
        """In a block by a hook, which leaves `forward` to the techniques. Elsewhere a pipeline may skip `forward`."""

        def changed(output: Any) -> Any:
            return (change(output[0]), *output[1:]) if isinstance(output, tuple) else change(output)

        if module in self._regions:
            self.patches.enter_context(module.register_forward_hook(lambda _, __, output: changed(output)))
        else:
            plain = forward_of(module)
            self.patches.set_forward(module, lambda own, *args, **kw: changed(plain(own, *gathered(args), **kw)))

    def _layers(self, module: nn.Module) -> list[tuple[str, Any]]:
        """The layer itself, or the layers in one of PEFT's wrappers, each with the name of its role."""
        found = [(n.partition(".")[0], m) for n, m in module.named_modules() if isinstance(m, nn.Linear | nn.Embedding)]
        is_wrapper = hasattr(module, "base_layer") or hasattr(module, "original_module")
        others = set(module.parameters()) - {w for _, layer in found for w in layer.parameters(recurse=False)}
        if not found or others or not (is_wrapper or found[0][1] is module):
            raise RecipeError(
                f"tensor_parallel cuts nn.Linear and nn.Embedding, with plain LoRA on linear layers, and "
                f"{self.names[module]} is a {type(module).__name__} with other weights. Use tensor_parallel=1, or a "
                "tensor_plan that leaves it out."
            )
        return found

    def _cut(self, weight: Tensor | None, dim: int, parts: int = 1) -> None:
        if weight is None:
            return
        cut = ShardSpec(dim, weight.shape[dim], self.ranks.rank, self.ranks.size, parts)
        if self.cuts.setdefault(weight, cut) != cut:
            name = next(name for name, each in self.model.named_parameters() if each is weight)
            raise RecipeError(f"tensor_plan cuts the tied weight {name} in two ways. Cut both uses along its rows.")

    def _note_heads(self, attention: nn.Module) -> None:
        """A module that reshapes by its own count of heads is told this rank's."""
        for attribute, count in vars(attention).items():
            if _HEAD_COUNTS.fullmatch(attribute) and type(count) is int:
                self._counts[attention, attribute] = self._sizes[f"heads ({attribute})"] = count
        for attribute in ("num_attention_heads", "num_key_value_heads") if hasattr(attention, "head_dim") else ():
            if count := getattr(getattr(attention, "config", None), attribute, None):
                self._sizes[attribute.removeprefix("num_").replace("_", " ")] = count
        self._cut(getattr(attention, "sinks", None), 0)

    def _check(self, modules: dict[nn.Module, str]) -> None:
        ranks, sizes = self.ranks.size, self._sizes
        if odd := sorted((what for what, size in sizes.items() if size % ranks), key=lambda what: "heads" not in what):
            valid = [n for n in range(1, min(sizes.values()) + 1) if not any(size % n for size in sizes.values())]
            raise RecipeError(
                f"tensor_parallel={ranks} does not divide the {sizes[odd[0]]} {odd[0]}. "
                f"Use one of: {', '.join(map(str, valid))}."
            )
        planned = {inner for module in modules for inner in module.modules()} | set(map(self._parent, modules))
        for module, name in self.names.items():
            for weight in module.parameters(recurse=False):
                if weight in self.cuts and module not in planned:
                    raise RecipeError(f"{name} shares a weight that tensor_plan cuts. Add it to the plan too.")
                if (cut := self.cuts.get(weight)) and -(-cut.size // ranks) * (ranks - 1) >= cut.size:
                    raise RecipeError(f"{name} is too small for {ranks} tensor ranks. Leave it out of tensor_plan.")

    def _parent(self, module: nn.Module) -> nn.Module:
        return self.model.get_submodule(self.names[module].rpartition(".")[0])

    def _set(self, module: nn.Module, name: str, value: Any) -> None:
        vars(module)[name] = value
        self.patches.callback(vars(module).pop, name, None)


class _Style(ParallelStyle):
    def __init__(self, sharder: TensorSharder, name: str) -> None:
        self.sharder, self.name = sharder, name

    def cut(self, module: nn.Module) -> None:
        if self.name == "experts":
            self.sharder.experts(module)
        elif "rowwise" in self.name:
            self.sharder.rowwise(module, self.name == "rowwise_split_input")
        else:
            self.sharder.colwise(module, _PARTS.get(self.name, 1), self.name == "colwise_gather_output")

    def _apply(self, module: nn.Module, device_mesh: Any) -> nn.Module:
        self.cut(module)
        return module
