"""Activation checkpointing whose recomputation leaves no trace."""

import itertools
import random
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from optforge.errors import RecipeError
from optforge.runtime import private
from optforge.techniques.blocks import select_modules
from optforge.techniques.checkpointing.host_stash import HostStash
from optforge.techniques.checkpointing.kept_results import KeptResults, is_costly, is_random
from optforge.techniques.huggingface import drop_generation_cache
from optforge.techniques.patches import Forward, forward_of
from optforge.techniques.technique import Technique, Transformed


@dataclass(frozen=True)
class Checkpointed:
    plain: Forward
    selective: bool
    captured: bool  # a CUDA graph cannot save and restore the random state, so the random results are kept instead
    stash: HostStash | None = None

    @property
    def offloads(self) -> bool:
        return self.stash is not None

    def around(self, inner: Forward) -> Forward:
        keep_costly, keep_random = self.selective, self.captured
        traced_options: dict[str, Any] = {}
        if keep_costly or keep_random:
            traced_options["context_fn"] = _TRACED_CONTEXTS[keep_costly, keep_random]

        def forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            if not torch.is_grad_enabled():
                return inner(module, *args, **kwargs)

            if torch.compiler.is_compiling():
                return checkpoint(
                    lambda *given: inner(module, *given, **kwargs), *args, use_reentrant=False, **traced_options
                )
            # Keyword tensors are passed too: they tell checkpoint which device's random state to keep.
            values, count, names = (*args, *kwargs.values()), len(args), list(kwargs)

            def run(*given: Any) -> Any:
                return inner(module, *given[:count], **dict(zip(names, given[count:], strict=True)))

            with self.stash.parking(values) if self.stash else nullcontext():
                return checkpoint(
                    run,
                    *values,
                    use_reentrant=False,
                    preserve_rng_state=not keep_random,
                    context_fn=lambda: _eager_contexts(module, keep_costly, keep_random),
                )

        return forward


def _apply(target: Transformed) -> None:
    model, blocks, settings = target.model, target.blocks, target.recipe.checkpointing
    if not (settings.is_on and target.optimizer):
        return
    drop_generation_cache(model, target.patches)
    if settings.modules:
        blocks = select_modules(model, settings.modules, "checkpointing.modules")
    if not blocks:
        raise RecipeError(
            f"checkpointing={settings.name} found no repeated blocks in {type(model).__name__}. "
            "Name what to wrap with checkpointing.modules=[ClassName], or use checkpointing=none."
        )
    if settings.blocks and settings.blocks > len(blocks):
        raise RecipeError(f"checkpointing.blocks={settings.blocks}, but there are {len(blocks)}. Use that, or fewer.")
    stash = HostStash(target.device) if settings.offloads else None
    if stash and target.device.type == "cpu":
        warnings.warn("On a CPU, checkpointing=offload saves nothing over checkpointing=full.", stacklevel=2)
    for block in blocks[: settings.blocks : 2 if settings.skips_every_other else 1]:
        how = Checkpointed(forward_of(block), settings.keeps_matmuls, target.recipe.cuda_graphs.is_on, stash)
        target.checkpointed[block] = how
        target.patches.set_forward(block, how.around(how.plain))


CHECKPOINTING = Technique("checkpointing", _apply)


def _contexts_keeping(costly: bool, random_results: bool) -> Any:
    def policy(_: Any, operator: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
        known = hasattr(operator, "tags")  # not a higher-order operator
        keep = known and ((costly and is_costly(operator)) or (random_results and is_random(operator, args, kwargs)))
        return CheckpointPolicy.MUST_SAVE if keep else CheckpointPolicy.PREFER_RECOMPUTE

    def contexts() -> Any:
        return create_selective_checkpoint_contexts(policy)

    return contexts


_TRACED_CONTEXTS = {keeps: _contexts_keeping(*keeps) for keeps in itertools.product((False, True), repeat=2)}


class _Stack(ExitStack):
    """Can be entered again, as a second backward pass needs."""

    def __init__(self) -> None:
        super().__init__()
        self.parts: list[Any] = []

    def __enter__(self) -> "_Stack":
        for make in self.parts:
            self.enter_context(make())
        return self


def _eager_contexts(module: nn.Module, keep_costly: bool, keep_random: bool) -> tuple[_Stack, _Stack]:
    first, again = _Stack(), _Stack()
    buffers = {slot: getattr(*slot).clone() for slot in private.stored_buffers(module)}
    python_random = random.getstate()
    again.parts.append(lambda: _rewound(buffers, python_random))
    if keep_costly or keep_random:
        results = KeptResults(keep_costly, keep_random)
        first.parts.append(results.keeping)
        again.parts.append(results.reusing)
    return first, again


@contextmanager
def _rewound(buffers: dict[tuple[nn.Module, str], torch.Tensor], python_random: Any) -> Iterator[None]:
    """Recompute on copies of the buffers as they were, or BatchNorm would count each batch twice."""
    now, random_now = {slot: getattr(*slot) for slot in buffers}, random.getstate()
    random.setstate(python_random)
    for slot, value in buffers.items():
        setattr(*slot, value.clone())
    try:
        yield
    finally:
        random.setstate(random_now)
        for slot, value in now.items():
            setattr(*slot, value)
