"""The parity check: run a model's code as it is and as a technique would change it, and compare the results.

optforge does not keep a list of the models that a technique is right for. It tries the technique on a copy:

    copy = ModelCopy(model)                  # before anything has changed the model
    with copy.with_random_weights(blocks):
        expected = copy.model(tokens)
        found = run_transformed(copy.model, tokens)
    mismatch = compare(expected, found)      # None if the technique keeps the maths

The copy runs on the CPU, with random fp32 weights. So the answer is the same on every rank, and depends neither on
rounding nor on a weight that happens to be zero before training, such as LoRA's B. The copy takes almost no memory,
whatever the size of the model; see `_random_like`.

This file holds what all such checks share. The inputs, the transform and the wording of a mismatch are each
technique's own: see parallel/model_parallel/parity.py, techniques/unpad/parity.py and techniques/fusions/layers/.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from optforge.errors import first_line
from optforge.runtime import private
from optforge.runtime.quiet import no_logging
from optforge.runtime.trees import tensors_in
from optforge.tracing.block_kinds import block_kinds
from optforge.tracing.weightless import lacks_values, weightless_copy

MODEL_TOLERANCE = 1e-3  # for the fp32 output of a whole model, as a share of its largest value
_LAYER_TOLERANCE = 1e-5  # for each element of the fp32 output of one layer
_LONGEST_ERROR = 160  # the characters of an exception's message that a mismatch quotes
_MOST_WEIGHTS_RUN = 2**26  # Past this many weights, only a block of a new kind runs.
_EXPERT_OFFSET = 4  # This many elements keep each expert's matrix aligned to 16 bytes.


@dataclass(frozen=True)
class Mismatch:
    """Says why a parity check failed. `reason` is a clause for the user, such as "its outputs differ"."""

    reason: str

    @classmethod
    def from_error(cls, error: Exception) -> "Mismatch":
        """Returns the mismatch for an exception that the model's code raised during a check."""
        return cls(f"{type(error).__name__}: {first_line(error)[:_LONGEST_ERROR]}")

    def __str__(self) -> str:
        return self.reason


class ModelCopy:
    """A copy of a model on the CPU, which has weights only while a check runs it.

    Args:
        model: The model to copy. No technique may have changed it yet.
        fix: The advice that ends the `RecipeError` if the model cannot be copied.
    """

    def __init__(self, model: nn.Module, fix: str = "") -> None:
        self.model = weightless_copy(model, fix)

    @contextmanager
    def with_random_weights(self, blocks: Sequence[nn.Module]) -> Iterator[None]:
        """Makes the copy runnable: in eval mode, in fp32, without gradients, and with the same weights every time.

        The user's random state is restored afterwards, and nothing that the model logs or warns is shown.

        Args:
            blocks: The copy's repeated blocks, in order. In a large model, only some of each kind are run.
        """
        model = self.model
        tensors = [*model.parameters(), *model.buffers()]
        weightless = {tensor: tensor.data for tensor in tensors if tensor.is_floating_point() and lacks_values(tensor)}
        for module in model.modules():
            private.drop_forward_hooks(module)  # The user's hooks would take the check for a real batch.
        _skip_repeated_blocks(blocks, getattr(model, "config", None))
        with (
            torch.random.fork_rng(devices=[]),
            torch.no_grad(),
            torch.device("cpu"),
            torch.autocast("cpu", enabled=False),
            no_logging(),
            warnings.catch_warnings(action="ignore"),
        ):
            torch.default_generator.manual_seed(0)
            for tensor in weightless:
                tensor.data = _random_like(tensor)
            try:
                model.eval().float()
                yield
            finally:
                for tensor, data in weightless.items():
                    tensor.data = data


def compare(
    expected: Any, found: Any, tolerance: float = MODEL_TOLERANCE, reason: str = "its outputs differ"
) -> Mismatch | None:
    """Compares the results of the plain and the transformed code. Returns None if they agree.

    Args:
        expected: What the plain code gave: a tensor, or any container of tensors.
        found: What the transformed code gave. It has to hold tensors of the same shapes, in the same order.
        tolerance: The largest error allowed in a tensor, as a share of its largest expected value. NaN never agrees.
        reason: What the mismatch says.
    """
    expected_tensors = tensors_in(expected)
    found_tensors = tensors_in(found)
    if [tensor.shape for tensor in expected_tensors] != [tensor.shape for tensor in found_tensors]:
        return Mismatch(reason)
    for plain, transformed in zip(expected_tensors, found_tensors, strict=True):
        error = (plain - transformed).abs().max()
        agrees = error == 0 or error < tolerance * plain.abs().max()
        if not agrees:
            return Mismatch(reason)
    return None


