"""Finds out whether a model's records stay apart, by running a copy of it both ways.

The copy has random fp32 weights. So the answer needs no collective, and hangs neither on rounding nor on a weight that
happens to be zero before training.
"""

import functools
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from optforge.errors import RecipeError, first_line
from optforge.kernels.varlen_attention import as_mask, in_transformers, varlen_attention
from optforge.runtime import private
from optforge.runtime.quiet import no_logging
from optforge.runtime.trees import tensors_in
from optforge.techniques.blocks import find_blocks
from optforge.techniques.huggingface import causal_part, pretrained_parts
from optforge.techniques.unpad.rows import Form, Packed, Padded
from optforge.tracing.weightless import lacks_values, weightless_copy

_LENGTHS = (5, 8, 3)
_WEIGHTS_TRIED = 2**26  # past this many, only blocks of a new kind run
_AGREEMENT = 1e-3
_EXPERT_OFFSET = 4  # elements, which keeps each expert's matrix aligned to 16 bytes
_HEAD_SIZE = 64  # with which a kernel is tried
_LEAK = "its records reach each other outside of attention, or it does not follow position_ids"


class Decoder(NamedTuple):
    """What takes input_ids, attention_mask and position_ids to the input of the vocabulary head."""

    module: nn.Module
    method: str

    @property
    def window(self) -> float:
        """How far back all of its layers attend."""
        config = getattr(self.module, "config", None)
        sizes = (getattr(config, name, None) for name in ("sliding_window", "attention_chunk_size"))
        return min(filter(None, sizes), default=float("inf"))

    @property
    def without_cache(self) -> dict[str, Any]:
        """The argument that a run adds to a batch that it unpads or that is packed."""
        return {"use_cache": False} if self.method == "forward" else {}

    def taking_cu_seqlens(self) -> AbstractContextManager[None]:
        return in_transformers() if self.method == "forward" else nullcontext()


def decoder_of(model: nn.Module) -> Decoder | None:
    if pretrained_parts(model):
        part = causal_part(model)
        found = part and part.get_decoder()
        return Decoder(found, "forward") if found is not part and found in pretrained_parts(part) else None
    found = next((module for module in model.modules() if hasattr(module, "decode_records")), None)
    return None if found is None else Decoder(found, "decode_records")


class UnpadParityCheck:
    """Make it before the model is changed. Each trial runs when it is first asked for."""

    def __init__(self, decoder: Decoder) -> None:
        self._found: dict[str, str | None] = {}
        self._copy: Decoder | str
        try:
            self._copy = Decoder(weightless_copy(decoder.module, ""), decoder.method)
        except RecipeError as error:
            self._copy = str(error).strip()

    def against(self, form: Form) -> str | None:
        """Why attention by record would not give this model's own outputs, if it would not."""
        return self._tried(form, functools.partial(_both_ways, form))

    def mismatch_when_packed(self) -> str | None:
        """Why the model as it is would not keep packed records apart, if it would not."""
        return self._tried("apart", _packed_and_alone)

    @functools.cached_property
    def heads_with_dropout(self) -> set[tuple[int, int]]:
        """The head sizes of the query and of the value, for each attention that has dropout in training."""
        if isinstance(self._copy, str):
            return set()
        try:
            with runnable(self._copy.module), _DropoutWatcher() as watcher:
                self._copy.module.train()
                getattr(*self._copy)(input_ids=_tokens())
        except Exception:  # whatever the model's own code raises; then it may have dropout
            return {(_HEAD_SIZE, _HEAD_SIZE)}
        return watcher.head_sizes

    def _tried(self, name: str, trial: Callable[[Decoder], tuple[Tensor, Tensor]]) -> str | None:
        if isinstance(self._copy, str):
            return self._copy
        if name not in self._found:
            try:
                with runnable(self._copy.module):
                    self._found[name] = None if _agree(*trial(self._copy), _AGREEMENT) else _LEAK
            except Exception as error:  # whatever the model's own code raises
                cause = f"{type(error).__name__}: {first_line(error)[:120]}"
                self._found[name] = f"it does not run record by record ({cause})"
        return self._found[name]


