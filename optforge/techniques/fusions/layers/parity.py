"""What the layer fusions share: when a layer's code may be replaced, and when a call may take a kernel.

A fusion never goes by a class's name. It runs the layer's own code on a few random numbers, on the CPU, and compares
the result with the kernel's reference. That parity check shows what the code computes now. It cannot show what else the
code does, such as appending to a list, or what it will compute once a counter has moved. So two more things have to
hold:

- The code is a library's, or it reads nothing but its arguments and its own layer, and stores nothing.
- At each call, the layer's settings are still those with which it was checked.
"""

import dis
import inspect
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from optforge.kernels import private

FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_LIBRARIES = ("torch", "math", "transformers", "transformers_modules", "kernels")
_HARMLESS_BUILTINS = ("len", "int", "float", "tuple", "isinstance")
_SETTING_TYPES = (bool, int, float, str, tuple, type(None))
_STORES = ("STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF", "STORE_SUBSCR", "MAKE_FUNCTION", "IMPORT_NAME")

Settings = tuple[tuple[str, Any], ...]


def takes_kernels(*tensors: Any) -> bool:
    """Whether a call on these may be fused. Under torch.compile, Inductor fuses the layer's own code."""
    if torch.compiler.is_compiling() or private.in_function_transform():
        return False
    return all(is_plain_float(tensor) for tensor in tensors)


def is_plain_float(tensor: Any) -> bool:
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.is_nested or tensor.is_meta:
        return False
    return tensor.dtype in FLOATS and tensor.layout == torch.strided and tensor.numel() > 0


def takes_one_input(module: nn.Module) -> bool:
    return len(inspect.signature(type(module).forward).parameters) == 2


def settings_of(module: nn.Module) -> Settings:
    """Its plain attributes, such as a norm's epsilon or a dropout's probability."""
    public = {name: value for name, value in vars(module).items() if not name.startswith("_") and name != "training"}
    return tuple((name, value) for name, value in public.items() if _is_setting(value))


def has_settings(module: nn.Module, settings: Settings) -> bool:
    attributes = vars(module)
    return all(attributes.get(name) == value for name, value in settings)


def _is_setting(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(_is_setting(item) for item in value)
    return isinstance(value, _SETTING_TYPES)


def cannot_be_replaced(module: nn.Module) -> str | None:
    """Why the module's forward method has to run as it is, if it has to."""
    if "forward" in vars(module):
        return "has had its forward method replaced"
    if not only_computes(type(module).forward, module):
        return "has code that reads or stores more than its own weights and settings"
    return None


def only_computes(function: Any, owner: nn.Module | None = None, callers: tuple[Any, ...] = ()) -> bool:
    """Whether skipping a call of `function`, a method of `owner` if there is one, takes away nothing but its result."""
    if not isinstance(function, FunctionType):
        return False
    if _is_library(function.__globals__.get("__name__", "")) or function in callers:
        return True
    if function.__closure__:
        return False
    callers = (*callers, function)
    for instruction in dis.get_instructions(function):
        name = instruction.argval
        if instruction.opname in _STORES:
            return False
        if instruction.opname == "LOAD_GLOBAL" and not _is_harmless_global(function, name, callers):
            return False
        reads_attribute = instruction.opname in ("LOAD_ATTR", "LOAD_METHOD")
        if reads_attribute and owner is not None and not _is_harmless_attribute(owner, name, callers):
            return False
    return True


def _is_library(module_name: str) -> bool:
    return module_name.partition(".")[0] in _LIBRARIES


def _is_harmless_global(function: FunctionType, name: str, callers: tuple[Any, ...]) -> bool:
    if name not in function.__globals__:
        return name in _HARMLESS_BUILTINS
    value = function.__globals__[name]
    if isinstance(value, ModuleType):
        return _is_library(value.__name__)
    return only_computes(value, None, callers)


def _is_harmless_attribute(owner: nn.Module, name: str, callers: tuple[Any, ...]) -> bool:
    """The name may as well be a tensor's method, a child or a parameter. None of those is in the owner's `vars`."""
    if name in vars(owner):
        value = vars(owner)[name]
        return _is_setting(value) or only_computes(value, None, callers)
    of_class = inspect.getattr_static(type(owner), name, None)
    return of_class is None or only_computes(of_class, owner, callers)


def outcome_of(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The result of a model's code on made-up inputs, or None if it raises or draws random numbers."""
    random_state = torch.get_rng_state()
    try:
        result = function(*args, **kwargs)
    except Exception:  # code that takes other inputs may raise anything
        return None
    return result if torch.equal(random_state, torch.get_rng_state()) else None


def agree(found: Any, expected: Tensor) -> bool:
    """Within fp32's rounding."""
    if not isinstance(found, Tensor) or found.shape != expected.shape:
        return False
    return torch.allclose(found.float(), expected.float(), rtol=1e-5, atol=1e-5)


def random_values(*shape: int) -> Tensor:
    """The same for every check, on every rank."""
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
