"""What an operator asks of a device: arithmetic, memory traffic, and memory that it takes only while it runs."""

import functools
import math
import re
from typing import NamedTuple

import torch

from optforge.kernels.checked import NAMESPACE
from optforge.runtime import private
from optforge.tracing.operators import Op, Spec, specs_in

ARITHMETIC = ("matmul", "attention", "convolution", "recurrent")
_NO_KERNEL = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_local_scalar_dense")
_SHAPE_ONLY = ("zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full", "fill_", "zero_")
_GATHERS = ("embedding", "index", "index_select", "gather", "nll_loss_forward", "nll_loss2d_forward")
_MATMULS = ("mm", "addmm", "addmm_", "bmm", "baddbmm", "mv", "addmv")
_GROUPED = ("_grouped_mm", "grouped_product", "grouped_outer_product")
_OWN_REDUCTIONS = ("rms_norm", "rms_norm_backward", "cross_entropy")  # the other kernels of ours are pointwise
_OWN_IN_EVERY_MODE = ("dequantize", "cross_entropy", "adamw_8bit", "adamw_stochastic")  # also under torch.compile
_NOT_FUSED = ("foreach", "depthwise", "collective")
_EXTREMES = ("amax", "amin", "max", "min", "argmax")
_REDUCTIONS = ("sum", "mean", "var", "var_mean", "linalg_vector_norm", "any", "all", *_EXTREMES)
# Other operators that do little arithmetic for each byte, by a word in their names. Pointwise ones have a tag.
_MEMORY_BOUND = re.compile(
    r"softmax|norm|dropout|loss|pool|upsample|pad|embedding|index|gather|scatter|masked|fill|copy|clone|view|lift|glu|elu"
    r"|(^|_)(cat|stack|split|slice|select|diagonal|unfold|roll|flip|repeat|tri[lu]|cum\w+|sort|topk|arg\w+|histc|bincount"
    r"|where|equal|isin|nonzero|std|prod|dot|logsumexp|searchsorted|bucketize|im2col|col2im|polar|complex|floor_divide"
    r"|sigmoid|hard\w+|mish|softplus|shuffle|unshuffle|zeros|ones|full|eye|arange|linspace|scalar|rand\w*|bernoulli|uniform)(_|$)"
)
COLLECTIVE = "optforge.collective.default"
_TENSORS_A_LAUNCH = 48  # of a foreach operator, roughly
_BLOCKS_AT_ONCE = 132 * 16  # of a reduction, on the largest GPUs


class Work(NamedTuple):
    kind: str  # operators of one kind share a fitted curve
    unit: str  # the ceiling of its arithmetic: fp32, tf32, half or fp8
    flops: float
    nbytes: float
    depth: float = math.inf  # the length of its sums; short ones run slower
    breadth: float = math.inf  # its independent results; few leave the GPU partly idle
    launches: int = 1
    cast_bytes: float = 0  # that other kernels move to prepare its operands

    @property
    def is_arithmetic(self) -> bool:
        return self.kind.startswith(ARITHMETIC)


class Float8Casts(NamedTuple):
    """Marks a product as one in float8. The bytes are those moved to cast one element of each operand."""

    by_row: bool
    # In eager mode: abs, max, widening, scaling, clamp and narrowing, and for every other operand a transposed copy.
    left_bytes: float = 34
    right_bytes: float = 34
    launches: int = 24

    def compiled(self, earlier_uses: list[int]) -> "Float8Casts":
        """A tensor's first cast reads it twice. The other layout needs one more write, or by row new scales."""
        each = (5, 5 if self.by_row else 1, 0)
        return Float8Casts(self.by_row, each[min(2, earlier_uses[0])], each[min(2, earlier_uses[1])], 2)


