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

from optforge.errors import RecipeError, first_line
from optforge.runtime import private
from optforge.runtime.quiet import no_logging
from optforge.runtime.trees import tensors_in
from optforge.techniques.blocks import find_blocks
from optforge.techniques.huggingface import causal_part, pretrained_parts
from optforge.techniques.unpad.record_attention import as_mask, attend_by_record, in_transformers
from optforge.techniques.unpad.rows import Form, Packed, Padded
from optforge.tracing.weightless import lacks_values, weightless_copy

_LENGTHS = (5, 8, 3)
_WEIGHTS_TRIED = 2**26  # past this many, only blocks of a new kind run
_AGREEMENT = 1e-3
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

    def taking_bounds(self) -> AbstractContextManager[None]:
        return in_transformers() if self.method == "forward" else nullcontext()


def decoder_of(model: nn.Module) -> Decoder | None:
    if pretrained_parts(model):
        part = causal_part(model)
        found = part and (
            part.get_decoder() if hasattr(part, "get_decoder") else part.base_model
        )  # as in transformers 4
        return Decoder(found, "forward") if found is not part and found in pretrained_parts(part) else None
    found = next((module for module in model.modules() if hasattr(module, "decode_records")), None)
    return None if found is None else Decoder(found, "decode_records")


class Evidence:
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

    def against_packing(self) -> str | None:
        """Why the model as it is would not keep packed records apart, if it would not."""
        return self._tried("apart", _packed_and_alone)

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


@functools.cache
def against_kernel(device: torch.device, dtype: torch.dtype) -> str | None:
    """Holds a GPU's variable-length kernel against the CPU's loop, forward and backward."""
    generator, results = torch.Generator().manual_seed(0), []
    operands = [torch.randn(1, heads, 40, 64, generator=generator, device="cpu") for heads in (4, 2, 2)]
    try:
        for place, precision in ((torch.device("cpu"), torch.float32), (device, dtype)):
            with torch.enable_grad(), torch.autocast(place.type, enabled=False):
                leaves = [each.to(place, precision, copy=True).requires_grad_() for each in operands]
                mixed = attend_by_record(
                    leaves[0], leaves[1], leaves[2], as_mask(torch.tensor([0, 9, 9, 37, 40], device=place))
                )
                gradients = torch.autograd.grad(mixed.square().sum(), leaves)
            results.append(torch.cat([each.detach().float().cpu().flatten() for each in (mixed, *gradients)]))
    except RuntimeError as error:
        return f"torch has no variable-length attention for this GPU ({first_line(error)[:120]})"
    return None if _agree(results[0], results[1], 5e-2) else "this GPU's variable-length attention gives wrong results"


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
    rows = Packed(len(_LENGTHS)) if form == "packed" else Padded(real.numpy())
    inputs = _in_one_row(tokens) if form == "packed" else {"input_ids": tokens, "attention_mask": real.long()}
    expected = _hidden(call(**inputs))
    with decoder.taking_bounds():
        found = _hidden(rows.call(call, inputs))
    return (expected, found) if isinstance(rows, Packed) else (expected[rows.computed], found[rows.computed])


def _packed_and_alone(decoder: Decoder) -> tuple[Tensor, Tensor]:
    call, tokens = getattr(*decoder), _tokens()
    alone = [_hidden(call(input_ids=row[None, :length])) for row, length in zip(tokens, _LENGTHS, strict=True)]
    return torch.cat(alone, 1), _hidden(call(**_in_one_row(tokens)))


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
    """The rows of a matrix overlap, so even a large model takes almost no memory."""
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
