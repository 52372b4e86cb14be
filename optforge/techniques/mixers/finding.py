"""Finds the layers of a decoder that mix positions other than through transformers' attention functions.

They are found by what they do, on the parity check's copy of the decoder (tracing/parity.py). One run notes the call of
every layer that gets hidden states. Then, from the innermost layers outwards, each call is made again with other inputs
at the first positions. A layer *mixes* if its output changes at a later position.

Meanwhile the attention function, and the mixers that are already known, are replaced by code that looks at one position
at a time. So a Llama has no mixer, and a layer does not count as one just for calling one.

A mixer can be *told* about records if, given `seq_idx` and `cu_seq_lens_q`, it passes the same test at a record's
start.
"""

import functools
import inspect
import sys
from collections.abc import Callable, Collection, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from optforge.runtime.trees import map_tensors, tensors_in
from optforge.techniques.blocks import find_blocks
from optforge.techniques.mixers.apart import Arguments, MaskForm, as_arguments, call_with, is_dense_mask
from optforge.techniques.mixers.records import Records
from optforge.techniques.mixers.stand_ins import stand_ins_in, standing_in, told_about
from optforge.techniques.patches import Patches, keeping_training_modes

# No other dimension of a model is likely to have this length.
_LENGTH = 11
_FIRST_TOKENS = slice(0, 5)
_LAST_TOKENS = slice(5, _LENGTH)
# An output that does not depend on an input may still be summed in another order, as in a mixture of experts.
_ROUNDING = 1e-5


class Mixer(NamedTuple):
    """How one layer is kept from mixing records.

    Attributes:
        is_told: Whether it keeps them apart by itself, if it is told where they begin.
        is_causal: Whether padding on the right leaves its outputs as they are.
        mask_form: The dense mask that it got, if it got one.
    """

    is_told: bool
    is_causal: bool
    mask_form: MaskForm | None


class _Call(NamedTuple):
    arguments: Arguments
    output: Any


def find_mixers(decoder: nn.Module, run: Callable[[Tensor], Any], also: Collection[str] = ()) -> dict[str, Mixer]:
    """Returns the outermost mixers below the blocks, by their names in `decoder`.

    Args:
        decoder: A copy of the decoder, with random weights and in eval mode.
        run: It calls that decoder on `input_ids`, without a cache.
        also: The names of layers that have to get their records apart, whatever they do.
    """
    candidates = _candidates(decoder)
    kinds = {module: _kind_of(module) for module in candidates.values()}
    named_kinds = {kinds[module] for name, module in candidates.items() if name in also}
    calls = _noted_calls(list(kinds), run)

    # Layers of one kind share one test. That also serves the blocks that a large model's copy does not run.
    found: dict[Hashable, Mixer | None] = {}
    with Patches() as replaced:
        for module, call in calls.items():  # A layer returns before the one that called it, so it comes first.
            kind = kinds[module]
            if kind not in found:
                is_mixer = kind in named_kinds or _mixes(module, call)
                found[kind] = _describe(module, call) if is_mixer else None
            if found[kind] is not None:
                replaced.set_forward(module, functools.partial(_without_mixing, call.output))

    # The test of being told runs a layer with its own children, so it waits until none is replaced.
    told = {}
    for module, call in calls.items():
        kind = kinds[module]
        if found[kind] is not None and kind not in told:
            told[kind] = kind not in named_kinds and _can_be_told(module, call)

    mixers: dict[str, Mixer] = {}
    for name, module in candidates.items():
        mixer = found.get(kinds[module])
        is_inside_mixer = any(name.startswith(f"{outer}.") for outer in mixers)
        if mixer is not None and not is_inside_mixer:
            mixers[name] = mixer._replace(is_told=told[kinds[module]])
    return mixers


def _candidates(decoder: nn.Module) -> dict[str, nn.Module]:
    """Returns the layers that may be called several times in a pass. A block may not: ranks gather it together."""
    blocks = set(find_blocks(decoder))
    candidates = {}
    for name, module in decoder.named_modules():
        holds_block = any(part in blocks for part in module.modules())
        if module is not decoder and not holds_block and not isinstance(module, nn.Linear | nn.Embedding):
            candidates[name] = module
    return candidates


def _kind_of(module: nn.Module) -> tuple[Any, ...]:
    classes = tuple(type(part) for part in module.modules())
    shapes = tuple(weight.shape for weight in module.parameters())
    switches = tuple((name, value) for name, value in vars(module).items() if isinstance(value, bool | str))
    return classes, shapes, switches


