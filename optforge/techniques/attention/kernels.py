"""Chooses the attention kernel.

`attention=flash`, `cudnn`, `efficient` and `math` restrict torch's `scaled_dot_product_attention` to that one kernel
while the model runs, and switch a transformers model to that function. `attention.kernel` has transformers load a
kernel from the hub instead. `attention=auto` leaves the choice to the model and to torch.
"""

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
from optforge.techniques.huggingface import attention_implementation, pretrained_parts
from optforge.techniques.patches import Patches
from optforge.techniques.technique import Technique, Transformed
from optforge.tracing.as_cuda import with_repeated_heads

_KERNELS = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "math": SDPBackend.MATH,
}
_WHAT_IT_TAKES = {
    "flash": "no dropout on a CPU, and on a GPU no mask (so no padding), half precision and heads of up to 256",
    "cudnn": "half precision, and heads of up to 128 that divide by 8",
    "efficient": "four-dimensional inputs, and heads that divide by 8 (by 4 in fp32)",
    "math": "no nested tensors",
}
_NO_KERNEL_MESSAGES = ("No available kernel", "No viable backend")
_TORCH_ATTENTION = F.scaled_dot_product_attention


def _apply(target: Transformed) -> None:
    settings = target.recipe.attention
    if settings.kernel:
        _use_hub_kernel(target, settings.kernel)
    elif settings.is_forced:
        _use_torch_kernel(target, settings)
    if target.optimizer is not None:
        avoid_mask_reads(target.model, settings.takes_no_mask, target.patches)


ATTENTION = Technique("attention", _apply)


def _use_hub_kernel(target: Transformed, kernel: str) -> None:
    parts = pretrained_parts(target.model)
    if not parts:
        raise RecipeError(
            f"attention.kernel works through transformers, and {type(target.model).__name__} is not a transformers "
            "model. Use attention=flash, cudnn, efficient or math."
        )
    import_extra("kernels", "kernels", "attention.kernel")
    _set_implementation(parts[0], kernel, f"attention.kernel={kernel}", target.patches)


def _use_torch_kernel(target: Transformed, settings: Attention) -> None:
    parts = pretrained_parts(target.model)
    if parts:
        outermost = parts[0]
        # transformers' eager attention is as unfused as torch's math kernel, and some models have no other.
        is_served_by_eager = settings.is_unfused and attention_implementation(outermost) == "eager"
        if not is_served_by_eager:
            _set_implementation(outermost, "sdpa", f"attention={settings.name}", target.patches)
    # torch's switches hold for the whole process, so an estimate's trace chooses its kernel without them.
    if not tracing_alone.get():
        target.patches.scopes.append(lambda: _only_kernel(settings))


def _set_implementation(model: Any, wanted: str, override: str, patches: Patches) -> None:
    """Switches a transformers model's attention. If that fails, it refuses the `override` that asked for it."""
    before = attention_implementation(model)
    if before == wanted:
        return
    cause = "transformers cannot change the attention of this model"
    try:
        model.set_attn_implementation(wanted)
    except Exception as error:  # The hub, the loader and the kernel each raise errors of their own.
        cause = first_line(error)

    # transformers may also fall back to another attention without raising.
    after = attention_implementation(model)
    if after != before:
        patches.callback(model.set_attn_implementation, before)
    if after != wanted:
        raise RecipeError(f"{override} cannot be used with {type(model).__name__}: {cause}\nUse attention=auto alone.")


@contextmanager
def _only_kernel(settings: Attention) -> Iterator[None]:
    """Restricts torch to one kernel, and explains the error that torch raises for inputs that it does not take."""
    name = settings.name
    try:
        with sdpa_kernel(_KERNELS[name]), Patches() as patches:
            if settings.takes_no_groups:
                patches.set_attribute(F, "scaled_dot_product_attention", _ungrouped_attention)
            yield
    except RuntimeError as error:
        if not any(message in str(error) for message in _NO_KERNEL_MESSAGES):
            raise
        raise RecipeError(
            f"attention={name} has no kernel for this model's attention: it takes {_WHAT_IT_TAKES[name]}. "
            "Use attention=auto."
        ) from None


def _ungrouped_attention(
    query: Tensor, key: Tensor, value: Tensor, *args: Any, enable_gqa: bool = False, **kwargs: Any
) -> Tensor:
    """Runs grouped-query attention on a kernel that lacks it, by giving each query head its own keys and values."""
    if enable_gqa:
        key, value = with_repeated_heads(query, key, value)
    return _TORCH_ATTENTION(query, key, value, *args, **kwargs)
