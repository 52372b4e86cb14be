"""Finds the repeated blocks of any module: the units that are checkpointed, compiled and sharded."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase

from torch import nn

from optforge.errors import RecipeError, suggest

_LISTS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)

Blocks = Iterable[nn.Module | type[nn.Module] | str]


def find_blocks(model: nn.Module, wanted: Blocks | None = None) -> list[nn.Module]:
    """In the model's own order. `wanted` holds modules, classes or class names."""
    if wanted is not None:
        return select_modules(model, wanted, "blocks")
    found = _repeats(model, plain_layers=False) or _repeats(model, plain_layers=True)
    return _outermost(model, set(found))


def names_part(pattern: str, name: str) -> bool:
    """Whole parts of a dotted name at a time. The pattern may have wildcards."""
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")


def select_modules(model: nn.Module, wanted: Blocks, key: str) -> list[nn.Module]:
    modules = list(model.modules())[1:]
    chosen: set[nn.Module] = set()
    for item in [wanted] if isinstance(wanted, str | type) else wanted:
        matches = [module for module in modules if item in (module, type(module), type(module).__name__)]
        if not matches:
            name = item if isinstance(item, str) else getattr(item, "__name__", type(item).__name__)
            classes = sorted({type(module).__name__ for module in modules})
            raise RecipeError(f"{key} names {name}, which is not inside the model. {suggest(name, classes)}")
        chosen.update(member for module in matches for member in _callable_parts(module))
    return _outermost(model, chosen)


def _repeats(parent: nn.Module, plain_layers: bool) -> list[nn.Module]:
    listed = isinstance(parent, _LISTS)
    children = [part for child in parent.children() for part in (_callable_parts(child) if listed else [child])]
    by_class = defaultdict(list)
    for child in children:
        if _shapes(child):
            by_class[type(child)].append(child)
    found = []
    for members in by_class.values():
        composite = any(_shapes(part) for part in members[0].children())
        eligible = _has_forward(members[0]) and (composite or (plain_layers and listed))
        alike = len({_shapes(member) for member in members}) < len(members)
        for member in members:
            inner = _repeats(member, plain_layers)
            # Stages, or an encoder beside a decoder, share a class too, but the blocks are inside them.
            is_block = eligible and len(members) > 1 and ((listed and alike) or not inner)
            is_only_block = eligible and listed and len(children) == 1 and not inner
            # transformers marks its layers so. In a hybrid model, a kind of layer may occur only once.
            is_marked = eligible and listed and not inner and hasattr(member, "gradient_checkpointing")
            found += [member] if is_block or is_only_block or is_marked else inner
    return found


def _callable_parts(module: nn.Module) -> Iterator[nn.Module]:
    if _has_forward(module) or not isinstance(module, _LISTS):
        yield module
    else:
        for child in module.children():
            yield from _callable_parts(child)


def _has_forward(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def _shapes(module: nn.Module) -> tuple[tuple[int, ...], ...]:
    return tuple(() if nn.parameter.is_lazy(weight) else tuple(weight.shape) for weight in module.parameters())


def _outermost(model: nn.Module, chosen: set[nn.Module]) -> list[nn.Module]:
    nested = {inner for module in chosen for inner in module.modules() if inner is not module}
    return [module for module in model.modules() if module in chosen and module not in nested]
