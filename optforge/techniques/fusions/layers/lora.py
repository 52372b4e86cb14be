"""fusion.lora: PEFT's LoRA layers run as kernels/lora.py.

Nothing tells us beforehand which layers will get the same input. So while a module runs, the first of its LoRA layers
to be called prepares a group for itself and for each sibling that could take the same input. A sibling that then gets
that very tensor takes what was prepared. One that gets another tensor starts a group of its own.

In Llama's attention, `q_proj` prepares for `k_proj`, `v_proj` and `o_proj`. The first two use it. The guess about
`o_proj` costs a few more columns in one thin matmul. A step never depends on an earlier one, so a recomputed block and
a resumed run do exactly the same.
"""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from optforge.kernels import lora, private
from optforge.kernels.lora import BaseFormat, LoraLayer, Prepared
from optforge.kernels.lora_compiled import compiled_lora
from optforge.runtime.private import version
from optforge.techniques.autocast import matmul_dtype
from optforge.techniques.blocks import CONTAINERS
from optforge.techniques.checkpointing.kept_results import as_one_result
from optforge.techniques.fusions.layers import replaceable
from optforge.techniques.fusions.layers.peft_layers import (
    Adapter,
    active_names,
    base_layer_of,
    is_lora_linear,
    plain_adapter,
)
from optforge.techniques.huggingface import base_weight_name, is_transposed_linear
from optforge.techniques.patches import Forward, forward_of
from optforge.techniques.technique import Transformed

_NOT_PLAIN = "an adapter is a variant such as DoRA, or several are active at once"


class _Offer(NamedTuple):
    """What a group holds ready for a sibling, should it get the same input."""

    inputs: Tensor
    version: int  # The offer holds only until `inputs` is changed in place.
    rows: Tensor
    prepared: Prepared


@dataclass
class _ParentCall:
    """One call of a module that has several LoRA layers."""

    waiting: list[nn.Module]  # These are the LoRA layers that have not been called yet.
    saved_tensor_hooks: Any  # They differ inside a checkpoint that begins after the parent's call.
    offers: dict[nn.Module, _Offer] = field(default_factory=dict)


_parent_call: ContextVar[_ParentCall | None] = ContextVar("parent_call", default=None)


def fuse_lora(target: Transformed) -> None:
    """Patches each LoRA layer that can be fused, and notes why the others cannot."""
    layers = {name: module for name, module in target.model.named_modules() if is_lora_linear(module)}
    if not layers:
        return
    dtype = getattr(torch, target.recipe.precision.compute_dtype)
    if target.device.type == "cuda" and not lora.CHECK.passes(target.device, (dtype,)):
        return
    fused = set()
    forwards: dict[BaseFormat, Forward] = {}
    for name, layer in layers.items():
        layout = target.quantized.get(base_weight_name(name))
        if reason := _cannot_be_fused(layer, layout is not None, target):
            target.note_not_fused("lora", reason)
            continue
        stored = BaseFormat(is_transposed_linear(base_layer_of(layer)))
        if layout is not None:
            stored = stored._replace(bits=layout.bits, columns=layout.columns)
        if stored not in forwards:
            forwards[stored] = _fused_forward(type(layer).forward, stored, target.note_not_fused)
        target.patches.set_forward(layer, forwards[stored])
        target.note_fusion("lora")
        fused.add(layer)
    _watch_parents(fused, target)


def _cannot_be_fused(layer: nn.Module, is_quantized: bool, target: Transformed) -> str | None:
    """Returns why this layer has to run PEFT's code for the whole run, if it has to."""
    base = base_layer_of(layer)
    precision = target.recipe.precision
    if target.recipe.pipeline.splits_backward:
        return "this pipeline schedule takes the gradients of the inputs and of the weights apart"
    if type(base) is not nn.Linear and not is_transposed_linear(base):
        return f"the base layer is a {type(base).__name__}, and not a plain linear layer"
    if "forward" in vars(layer) or ("forward" in vars(base) and not is_quantized):
        return "a layer's forward method has been replaced, as by fp8 or tensor_parallel"
    if base.weight.requires_grad:
        return "the base layer's weight is trained too"
    if not precision.in_half and base.weight.dtype != torch.float32:
        return f"under precision={precision.name} the adapters compute in another dtype than their base"
    if active_names(layer) and plain_adapter(layer) is None:
        return _NOT_PLAIN
    return None


def _watch_parents(fused: set[nn.Module], target: Transformed) -> None:
    """Patches each module that has several fused layers, so that they can form groups during its calls.

    A group reads its layers' weights before they are called. So it never spans blocks or pipeline stages, whose weights
    may not be on this rank yet.
    """
    in_blocks = {module for block in target.blocks for module in block.modules()}
    # Compiled blocks share their code only if they share a function.
    forwards: dict[tuple[Forward, tuple[str, ...]], Forward] = {}
    for parent in target.model.modules():
        if isinstance(parent, CONTAINERS):
            continue
        if target.recipe.pipeline.is_on and parent not in in_blocks:
            continue
        names = tuple(name for name, child in parent.named_children() if child in fused and child not in target.blocks)
        if len(names) < 2:
            continue
        plain = forward_of(parent)
        if (plain, names) not in forwards:
            forwards[plain, names] = _as_parent(plain, names)
        target.patches.set_forward(parent, forwards[plain, names])


