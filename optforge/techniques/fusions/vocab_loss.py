"""A vocabulary head whose logits are computed only if something other than a cross-entropy reads them.

The head returns a stand-in. Reshaping it, slicing its rows, widening, scaling or capping it gives another stand-in,
and a plain cross-entropy of it is the chunked loss. Any other use computes the real logits and carries on with them. So
the loss is fused exactly where it is the same loss, whoever wrote it, and no output is taken away.
"""

import functools
import inspect
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from optforge.errors import RecipeError
from optforge.interface import IGNORE
from optforge.kernels.linear_cross_entropy import LogitTransform, LossOptions, LossShards, chunked_cross_entropy
from optforge.runtime import private
from optforge.runtime.scattered import METADATA, RESHAPES, gathered
from optforge.runtime.trees import map_tensors
from optforge.runtime.world import tracing_alone
from optforge.techniques.cpu.matmul import addmm_needs_scratch
from optforge.techniques.huggingface import causal_part, pretrained_parts
from optforge.techniques.patches import forward_of
from optforge.techniques.precision import mixed_dtypes
from optforge.techniques.technique import Transformed

_SCALINGS = {Tensor.mul: 1, Tensor.__mul__: 1, torch.mul: 1, Tensor.div: -1, Tensor.__truediv__: -1, torch.div: -1}


class VocabularyLoss:
    def __init__(self, head: nn.Linear, target: Transformed, shards: LossShards | None = None) -> None:
        self.shards = shards
        patches, self.unpadding, self.compiled = target.patches, target.unpadding, target.recipe.compile_mode.is_on
        self.on_fused = functools.partial(target.note_fusion, "vocab_loss")
        # A graph has fixed shapes, and an estimate is of a batch that is all labels.
        self.skips_unlabelled = not (target.recipe.cuda_graphs.is_on or tracing_alone.get())
        self.saves_memory = target.recipe.checkpointing.is_on
        self.stand_ins: list[weakref.ref[LazyLogits]] | None = None
        plain = forward_of(head)

        @torch.compiler.disable
        def forward(module: nn.Linear, hidden: Tensor) -> Tensor:
            if self.stand_ins is None or not hidden.numel() or module.weight.dtype == torch.float64:
                return plain(module, hidden)
            return _Projection(self, module, hidden).stand_in(hidden, None, None)

        patches.set_forward(head, forward)
        if self.compiled:
            private.never_trace(LazyLogits)

    @contextmanager
    def deferring(self) -> Iterator[None]:
        """Stand-ins are made only in here. One that is still held at the end is computed, before the weights change."""
        self.stand_ins = []
        try:
            yield
            for reference in self.stand_ins:
                if (kept := reference()) is None:
                    continue
                if self.shards:  # the ranks may not all hold it still, and gathering it takes all
                    kept.derive = _refuse_late_read
                else:
                    kept.computed()
        finally:
            self.stand_ins = None


def _refuse_late_read() -> Tensor:
    raise RecipeError("Ranks that share a sample keep no logits past loss_fn. Read them there, as by .detach().")


def find_vocabulary_head(model: nn.Module) -> nn.Linear | None:
    owner = causal_part(model) if pretrained_parts(model) else model
    head = getattr(owner, "get_output_embeddings", lambda: None)()
    if type(head) is not nn.Linear:
        return None
    # Among weights of several dtypes, a layer is made to cast its input first. The chunked loss does that too.
    forward = inspect.unwrap(forward_of(head), stop=lambda wrapper: wrapper.__globals__ is not vars(mixed_dtypes))
    return head if forward is nn.Linear.forward else None


class _Projection:
    """One call of the head."""

    def __init__(self, owner: VocabularyLoss, head: nn.Linear, hidden: Tensor) -> None:
        self.owner, self.hidden, self.weight, self.bias = owner, hidden, head.weight, head.bias
        kind = hidden.device.type
        self.dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else head.weight.dtype
        self.grad_enabled = torch.is_grad_enabled()
        self.hidden_version = private.version(hidden)
        self.was_computed = False

    def stand_in(
        self,
        hidden: Tensor,
        dtype: torch.dtype | None,
        derive: Callable[[], Tensor] | None,
        logit_transform: LogitTransform | None = None,
    ) -> "LazyLogits":
        shards, rows = self.owner.shards, getattr(hidden, "blank", hidden)
        vocabulary = shards.vocabulary if shards else len(self.weight)
        blank = _Placeholder.apply(rows, self.weight, self.bias, dtype or self.dtype, vocabulary)
        lazy = blank.as_subclass(LazyLogits)
        lazy.logit_transform = logit_transform
        lazy.projection, lazy.hidden, lazy.derive, lazy.value = self, hidden, derive or self._logits, None
        if self.owner.stand_ins is not None:
            self.owner.stand_ins.append(weakref.ref(lazy))
        return lazy

    def _logits(self) -> Tensor:
        if private.version(self.hidden) != self.hidden_version:
            raise RuntimeError("The input of the vocabulary head was changed in place. Use fusion.vocab_loss=false.")
        self.was_computed = True
        return self.logits_of(self.hidden)

    def logits_of(self, hidden: Tensor) -> Tensor:
        with torch.autocast(self.hidden.device.type, enabled=False):
            bias = None if self.bias is None else self.bias.to(self.dtype)
            logits = F.linear(gathered(hidden).to(self.dtype), self.weight.to(self.dtype), bias)
        shards = self.owner.shards
        return shards.tensor.gather_features(logits, shards.vocabulary) if shards else logits


