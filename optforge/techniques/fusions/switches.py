"""Applies the switches of the fusion group that come after the precision, which they have to know.

The other switches have a place of their own in order.py: `fusion.unpad`, `fusion.experts`, and the four fusions in
layers/. The run applies `fusion.optimizer` itself, once the weights are placed.
"""

from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from optforge.recipe.options.fusion import Fusion
from optforge.runtime import private
from optforge.techniques.cpu import onednn
from optforge.techniques.cpu.heap import keep_freed_memory
from optforge.techniques.cpu.matmul import speed_up_cpu_matmuls, use_training_kernels
from optforge.techniques.cpu.prepacked import prepack_weights
from optforge.techniques.cpu.streamed_linear import stream_weights
from optforge.techniques.fusions.own_heads import OwnHeadLoss, find_own_head
from optforge.techniques.fusions.vocab_loss import VocabularyLoss, find_vocabulary_head
from optforge.techniques.huggingface import causal_part, is_spelled_out_gelu, output_head
from optforge.techniques.technique import Technique, Transformed
from optforge.tracing.operator_costs import scratch_when_widened
from optforge.tracing.operators import Op
from optforge.tracing.traced_step import TracedStep

_LARGE_TABLE = 2**20  # In elements.
_LARGE_MODEL = 2**24  # In parameters. A smaller model may never earn back the two seconds of building the kernels.


def _apply(target: Transformed) -> None:
    switches = target.recipe.fusion
    on_cpu = target.device.type == "cpu"
    if switches.cpu_matmul and on_cpu:
        _use_fast_cpu_kernels(target)
    if switches.cpu_heap and on_cpu and keep_freed_memory(target.patches):
        target.note_fusion("cpu_heap")
    if switches.cpu_embedding and on_cpu:
        _add_embedding_gradients_by_row(target)
    if switches.activations:
        _fuse_activations(target)
    if switches.chunks_loss(target.recipe) and target.optimizer is not None:
        _chunk_vocabulary_loss(target)
    if switches.cpu_matmul and on_cpu and target.decoding_rows and not target.quantized:
        _lay_out_weights_for_decoding(target, target.decoding_rows)


def _cost(traced: TracedStep, _: Fusion, on_gpu: bool) -> TracedStep:
    """Adds the copies that the CPU's matmuls make of their operands."""
    if on_gpu:
        return traced
    widens = "widened_matmul" in traced.fusions
    uses_onednn = "onednn_matmul" in traced.fusions

    def scratch(op: Op) -> int:
        total = 0
        if widens:
            total += scratch_when_widened(op)
        if uses_onednn:
            total += onednn.scratch_bytes(op)
        return total

    return replace(traced, scratch=scratch)


FUSION = Technique("fusion", _apply, _cost)


def _use_fast_cpu_kernels(target: Transformed) -> None:
    target.fusions += speed_up_cpu_matmuls(target.dtypes.compute, target.patches)
    weights = list(target.model.parameters())
    is_large = sum(weight.numel() for weight in weights) >= _LARGE_MODEL
    if is_large and any(weight.requires_grad for weight in weights):
        use_training_kernels(target.patches, on_use=lambda: target.note_fusion("cpu_kernels"))


def _add_embedding_gradients_by_row(target: Transformed) -> None:
    for module in target.model.modules():
        if type(module) is not nn.Embedding or "forward" in vars(module):
            continue
        has_special_options = module.sparse or module.max_norm or module.scale_grad_by_freq
        if module.weight.numel() >= _LARGE_TABLE and not has_special_options:
            target.patches.set_forward(module, _embedding_adding_rows)
            target.note_fusion("cpu_embedding")


def _embedding_adding_rows(module: nn.Embedding, input: Tensor) -> Tensor:
    """Looks rows up so that a further micro-batch makes no second gradient of the table's size.

    Once the table has a dense gradient, autograd adds a sparse one into it, which touches only the rows that were used.
    """
    weight = module.weight
    has_dense_gradient = not torch.compiler.is_compiling() and weight.is_leaf and type(weight.grad) is Tensor
    is_sparse = has_dense_gradient and not private.gradient_hooks(weight)  # A hook would see the sparse gradient.
    return F.embedding(input, weight, module.padding_idx, sparse=is_sparse)


def _fuse_activations(target: Transformed) -> None:
    """Replaces GPT-2's GELU, each of whose eight operators keeps an activation, by torch's one."""
    for module in target.model.modules():
        if is_spelled_out_gelu(module):
            target.patches.set_forward(module, lambda _, input: F.gelu(input, approximate="tanh"))
            target.note_fusion("activations")


def _chunk_vocabulary_loss(target: Transformed) -> None:
    if target.vocab_parallel_head is not None:
        parallel_head, shards = target.vocab_parallel_head
        target.vocabulary_loss = VocabularyLoss(parallel_head, target, shards)
    elif not target.recipe.is_model_parallel:
        head = find_vocabulary_head(target.model)
        if head is not None:
            target.vocabulary_loss = VocabularyLoss(head, target)
        elif own_head := find_own_head(target.model):
            target.vocabulary_loss = OwnHeadLoss(own_head, target)
    if target.vocabulary_loss is None and causal_part(target.model) is not None:
        head_class = type(output_head(causal_part(target.model))).__name__
        reason = f"the vocabulary head, a {head_class}, is adapted, patched or sharded otherwise than by its words"
        target.note_not_fused("vocab_loss", reason)


def _lay_out_weights_for_decoding(target: Transformed, rows: int) -> None:
    can_stream = rows == 1 and not target.recipe.compile_mode.is_on
    if can_stream and stream_weights(target.model, target.patches):
        target.note_fusion("streamed_weights")
    elif prepack_weights(target.model, rows, target.patches):
        target.note_fusion("packed_weights")
