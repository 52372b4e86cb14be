"""Builds one case of step_counts.py, and counts its step. Install the simulated GPU before importing this.

A launch is a kernel, a call of cuBLAS, a copy or a memset. The bytes are those of each launch's operands, once for
reading and once for writing, as if no cache held any.
"""

import math
from collections import Counter, defaultdict
from typing import Any

import torch

from benchmarks.llama_contenders import WARM_UP_STEPS, build_llama, make_optimizer, one_row, training
from optforge.models.partial import add_lora
from optforge.runtime import private
from optforge.runtime.trees import tensors_in
from tests.kernel_checks import values_only_for_kernel_checks
from tests.simulated_gpu import Call, observing

_TOKENS = 2048
# A Triton kernel has no schema. These read and write the same memory, as do Inductor's arguments named in_out.
_IN_PLACE = {
    "_swiglu_backward_kernel": ("a_ptr", "b_ptr"),
    "_triton_rope": ("q_ptr", "k_ptr"),
    "liger_cross_entropy_kernel": ("X_ptr",),
    "element_mul_kernel": ("X_ptr",),
    "_adamw_8bit_kernel": ("weights", "moments"),
    "_adamw_stochastic_kernel": ("weights", "first_moments", "second_moments"),
}
_ONLY_WRITE = ("copy_", "fill_", "zero_", "_foreach_copy_")
_LOOK_UP = ("gather", "index", "index_select")


def bytes_of(tensors: Any) -> int:
    """Returns the bytes of the CUDA tensors in `tensors`. A broadcast dimension counts once."""
    total = 0
    for tensor in tensors_in(tensors):
        if tensor.is_cuda:
            sizes = [size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride or not size]
            total += tensor.itemsize * math.prod(sizes)
    return total


def bytes_moved(call: Call) -> int:
    """Returns the bytes that one call of an operator or a Triton kernel reads and writes."""
    if call.op is None:
        return 0
    arguments = call.arguments
    if call.is_triton:
        in_place = _IN_PLACE.get(call.op.__name__, ())
        twice = [value for name, value in arguments.items() if name in in_place or name.startswith("in_out")]
        return bytes_of(arguments) + bytes_of(twice)
    name = call.op.name().removeprefix("aten::").partition(".")[0]
    if name in _LOOK_UP:
        table, *indices = call.args
        return bytes_of(indices) + bytes_of(call.result) + min(bytes_of(table), bytes_of(call.result))
    if name.startswith("scatter"):
        return 3 * bytes_of(call.args[1:])
    written = private.written_arguments(call.op, call.args, call.kwargs)
    read = {key: value for key, value in arguments.items() if key != "out"}
    if name in _ONLY_WRITE:
        del read["self"]
    return bytes_of(read) + bytes_of(written or call.result)


class Counts:
    """The launches, waits and bytes of a step, by operator. The simulated GPU calls it with each call."""

    def __init__(self) -> None:
        self.by_operator: dict[str, Counter[str]] = defaultdict(Counter)
        self.in_optimizer = False

    def __call__(self, call: Call) -> None:
        kinds = Counter(event.split()[0] for event in call.events)
        moved = bytes_moved(call)
        self.by_operator[getattr(call.op, "__name__", "outside an operator")].update(
            launches=kinds.total() - kinds["wait"] - kinds["pin"],
            waits=kinds["wait"],
            bytes_moved=moved,
            optimizer_bytes=moved if self.in_optimizer else 0,
        )

    def watch(self, optimizer: torch.optim.Optimizer) -> None:
        """Makes the bytes of the optimizer's step count under "optimizer_bytes" too."""
        step = optimizer.step

        def counted_step() -> None:
            self.in_optimizer = True
            step()
            self.in_optimizer = False

        optimizer.step = counted_step

    def total(self) -> Counter[str]:
        return sum(self.by_operator.values(), Counter())


def count_case(
    contender: str, overrides: tuple[str, ...], optimizer_name: str, lora: bool, verbose: bool
) -> dict[str, float]:
    """Returns the counts of one step after the warm-up. With `verbose` it prints those of each operator."""
    counts = Counts()
    batch = one_row(_TOKENS)
    with values_only_for_kernel_checks():
        # On the host, as a user has it before it goes to the GPU, but in memory that is never touched.
        model = build_llama(contender, "meta").to_empty(device="cpu")
        if lora:
            model = add_lora(model, 16, "causal")
        weights = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
        optimizer = make_optimizer(model, optimizer_name)
        with training(contender, model, optimizer, overrides) as step:
            for _ in range(WARM_UP_STEPS):
                step(batch)
            counts.watch(optimizer)
            with observing(counts):
                step(batch)
            # The peaks are those of the whole process, loading included.
            peaks = {
                "peak_allocated": torch.cuda.max_memory_allocated(),
                "peak_reserved": torch.cuda.max_memory_reserved(),
            }
    if verbose:
        for name, figures in sorted(counts.by_operator.items(), key=lambda item: -item[1]["bytes_moved"]):
            print(f"{figures['launches']:7,} launches {figures['bytes_moved'] / 1e9:7.2f} GB  {name}")
    total = counts.total()
    figures = {name: total[name] for name in ("launches", "waits", "bytes_moved")}
    return figures | peaks | {"optimizer_bytes_a_weight": total["optimizer_bytes"] / weights}
