"""Activation checkpointing: a block saves only its inputs, and runs again when the backward pass reaches it.

This is `torch.utils.checkpoint` around each block's forward method, with one addition: the second run leaves no trace.
torch rewinds its own random state for it. Here the block's buffers and Python's `random` are rewound too, so that
BatchNorm does not count a batch twice and a layer that is dropped at random is dropped both times. So are the
objects among its arguments, such as a cache (argument_state.py).

kept_results.py has checkpointing=selective, and offload.py has checkpointing=offload.
"""

import functools
import random
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from optforge.errors import RecipeError
from optforge.runtime import private
from optforge.techniques.blocks import select_modules
from optforge.techniques.checkpointing.argument_state import ArgumentState
from optforge.techniques.checkpointing.kept_results import KeptResults, is_costly, is_random
from optforge.techniques.checkpointing.offload import InputOffloader
from optforge.techniques.huggingface import drop_generation_cache
from optforge.techniques.patches import Forward, forward_of
from optforge.techniques.technique import Technique, Transformed


def _apply(target: Transformed) -> None:
    settings = target.recipe.checkpointing
    if not settings.is_on or target.optimizer is None:
        return
    drop_generation_cache(target.model, target.patches)
    blocks = _blocks_to_checkpoint(target)

    offloader = None
    if settings.offloads:
        offloader = InputOffloader(target.device)
        if target.device.type == "cpu":
            warnings.warn("On a CPU, checkpointing=offload saves nothing over checkpointing=full.", stacklevel=2)

    for block in blocks:
        checkpointed = Checkpointed(
            plain=forward_of(block),
            selective=settings.keeps_matmuls,
            captured=target.recipe.cuda_graphs.is_on,
            offloader=offloader,
        )
        target.checkpointed[block] = checkpointed
        target.patches.set_forward(block, checkpointed.around(checkpointed.plain))


CHECKPOINTING = Technique("checkpointing", _apply)


def _blocks_to_checkpoint(target: Transformed) -> list[nn.Module]:
    settings = target.recipe.checkpointing
    blocks = target.blocks
    if settings.modules:
        blocks = select_modules(target.model, settings.modules, "checkpointing.modules")
    if not blocks:
        raise RecipeError(
            f"checkpointing={settings.name} found no repeated blocks in {type(target.model).__name__}. "
            "Name what to wrap with checkpointing.modules=[ClassName], or use checkpointing=none."
        )
    if settings.blocks is not None:
        if settings.blocks > len(blocks):
            raise RecipeError(
                f"checkpointing.blocks={settings.blocks}, but there are {len(blocks)}. Use that, or fewer."
            )
        blocks = blocks[: settings.blocks]
    if settings.skips_every_other:
        blocks = blocks[::2]
    return blocks


@dataclass(frozen=True)
class Checkpointed:
    """How one block is checkpointed.

    Attributes:
        plain: The block's forward method without the checkpoint.
        selective: Whether the results of matmuls and attention are kept.
        captured: Whether the step is a CUDA graph. A graph cannot rewind the random state, so random results are kept.
        offloader: What moves the block's inputs to the host, under checkpointing=offload.
    """

    plain: Forward
    selective: bool
    captured: bool
    offloader: InputOffloader | None = None

    @property
    def offloads(self) -> bool:
        """Whether the block's inputs wait in host memory."""
        return self.offloader is not None

    def around(self, inner: Forward) -> Forward:
        """Returns a forward method that runs `inner`, which is `plain` or a compiled form of it, under a checkpoint."""
        compiled_options: dict[str, Any] = {}
        if self.selective or self.captured:
            compiled_options["context_fn"] = _compiled_context_fn(self.selective, self.captured)

        def forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            if not torch.is_grad_enabled():
                return inner(module, *args, **kwargs)

            if torch.compiler.is_compiling():
                # The compiler recomputes from its own graph, which has no side effects to rewind.
                return checkpoint(
                    lambda *given: inner(module, *given, **kwargs), *args, use_reentrant=False, **compiled_options
                )

            # The keyword arguments go to `checkpoint` by position too, since their tensors tell it which device's
            # random state to keep. `run` must hold neither `args` nor `kwargs`, or offloading would free nothing.
            values = (*args, *kwargs.values())
            positional_count = len(args)
            keywords = list(kwargs)

            def run(*given: Any) -> Any:
                by_keyword = dict(zip(keywords, given[positional_count:], strict=True))
                return inner(module, *given[:positional_count], **by_keyword)

            state = ArgumentState(values)
            offloading = nullcontext() if self.offloader is None else self.offloader.offloading(values)
            with offloading:
                return checkpoint(
                    run,
                    *values,
                    use_reentrant=False,
                    preserve_rng_state=not self.captured,
                    context_fn=lambda: _eager_contexts(module, state, self.selective, self.captured),
                )

        return forward


@functools.cache
def _compiled_context_fn(keeps_costly: bool, keeps_random: bool) -> Callable[[], Any]:
    """Returns torch's own selective checkpointing. It is cached, so that all blocks share their compiled code."""

    def policy(_: Any, operator: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
        if not hasattr(operator, "tags"):  # It is a higher-order operator.
            return CheckpointPolicy.PREFER_RECOMPUTE
        if keeps_costly and is_costly(operator):
            return CheckpointPolicy.MUST_SAVE
        if keeps_random and is_random(operator, args, kwargs):
            return CheckpointPolicy.MUST_SAVE
        return CheckpointPolicy.PREFER_RECOMPUTE

    def context_fn() -> Any:
        return create_selective_checkpoint_contexts(policy)

    return context_fn


class _ReusableContext(ExitStack):
    """Enters new contexts from its `makers` each time. A second backward pass enters the recomputation's again."""

    def __init__(self) -> None:
        super().__init__()
        self.makers: list[Callable[[], AbstractContextManager[Any]]] = []

    def __enter__(self) -> "_ReusableContext":
        for make in self.makers:
            self.enter_context(make())
        return self


def _eager_contexts(
    module: nn.Module, arguments: ArgumentState, keeps_costly: bool, keeps_random: bool
) -> tuple[_ReusableContext, _ReusableContext]:
    """Returns the contexts for one call's forward pass and for its recomputation. It runs just before the first."""
    in_forward = _ReusableContext()
    in_recomputation = _ReusableContext()

    buffers = {(owner, name): getattr(owner, name).clone() for owner, name in private.stored_buffers(module)}
    in_recomputation.makers.append(functools.partial(_rewound, buffers, random.getstate()))
    in_recomputation.makers.append(arguments.rewound)
    if keeps_costly or keeps_random:
        results = KeptResults(keeps_costly, keeps_random)
        in_forward.makers.append(results.keeping)
        in_recomputation.makers.append(results.reusing)
    return in_forward, in_recomputation


@contextmanager
def _rewound(buffers: dict[tuple[nn.Module, str], Tensor], python_random_state: tuple[Any, ...]) -> Iterator[None]:
    """Runs its body on copies of the buffers as they were, and with Python's random state as it was."""
    present_buffers = {(owner, name): getattr(owner, name) for owner, name in buffers}
    present_random_state = random.getstate()
    random.setstate(python_random_state)
    for (owner, name), value in buffers.items():
        setattr(owner, name, value.clone())
    try:
        yield
    finally:
        random.setstate(present_random_state)
        for (owner, name), value in present_buffers.items():
            setattr(owner, name, value)
