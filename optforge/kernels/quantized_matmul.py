"""Multiplies by a frozen quantized matrix, which is decoded anew for each product, forward and backward.

Autograd would keep the decoded matrix for the backward pass, and so take back the memory that quantizing has saved.
Here only the quantized tensor is kept, and one decoded matrix exists at a time.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from optforge.kernels.dequantize import dequantize
from optforge.kernels.quantize import QuantizedLayout


def quantized_linear(inputs: Tensor, quantized: Tensor, layout: QuantizedLayout, is_transposed: bool) -> Tensor:
    """Returns `F.linear(inputs, weight)` in the dtype of `inputs`, or with `is_transposed` `inputs @ weight`."""
    return _QuantizedProduct.apply(inputs, quantized, layout.bits, layout.columns, is_transposed)


def _product(inputs: Tensor, quantized: Tensor, bits: int, columns: int, is_transposed: bool) -> Tensor:
    weight = dequantize(quantized, bits, columns, inputs.dtype)
    return F.linear(inputs, weight.t() if is_transposed else weight)


# The compiler does not look inside an operator. Otherwise it would keep the decoded matrix for the backward pass too.
_opaque_product = torch.library.custom_op("optforge::quantized_product", _product, mutates_args=())


@_opaque_product.register_fake
def _product_like(inputs: Tensor, quantized: Tensor, bits: int, columns: int, is_transposed: bool) -> Tensor:
    outputs = columns if is_transposed else quantized.shape[0]
    return inputs.new_empty(*inputs.shape[:-1], outputs)


class _QuantizedProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, quantized: Tensor, bits: int, columns: int, is_transposed: bool) -> Tensor:
        ctx.save_for_backward(quantized)
        ctx.bits = bits
        ctx.columns = columns
        ctx.is_transposed = is_transposed
        product = _opaque_product if torch.compiler.is_compiling() else _product
        return product(inputs, quantized, bits, columns, is_transposed)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (quantized,) = ctx.saved_tensors
        product = _opaque_product if torch.compiler.is_compiling() else _product
        d_inputs = product(upstream, quantized, ctx.bits, ctx.columns, not ctx.is_transposed)
        return d_inputs, None, None, None, None
