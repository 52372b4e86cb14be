"""Chooses where LoRA's adapters go in a transformers model, when `model.lora` names no `target_modules`.

    model.layers.0.self_attn.q_proj            rank r        every projection of the language model's blocks
    model.layers.0.mlp.shared_experts.up_proj  rank r
    model.layers.0.mlp.experts.gate_up_proj    rank r / 8    for each routed expert
    model.layers.0.mlp.gate                    none          a router
    model.vision_tower...                      none          unless `model.train_vision`
    lm_head                                    none

At the full rank, the adapters of 128 experts and their optimizer state would take more than half of the memory of the
quantized model. The experts' alpha shrinks with their rank, so every adapter has the same scale. A server that reads
only `r` and `lora_alpha` thus scales them all rightly.

The result is plain arguments of `peft.LoraConfig`, so PEFT builds the same adapters from the exported config.
"""

import math
import re
import warnings
from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from optforge.checkpoint.reader import Checkpoint
from optforge.errors import RecipeError
from optforge.models.identity import has_adapters
from optforge.models.private_adapter_keys import AdapterKeys
from optforge.recipe.defaults import PEFT_ALPHA, PEFT_RANK
from optforge.techniques.blocks import find_blocks
from optforge.techniques.huggingface import causal_part, is_transposed_linear, output_head, towers

# A checkpoint's notes say under this key which of the two defaults its adapters follow.
TARGETS_NOTE = "lora_targets"
PROJECTIONS = "projections"
ALL_LINEAR = "all-linear"  # This is PEFT's own, which a checkpoint without the note was trained with.

EXPERT_RANK = "expert_rank"  # This is the one key of `model.lora` that PEFT does not know.
_RANK_OVER_EXPERT_RANK = 8
# PEFT refuses these arguments for an adapter on stacked weights.
_NOT_FOR_STACKED_WEIGHTS = ("lora_dropout", "use_dora", "lora_bias", "fan_in_fan_out")
# The fused kernels of a state-space layer take the weights of these projections, and would pass their adapters by.
_READ_BY_STATE_SPACE_KERNELS = ("x_proj", "dt_proj", "out_proj")


def default_targets_of(checkpoint: Checkpoint | None) -> str:
    """Returns the default targets of a job that continues `checkpoint`, whose adapters keep their places."""
    if checkpoint is None or not has_adapters(checkpoint):
        return PROJECTIONS
    return checkpoint.manifest["notes"].get(TARGETS_NOTE, ALL_LINEAR)


def with_default_targets(
    model: nn.Module, arguments: dict[str, Any], train_vision: bool, reads_base: bool
) -> dict[str, Any]:
    """Returns the arguments of `peft.LoraConfig`, with the targets and the experts' ranks filled in.

    Args:
        model: A transformers model without adapters.
        arguments: What `model.lora` gives.
        train_vision: Whether towers and their projectors get adapters.
        reads_base: Whether the adapters start from the base's values, as those of PiSSA do.
    """
    arguments = dict(arguments)
    asked_rank = arguments.pop(EXPERT_RANK, None)
    rank = _expert_rank(arguments, asked_rank)
    names = {module: name for name, module in model.named_modules()}
    adaptable = _adaptable_modules(model, train_vision)

    keys = AdapterKeys(model)
    linear_layers = [module for module in adaptable if is_projection(module) and keys.can_load(names[module])]
    experts = [module for module in adaptable if _stacked_weights(module)]
    expert_lists = [module for module in adaptable if _is_list_of_experts(names[module], module)]
    if not rank:
        in_lists = {inner for module in expert_lists for inner in module.modules()}
        linear_layers = [layer for layer in linear_layers if layer not in in_lists]
        experts = []
        expert_lists = []
    if "target_parameters" in arguments:
        experts = []

    # PEFT takes a lone "down_proj" to mean a mixture's experts too, and would give those the full rank.
    is_mixture = any(_stacked_weights(module) for module in names)
    layer_names = [names[layer] for layer in linear_layers if _is_allowed(names[layer], arguments)]
    arguments["target_modules"] = _shortest_suffixes(layer_names, names.values(), fewest_parts=2 if is_mixture else 1)

    weight_names = [
        f"{names[module]}.{weight_name}"
        for module in experts
        if _is_allowed(names[module], arguments)
        for weight_name in _stacked_weights(module)
    ]
    patterns = [rf".*\.{_last_part(names[module])}\.[^.]+\..*" for module in expert_lists]
    if weight_names and _can_adapt_stacked_weights(arguments, reads_base, was_asked=asked_rank is not None):
        all_weights = [name for name, _ in model.named_parameters()]
        arguments["target_parameters"] = _shortest_suffixes(weight_names, all_weights, fewest_parts=2)
        patterns += [rf".*\.{re.escape(suffix)}" for suffix in arguments["target_parameters"]]
    if patterns:
        _set_rank(arguments, patterns, rank)
    return arguments


