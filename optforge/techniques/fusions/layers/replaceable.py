"""What the layer fusions share: when a layer's code may be replaced, and when a call may take a kernel.

A fusion never goes by a class's name. It runs the layer's own code on a few random numbers, on the CPU, and compares
the result with the kernel's reference, using tracing/parity.py. That parity check shows what the code computes now. It
cannot show what else the code does, such as appending to a list, or what it will compute once a counter has moved. So
two more things have to hold, and this file checks them:

- The code is a library's, or it reads nothing but its arguments and its own layer, and stores nothing. This is read
  from its bytecode. `return x * self.weight` passes, and `self.calls += 1` does not.
- At each call, the layer's settings are still those with which it was checked.
"""

import dis
import inspect
from collections.abc import Callable, Iterator
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from optforge.kernels import private
from optforge.techniques.huggingface import towers
from optforge.techniques.technique import Transformed

FLOATS = (torch.float32, torch.bfloat16, torch.float16)  # the dtypes that the kernels take
_LIBRARIES = ("torch", "math", "transformers", "transformers_modules", "kernels")
_HARMLESS_BUILTINS = ("len", "int", "float", "tuple", "isinstance")
_SETTING_TYPES = (bool, int, float, str, tuple, type(None))
# These instructions change something outside the call, or run code that cannot be inspected from here.
_SIDE_EFFECTS = ("STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF", "STORE_SUBSCR", "MAKE_FUNCTION", "IMPORT_NAME")

Settings = tuple[tuple[str, Any], ...]  # pairs of an attribute's name and its value


def layers_of(target: Transformed) -> Iterator[tuple[nn.Module, Callable[[str, str], None]]]:
    """Yields each module of the model, with the function that notes why a fusion leaves it alone.

    Nothing is noted for a frozen tower. It keeps no activations, and on text it does not even run.
    """
    in_frozen_towers: set[nn.Module] = set()
    for tower in towers(target.model).values():
        if not any(weight.requires_grad for weight in tower.parameters()):
            in_frozen_towers.update(tower.modules())
    for module in target.model.modules():
        yield module, _note_nothing if module in in_frozen_towers else target.note_not_fused


def _note_nothing(fusion: str, reason: str) -> None:
    pass


def takes_kernels(*tensors: Any) -> bool:
    """Returns whether a call on these tensors may be fused.

    Under torch.compile it may not, since Inductor fuses the layer's own code. Nor may it under torch.func's transforms.
    """
    if torch.compiler.is_compiling() or private.in_function_transform():
        return False
    return all(is_plain_float(tensor) for tensor in tensors)


def is_plain_float(tensor: Any) -> bool:
    """Returns whether this is a dense tensor of one of FLOATS that has values, and is no subclass such as DTensor."""
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.is_nested or tensor.is_meta:
        return False
    return tensor.dtype in FLOATS and tensor.layout == torch.strided and tensor.numel() > 0


def takes_one_input(module: nn.Module) -> bool:
    """Returns whether the `forward` of the module's class has exactly one parameter besides `self`."""
    return len(inspect.signature(type(module).forward).parameters) == 2


def settings_of(module: nn.Module) -> Settings:
    """Returns the module's public attributes that are plain values, such as a norm's epsilon or a dropout's rate."""
    settings = []
    for name, value in vars(module).items():
        if not name.startswith("_") and name != "training" and _is_setting(value):
            settings.append((name, value))
    return tuple(settings)


def has_settings(module: nn.Module, settings: Settings) -> bool:
    """Returns whether the module still has the values that `settings_of` returned."""
    attributes = vars(module)
    return all(attributes.get(name) == value for name, value in settings)


def cannot_be_replaced(module: nn.Module) -> str | None:
    """Returns why the module's `forward` has to run as it is, as words that follow the class's name, or None."""
    if "forward" in vars(module):
        return "has had its forward method replaced"
    if not only_computes(type(module).forward, module):
        return "has code that reads or stores more than its own weights and settings"
    return None


def only_computes(function: Any, owner: nn.Module | None = None, callers: tuple[Any, ...] = ()) -> bool:
    """Returns whether skipping a call of `function` takes away nothing but its result. In doubt it returns false.

    Args:
        function: The function to inspect, together with every function that it names.
        owner: The module whose method it is, if it is one.
        callers: The functions that are being inspected already, so that a recursive one ends the search.
    """
    if not isinstance(function, FunctionType):
        return False
    if _is_library(function.__globals__.get("__name__", "")) or function in callers:
        return True
    if function.__closure__:
        return False

    callers = (*callers, function)
    for instruction in dis.get_instructions(function):
        name = instruction.argval
        if instruction.opname in _SIDE_EFFECTS:
            return False
        if instruction.opname == "LOAD_GLOBAL" and not _is_harmless_global(function, name, callers):
            return False
        reads_attribute = instruction.opname in ("LOAD_ATTR", "LOAD_METHOD")
        if reads_attribute and owner is not None and not _is_harmless_attribute(owner, name, callers):
            return False
    return True


def _is_setting(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(_is_setting(item) for item in value)
    return isinstance(value, _SETTING_TYPES)


def _is_library(module_name: str) -> bool:
    package = module_name.partition(".")[0]
    return package in _LIBRARIES


def _is_harmless_global(function: FunctionType, name: str, callers: tuple[Any, ...]) -> bool:
    if name not in function.__globals__:
        return name in _HARMLESS_BUILTINS
    value = function.__globals__[name]
    if isinstance(value, ModuleType):
        return _is_library(value.__name__)
    return only_computes(value, None, callers)


def _is_harmless_attribute(owner: nn.Module, name: str, callers: tuple[Any, ...]) -> bool:
    """Returns whether reading the attribute `name` is harmless, if it is read from `owner`.

    The bytecode does not say whose attribute it is. A name that neither the owner's `vars` nor its class has is a
    parameter, a child or a tensor's method, and those are harmless.
    """
    if name in vars(owner):
        value = vars(owner)[name]
        return _is_setting(value) or only_computes(value, None, callers)
    class_attribute = inspect.getattr_static(type(owner), name, None)
    return class_attribute is None or only_computes(class_attribute, owner, callers)
