"""Chooses the attention kernel."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from optforge.errors import RecipeError, first_line, import_extra
from optforge.recipe.recipe import Attention
from optforge.transforms.huggingface import pretrained_parts
from optforge.transforms.patches import Patches

_KERNELS = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "math": SDPBackend.MATH,
}


def set_attention(model: nn.Module, settings: Attention, patches: Patches) -> None:
    parts = pretrained_parts(model)
    if settings.kernel:
        if not parts:
            raise RecipeError(
                f"attention.kernel works through transformers, and {type(model).__name__} is not a transformers "
                "model. Use attention=flash, cudnn, efficient or math."
            )
        import_extra("kernels", "kernels", "attention.kernel")
        _set_implementation(parts[0], settings.kernel, f"attention.kernel={settings.kernel}", patches)
    elif settings.name != "auto":
        already_math = settings.name == "math" and parts and parts[0].config._attn_implementation == "eager"
        if parts and not already_math:
            _set_implementation(parts[0], "sdpa", f"attention={settings.name}", patches)
        patches.scopes.append(lambda: _only_kernel(settings.name))


def _set_implementation(model: Any, wanted: str, override: str, patches: Patches) -> None:
    before = model.config._attn_implementation
    if before == wanted:
        return
    cause = "this version of transformers cannot change the attention of this model"
    if hasattr(model, "set_attn_implementation"):
        try:
            model.set_attn_implementation(wanted)
        except Exception as error:  # the hub, the loader and the kernel each raise their own kinds
            cause = first_line(error)
        if model.config._attn_implementation != before:
            patches.callback(model.set_attn_implementation, before)
    if model.config._attn_implementation != wanted:
        raise RecipeError(f"{override} cannot be used with {type(model).__name__}: {cause}\nUse attention=auto alone.")


@contextmanager
def _only_kernel(name: str) -> Iterator[None]:
    try:
        with sdpa_kernel(_KERNELS[name]):
            yield
    except RuntimeError as error:
        if not any(words in str(error) for words in ("No available kernel", "No viable backend")):
            raise
        raise RecipeError(
            f"attention={name} has no kernel for this model's attention (its mask, dropout, dtype or head size). "
            "Use attention=auto."
        ) from None
