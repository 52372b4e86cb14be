"""Resolves a tensor plan into one style for each module that is sharded. styles.py says what each style does.

A plan maps patterns to styles. A pattern matches the last parts of a module's dotted name, with wildcards in each:

    "layers.*.mlp.up"    matches model.layers.0.mlp.up and model.layers.1.mlp.up
    "[qkv]_proj"         matches every q_proj, k_proj and v_proj

The plan is the first of these that exists: the one passed to `apply_recipe`, the model's `tensor_plan` attribute, and
the `base_model_tp_plan` in a transformers config.
"""

from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from optforge.errors import RecipeError, suggest
from optforge.parallel.tensor.direct_reads import reads_embedding_directly
from optforge.techniques.experts.stacks import holds_experts
from optforge.techniques.huggingface import causal_part, pretrained_parts, towers

TensorPlan = Mapping[str, Any]  # Each value is one of STYLES, or one of torch's ParallelStyle objects.

STYLES = (
    "colwise",
    "packed_colwise",
    "qkv_colwise",
    "colwise_gather_output",
    "rowwise",
    "rowwise_split_input",
    "experts",
    "replicate",
)
# Some versions of transformers use these names in their plans.
_STYLE_ALIASES = {
    "colwise_rep": "colwise_gather_output",
    "rowwise_rep": "rowwise_split_input",
    "embedding_rowwise": "rowwise",
}
# The config of a mixture of experts may plan only for expert parallelism. This covers its dense layers.
_DENSE_LAYERS_OF_A_MIXTURE = {
    "self_attn.[qkv]_proj": "colwise",
    "gate_proj": "colwise",
    "up_proj": "colwise",
    "self_attn.o_proj": "rowwise",
    "down_proj": "rowwise",
}


def styles_by_name(model: nn.Module, plan: TensorPlan | None) -> dict[str, str]:
    """Returns the style of each module that is sharded, by the module's full name.

    Args:
        model: The model, before anything has changed it.
        plan: The user's plan, or None for the model's own. A later pattern overrules an earlier one.

    Raises:
        RecipeError: If the plan is malformed, a pattern matches no module, or no module would be sharded.
    """
    if plan is None:
        plan = _plan_attribute(model)
    styles = _styles_from_config(model) if plan is None else _styles_from_plan(model, plan)

    sharded = {name: style for name, style in styles.items() if style != "replicate"}
    if not sharded:
        raise RecipeError(
            f"tensor_parallel needs a plan, and {type(model).__name__} has none that cuts a layer. Pass one to "
            'apply_recipe, or give the model the attribute: tensor_plan={"blocks.*.mlp.up": "colwise", '
            '"blocks.*.mlp.down": "rowwise"}.'
        )
    return sharded


def _plan_attribute(model: nn.Module) -> Any:
    """Returns the outermost `tensor_plan` attribute. The model that has it may be inside a wrapper, such as PEFT's."""
    for module in model.modules():
        if hasattr(module, "tensor_plan"):
            return module.tensor_plan
    return None


def _styles_from_plan(model: nn.Module, plan: TensorPlan) -> dict[str, str]:
    if not isinstance(plan, Mapping):
        raise RecipeError('tensor_plan maps module patterns to styles, as in {"blocks.*.mlp.up": "colwise"}.')
    module_names = [name for name, _ in model.named_modules()]
    styles: dict[str, str] = {}
    for pattern, style in plan.items():
        matches = _matching_names(pattern, module_names)
        if not matches:
            raise RecipeError(f"tensor_plan: no module is named like '{pattern}'. {suggest(pattern, module_names)}")
        styles |= dict.fromkeys(matches, _style_name(pattern, style))
    return styles


def _styles_from_config(model: nn.Module) -> dict[str, str]:
    """Returns a transformers model's plan, plus its experts and its vocabulary.

    A module whose style in the config is not one of STYLES stays replicated. So does a tower; see parallel/towers.py.
    """
    names = {module: name for name, module in model.named_modules()}
    experts = {_name_with_adapters(name): "experts" for module, name in names.items() if holds_experts(module)}

    styles: dict[str, str] = {}
    for part in pretrained_parts(model):
        plan = getattr(part.config, "base_model_tp_plan", None) or {}
        if experts:
            plan = _DENSE_LAYERS_OF_A_MIXTURE | plan
        names_in_part = [names[module] for module in part.modules()]
        for pattern, config_style in plan.items():
            style = _STYLE_ALIASES.get(config_style, config_style)
            if style in STYLES:
                styles |= dict.fromkeys(_matching_names(pattern, names_in_part), style)

    language_model = causal_part(model)
    if styles and language_model is not None:
        embedding = language_model.get_input_embeddings()
        head = language_model.get_output_embeddings()
        if not reads_embedding_directly(model):
            styles[names[embedding]] = "rowwise"
            styles[names[head]] = "colwise_gather_output"
        elif set(head.parameters()).isdisjoint(embedding.parameters()):
            styles[names[head]] = "colwise_gather_output"

    in_towers = {names[module] for tower in towers(model).values() for module in tower.modules()}
    return {name: style for name, style in (styles | experts).items() if name not in in_towers}


def _name_with_adapters(name: str) -> str:
    """Returns the name of the outermost of PEFT's wrappers around the module `name`, or `name` if it has none."""
    while name.endswith(".base_layer"):
        name = name.removesuffix(".base_layer")
    return name


def _matching_names(pattern: str, names: Iterable[str]) -> list[str]:
    """Returns the names whose last parts match those of `pattern`. A wildcard never reaches across a dot."""
    pattern_parts = str(pattern).split(".")
    matches = []
    for name in names:
        last_parts = name.split(".")[-len(pattern_parts) :]
        if name and len(last_parts) == len(pattern_parts) and all(map(fnmatchcase, last_parts, pattern_parts)):
            matches.append(name)
    return matches


def _style_name(pattern: str, style: Any) -> str:
    """Returns the entry of STYLES for a style in a user's plan, which is a name or one of torch's style objects."""
    class_name = type(style).__name__
    if class_name == "ColwiseParallel":
        return "colwise_gather_output" if style.output_layouts[0].is_replicate() else "colwise"
    if class_name == "RowwiseParallel":
        return "rowwise_split_input" if style.input_layouts[0].is_replicate() else "rowwise"
    if class_name == "SequenceParallel":
        return "replicate"  # Norms run on a shard of the sequence without being asked to.

    name = _STYLE_ALIASES.get(str(style), str(style))
    if name not in STYLES:
        shown = style if isinstance(style, str) else class_name
        raise RecipeError(f"tensor_plan: '{pattern}' has the unknown style {shown}. {suggest(shown, STYLES)}")
    return name
