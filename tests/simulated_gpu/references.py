"""The values of operators that the CPU lacks, or that it would compute otherwise than a GPU.

Each function takes the operator's arguments as CPU tensors, and returns its results in any dtype: they are rounded as
they are stored. A result that is None, or left off the end, stays unwritten.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from tests.simulated_gpu import attention

aten = torch.ops.aten


def _widened(value: Any) -> Any:
    is_narrow = isinstance(value, Tensor) and value.is_floating_point() and value.itemsize < 4
    return value.float() if is_narrow else value


def _in_fp32(op: Any) -> Callable[..., Any]:
    """For an operator whose CUDA kernel sums in fp32, or keeps statistics in it, whatever the dtype of its inputs."""
    return lambda *args, **kwargs: op(*map(_widened, args), **kwargs)


# ---- Matmuls. A GPU sums their products in fp32, which a CPU also does far faster than 16 bits. ----


def _factor(matrix: Tensor) -> Tensor:
    """An operand as tensor cores read it. TF32 keeps 10 of the 23 bits of an fp32 mantissa."""
    if matrix.dtype != torch.float32:
        return _widened(matrix)
    if torch.backends.cuda.matmul.fp32_precision != "tf32" or torch.cuda.get_device_capability() < (8, 0):
        return matrix
    dropped_bits = 13
    bits = matrix.view(torch.int32) + (1 << (dropped_bits - 1))
    return (bits >> dropped_bits << dropped_bits).view(torch.float32)


def _matmul(left: Tensor, right: Tensor, out_dtype: Any = None, *, out: Any = None) -> Tensor:
    return _factor(left) @ _factor(right)


def _add_matmul(
    addend: Tensor,
    left: Tensor,
    right: Tensor,
    out_dtype: Any = None,
    *,
    beta: Any = 1,
    alpha: Any = 1,
    out: Any = None,
) -> Tensor:
    product = _matmul(left, right) * alpha
    if beta == 0:
        return product  # the addend is not read, so its NaNs do not spread
    return product + _widened(addend) * beta


def _scaled_matmul(
    left: Tensor, right: Tensor, left_scale: Tensor, right_scale: Tensor, bias: Any = None, *_: Any, out: Any = None
) -> Tensor:
    product = _matmul(left, right) * left_scale * right_scale
    return product if bias is None else product + bias


def _grouped_matmul(left: Tensor, right: Tensor, ends: Any = None, bias: Any = None, out_dtype: Any = None) -> Tensor:
    """`ends` cuts the operand that has two dimensions into groups. What lies past the last end is left as NaN."""
    if ends is None:
        return _matmul(left, right)
    groups = [slice(start, end) for start, end in pairwise([0, *ends.tolist()])]
    if left.ndim == 2 and right.ndim == 2:
        return torch.stack([_matmul(left[:, group], right[group]) for group in groups])
    result = torch.full((left.shape[-2], right.shape[-1]), torch.nan)
    for index, group in enumerate(groups):
        if left.ndim == 2:
            result[group] = _matmul(left[group], right[index])
        else:
            result[:, group] = _matmul(left[index], right[:, group])
    return result


# ---- Norms and softmax ----


def _rms_norm(inputs: Tensor, shape: list[int], weight: Tensor | None, eps: float | None) -> tuple[Tensor, Tensor]:
    inputs = _widened(inputs)
    if eps is None:
        eps = torch.finfo(inputs.dtype).eps
    normalized_dims = list(range(-len(shape), 0))
    inverse_rms = (inputs.square().mean(normalized_dims, keepdim=True) + eps).rsqrt()
    normed = inputs * inverse_rms
    return (normed if weight is None else normed * weight), inverse_rms


def _rms_norm_backward(
    upstream: Tensor, inputs: Tensor, shape: list[int], inverse_rms: Tensor, weight: Tensor | None, wanted: list[bool]
) -> tuple[Tensor, Tensor]:
    upstream = _widened(upstream)
    normalized_dims = list(range(-len(shape), 0))
    inverse_rms = inverse_rms.reshape(*inputs.shape[: -len(shape)], *[1] * len(shape))
    normed = inputs * inverse_rms
    normed_gradient = upstream if weight is None else upstream * weight
    along_normed = (normed_gradient * normed).mean(normalized_dims, keepdim=True)
    input_gradient = (normed_gradient - normed * along_normed) * inverse_rms
    weight_gradient = (upstream * normed).reshape(-1, *shape).sum(0)
    return input_gradient, weight_gradient


def _softmax(op: Any) -> Callable[..., Tensor]:
    """Only CUDA's softmax can take 16 bits and give 32."""
    return lambda inputs, dim, half_to_float, out=None: op(_widened(inputs), dim, False)


def _softmax_backward(op: Any) -> Callable[..., Tensor]:
    def backward(upstream: Tensor, output: Tensor, dim: int, input_dtype: torch.dtype, **_: Any) -> Tensor:
        output = _widened(output)
        return op(_widened(upstream), output, dim, output.dtype)

    return backward


