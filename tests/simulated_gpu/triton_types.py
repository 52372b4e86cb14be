"""Makes Triton's interpreter remember the types that it has built.

For every value in a kernel it builds and checks a type, a shape and a table of NumPy's dtypes anew. That takes longer
than all of the arithmetic does.
"""

from typing import Any

import triton.language as tl
from triton.runtime import interpreter

_build_block_type = tl.block_type.__init__
_build_tensor = tl.tensor.__init__
_look_up_numpy_dtype = interpreter._get_np_dtype

# The name of a type holds its shape too, so it can serve as the key.
_block_types: dict[tuple, dict[str, Any]] = {}
_tensors: dict[str, dict[str, Any]] = {}
_numpy_dtypes: dict[str, Any] = {}


def install() -> None:
    tl.block_type.__init__ = _init_block_type
    tl.tensor.__init__ = _init_tensor
    interpreter._get_np_dtype = _numpy_dtype


def _init_block_type(block_type: tl.block_type, element_ty: tl.dtype, shape: Any) -> None:
    key = (element_ty.name, *[getattr(size, "value", size) for size in shape])
    if key not in _block_types:
        _build_block_type(block_type, element_ty, shape)
        _block_types[key] = dict(vars(block_type))
    vars(block_type).update(_block_types[key])


def _init_tensor(tensor: tl.tensor, handle: Any, type: tl.dtype) -> None:
    if type.name not in _tensors:
        _build_tensor(tensor, None, type)
        _tensors[type.name] = dict(vars(tensor))
    vars(tensor).update(_tensors[type.name])
    tensor.handle = handle


def _numpy_dtype(dtype: tl.dtype) -> Any:
    if dtype.name not in _numpy_dtypes:
        _numpy_dtypes[dtype.name] = _look_up_numpy_dtype(dtype)
    return _numpy_dtypes[dtype.name]
