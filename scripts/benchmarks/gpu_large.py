"""The rows of gpu_check for float8 matmuls and for experts."""

from collections.abc import Iterator

from benchmarks.gpu_fine_tuning import Bench
from benchmarks.layouts import expert_targets, expert_times
from benchmarks.race import Target


def rows(bench: Bench, compile_mode: str = "default", width: int = 2048) -> Iterator[Target]:
    blocks = (1024, *bench.large[1:3], min(4, bench.large[3]), bench.large[4])  # so that the head takes no time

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
