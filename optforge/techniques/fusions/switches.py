"""The speed-ups that keep the maths."""

from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from optforge.recipe.options.fusion import Fusion
from optforge.runtime import private
from optforge.techniques.cpu.heap import keep_freed_memory
from optforge.techniques.cpu.matmul import pack_weights, scratch_of_onednn, speed_up_cpu_matmuls, use_training_kernels
from optforge.techniques.cpu.streamed_linear import stream_weights
from optforge.techniques.fusions.vocab_loss import VocabularyLoss, find_vocabulary_head
from optforge.techniques.technique import Technique, Transformed
from optforge.tracing.operator_costs import scratch_when_widened
from optforge.tracing.operators import Op
from optforge.tracing.traced_step import TracedStep

_LARGE_TABLE = 2**20  # elements
_LARGE_MODEL = 2**24  # parameters; a smaller one may never earn back the two seconds of building kernels


def _apply(target: Transformed) -> None:
    model, recipe, dtypes, patches = target.model, target.recipe, target.dtypes, target.patches
    switches, on_cpu = recipe.fusion, target.device.type == "cpu"
    if switches.cpu_matmul and on_cpu:
        target.fusions += speed_up_cpu_matmuls(dtypes.compute, patches)
        weights = list(model.parameters())
        if sum(map(Tensor.numel, weights)) >= _LARGE_MODEL and any(weight.requires_grad for weight in weights):
            use_training_kernels(patches, lambda: target.note_fusion("cpu_kernels"))
    if switches.cpu_heap and on_cpu and keep_freed_memory(patches):
        target.note_fusion("cpu_heap")
    if switches.cpu_embedding and on_cpu:
        for module in model.modules():
            if _is_large_plain_embedding(module):
                patches.set_forward(module, _embedding_adding_rows)
                target.note_fusion("cpu_embedding")
    if switches.activations:
        for module in model.modules():
            # transformers spells this GELU out in eight operators, each of which keeps an activation.
            if (type(module).__module__, type(module).__name__) == ("transformers.activations", "NewGELUActivation"):
                patches.set_forward(module, lambda _, input: _tanh_gelu(input))
                target.note_fusion("activations")
    head, shards = target.vocab_parallel_head or (
        None if recipe.is_model_parallel else find_vocabulary_head(model),
        None,
    )
    if switches.chunks_loss(recipe) and target.optimizer and head is not None:
        target.vocabulary_loss = VocabularyLoss(head, target, shards)
    if target.decoding_rows and switches.cpu_matmul and on_cpu and not target.quantized:
        if target.decoding_rows == 1 and not recipe.compile_mode.is_on and stream_weights(model, patches):
            target.note_fusion("streamed_weights")
        elif pack_weights(model, target.decoding_rows, patches):
            target.note_fusion("packed_weights")


def _cost(traced: TracedStep, _: Fusion, on_gpu: bool) -> TracedStep:
    """The copies that the CPU's matmuls make of their operands."""
    widens, transposes = "widened_matmul" in traced.fusions, "onednn_matmul" in traced.fusions

    def scratch(op: Op) -> int:
        return (scratch_when_widened(op) if widens else 0) + (scratch_of_onednn(op) if transposes else 0)

    return traced if on_gpu else replace(traced, scratch=scratch)


FUSION = Technique("fusion", _apply, _cost)


def _is_large_plain_embedding(module: nn.Module) -> bool:
    if type(module) is not nn.Embedding or "forward" in vars(module):
        return False
    return module.weight.numel() >= _LARGE_TABLE and not (module.sparse or module.max_norm or module.scale_grad_by_freq)


def _embedding_adding_rows(module: nn.Embedding, input: Tensor) -> Tensor:
    """Once the table has a gradient, a further micro-batch adds its rows to that, and makes no second whole one."""
    weight = module.weight
    adds = not torch.compiler.is_compiling() and weight.is_leaf and type(weight.grad) is Tensor
    return F.embedding(input, weight, module.padding_idx, sparse=adds and not private.gradient_hooks(weight))


def _tanh_gelu(inputs: Tensor) -> Tensor:
    return F.gelu(inputs, approximate="tanh")


def fuse_optimizer(optimizer: torch.optim.Optimizer, model: nn.Module, captured: bool, dtensors: bool) -> bool:
    """Switch torch's Adam, AdamW or SGD to its fused kernel. Returns whether the optimizer is fused."""
    groups = optimizer.param_groups
    kind = type(optimizer)
    # Fused SGD fails if one parameter gets its first gradient after the others have momentum, and on DTensors.
    safe_sgd = kind is torch.optim.SGD and not dtensors and (captured or not any(group["momentum"] for group in groups))
    weights = [weight for group in groups for weight in group["params"] if weight.requires_grad]
    if (
        not (safe_sgd or kind in (torch.optim.Adam, torch.optim.AdamW))
        or any(group.get("differentiable") for group in groups)
        or any(getattr(module, "sparse", False) is True for module in model.modules())
        or not all(weight.is_floating_point() for weight in weights)
        or (safe_sgd and any(weight.is_cpu and weight.dtype.itemsize < 4 for weight in weights))
    ):
        return False
    for settings in (optimizer.defaults, *groups):
        settings.update(fused=True, foreach=None)
    move_step_counts(optimizer)
    return True


def move_step_counts(optimizer: torch.optim.Optimizer) -> None:
    """Fused and capturable optimizers count their steps on the device."""
    for weight, state in optimizer.state.items():
        if isinstance(state.get("step"), Tensor):
            state["step"] = state["step"].to(weight.device, torch.float32)