class _Placeholder(torch.autograd.Function):
    """Has the logits' shape and no memory. Its backward serves custom autograd functions, which take it as it is."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, vocabulary: int
    ) -> Tensor:
        ctx.save_for_backward(hidden, weight)
        return hidden.new_full((), float("nan"), dtype=dtype).expand(*hidden.shape[:-1], vocabulary)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight = (tensor.to(upstream.dtype) for tensor in ctx.saved_tensors)
        if upstream.shape[-1] != len(weight):
            raise RecipeError("Each tensor rank has some of the logits. Pass a .clone() to a torch.autograd.Function.")
        rows = upstream.reshape(-1, len(weight))
        d_weight = rows.t() @ hidden.reshape(len(rows), -1) if ctx.needs_input_grad[1] else None
        return upstream @ weight, d_weight, rows.sum(0) if ctx.needs_input_grad[2] else None, None, None


class LazyLogits(Tensor):
    projection: _Projection
    hidden: Tensor
    derive: Callable[[], Tensor]
    value: Tensor | None
    logit_transform: LogitTransform | None

    def computed(self) -> Tensor:
        if self.value is None:
            with torch.set_grad_enabled(self.projection.grad_enabled):
                self.value = self.derive()
        return self.value

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        first = args[0] if args else None
        # Once the logits exist they may have been changed in place, so only they can be trusted.
        if isinstance(first, LazyLogits) and not first.projection.was_computed:
            if func in METADATA:
                with private.plain_tensor_functions():
                    return func(*args, **kwargs)
            if torch.is_grad_enabled() == first.projection.grad_enabled:
                shortcut = _fused_loss if func is F.cross_entropy else _derived
                if (result := shortcut(func, first, args[1:], kwargs)) is not None:
                    return result
        args, kwargs = map_tensors(lambda t: t.computed() if isinstance(t, LazyLogits) else t, (args, kwargs))
        return func(*args, **kwargs)


def _derived(func: Any, lazy: LazyLogits, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    """The stand-in for `func(lazy, ...)`, if that keeps each row of logits whole."""
    hidden, dtype, logit_transform = lazy.hidden, lazy.dtype, lazy.logit_transform
    shape_only = torch.empty(lazy.shape, dtype=dtype, device="meta")
    vocabulary, width = lazy.shape[-1], hidden.shape[-1]
    if func in RESHAPES:
        result = func(shape_only, *args, **kwargs)
        if result.shape[-1] != vocabulary or result.dtype != dtype:
            return None
        hidden = hidden.reshape(*result.shape[:-1], width)
    elif func is Tensor.__getitem__:
        index = args[0] if isinstance(args[0], tuple) else (args[0],)
        if vocabulary == width or not all(isinstance(item, slice | int) or item is ... for item in index):
            return None
        if shape_only[index].shape[-1:] != (vocabulary,) or hidden[index].shape[-1:] != (width,):
            return None
        hidden = hidden[index]
    elif func is Tensor.float or (func is Tensor.to and (*args, *kwargs.values()) == (torch.float32,)):
        dtype = torch.float32
    elif func in _SCALINGS and not kwargs and len(args) == 1 and type(args[0]) in (int, float) and args[0]:
        before, after = logit_transform or LogitTransform()
        factor = args[0] ** _SCALINGS[func]
        logit_transform = LogitTransform(before * factor) if after is None else LogitTransform(before, after * factor)
    elif (
        func in (torch.tanh, Tensor.tanh) and not kwargs and (logit_transform is None or logit_transform.after is None)
    ):
        logit_transform = LogitTransform((logit_transform or LogitTransform()).before, 1.0)
    else:
        return None
    return lazy.projection.stand_in(hidden, dtype, lambda: func(lazy.computed(), *args, **kwargs), logit_transform)


def _fused_loss(_: Any, lazy: LazyLogits, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    unusual = any(kwargs.get(key) is not None for key in ("weight", "size_average", "reduce"))
    reduction, target = kwargs.get("reduction", "mean"), args[0]
    if unusual or len(args) != 1 or kwargs.get("label_smoothing") or reduction not in ("mean", "sum"):
        return None
    if lazy.ndim != 2 or target.dtype != torch.int64 or target.shape != lazy.shape[:1] or not len(target):
        return None
    source = lazy.projection
    if private.version(source.hidden) != source.hidden_version:
        return None
    owner, ignored = source.owner, kwargs.get("ignore_index", IGNORE)
    owner.on_fused()
    most = owner.unpadding.most_labels(len(target)) if owner.unpadding and ignored == IGNORE else None
    options = LossOptions(
        source.dtype,
        ignored,
        reduction == "mean",
        owner.compiled,
        owner.skips_unlabelled,
        most,
        lazy.logit_transform,
        owner.shards,
        owner.saves_memory,
        addmm_needs_scratch(),
    )
    return chunked_cross_entropy(lazy.hidden, source.weight, source.bias, target, options)