def _as_parent(plain: Forward, names: tuple[str, ...]) -> Forward:
    def forward(parent: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return plain(parent, *args, **kwargs)
        layers = [getattr(parent, name) for name in names]
        token = _parent_call.set(_ParentCall(layers, private.saved_tensor_hooks()))
        try:
            return plain(parent, *args, **kwargs)
        finally:
            _parent_call.reset(token)

    return forward


def _fused_forward(plain: Forward, stored: BaseFormat, note_not_fused: Callable[[str, str], None]) -> Forward:
    def forward(layer: nn.Module, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        is_compiling = torch.compiler.is_compiling()
        adapter = plain_adapter(layer)
        if args or kwargs or not active_names(layer) or not (is_compiling or replaceable.takes_kernels(x)):
            return plain(layer, x, *args, **kwargs)
        reason = _NOT_PLAIN if adapter is None else _cannot_run(adapter, x)
        if adapter is None or reason:
            if reason and not is_compiling:
                note_not_fused("lora", reason)
            return plain(layer, x)

        dtype = matmul_dtype(x.device.type, x.dtype)
        weights = _weights_of(adapter, stored)
        bias = _bias_of(adapter, dtype)
        dropped = _as_rows(adapter.dropout(x), dtype) if adapter.drops else None
        if is_compiling:
            output = compiled_lora(_as_rows(x, dtype), dropped, weights, bias, adapter.scale)
        else:
            rows, prepared = _prepare(layer, x, dropped, weights, adapter.scale)
            output = lora.lora_output(rows, weights, bias, prepared, as_one_result)
        return output.view(*x.shape[:-1], output.shape[-1])

    # A later patch would hide this mark. So a sibling that finds it knows that this very function runs.
    vars(forward)["base_format"] = stored
    return forward


def _cannot_run(adapter: Adapter, x: Tensor) -> str | None:
    """Returns why this one call cannot be fused, if it cannot. All this may change after the recipe is applied."""
    base = adapter.base.weight
    if adapter.has_hooks:
        return "a part of an adapted layer has hooks, so it has to be called"
    if base.requires_grad:
        return "the base layer's weight is trained too"
    if not isinstance(adapter.scale, int | float):
        return "an adapter's scale is a tensor"
    floats: list[Tensor] = [adapter.down.weight, adapter.up.weight]
    if base.is_floating_point():
        floats.append(base)
    if not all(replaceable.is_plain_float(weight) for weight in floats):
        return "a weight is a special kind of tensor"
    if not torch.is_autocast_enabled(x.device.type) and any(weight.dtype != x.dtype for weight in floats):
        return "outside autocast, the adapters compute in another dtype than their base"
    return None


def _as_rows(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype).reshape(-1, x.shape[-1])


def _weights_of(adapter: Adapter, stored: BaseFormat) -> LoraLayer:
    base = adapter.base.weight
    if base.is_floating_point():  # A weight is quantized only as it is placed.
        stored = BaseFormat(stored.is_transposed)
    return LoraLayer(base, adapter.down.weight, adapter.up.weight, stored)


def _bias_of(adapter: Adapter, dtype: torch.dtype) -> Tensor | None:
    bias = adapter.base.bias
    if adapter.up.bias is not None:
        scaled = adapter.up.bias * adapter.scale
        bias = scaled if bias is None else bias + scaled
    return None if bias is None else bias.to(dtype)


def _prepare(
    layer: nn.Module, x: Tensor, dropped: Tensor | None, weights: LoraLayer, scale: float
) -> tuple[Tensor, Prepared]:
    """Returns `x` as rows, and this layer's part of a group: one that a sibling has prepared, or else a new one."""
    dtype = matmul_dtype(x.device.type, x.dtype)
    call = _parent_call.get()
    siblings = {}
    if call is not None and layer in call.waiting:
        call.waiting.remove(layer)
        offer = call.offers.pop(layer, None)
        if dropped is None and _may_share(call, x):
            if offer and offer.inputs is x and offer.version == version(x) and offer.rows.dtype == dtype:
                return offer.rows, offer.prepared
            siblings = _siblings_for(x, scale, call)

    rows = _as_rows(x, dtype)
    own, *others = lora.prepare_group(rows, dropped, [weights, *siblings.values()], scale)
    for sibling, prepared in zip(siblings, others, strict=True):
        assert call is not None
        call.offers[sibling] = _Offer(x, version(x), rows, prepared)
    return rows, own


def _may_share(call: _ParentCall, x: Tensor) -> bool:
    """Whether this call may be part of a group.

    A layer that is checkpointed by itself is recomputed without its parent, so it has to stand alone both times.
    """
    return torch.is_grad_enabled() and not x.is_inference() and private.saved_tensor_hooks() == call.saved_tensor_hooks


def _siblings_for(x: Tensor, scale: float, call: _ParentCall) -> dict[nn.Module, LoraLayer]:
    """Returns the weights of the layers that are still to be called, and that could take `x` as their input."""
    found = {}
    for sibling in call.waiting:
        stored = getattr(forward_of(sibling), "base_format", None)
        if stored is None or private.has_hooks(sibling):
            continue
        adapter = plain_adapter(sibling)
        if adapter is None or adapter.drops or _cannot_run(adapter, x):
            continue
        if adapter.scale == scale and adapter.down.weight.shape[1] == x.shape[-1]:
            found[sibling] = _weights_of(adapter, stored)
    return found