class _DropoutWatcher(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.head_sizes: set[tuple[int, int]] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", None) == "scaled_dot_product_attention":
            given = dict(zip(("query", "key", "value", "attn_mask", "dropout_p"), args, strict=False)) | kwargs
            if given.get("dropout_p"):
                self.head_sizes.add((given["query"].shape[-1], given["value"].shape[-1]))
        return func(*args, **kwargs)


@functools.cache
def against_kernel(device: torch.device, dtype: torch.dtype) -> str | None:
    """Holds a GPU's variable-length kernel against the CPU's loop, forward and backward."""
    results = []
    try:
        for place, precision in ((torch.device("cpu"), torch.float32), (device, dtype)):
            with torch.enable_grad(), torch.autocast(place.type, enabled=False):
                query, key, value, bounds = _trial_operands(place, precision, _HEAD_SIZE, _HEAD_SIZE)
                mixed = varlen_attention(query, key, value, bounds)
                gradients = torch.autograd.grad(mixed.square().sum(), (query, key, value))
            results.append(torch.cat([each.detach().float().cpu().flatten() for each in (mixed, *gradients)]))
    except RuntimeError as error:
        return f"torch has no variable-length attention for this GPU ({first_line(error)[:120]})"
    return None if _agree(results[0], results[1], 5e-2) else "this GPU's variable-length attention gives wrong results"


@functools.cache
def against_dropout(device: torch.device, dtype: torch.dtype, query_size: int, value_size: int) -> str | None:
    """Checks that the kernel's backward pass drops the attention weights that its forward pass dropped.

    torch's memory-efficient kernel places its random numbers by the longest key, which its forward pass takes for zero
    when it is given cu_seqlens. The output is linear in the values, so with the same weights in both passes the values
    times their gradients add up to what the outputs times theirs do.
    """
    gpus = [device] if device.type == "cuda" else []
    with torch.random.fork_rng(gpus), torch.enable_grad(), torch.autocast(device.type, enabled=False):
        query, key, value, bounds = _trial_operands(device, dtype, query_size, value_size)
        mixed = varlen_attention(query, key, value, bounds, dropout=0.5)
        (gradient,) = torch.autograd.grad(mixed, value, mixed.detach())
    expected = mixed.detach().float().square().sum()
    found = (value.detach().float() * gradient.float()).sum()
    if _agree(expected, found, 5e-2):
        return None
    return "the model has attention dropout, whose gradient this GPU's variable-length attention gets wrong"


def _trial_operands(device: torch.device, dtype: torch.dtype, query_size: int, value_size: int) -> list[Tensor]:
    """A query, a key, a value and their bounds, with grouped queries and an empty record."""
    generator = torch.Generator().manual_seed(0)
    operands = []
    for heads, size in ((4, query_size), (2, query_size), (2, value_size)):
        values = torch.randn(1, heads, 40, size, generator=generator, device="cpu")
        operands.append(values.to(device, dtype).requires_grad_())
    return [*operands, as_mask(torch.tensor([0, 9, 9, 37, 40], device=device), max_seqlen=28)]


def _agree(expected: Tensor, found: Tensor, tolerance: float) -> bool:
    return bool((expected - found).abs().max() < tolerance * expected.abs().max())


def _hidden(output: Any) -> Tensor:
    return tensors_in(output)[0]


def _tokens() -> Tensor:
    return torch.randint(3, 16, (len(_LENGTHS), max(_LENGTHS)))


def _in_one_row(tokens: Tensor) -> dict[str, Tensor]:
    real = torch.arange(tokens.shape[1]) < torch.tensor(_LENGTHS)[:, None]
    return {"input_ids": tokens[real][None], "position_ids": real.nonzero()[None, :, 1]}


def _both_ways(form: Form, decoder: Decoder) -> tuple[Tensor, Tensor]:
    call, tokens = getattr(*decoder), _tokens()
    real = torch.arange(tokens.shape[1]) < torch.tensor(_LENGTHS)[:, None]
    real = real.flip(1) if form == "left" else real
    rows = Packed(len(_LENGTHS), max(_LENGTHS)) if form == "packed" else Padded(real.numpy())
    inputs = _in_one_row(tokens) if form == "packed" else {"input_ids": tokens, "attention_mask": real.long()}
    inputs |= decoder.without_cache
    expected = _hidden(call(**inputs))
    with decoder.taking_cu_seqlens():
        found = _hidden(rows.call(call, inputs))
    return (expected, found) if isinstance(rows, Packed) else (expected[rows.computed], found[rows.computed])


def _packed_and_alone(decoder: Decoder) -> tuple[Tensor, Tensor]:
    call, tokens = getattr(*decoder), _tokens()
    alone = [_hidden(call(input_ids=row[None, :length])) for row, length in zip(tokens, _LENGTHS, strict=True)]
    return torch.cat(alone, 1), _hidden(call(**_in_one_row(tokens), **decoder.without_cache))


@contextmanager
def runnable(model: nn.Module) -> Iterator[None]:
    """Gives the copy its weights for as long as it runs."""
    tensors = [t for t in (*model.parameters(), *model.buffers()) if t.is_floating_point() and lacks_values(t)]
    empty = [tensor.data for tensor in tensors]
    for module in model.modules():
        private.drop_forward_hooks(module)  # they are the user's, and would take this for a batch
    _skip_repeats(model)
    with (
        torch.random.fork_rng(devices=[]),
        torch.no_grad(),
        torch.device("cpu"),
        torch.autocast("cpu", enabled=False),
        no_logging(),
        warnings.catch_warnings(action="ignore"),
    ):
        torch.default_generator.manual_seed(0)
        for tensor in tensors:
            tensor.data = _random_like(tensor)
        try:
            model.eval().float()
            yield
        finally:
            for tensor, data in zip(tensors, empty, strict=True):
                tensor.data = data


def _random_like(tensor: Tensor) -> Tensor:
    """The rows of a matrix overlap, so even a large model takes almost no memory.

    A grouped matmul needs each expert's matrix in one piece, so there the experts overlap instead.
    """
    if tensor.ndim == 3:
        experts, rows, columns = tensor.shape
        values = torch.randn(rows * columns + experts * _EXPERT_OFFSET, dtype=torch.float32) / max(1, columns) ** 0.5
        return values.as_strided(tensor.shape, (_EXPERT_OFFSET, columns, 1))
    values = torch.randn(sum(tensor.shape) + 1, dtype=torch.float32)
    values = values / max(1, tensor.shape[-1]) ** 0.5 if tensor.ndim > 1 else 1 + values / 4
    return values.as_strided(tensor.shape, (1,) * tensor.ndim)


def _skip_repeats(model: nn.Module) -> None:
    """A skipped block hands on the output of the last one that ran."""
    kinds, weights, last = set(), 0, [None]
    for block in find_blocks(model):
        kind = (*map(type, block.modules()), *(weight.shape for weight in block.parameters()))
        weights += sum(weight.numel() for weight in block.parameters())
        if kind in kinds and weights > _WEIGHTS_TRIED:
            block.forward = lambda *_, **__: last[0]
        else:
            block.register_forward_hook(lambda _, __, output: last.__setitem__(0, output))
        kinds.add(kind)