def agrees_elementwise(found: Any, expected: Tensor) -> bool:
    """Returns whether `found` is a tensor whose every element equals that of `expected`, within fp32's rounding.

    This is for a single layer. It is stricter than `compare`, in which large values would hide an error in small ones.
    """
    if not isinstance(found, Tensor) or found.shape != expected.shape:
        return False
    return torch.allclose(found.float(), expected.float(), rtol=_LAYER_TOLERANCE, atol=_LAYER_TOLERANCE)


def float_outputs(output: Any) -> list[Tensor]:
    """Returns the floating-point tensors in a model's output, ready for `compare`.

    Values that are not finite become zero, since a model may mask some of its logits with -inf.
    """
    tensors = [tensor for tensor in tensors_in(output) if tensor.is_floating_point() and tensor.numel()]
    return [tensor.nan_to_num(0, 0, 0) for tensor in tensors]


def output_and_gradients(output: Tensor, inputs: Sequence[Tensor]) -> Tensor:
    """Returns `output` and the gradients of its squared norm by `inputs`, as one flat fp32 tensor on the CPU.

    Comparing two of these checks a function's forward and backward pass at once, on any device and in any dtype.
    """
    gradients = torch.autograd.grad(output.square().sum(), inputs)
    return torch.cat([tensor.detach().float().cpu().flatten() for tensor in (output, *gradients)])


def outcome_of(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Calls a model's code on made-up inputs. Returns its result, or None if it raises or draws random numbers."""
    random_state = torch.get_rng_state()
    try:
        result = function(*args, **kwargs)
    except Exception:  # Code that expects other inputs may raise anything.
        return None
    drew_random_numbers = not torch.equal(random_state, torch.get_rng_state())
    return None if drew_random_numbers else result


def random_values(*shape: int) -> Tensor:
    """Returns normal fp32 values on the CPU. They depend on the shape alone, so every rank gets the same."""
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")


def _random_like(tensor: Tensor) -> Tensor:
    """Returns random values that keep activations near 1, in a view whose elements overlap in memory.

    Every stride is 1, so each row of a matrix is the row before, shifted by one. A 4096 x 4096 matrix then takes 8,193
    numbers. A grouped matmul needs each expert's matrix to be contiguous, so there the experts overlap instead.
    """
    if tensor.ndim == 3:
        experts, rows, columns = tensor.shape
        values = torch.randn(rows * columns + experts * _EXPERT_OFFSET, dtype=torch.float32)
        values = values / max(1, columns) ** 0.5
        return values.as_strided(tensor.shape, (_EXPERT_OFFSET, columns, 1))

    values = torch.randn(sum(tensor.shape) + 1, dtype=torch.float32)
    if tensor.ndim > 1:
        fan_in = max(1, tensor.shape[-1])
        values = values / fan_in**0.5
    else:
        values = 1 + values / 4  # A vector may be the gain of a norm.
    return values.as_strided(tensor.shape, (1,) * tensor.ndim)


def _skip_repeated_blocks(blocks: Sequence[nn.Module], config: Any) -> None:
    """Bounds the time of a check on a large model. A skipped block returns the output of the last block that ran."""
    last_output = None

    def remember_output(block: nn.Module, args: Any, output: Any) -> None:
        nonlocal last_output
        last_output = output

    def repeat_output(*args: Any, **kwargs: Any) -> Any:
        return last_output

    seen_kinds = set()
    weight_count = 0
    for block, kind in zip(blocks, block_kinds(blocks, config), strict=True):
        weight_count += sum(weight.numel() for weight in block.parameters())
        if kind in seen_kinds and weight_count > _MOST_WEIGHTS_RUN:
            block.forward = repeat_output
        else:
            block.register_forward_hook(remember_output)
        seen_kinds.add(kind)
