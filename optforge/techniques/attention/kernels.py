"""Chooses the attention kernel."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from optforge.errors import RecipeError, first_line, import_extra
from optforge.recipe.options.attention import Attention
from optforge.runtime.world import tracing_alone
from optforge.techniques.attention.masks import avoid_mask_reads
from optforge.techniques.huggingface import pretrained_parts
from optforge.techniques.patches import Patches
from optforge.techniques.technique import Technique, Transformed
from optforge.tracing.as_cuda import with_repeated_heads

_KERNELS = {name: getattr(SDPBackend, f"{name.upper()}_ATTENTION") for name in ("flash", "cudnn", "efficient")}
_KERNELS["math"] = SDPBackend.MATH
_TAKES = {
    "flash": "no dropout on a CPU, and on a GPU no mask (so no padding), half precision and heads of up to 256",
    "cudnn": "half precision, and heads of up to 128 that divide by 8",
    "efficient": "four-dimensional inputs, and heads that divide by 8 (by 4 in fp32)",
    "math": "no nested tensors",
}
_TORCH_ATTENTION = F.scaled_dot_product_attention


def _apply(target: Transformed) -> None:
    model, settings, patches = target.model, target.recipe.attention, target.patches
    parts = pretrained_parts(model)
    if settings.kernel:
        if not parts:
            raise RecipeError(
                f"attention.kernel works through transformers, and {type(model).__name__} is not a transformers "
                "model. Use attention=flash, cudnn, efficient or math."
            )
        import_extra("kernels", "kernels", "attention.kernel")
        _set_implementation(parts[0], settings.kernel, f"attention.kernel={settings.kernel}", patches)
    elif settings.is_forced:
        already_math = settings.is_unfused and parts and parts[0].config._attn_implementation == "eager"
        if parts and not already_math:
            _set_implementation(parts[0], "sdpa", f"attention={settings.name}", patches)
        if not tracing_alone.get():  # torch's switches hold for the whole process, so a trace chooses by itself
            patches.scopes.append(lambda: _only_kernel(settings))
    if target.optimizer:
        avoid_mask_reads(model, settings.takes_no_mask, patches)


ATTENTION = Technique("attention", _apply)


def _set_implementation(model: Any, wanted: str, override: str, patches: Patches) -> None:
    before = model.config._attn_implementation
    if before == wanted:
        return
    cause = "transformers cannot change the attention of this model"
    try:
        model.set_attn_implementation(wanted)
    except Exception as error:  # the hub, the loader and the kernel each raise their own kinds
        cause = first_line(error)
    if model.config._attn_implementation != before:
        patches.callback(model.set_attn_implementation, before)
    if model.config._attn_implementation != wanted:
        raise RecipeError(f"{override} cannot be used with {type(model).__name__}: {cause}\nUse attention=auto alone.")


@contextmanager
def _only_kernel(settings: Attention) -> Iterator[None]:
    name = settings.name
    try:
        with sdpa_kernel(_KERNELS[name]), Patches() as patches:
            if settings.takes_no_groups:
                patches.set_attribute(F, "scaled_dot_product_attention", _ungrouped_attention)
            yield
    except RuntimeError as error:
        if not any(words in str(error) for words in ("No available kernel", "No viable backend")):
            raise
        raise RecipeError(
            f"attention={name} has no kernel for this model's attention: it takes {_TAKES[name]}. Use attention=auto."
        ) from None


def _ungrouped_attention(
    query: Tensor, key: Tensor, value: Tensor, *args: Any, enable_gqa: bool = False, **kwargs: Any
) -> Tensor:
    if enable_gqa:
        key, value = with_repeated_heads(query, key, value)
    return _TORCH_ATTENTION(query, key, value, *args, **kwargs)