def _routers(model: nn.Module) -> list[nn.Module]:
    """Returns the modules that choose or weigh a mixture's experts.

    They lie beside the experts. Unlike a shared expert or an attention there, they never return to the model's width.
    Also among them are what routes anything else, and the indexer with which a sparse attention chooses its keys.
    """
    found = [module for name, module in model.named_modules() if name.endswith(("router", ".indexer"))]
    for parent in model.modules():
        children = dict(parent.named_children())
        experts = [child for name, child in children.items() if name == "experts" or _stacked_weights(child)]
        if experts:
            found += [child for child in children.values() if child not in experts and not _returns_to_width(child)]
    return found


def _adaptable_modules(model: nn.Module, train_vision: bool) -> list[nn.Module]:
    """Returns every module of the parts that get adapters, in the model's order."""
    # An encoder's pooler and a masked model's transform lie outside the blocks, and learn the task like any layer.
    parts = (find_blocks(model) if causal_part(model) else []) or [model]
    included = {module for part in parts for module in part.modules()}
    in_towers = {module for tower in towers(model).values() for module in tower.modules()}
    included = included | in_towers if train_vision else included - in_towers

    head = output_head(model)
    left_out = [*_routers(model), *_never_called(model), *_with_tied_weights(model), *([head] if head else [])]
    included -= {module for part in left_out for module in part.modules()}
    return [module for module in model.modules() if module in included]


def _never_called(model: nn.Module) -> Iterator[nn.Module]:
    """Yields the linear layers whose parents use their weights without calling them."""
    for module in model.modules():
        if isinstance(module, nn.MultiheadAttention):
            yield module.out_proj
        elif hasattr(module, "A_log") and hasattr(module, "D"):  # These are a state-space layer's decay and skip.
            yield from (child for name, child in module.named_children() if name in _READ_BY_STATE_SPACE_KERNELS)


def _with_tied_weights(model: nn.Module) -> list[nn.Module]:
    """Returns the linear layers that share their weight with another. Adapters on them could not be merged."""
    uses: Counter[Tensor] = Counter(weight for module in model.modules() for weight in module.parameters(recurse=False))
    return [module for module in model.modules() if isinstance(module, nn.Linear) and uses[module.weight] > 1]


def is_projection(module: nn.Module) -> bool:
    """Whether this is a linear layer. A subclass with a forward pass of its own has to give a linear layer's shape."""
    if not isinstance(module, nn.Linear):
        return is_transposed_linear(module)
    if type(module).forward is nn.Linear.forward:
        return True
    weights = {name: torch.empty(weight.shape, device="meta") for name, weight in module.named_parameters()}
    try:
        output = torch.func.functional_call(module, weights, torch.empty(1, 3, module.in_features, device="meta"))
    except (RuntimeError, TypeError, ValueError):
        return False
    return isinstance(output, Tensor) and output.shape == (1, 3, module.out_features)


