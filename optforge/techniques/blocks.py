"""Finds the repeated blocks of any model. They are the units that are checkpointed, compiled and sharded.

A block is found by its place in the model and not by its name. Blocks are siblings of one class, usually in a list,
that have weights in their own children. In Llama they are the 32 `model.layers.N`. In a model with several stages, or
with an encoder and a decoder, they are the layers inside each. Only a model with no such blocks gets its repeated plain
layers, such as the `nn.Linear` layers of an `nn.Sequential`.

The blocks of a multimodal model are those of its language model. A tower runs only for a batch with images, so ranks
could not gather its layers together, and a pipeline could not pass text through them.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase

from torch import nn

from optforge.errors import RecipeError, suggest
from optforge.techniques.huggingface import is_marked_as_block, towers

CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)

Blocks = Iterable[nn.Module | type[nn.Module] | str]
"""How a user names blocks: by the modules themselves, by their classes, or by the names of their classes."""


def find_blocks(model: nn.Module, wanted: Blocks | None = None) -> list[nn.Module]:
    """Returns the model's blocks in its own order: those that `wanted` names, or else the repeated ones."""
    if wanted is not None:
        return select_modules(model, wanted, "blocks")
    in_towers = {module for tower in towers(model).values() for module in tower.modules()}
    return [block for block in _all_blocks(model) if block not in in_towers]


def find_tower_blocks(model: nn.Module) -> list[nn.Module]:
    """Returns the repeated blocks of a multimodal model's towers, which `find_blocks` leaves out."""
    in_towers = {module for tower in towers(model).values() for module in tower.modules()}
    if not in_towers:
        return []
    return [block for block in _all_blocks(model) if block in in_towers]


def names_part(pattern: str, name: str) -> bool:
    """Whether `pattern`, which may have wildcards, matches one or more complete parts of a dotted name.

    "mlp" and "layers.*.mlp" both match "model.layers.0.mlp.weight". "ml" does not.
    """
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")


def select_modules(model: nn.Module, wanted: Blocks, key: str) -> list[nn.Module]:
    """Returns the outermost modules that `wanted` names, in the model's order. A named list stands for its members.

    Raises:
        RecipeError: If an entry names nothing inside the model. `key` is the setting that the message blames.
    """
    modules = [module for module in model.modules() if module is not model]
    entries = [wanted] if isinstance(wanted, str | type) else wanted
    chosen: set[nn.Module] = set()
    for entry in entries:
        matches = [module for module in modules if entry in (module, type(module), type(module).__name__)]
        if not matches:
            name = entry if isinstance(entry, str) else getattr(entry, "__name__", type(entry).__name__)
            class_names = sorted({type(module).__name__ for module in modules})
            raise RecipeError(f"{key} names {name}, which is not inside the model. {suggest(name, class_names)}")
        for module in matches:
            chosen.update(_callable_parts(module))
    return _outermost(model, chosen)


def _all_blocks(model: nn.Module) -> list[nn.Module]:
    found = _repeated_blocks(model, allow_plain_layers=False)
    if not found:
        found = _repeated_blocks(model, allow_plain_layers=True)
    return _outermost(model, set(found))


def _repeated_blocks(parent: nn.Module, allow_plain_layers: bool) -> list[nn.Module]:
    """Returns the blocks anywhere under `parent`. A plain layer is one whose children have no weights."""
    in_list = isinstance(parent, CONTAINERS)
    children = list(parent.children())
    if in_list:
        children = [part for child in children for part in _callable_parts(child)]

    by_class = defaultdict(list)
    for child in children:
        if _has_weights(child):
            by_class[type(child)].append(child)

    found = []
    for siblings in by_class.values():
        is_composite = any(_has_weights(part) for part in siblings[0].children())
        is_eligible = _has_forward(siblings[0]) and (is_composite or (allow_plain_layers and in_list))
        some_are_alike = in_list and len({_weight_shapes(sibling) for sibling in siblings}) < len(siblings)
        for module in siblings:
            inner_blocks = _repeated_blocks(module, allow_plain_layers)
            if not is_eligible:
                is_block = False
            elif inner_blocks:
                # Stages, or an encoder beside a decoder, share a class too. They differ in their shapes or are in no
                # list, and the blocks are inside them.
                # Under LoRA, a block's adapted layers look like inner blocks, so transformers' mark decides.
                is_innermost_marked = is_marked_as_block(module) and not any(map(is_marked_as_block, inner_blocks))
                is_block = in_list and (some_are_alike or is_innermost_marked)
            elif len(siblings) > 1:
                is_block = True
            else:
                # A model may have only one block, and a hybrid model may have only one layer of some kind.
                is_block = in_list and (len(children) == 1 or is_marked_as_block(module))
            found += [module] if is_block else inner_blocks
    return found


def _callable_parts(module: nn.Module) -> Iterator[nn.Module]:
    """Yields the module itself, or the members of a list that cannot be called."""
    if _has_forward(module) or not isinstance(module, CONTAINERS):
        yield module
        return
    for child in module.children():
        yield from _callable_parts(child)


def _has_forward(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def _has_weights(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def _weight_shapes(module: nn.Module) -> tuple[tuple[int, ...], ...]:
    return tuple(() if nn.parameter.is_lazy(weight) else tuple(weight.shape) for weight in module.parameters())


def _outermost(model: nn.Module, chosen: set[nn.Module]) -> list[nn.Module]:
    """Returns those of `chosen` that are inside no other, in the model's order."""
    nested = {inner for module in chosen for inner in module.modules() if inner is not module}
    return [module for module in model.modules() if module in chosen and module not in nested]
