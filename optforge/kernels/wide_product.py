"""The product of two half-precision matrices, in fp32.

Tensor cores sum in fp32 anyway, and cuBLAS can write that sum out unrounded. This saves a cast, and a sum over many
tokens cannot overflow fp16 on its way into an fp32 gradient. Only CUDA has the operator.
"""

from typing import Any

import torch
from torch import Tensor

from optforge.kernels.checked import FirstUseCheck
from optforge.runtime.devices import runs_as_gpu


def product_as(dtype: torch.dtype, left: Tensor, right: Tensor) -> Tensor:
    """Returns `left @ right` in `dtype`, which is that of the weight whose gradient it is."""
    if dtype == torch.float32 and _has_kernel(left):
        return torch.mm(left, right, out_dtype=dtype)
    return torch.mm(left, right).to(dtype)


def add_product_(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Adds `left @ right` to `total`, which is in fp32."""
    if _has_kernel(left):
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    else:
        total.addmm_(left.float(), right.float())


def _has_kernel(operand: Tensor) -> bool:
    if operand.dtype.itemsize != 2 or not runs_as_gpu(operand):
        return False
    if not operand.is_cuda:  # It is an estimate's trace of a GPU, which has nothing to check.
        return True
    return CHECK.passes(operand.device, (operand.dtype,))


def _both_on_gpu(total: Tensor, left: Tensor, right: Tensor) -> Tensor:
    torch.addmm(total, left, right, out_dtype=torch.float32, out=total)
    return torch.mm(left, right, out_dtype=torch.float32)


def _both_reference(total: Tensor, left: Tensor, right: Tensor) -> Tensor:
    product = left.float() @ right.float()
    total += product
    return product


def _example(dtype: torch.dtype) -> Any:
    return torch.randn(16, 32), torch.randn(8, 16).to(dtype).t(), torch.randn(8, 32).to(dtype)


CHECK = FirstUseCheck("wide_product", _both_on_gpu, _both_reference, _example)