@functools.cache
def work_of(op: Op, tf32: bool = False) -> Work:
    base, inputs, outputs = op.base, op.inputs, op.outputs
    if base in _NO_KERNEL or not outputs:
        return Work("none", "fp32", 0, 0, launches=0)
    if op.name == COLLECTIVE:  # its time hangs on the layout
        return Work("collective", "fp32", 0, 0, launches=3)
    written = sum(spec.nbytes for spec in outputs)
    moved = written + sum(spec.nbytes for spec in (inputs[1:] if base == "copy_" else inputs))
    if _is_own_kernel(op):
        return Work("reduction" if base in _OWN_REDUCTIONS else "pointwise", "fp32", 0, moved)
    is_half = (_factors(op) if base in _MATMULS else inputs or outputs)[0].dtype.itemsize < 4
    unit = "half" if is_half else "tf32" if tf32 else "fp32"
    if base in _MATMULS:
        return _matmul(op, unit, moved)
    if base in _GROUPED:
        return _grouped_matmul(op, unit, moved)
    if base.startswith("_scaled_dot_product"):
        return _attention(op, "half" if is_half else "fp32", moved)
    if base.startswith("convolution"):
        return _convolution(op, unit, moved)
    if "rnn_layer" in base:
        matrices = inputs[1].numel + inputs[2].numel
        flops = 2 * math.prod(inputs[0].shape[:-1]) * matrices * (2 if base.endswith("backward") else 1)
        return Work("recurrent", unit, flops, moved, launches=2 * inputs[0].shape[0])
    if base.startswith(("_foreach_", "_fused_")):
        return Work("foreach", "fp32", 0, moved, launches=-(-len(op.args[0]) // _TENSORS_A_LAUNCH))
    if base in _SHAPE_ONLY or base == "nll_loss_backward":
        return Work("pointwise", "fp32", 0, written)
    if base in _GATHERS:
        return Work("pointwise", "fp32", 0, 2 * written)
    if base in ("scatter_add_", "index_put_", "index_add_", "index_copy_", "scatter_"):
        return Work("strided", "fp32", 0, 3 * inputs[-1].nbytes)
    return Work(_memory_kind(op), "fp32", max(spec.numel for spec in (*inputs, *outputs)), moved)


@functools.cache
def has_known_cost(op: Op) -> bool:
    """If not, `work_of` has counted its memory traffic and none of its arithmetic."""
    if _is_own_kernel(op):
        return True
    work, base = work_of(op), op.base
    if work.is_arithmetic or work.kind in ("none", *_NOT_FUSED) or torch.Tag.pointwise in op.operator.tags:
        return True
    listed = base in (*_SHAPE_ONLY, *_REDUCTIONS) or _MEMORY_BOUND.search(base)
    return op.name.startswith("aten.") and bool(listed)


@functools.cache
def scratch_on_gpu(op: Op) -> int:
    """The workspace of a kernel, or the contiguous copies that it makes of its inputs."""
    base, inputs = op.base, op.inputs
    if base.startswith("_scaled_dot_product") and base.endswith("backward"):
        return 4 * inputs[1].numel  # the query's gradient is summed in fp32
    if base == "logsumexp":
        return inputs[0].nbytes  # it first subtracts the largest value from a copy
    if base == "_softmax_backward_data":
        return inputs[0].nbytes  # CUDA's kernel first multiplies the gradient by the output
    if "layer_norm" in base or "softmax" in base:
        return sum(spec.dtype.itemsize * spec.numel for spec in inputs[:2] if not _is_contiguous(spec))
    if base in _MATMULS:
        return sum(spec.nbytes for spec in _factors(op) if 1 not in spec.strides[-2:] and spec.numel > 1)
    if base == "sum" and len(op.args) > 1 and op.args[1] and inputs[0].numel:
        return _staging_bytes(inputs[0], op.args[1], op.outputs[0].numel)
    return 0


@functools.cache
def scratch_when_widened(op: Op) -> int:
    """The fp32 copies that fusion.cpu_matmul makes of half operands."""
    specs = [*op.inputs, *op.outputs] if work_of(op).is_arithmetic else []
    return sum(4 * spec.numel for spec in specs if spec.dtype in (torch.float16, torch.bfloat16))


@functools.cache
def model_flops(op: Op) -> float:
    """As MFU counts them: causal attention in full, and its backward pass at twice the forward."""
    work = work_of(op)
    if work.kind.startswith("attention"):
        named = private.named_arguments(op.operator, op.args, dict(op.kwargs))
        return (8 if work.kind.endswith("backward") else 4) * named["query"].numel * named["key"].shape[-2]
    return work.flops if work.is_arithmetic or work.kind == "depthwise" else 0


@functools.cache
def is_fusable(op: Op) -> bool:
    """Whether Inductor writes the kernel itself, and so can merge it with its neighbours."""
    if _is_own_kernel(op):
        return op.base not in _OWN_IN_EVERY_MODE
    work = work_of(op)
    return not work.is_arithmetic and work.kind not in _NOT_FUSED


def _is_own_kernel(op: Op) -> bool:
    """One of optforge.kernels, each of which is one launch that reads and writes its operands once."""
    return op.name.startswith(f"{NAMESPACE}.")


def _factors(op: Op) -> list[Spec]:
    """The two matrices of a matmul. An `out` argument would come after them among its inputs."""
    return list(specs_in(op.args))[-2:]


def _staging_bytes(summed: Spec, dims: tuple[int, ...], columns: int) -> int:
    """A long sum down columns, as for a bias's gradient, is shared out among blocks, which each store their part."""
    each = summed.numel // columns // 4
    if each < 256 or any(summed.strides[dim] == 1 for dim in dims):
        return 0
    at_once = math.ceil(_BLOCKS_AT_ONCE / math.ceil(columns / 128))
    blocks = max(min(at_once, math.ceil(each / 16)), math.ceil(each / 256))
    return 512 * columns * blocks if blocks > 1 and columns <= 128 * _BLOCKS_AT_ONCE else 0


def _memory_kind(op: Op) -> str:
    base, inputs = op.base, op.inputs
    for family in ("softmax", "layer_norm", "batch_norm", "dropout"):
        if family in base:
            return f"{family}_backward" if "backward" in base else family
    if base in _REDUCTIONS:
        return "reduction"
    # Only tensors of one shape, layout and dtype get the vectorised kernel.
    tensors = [spec for spec in (*inputs, *op.outputs) if spec.numel > 1]
    layouts = {tuple(step for n, step in zip(s.shape, s.strides, strict=True) if n > 1) for s in tensors}
    if len(layouts) > 1 or len({spec.numel for spec in tensors}) > 1 or any(s.span != s.numel for s in tensors):
        return "strided"
    return "cast" if len({spec.dtype for spec in tensors if spec.dtype != torch.bool}) > 1 else "pointwise"


def _matmul(op: Op, unit: str, moved: int) -> Work:
    left, right = _factors(op)
    depth, breadth = left.shape[-1], op.outputs[0].numel
    if casts := dict(op.kwargs).get("float8"):
        cast = casts.left_bytes * left.numel + casts.right_bytes * right.numel
        narrow = moved - left.numel - right.numel
        return Work("matmul_fp8", "fp8", 2 * depth * breadth, narrow, depth, breadth, 1 + casts.launches, cast)
    leading = [max(spec.strides[-2:]) for spec in (left, right, op.outputs[0])]
    odd = unit == "half" and any(step % 8 for step in leading)  # tensor cores load 16 bytes at a time
    return Work(f"matmul_{'unaligned' if odd else unit}", unit, 2 * depth * breadth, moved, depth, breadth)


def _grouped_matmul(op: Op, unit: str, moved: int) -> Work:
    """Each row goes through one expert. The rows are taken to be shared out evenly."""
    (left, _, ends), result = op.inputs[:3], op.outputs[0]
    rows = left.shape[0] if op.base == "grouped_outer_product" else left.shape[-1]
    depth = rows / ends.numel if len(result.shape) == 3 else left.shape[-1]
    return Work(f"matmul_{unit}", unit, 2 * depth * result.numel, moved, depth, result.numel)


def _attention(op: Op, unit: str, moved: int) -> Work:
    named = private.named_arguments(op.operator, op.args, dict(op.kwargs))
    query, keys, backward = named["query"], named["key"].shape[-2], op.base.endswith("backward")
    share = 0.5 if named.get("is_causal") else 1
    kernel = op.base.split("_")[4]
    kind = f"attention_{'fp32' if unit == 'fp32' else kernel}{'_backward' if backward else ''}"
    return Work(kind, unit, (10 if backward else 4) * query.numel * keys * share, moved, keys * share, query.numel)


def _convolution(op: Op, unit: str, moved: int) -> Work:
    backward = op.base.endswith("backward")
    image, weight, _, _, _, _, is_transposed, _, groups, *_ = op.args[1:] if backward else op.args
    result = op.args[0] if backward else next(specs_in(op.result))
    depth = math.prod(weight.shape[1:])
    flops = 2 * depth * (image if is_transposed else result).numel * (sum(op.args[-1][:2]) if backward else 1)
    if groups > 1 and weight.shape[1] == 1:
        return Work("depthwise", "fp32", flops, moved, depth, result.numel)
    return Work(f"convolution_{unit}", unit, flops, moved, depth, result.numel)


def _is_contiguous(spec: Spec) -> bool:
    expected = 1
    for size, step in zip(spec.shape[::-1], spec.strides[::-1], strict=True):
        if size > 1 and step != expected:
            return False
        expected *= size
    return True
