"""fusion.experts: finds the mixtures of a model, and runs their experts, with any adapters, as grouped matmuls."""

import torch
from torch import nn

from optforge.errors import RecipeError
from optforge.kernels.grouped_matmul import reads_ends_on_device
from optforge.runtime.devices import device_name
from optforge.techniques.experts.activation import fuse_activation
from optforge.techniques.experts.adapters import adapter_wrappers, pass_adapters_down
from optforge.techniques.experts.dense_mixtures import route_sparsely
from optforge.techniques.experts.grouped import group_experts
from optforge.techniques.experts.stacks import holds_experts, is_quantized_elsewhere, stacks_of, takes_rows_by_expert
from optforge.techniques.huggingface import is_experts
from optforge.techniques.patches import Patches
from optforge.techniques.technique import Technique, Transformed


def _apply(target: Transformed) -> None:
    fusion = target.recipe.fusion
    if not fusion.experts:
        return
    for experts in filter(is_experts, target.model.modules()):
        if is_quantized_elsewhere(experts):
            target.note_not_fused("experts", f"{type(experts).__name__} has weights that another library has quantized")
    all_experts = list(filter(holds_experts, target.model.modules()))
    if not all_experts:
        return
    if target.recipe.cuda_graphs.is_on and target.device.type == "cuda":
        _check_capturable(target)
    for experts in all_experts:
        group_experts(experts, target.patches)
    target.note_fusion("experts")

    for mixture in _dense_mixtures(target.model):
        if not route_sparsely(mixture, target.patches):
            reason = f"{type(mixture).__name__} runs every expert on every token, and routes them in an unknown way"
            target.note_not_fused("experts", reason)

    if fusion.gated_mlp and target.optimizer is not None:
        for experts in all_experts:
            _fuse_gate(experts, target)

    if fusion.lora:
        for wrapper in adapter_wrappers(target.model):
            pass_adapters_down(wrapper, target.patches)
            target.note_fusion("lora")


EXPERTS = Technique("fusion", _apply)


def group_all_experts(model: nn.Module, patches: Patches) -> None:
    """Does to a model what the default recipe does to its experts."""
    for experts in filter(holds_experts, model.modules()):
        group_experts(experts, patches)
    for mixture in _dense_mixtures(model):
        route_sparsely(mixture, patches)
    for wrapper in adapter_wrappers(model):
        pass_adapters_down(wrapper, patches)


def _fuse_gate(experts: nn.Module, target: Transformed) -> None:
    up, _ = stacks_of(experts)
    if up.name != "gate_up_proj":  # These experts have no gate.
        return
    if fuse_activation(experts, target.patches):
        target.note_fusion("gated_mlp")
    else:
        reason = f"{type(experts).__name__} computes something other than SwiGLU or GeGLU with tanh"
        target.note_not_fused("gated_mlp", reason)


def _dense_mixtures(model: nn.Module) -> list[nn.Module]:
    """Returns the modules whose experts take one batch of rows each."""
    names = [name for name, module in model.named_modules() if takes_rows_by_expert(module)]
    # PEFT's wrappers lie between a mixture and its experts.
    return [model.get_submodule(name.replace(".base_layer", "").rpartition(".")[0]) for name in names]


def _check_capturable(target: Transformed) -> None:
    """Refuses a GPU that has no grouped matmul, since any other way waits for the GPU."""
    if reads_ends_on_device(target.device, getattr(torch, target.recipe.precision.compute_dtype)):
        return
    raise RecipeError(
        "cuda_graphs=step cannot capture the experts: their grouped matmul needs Triton and an A100 or a newer GPU, "
        f"and this is a {device_name(target.device)}. Without it, each layer waits for the GPU to read how many tokens "
        "each expert has. Use cuda_graphs=none."
    )