def _noted_calls(modules: list[nn.Module], run: Callable[[Tensor], Any]) -> dict[nn.Module, _Call]:
    """Runs the decoder, and returns the first call of each module that gets an input for each token."""
    calls: dict[nn.Module, _Call] = {}
    running: dict[nn.Module, Arguments] = {}

    # The tensors are copied, since later code may change them in place.
    def before(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        running[module] = map_tensors(Tensor.clone, as_arguments(args, kwargs))

    def after(module: nn.Module, args: Any, output: Any) -> None:
        arguments = running.pop(module, {})
        if any(_is_by_token(tensor) for tensor in tensors_in(arguments)):
            calls.setdefault(module, _Call(arguments, map_tensors(Tensor.clone, output)))

    with ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
            hooks.enter_context(module.register_forward_hook(after))
        run(torch.arange(3, 3 + _LENGTH)[None])  # The lowest ids are often special tokens.
    return calls


def _is_by_token(tensor: Tensor) -> bool:
    return tensor.shape[:2] == (1, _LENGTH) and not is_dense_mask(tensor, _LENGTH)


def _is_hidden_states(tensor: Tensor) -> bool:
    return _is_by_token(tensor) and tensor.is_floating_point() and tensor.ndim > 2


def _without_mixing(noted_output: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Stands in for a known mixer. Each output moves with its own token's inputs, so that mixing around it shows."""
    shift = torch.zeros(1, _LENGTH)
    for tensor in tensors_in((args, kwargs)):
        if _is_hidden_states(tensor):
            shift += tensor.flatten(2).mean(2)

    def shifted(tensor: Tensor) -> Tensor:
        if not _is_hidden_states(tensor):
            return tensor.clone()
        return (tensor.flatten(2) + shift[..., None]).view(tensor.shape)

    return map_tensors(shifted, noted_output)


def _mixes(module: nn.Module, call: _Call) -> bool:
    try:
        with _attention_without_mixing():
            return _reaches(module, call.arguments, changed=_FIRST_TOKENS, watched=_LAST_TOKENS)
    except Exception:  # Its keys are not one for each token, or its code cannot run twice. Neither suits a shared row.
        return True


def _describe(module: nn.Module, call: _Call) -> Mixer:
    mask_form = None
    for name, value in call.arguments.items():
        if is_dense_mask(value, _LENGTH):
            first_query = value[0, 0, 0].tolist()
            mask_form = MaskForm(name, value.dtype, attended=first_query[0], hidden=first_query[-1])
            break
        if isinstance(value, Tensor) and value.shape == (1, _LENGTH + 1) and not value.is_floating_point():
            mask_form = MaskForm(name, value.dtype, attended=0, hidden=0, counts_tokens=True)
            break
    is_causal = not _reaches(module, call.arguments, changed=_LAST_TOKENS, watched=_FIRST_TOKENS)
    return Mixer(is_told=False, is_causal=is_causal, mask_form=mask_form)


def _can_be_told(module: nn.Module, call: _Call) -> bool:
    parameters = inspect.signature(module.forward).parameters.values()
    takes_any_keyword = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
    stand_ins = stand_ins_in(module)
    if not takes_any_keyword or not stand_ins:
        return False
    records = Records(torch.tensor([0, _LAST_TOKENS.start, _LENGTH], dtype=torch.int32), lengths=None)
    told = as_arguments((), told_about(records, 1, _LENGTH))
    try:
        with standing_in(stand_ins), keeping_training_modes(module):
            for is_training in (False, True):  # A layer may call other kernels in training.
                module.train(is_training)
                if _reaches(module, call.arguments, changed=_FIRST_TOKENS, watched=_LAST_TOKENS, told=told):
                    return False
    except Exception:  # transformers raises an error for a kernel that cannot keep records apart.
        return False
    return True


def _reaches(
    module: nn.Module, arguments: Arguments, changed: slice, watched: slice, told: Arguments | None = None
) -> bool:
    """Returns whether other inputs at the `changed` positions give other outputs at the `watched` ones."""
    by_token = [tensor for tensor in tensors_in(arguments) if _is_by_token(tensor)]

    def change(tensor: Tensor) -> Tensor:
        other = tensor.clone()
        if _is_hidden_states(tensor):
            other[:, changed] = torch.randn_like(other[:, changed]) * (tensor.std() + _ROUNDING)
        elif tensor is by_token[0]:  # These are token ids. Integers further on are positions, or a mask.
            other[:, changed] = tensor[:, changed].flip(1)
        return other

    other_arguments = map_tensors(change, arguments)
    with torch.random.fork_rng(devices=[]):  # Both calls get the same dropout.
        before = call_with(module.forward, map_tensors(Tensor.clone, arguments) | (told or {}))
    after = call_with(module.forward, other_arguments | (told or {}))
    for first, second in zip(tensors_in(before), tensors_in(after), strict=True):
        if _is_by_token(first):
            expected = first[:, watched].to(torch.complex64)
            if (expected - second[:, watched]).abs().max() > _ROUNDING * expected.abs().max():
                return True
    return False


@contextmanager
def _attention_without_mixing() -> Iterator[None]:
    """Makes every attention module of `transformers` get `_own_position_only` as its attention function."""
    modeling = sys.modules.get("transformers.modeling_utils")
    if modeling is None:
        yield
        return
    functions = vars(modeling.ALL_ATTENTION_FUNCTIONS)
    previous = functions.get("get_interface")
    functions["get_interface"] = lambda *_: _own_position_only
    try:
        yield
    finally:
        del functions["get_interface"]
        if previous is not None:
            functions["get_interface"] = previous


def _own_position_only(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any
) -> tuple[Tensor, None]:
    """Has the shapes of an attention function, and depends on a token's own query, key and value alone."""
    queries_per_key = query.shape[1] // key.shape[1]
    scores = (query * key.repeat_interleave(queries_per_key, 1)).mean(-1, keepdim=True)
    output = value.repeat_interleave(query.shape[1] // value.shape[1], 1) * scores.tanh()
    return output.transpose(1, 2).contiguous(), None
