"""Finds the weights that a model's code reads by itself, without calling their layer. Those cannot be quantized.

A quantized weight is an int8 tensor of another shape. Code that multiplies by it fails, and code that only takes its
dtype goes wrong with no error:

    scores = self.proj(hidden.to(self.proj.weight.dtype))    # This would round the activations to integers.

Running the model would not reach a tower or a branch for training, so the source of each `forward` is read instead,
with that of the methods it calls. Under an `if`, only computing with the weight counts. Code there that looks at the
dtype, or hands the weight to a kernel, is usually a guard against quantized weights or a path that is switched off.
"""

import ast
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

Path = tuple[str, ...]  # `self.attention.proj` is ("attention", "proj").

# The layers of these libraries either know of quantized weights, or are the ones whose forward method is replaced.
_LIBRARIES = ("torch.", "peft.", "optforge.")
_METADATA = ("dtype", "device", "shape")


class _Uses(NamedTuple):
    """What one method does with the attributes of `self`."""

    weights: list[Path]
    calls: list[Path]


def weights_read_directly(model: nn.Module) -> set[Tensor]:
    """Returns the weights that the code of some module reads from one of its layers."""
    weights = set()
    waiting = [(module, "forward") for module in model.modules()]
    seen = set(waiting)
    while waiting:
        module, method = waiting.pop()
        for function in _definitions(type(module), method):
            uses = _uses_in(function)
            for path in uses.weights:
                weight = _follow(module, path)
                if isinstance(weight, Tensor):
                    weights.add(weight)
            for path in uses.calls:
                owner = _follow(module, path[:-1])
                if isinstance(owner, nn.Module) and (owner, path[-1]) not in seen:
                    seen.add((owner, path[-1]))
                    waiting.append((owner, path[-1]))
    return weights


def _definitions(module_class: type, method: str) -> list[Callable[..., Any]]:
    """Returns the method as each base class has it too, since it may call `super()`."""
    own_classes = [each for each in module_class.__mro__ if not each.__module__.startswith(_LIBRARIES)]
    return [vars(each)[method] for each in own_classes if inspect.isfunction(vars(each).get(method))]


def _follow(module: nn.Module, path: Path) -> object:
    found: object = module
    for name in path:
        found = getattr(found, name, None)
    return found


@functools.cache
def _uses_in(function: Callable[..., Any]) -> _Uses:
    uses = _Uses([], [])
    try:
        source = inspect.getsource(function)
        tree = ast.parse(f"if True:\n{source}" if source[0].isspace() else source)
    except (OSError, TypeError, SyntaxError):  # Code that was typed at a prompt has no source.
        return uses

    definition = next((node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)), tree)
    for node, parent, is_conditional in _nodes_under(definition, is_conditional=False):
        path = _path_from_self(node)
        if not path:
            continue
        if isinstance(parent, ast.Call) and parent.func is node:
            uses.calls.append(path)
        elif len(path) > 1 and path[-1] == "weight" and _needs_real_weight(parent, is_conditional):
            uses.weights.append(path)
    return uses


def _nodes_under(parent: ast.AST, is_conditional: bool) -> Iterator[tuple[ast.AST, ast.AST, bool]]:
    """Yields each node with its parent, and with whether it is part of an `if`."""
    is_conditional = is_conditional or isinstance(parent, ast.If | ast.IfExp)
    for node in ast.iter_child_nodes(parent):
        yield node, parent, is_conditional
        yield from _nodes_under(node, is_conditional)


def _path_from_self(node: ast.AST) -> Path:
    """Returns the names in `self.a.b`, and none for any other expression."""
    names: list[str] = []
    while isinstance(node, ast.Attribute):
        names.insert(0, node.attr)
        node = node.value
    return tuple(names) if isinstance(node, ast.Name) and node.id == "self" else ()


def _needs_real_weight(use: ast.AST, is_conditional: bool) -> bool:
    """`use` is the expression right around the weight."""
    if isinstance(use, ast.Attribute):
        return use.attr not in _METADATA if is_conditional else use.attr != "device"
    return isinstance(use, ast.BinOp) or not is_conditional
