"""Partial fine-tuning: frozen parameters and LoRA."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from optforge.errors import RecipeError, first_line, suggest
from optforge.runtime.quiet import no_logging
from optforge.techniques.blocks import names_part
from optforge.techniques.huggingface import PEFT_PREFIX, without_peft_wrappers


def freeze(model: nn.Module, patterns: tuple[str, ...]) -> None:
    """A pattern names a parameter or a module, whole parts of the name at a time, and may have wildcards."""
    named = list(model.named_parameters(remove_duplicate=False))
    for pattern in patterns:
        matched = [weight for name, weight in named if names_part(pattern, name)]
        if not matched:
            modules = [name for name, _ in model.named_modules() if name and name.count(".") < 3]
            raise RecipeError(f"model.freeze: '{pattern}' matches no parameter. {suggest(pattern, modules)}")
        for weight in matched:
            weight.requires_grad_(False)
    if not any(weight.requires_grad for weight in model.parameters()):
        raise RecipeError("model.freeze leaves nothing to train. Freeze less.")


def plain_name(name: str) -> str:
    """A weight's name without PEFT's wrappers."""
    return ".".join(part for part in name.removeprefix(PEFT_PREFIX).split(".") if part != "base_layer")


def add_lora(model: nn.Module, settings: int | dict[str, Any], objective: str) -> nn.Module:
    import peft  # here, because the import takes seconds

    arguments: dict[str, Any] = {"r": settings} if isinstance(settings, int) else dict(settings)
    needs_values = reads_base(settings) or arguments.get("use_dora") or arguments.get("trainable_token_indices")
    if needs_values and any(weight.is_meta for weight in model.parameters()):
        raise RecipeError("These model.lora settings start the adapters from the base's values. Use model.meta=false.")
    if not hasattr(model, "base_model_prefix"):  # PEFT knows which layers to adapt only in transformers models
        head = getattr(model, "get_output_embeddings", lambda: None)()
        fused = {m.out_proj for m in model.modules() if isinstance(m, nn.MultiheadAttention)}
        linears = [name for name, m in model.named_modules() if isinstance(m, nn.Linear) and m not in (head, *fused)]
        arguments.setdefault("target_modules", linears)
    else:
        arguments.setdefault("target_modules", "all-linear")
        if objective == "classification":
            arguments.setdefault("task_type", "SEQ_CLS")  # so that the new head trains too
    try:
        with warnings.catch_warnings(), no_logging():  # PEFT imports torchao, which logs as it loads
            warnings.filterwarnings("ignore", "fan_in_fan_out|Model has `tie_word_embeddings")  # both are handled
            return _off_meta(model, lambda: peft.get_peft_model(model, peft.LoraConfig(**arguments)))
    except (TypeError, ValueError) as error:
        raise RecipeError(
            f"model.lora: {first_line(error)}\nIt takes a rank, or the arguments of peft.LoraConfig."
        ) from None


def reads_base(settings: int | dict[str, Any]) -> bool:
    """Whether the adapters start from the weights, as PiSSA's do."""
    return isinstance(settings, dict) and settings.get("init_lora_weights", True) not in (True, False, "gaussian")


def _off_meta(model: nn.Module, wrap: Callable[[], nn.Module]) -> nn.Module:
    """PEFT puts an adapter where its layer's weight is. So meanwhile the meta weights are one number on the CPU."""

    def swap(within: nn.Module, wanted: Callable[[Tensor], bool], device: str) -> None:
        for weight in filter(wanted, list(within.parameters())):
            values = torch.empty((), dtype=weight.dtype, device=device).expand(weight.shape)
            torch.utils.swap_tensors(weight, nn.Parameter(values, weight.requires_grad))

    if not any(weight.is_meta for weight in model.parameters()):
        return wrap()
    on_meta = {name for name, weight in model.named_parameters(remove_duplicate=False) if weight.is_meta}
    swap(model, lambda weight: weight.is_meta, "cpu")
    wrapped = wrap()
    named = wrapped.named_parameters()
    unread = {id(weight) for name, weight in named if without_peft_wrappers(name) in on_meta}
    swap(wrapped, lambda weight: id(weight) in unread, "meta")
    return wrapped
