"""Which module is cut in which way."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from optforge.errors import RecipeError, suggest
from optforge.techniques.experts import is_experts
from optforge.techniques.huggingface import causal_part, pretrained_parts

TensorPlan = Mapping[str, Any]  # from module patterns to styles

STYLES = (
    *("colwise", "packed_colwise", "qkv_colwise", "colwise_gather_output"),
    *("rowwise", "rowwise_split_input", "experts", "replicate"),
)
_OTHER_NAMES = {  # those of transformers' versions
    "colwise_rep": "colwise_gather_output",
    "rowwise_rep": "rowwise_split_input",
    "embedding_rowwise": "rowwise",
}
_OF_EXPERT_MODELS = {  # whose own plans are for sharing out whole experts
    **dict.fromkeys(("self_attn.[qkv]_proj", "gate_proj", "up_proj"), "colwise"),
    **dict.fromkeys(("self_attn.o_proj", "down_proj"), "rowwise"),
}


def styles_by_name(model: nn.Module, plan: TensorPlan | None) -> dict[str, str]:
    """A later pattern overrules an earlier one."""
    plan = plan if plan is not None else _own_plan(model)
    if plan is not None and not isinstance(plan, Mapping):
        raise RecipeError('tensor_plan maps module patterns to styles, as in {"blocks.*.mlp.up": "colwise"}.')
    modules = dict(model.named_modules())
    found = {} if plan is not None else _of_transformers(model, modules)
    for pattern, style in (plan or {}).items():
        names = _matches(pattern, modules)
        if not names:
            raise RecipeError(f"tensor_plan: no module is named like '{pattern}'. {suggest(pattern, modules)}")
        found |= dict.fromkeys(names, _style_name(pattern, style))
    found = {name: style for name, style in found.items() if style != "replicate"}
    if not found:
        raise RecipeError(
            f"tensor_parallel needs a plan, and {type(model).__name__} has none that cuts a layer. Pass one to "
            'apply_recipe, or give the model the attribute: tensor_plan={"blocks.*.mlp.up": "colwise", '
            '"blocks.*.mlp.down": "rowwise"}.'
        )
    return found


def _own_plan(model: nn.Module) -> Any:
    """A wrapper, such as PEFT's, may stand around the model that has it."""
    return next((module.tensor_plan for module in model.modules() if hasattr(module, "tensor_plan")), None)


def _matches(pattern: str, modules: Mapping[str, nn.Module]) -> list[str]:
    """The last parts of a name, one by one."""
    wanted = str(pattern).split(".")
    parts = {name: name.split(".")[-len(wanted) :] for name in modules if name}
    return [name for name, own in parts.items() if len(own) == len(wanted) and all(map(fnmatchcase, own, wanted))]


def _style_name(pattern: str, style: Any) -> str:
    kind = type(style).__name__
    if kind == "ColwiseParallel":
        return "colwise_gather_output" if style.output_layouts[0].is_replicate() else "colwise"
    if kind == "RowwiseParallel":
        return "rowwise_split_input" if style.input_layouts[0].is_replicate() else "rowwise"
    if kind == "SequenceParallel":  # which every norm is anyway
        return "replicate"
    if (name := _OTHER_NAMES.get(str(style), str(style))) not in STYLES:
        shown = style if isinstance(style, str) else kind
        raise RecipeError(f"tensor_plan: '{pattern}' has the unknown style {shown}. {suggest(shown, STYLES)}")
    return name


def _of_transformers(model: nn.Module, modules: dict[str, nn.Module]) -> dict[str, str]:
    """The config's plan, with the experts and the vocabulary. What has a style of another kind stays whole."""
    parts, names = pretrained_parts(model), {module: name for name, module in modules.items()}
    experts = {name: "experts" for name, module in modules.items() if is_experts(module)}
    found: dict[str, str] = {}
    for part in parts:
        inside = {name: module for name, module in modules.items() if f".{name}".startswith(f".{names[part]}")}
        plan = (_OF_EXPERT_MODELS if experts else {}) | (getattr(part.config, "base_model_tp_plan", None) or {})
        for pattern, style in plan.items():
            if (style := _OTHER_NAMES.get(style, style)) in STYLES:
                found |= dict.fromkeys(_matches(pattern, inside), style)
    if found and (causal := causal_part(model)):
        found[names[causal.get_input_embeddings()]] = "rowwise"
        found[names[causal.get_output_embeddings()]] = "colwise_gather_output"
    return found | experts
