"""The rules in which CUDA's autocast differs from the CPU's, so that a trace on the CPU gets a GPU's dtypes.

For example, `exp` of a bf16 tensor gives fp32 under CUDA's autocast, and bf16 under the CPU's. A test holds the four
lists to those in torch's own headers. as_cuda.py puts the rules in place.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from optforge.runtime import private
from optforge.runtime.trees import map_tensors
from optforge.tracing.private import Operator

HALF_DTYPES = (torch.float16, torch.bfloat16)

TO_HALF = (
    *("addmv", "addr", "einsum", "mv", "linalg_multi_dot"),
    *("lstm_cell", "gru_cell", "rnn_tanh_cell", "rnn_relu_cell"),
)
TO_FP32 = (
    *("acos", "asin", "cosh", "erfinv", "exp", "expm1", "log", "log10", "log2", "log1p", "reciprocal", "rsqrt", "sinh"),
    *("tan", "pow.Tensor_Scalar", "pow.Tensor_Tensor", "pow.Scalar", "softplus", "logsumexp"),
    *("layer_norm", "native_layer_norm", "rms_norm", "group_norm", "cosine_similarity", "renorm", "dist", "pdist"),
    *("upsample_nearest1d", "upsample_nearest2d", "upsample_nearest3d"),
    *("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d", "upsample_bicubic2d"),
)
SUMMED_IN_FP32 = ("softmax.int", "log_softmax.int", "cumprod", "cumsum", "linalg_vector_norm", "sum", "sum.dim_IntList")
TO_WIDEST = ("addcdiv", "addcmul", "atan2", "bilinear", "cross", "dot", "index_put", "tensordot", "scatter_add")

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
Rule = Callable[[Operator, Args, Kwargs], tuple[Args, Kwargs]]  # returns the arguments that the operator then gets


def autocast_rules() -> dict[str, Rule]:
    """Returns the rule of each listed operator, by its name."""
    return {
        **dict.fromkeys(TO_HALF, to_half),
        **dict.fromkeys(TO_FP32, _to_fp32),
        **dict.fromkeys(SUMMED_IN_FP32, _summed_in_fp32),
        **dict.fromkeys(TO_WIDEST, _to_widest),
    }


def to_half(operator: Operator, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    """Casts the arguments to autocast's dtype."""
    return _cast(args, torch.get_autocast_dtype("cpu")), kwargs


def _to_fp32(operator: Operator, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    return _cast(args, torch.float32), kwargs


def _to_widest(operator: Operator, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    if any(isinstance(arg, Tensor) and arg.dtype == torch.float32 for arg in args):
        return _to_fp32(operator, args, kwargs)
    return to_half(operator, args, kwargs)


def _summed_in_fp32(operator: Operator, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    """Asks for an fp32 result of a half input, unless the caller has chosen a dtype."""
    if args[0].dtype in HALF_DTYPES and private.named_arguments(operator, args, kwargs).get("dtype") is None:
        kwargs = {**kwargs, "dtype": torch.float32}
    return args, kwargs


def _cast(args: Args, dtype: torch.dtype) -> Args:
    def cast(tensor: Tensor) -> Tensor:
        is_eligible = tensor.dtype in (*HALF_DTYPES, torch.float32)
        return tensor.to(dtype) if is_eligible else tensor

    return map_tensors(cast, args)