def _stacked_weights(module: nn.Module) -> list[str]:
    """Returns the names of the module's own weights that hold one matrix for each expert."""
    if not (hasattr(module, "num_experts") or hasattr(module, "down_proj")):
        return []
    return [name for name, weight in module.named_parameters(recurse=False) if weight.ndim == 3]


def _is_list_of_experts(name: str, module: nn.Module) -> bool:
    """Whether this holds each expert as a module, as Switch Transformers and most models with their own code do."""
    return _last_part(name) == "experts" and isinstance(module, nn.ModuleList | nn.ModuleDict)


def _returns_to_width(module: nn.Module) -> bool:
    layers = [layer for layer in module.modules() if isinstance(layer, nn.Linear)]
    return len(layers) > 1 and any(layer.out_features == layers[0].in_features for layer in layers[1:])


def _is_allowed(name: str, arguments: dict[str, Any]) -> bool:
    """Whether the arguments that narrow the targets down, such as `exclude_modules`, leave this module in."""
    from peft import LoraConfig
    from peft.tuners.tuners_utils import check_target_module_exists

    keys = ("exclude_modules", "modules_to_save", "layers_to_transform", "layers_pattern")
    narrowing = {key: arguments[key] for key in keys if arguments.get(key) is not None}
    if not narrowing:
        return True
    return bool(check_target_module_exists(LoraConfig(target_modules=[_last_part(name)], **narrowing), name))


def _shortest_suffixes(chosen: list[str], all_names: Collection[str], fewest_parts: int) -> list[str]:
    """Returns the shortest ends of the `chosen` names that no other name has, such as "q_proj" for every layer's."""
    others = set(all_names) - set(chosen)
    taken = {suffix for name in others for suffix in _suffixes(name)}
    shortest = set()
    for name in chosen:
        candidates = _suffixes(name)[fewest_parts - 1 :]
        shortest.add(next((suffix for suffix in candidates if suffix not in taken), name))
    return sorted(shortest)


def _suffixes(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[-count:]) for count in range(1, len(parts) + 1)]


def _last_part(name: str) -> str:
    return name.rpartition(".")[2]


def _expert_rank(arguments: dict[str, Any], asked: object) -> int:
    if asked is None:
        return max(1, arguments.get("r", PEFT_RANK) // _RANK_OVER_EXPERT_RANK)
    if type(asked) is not int or asked < 0:
        raise RecipeError(f"model.lora has {EXPERT_RANK}={asked}. Give a rank, or 0 for no adapters on the experts.")
    return asked


def _can_adapt_stacked_weights(arguments: dict[str, Any], reads_base: bool, was_asked: bool) -> bool:
    """Whether PEFT takes these arguments for stacked experts. If it does not, the user is told."""
    obstacles = [key for key in _NOT_FOR_STACKED_WEIGHTS if arguments.get(key)]
    if reads_base:
        obstacles.append("init_lora_weights")
    if not obstacles:
        return True
    cause = f"PEFT has no adapters for routed experts with {obstacles[0]}={arguments[obstacles[0]]}"
    if was_asked:
        raise RecipeError(f"{cause}. Drop that or {EXPERT_RANK} from model.lora.")
    warnings.warn(f"{cause}, so they get none. Drop it from model.lora to adapt them too.", stacklevel=2)
    return False


def _set_rank(arguments: dict[str, Any], patterns: list[str], rank: int) -> None:
    """Gives `rank` to what the patterns match, with the alpha that keeps the scale of the other adapters."""
    share = rank / arguments.get("r", PEFT_RANK)
    alpha = arguments.get("lora_alpha", PEFT_ALPHA) * (math.sqrt(share) if arguments.get("use_rslora") else share)
    # PEFT takes the first pattern that matches, and saves them sorted. So they are sorted here too.
    for key, value in {"rank_pattern": rank, "alpha_pattern": alpha}.items():
        merged = dict.fromkeys(patterns, value) | (arguments.get(key) or {})
        arguments[key] = dict(sorted(merged.items()))
