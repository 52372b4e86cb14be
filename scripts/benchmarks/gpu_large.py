"""The rows of scripts/gpu_check for float8 matmuls and for experts.

float8 is timed against bf16 on four compiled blocks of Llama 3 8B. The experts are timed as in layouts.py.
"""

from collections.abc import Iterator

from benchmarks.gpu_fine_tuning import Bench
from benchmarks.layouts import expert_targets, expert_times
from benchmarks.race import Target


def rows(bench: Bench, compile_mode: str = "default", width: int = 2048) -> Iterator[Target]:
    _vocabulary, hidden, intermediate, layers, heads = bench.large
    blocks = (1024, hidden, intermediate, min(4, layers), heads)  # With a small vocabulary the head takes no time.

    def speed(precision: str) -> float:
        return bench.measure(blocks, f"{precision} compile_mode={compile_mode}", rows=8).real_tokens_per_s

    bf16 = speed("precision=bf16")
    for scaling, bound in (("tensorwise", 1.25), ("rowwise", 1.1)):
        gain = speed(f"precision=fp8 precision.scaling={scaling}") / bf16
        yield Target(f"fp8, {scaling}: speed of Llama 3 8B's compiled blocks over bf16", gain, bound)
    sizes = {"hidden_size": width, "moe_intermediate_size": width // 4, "num_hidden_layers": 2}
    yield from expert_targets(expert_times(bench.device, 4, bench.length, "precision=bf16", **sizes))


def gpu_large(rounds: int) -> Iterator[Target]:
    return rows(Bench())
