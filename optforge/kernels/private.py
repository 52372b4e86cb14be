"""The private torch APIs that only the kernels and the layer fusions use. tests/kernels/test_private.py holds each."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module
from torch.utils._python_dispatch import _disable_current_modes

from optforge.runtime import private


@contextmanager
def outside_the_step() -> Iterator[None]:
    """Hides a check on tensors of its own from every mode, autocast and tracer, and keeps the random state."""
    with (
        _disable_current_modes(),
        torch._C.DisableTorchFunction(),
        torch._C._DisableAutocast(),
        private.spare_dispatch_key(False),
        torch.no_grad(),
        torch.random.fork_rng(devices=[]),
    ):
        yield


def in_function_transform() -> bool:
    """Whether torch.func's vmap, grad or jvp is running, which an autograd.Function of ours would break."""
    return torch._C._are_functorch_transforms_active()


def keeps_graph() -> bool:
    """Whether the running backward pass has `retain_graph`, so that the saved tensors may be read again."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def saved_tensor_hooks() -> Any:
    """Returns the innermost pair of saved-tensor hooks. Each checkpointed region has a pair of its own."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


def has_hooks(module: nn.Module) -> bool:
    """Whether calling the module runs anything beside its forward method."""
    own = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    return bool(own or torch_module._has_any_global_hook())


def copy_with(module: nn.Module, parts: dict[str, Any]) -> nn.Module:
    """Returns a shallow copy with no forward hooks, in which `parts` replace the children and weights they name."""
    clone = copy.copy(module)
    clone._forward_hooks = {}
    clone._forward_pre_hooks = {}
    clone._modules = {name: parts.get(name, child) for name, child in module._modules.items()}
    clone._parameters = {name: parts.get(name, weight) for name, weight in module._parameters.items()}
    return clone


def fused_rms_norm(rows: Tensor, weight: Tensor | None, eps: float) -> tuple[Tensor, Tensor]:
    """Runs F.rms_norm's GPU kernel. It also returns each row's inverse root, which the backward pass takes."""
    return torch.ops.aten._fused_rms_norm(rows, rows.shape[-1:], weight, eps)


def fused_rms_norm_backward(
    upstream: Tensor, rows: Tensor, inverse_roots: Tensor, weight: Tensor | None, trains_weight: bool
) -> tuple[Tensor, Tensor | None]:
    """Returns the gradient of the rows, and that of the weight if `trains_weight`."""
    wanted = [True, trains_weight]
    return torch.ops.aten._fused_rms_norm_backward(upstream, rows, rows.shape[-1:], inverse_roots, weight, wanted)


def increment_each_(counters: list[Tensor]) -> None:
    """Adds 1 to each counter, in a few launches however many there are."""
    torch._foreach_add_(counters, 1)
