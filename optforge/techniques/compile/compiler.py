"""torch.compile, block by block or for the whole model, with a record of what really got compiled."""

import itertools
import types
import warnings
from typing import Any

import torch
from torch import nn

from optforge.errors import RecipeError, first_line
from optforge.runtime import private
from optforge.techniques.compile.fused_kernels import compiled_step
from optforge.techniques.huggingface import drop_generation_cache
from optforge.techniques.patches import Forward, forward_of
from optforge.techniques.technique import BlockCheckpoint, Compiled, Technique, Transformed

_RECOMPILE_LIMIT = 64  # blocks of one class share an entry, and each differs in training, evaluation and shapes
_numbers = itertools.count()


def _apply(target: Transformed) -> None:
    model, settings, record, patches = target.model, target.recipe.compile_mode, target.compiled, target.patches
    if not settings.is_on:
        return
    if target.device.type == "cpu" and not private.cpp_compiler_found():
        raise RecipeError(f"On a CPU, compile_mode={settings.name} needs g++. Install it, or use compile_mode=none.")
    if target.optimizer:
        drop_generation_cache(model, patches)
    record.inductor_cuda_graphs = settings.makes_graphs and target.device.type == "cuda"
    backend = private.inductor_backend(settings.name, lambda: setattr(record, "graphs", record.graphs + 1))
    blocks = target.blocks
    if not blocks and target.recipe.pipeline.is_on:
        blocks = [module for module in model.children() if list(module.parameters())]
    by_class: dict[tuple[Any, ...], _BlockCompiler] = {}
    # A model with no repeats is its own only block.
    for block in blocks if settings.by_block and blocks else [model]:
        checkpoint = target.checkpointed.get(block)
        key = type(block), checkpoint.plain if checkpoint else forward_of(block), checkpoint is None
        if key not in by_class:
            by_class[key] = _BlockCompiler(forward_of(block), checkpoint, backend, record, whole=block is not model)
        patches.set_forward(block, by_class[key].as_forward())
    patches.scopes.append(lambda: private.dynamo_settings(_RECOMPILE_LIMIT))


COMPILE = Technique("compile_mode", _apply, compiled_step)


class _BlockCompiler:
    """Serves all blocks of one class. Tries for one graph first, so that a graph break is known and not silent."""

    def __init__(
        self, forward: Forward, checkpoint: BlockCheckpoint | None, backend: Any, record: Compiled, whole: bool
    ) -> None:
        self.forward, self.checkpoint, self.backend = forward, checkpoint, backend
        self.record, self.whole = record, whole
        if checkpoint and checkpoint.offloads:  # which has to see the block's inputs being saved
            self.compiled = checkpoint.around(self._compile(checkpoint.plain, fullgraph=whole))
        else:
            self.compiled = self._compile(forward, fullgraph=whole)
        self.has_graphs = False

    def as_forward(self) -> Forward:
        return lambda module, *args, **kwargs: self.run(module, args, kwargs)

    def run(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        graphs_before = self.record.graphs
        try:
            output = self.compiled(module, *args, **kwargs)
        except private.untraceable_errors() as error:
            if not self.whole:
                raise
            self._allow_breaks(type(module).__name__, first_line(error))
            output = self.compiled(module, *args, **kwargs)
        self.has_graphs |= self.whole or self.record.graphs > graphs_before
        if self.has_graphs:
            self.record.blocks.add(module)
        return output

    def _allow_breaks(self, name: str, cause: str) -> None:
        self.whole = False
        outcome = "is compiled in pieces"
        if self.checkpoint is None:
            self.compiled = self._compile(self.forward, fullgraph=False)
        elif self.checkpoint.selective or self.checkpoint.captured:
            self.compiled, self.has_graphs = self.forward, False
            outcome = "is not compiled, since this checkpointing has to see its operators"
        else:  # a break inside a compiled checkpoint would send the whole block back to eager
            self.compiled = self.checkpoint.around(self._compile(self.checkpoint.plain, fullgraph=False))
        self.record.graph_breaks[name] = f"{outcome}: {cause}"
        warnings.warn(f"{name} has a graph break and {outcome}: {cause}", stacklevel=2)

    def _compile(self, forward: Forward, fullgraph: bool) -> Forward:
        def entry(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            return forward(module, *args, **kwargs)

        # Dynamo caches by code object, and remembers shapes by its name. With its own, no other class or run counts
        # against this one's limit or makes its kernels dynamic.
        code = entry.__code__.replace(co_name=f"block_{next(_numbers)}")
        fresh = types.FunctionType(code, entry.__globals__, closure=entry.__closure__)
        return torch.compile(fresh, backend=self.backend, fullgraph=fullgraph)