# ---- An LSTM's cell, which torch uses where there is no cuDNN ----


def _lstm_cell(
    input_gates: Tensor, hidden_gates: Tensor, cell: Tensor, input_bias: Any = None, hidden_bias: Any = None
) -> tuple[Tensor, Tensor, Tensor]:
    """The third result holds the activated gates for the backward pass."""
    gates = _widened(input_gates) + hidden_gates
    if input_bias is not None:
        gates = gates + input_bias + hidden_bias
    admit, forget, candidate, emit = gates.chunk(4, dim=1)
    activated = [admit.sigmoid(), forget.sigmoid(), candidate.tanh(), emit.sigmoid()]
    admit, forget, candidate, emit = activated
    new_cell = forget * cell + admit * candidate
    return emit * new_cell.tanh(), new_cell, torch.cat(activated, dim=1)


def _lstm_cell_backward(
    hidden_gradient: Any, cell_gradient: Any, cell: Tensor, new_cell: Tensor, activated: Tensor, has_bias: bool
) -> tuple[Tensor, Tensor, Tensor]:
    admit, forget, candidate, emit = _widened(activated).chunk(4, dim=1)
    squashed = _widened(new_cell).tanh()
    if hidden_gradient is None:
        hidden_gradient = torch.zeros_like(squashed)
    total = hidden_gradient * emit * (1 - squashed.square())
    if cell_gradient is not None:
        total = total + cell_gradient
    gate_gradients = [
        total * candidate * admit * (1 - admit),
        total * cell * forget * (1 - forget),
        total * admit * (1 - candidate.square()),
        hidden_gradient * squashed * emit * (1 - emit),
    ]
    gates_gradient = torch.cat(gate_gradients, dim=1)
    return gates_gradient, total * forget, gates_gradient.sum(0)


# ---- Others ----


def _log_sigmoid_backward(upstream: Tensor, inputs: Tensor, buffer: Tensor, **_: Any) -> Tensor:
    """The CPU's kernel reads a buffer from the forward pass, which CUDA's leaves empty."""
    return upstream * torch.sigmoid(-_widened(inputs))


def _depthwise_convolution(
    inputs: Tensor, weight: Tensor, kernel_size: Any, bias: Any, stride: Any, padding: Any, dilation: Any, **_: Any
) -> Tensor:
    operands = map(_widened, (inputs, weight, bias))
    return torch.conv2d(*operands, stride, padding, dilation, groups=inputs.shape[1])


def _histogram(inputs: Tensor, *args: Any, out: Any = None) -> Tensor:
    """Only CUDA's histc counts integers."""
    return torch.histc(inputs.double(), *args)


_BY_OPERATOR = {
    aten.mm: _matmul,
    aten.bmm: _matmul,
    aten.addmm: _add_matmul,
    aten.addmm_: _add_matmul,
    aten.baddbmm: _add_matmul,
    aten.baddbmm_: _add_matmul,
    aten._scaled_mm: _scaled_matmul,
    aten._grouped_mm: _grouped_matmul,
    aten._fused_rms_norm: _rms_norm,
    aten._fused_rms_norm_backward: _rms_norm_backward,
    aten._softmax: _softmax(aten._softmax),
    aten._log_softmax: _softmax(aten._log_softmax),
    aten._softmax_backward_data: _softmax_backward(aten._softmax_backward_data),
    aten._log_softmax_backward_data: _softmax_backward(aten._log_softmax_backward_data),
    aten._thnn_fused_lstm_cell: _lstm_cell,
    aten._thnn_fused_lstm_cell_backward_impl: _lstm_cell_backward,
    aten.log_sigmoid_backward: _log_sigmoid_backward,
    aten._conv_depthwise2d: _depthwise_convolution,
    aten.histc: _histogram,
}
_SUMMED_IN_FP32 = [
    aten.embedding_dense_backward.default,
    aten.native_group_norm.default,
    aten.native_group_norm_backward.default,
    aten.native_layer_norm.default,
    aten.native_layer_norm_backward.default,
]

REFERENCES: dict[Any, Callable[..., Any]] = {
    aten._flash_attention_forward.default: attention.flash_forward,
    aten._flash_attention_backward.default: attention.flash_backward,
    aten._efficient_attention_forward.default: attention.efficient_forward,
    aten._efficient_attention_backward.default: attention.efficient_backward,
    aten._cudnn_attention_forward.default: attention.cudnn_forward,
    aten._cudnn_attention_backward.default: attention.cudnn_backward,
}
for _operator, _reference in _BY_OPERATOR.items():
    for _overload in _operator.overloads():
        REFERENCES[getattr(_operator, _overload)] = _reference
for _operator in _SUMMED_IN_FP32:
    REFERENCES[_operator] = _in_fp32(_operator)
