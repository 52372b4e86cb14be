"""The workloads of scripts/compare_peers and their targets."""

import argparse
import statistics
from collections.abc import Callable, Iterable
from dataclasses import replace

import torch

import optforge
from benchmarks import fine_tuning
from benchmarks.contenders import Work
from benchmarks.gpu_fine_tuning import gpu_fine_tune
from benchmarks.gpu_large import gpu_large
from benchmarks.llama_contenders import LIGER, OPTFORGE
from benchmarks.race import Entry, Race, Target, markdown
from optforge.losses.builtin import class_loss, token_loss
from optforge.models.encoder import Encoder
from optforge.models.gpt import Gpt, GptConfig
from optforge.recipe.options.precision import Precision
from optforge.runtime.ceilings import measured_bandwidth, measured_flops
from optforge.runtime.clock import time_ms
from optforge.runtime.devices import device_name, usable_cores
from optforge.tracing.flops import training_flops

GPT2, SMOL = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
STOCK = ("transformers", "transformers, compiled", "Accelerate", "Fabric")
CPU = torch.device("cpu")
# Keeps oneDNN, ATen and MKL to AVX2, so that any x86 CPU acts as one with no native bf16.
AVX2_ONLY = {"ONEDNN_MAX_CPU_ISA": "AVX2", "ATEN_CPU_CAPABILITY": "avx2", "MKL_ENABLE_INSTRUCTIONS": "AVX2"}
GPU_RECIPE = ("compile_mode=default", "cuda_graphs=step")


def _entries(*names: str) -> dict[str, Entry]:
    return {name: Entry(name) for name in names}


def _gpt2() -> Gpt:
    with torch.device("meta"):
        return Gpt(GptConfig(50257, 1024, 12, 768, 12))


def _share_of_matmul_ceiling(race: Race, label: str) -> None:
    work, tokens = race.work, torch.zeros(1, race.work.length, dtype=torch.int64)
    rate = race.median(label) * training_flops(_gpt2(), tokens, tokens, token_loss) / work.length
    ceiling = measured_flops(torch.device(work.device), Precision(work.precision))
    print(f"{label}: {rate / 1e9:,.0f} GFLOP/s, {rate / ceiling:.0%} of the matmul ceiling of {ceiling / 1e9:,.0f}.\n")


def _share_of_memory_ceiling(race: Race) -> None:
    work = race.work
    rate = race.median("optforge") / work.batch * sum(w.numel() for w in _gpt2().parameters()) * (2 if work.half else 4)
    ceiling = measured_bandwidth(torch.device(work.device))
    print(f"optforge: {rate / 1e9:,.1f} GB/s, {rate / ceiling:.0%} of the memory ceiling of {ceiling / 1e9:,.1f}.\n")


def _shown(race: Race, rounds: int) -> Race:
    print(race.run(rounds).table(), flush=True)
    return race


def train(rounds: int) -> list[Target]:
    entries = _entries("optforge", "optforge, transformers model", *STOCK, "hand-tuned")
    race = _shown(Race("GPT-2, fp32, 4 x 256", Work(GPT2, 4, 256, steps=2), entries), rounds)
    _share_of_matmul_ceiling(race, "optforge")
    peer = race.fastest(STOCK)
    return [
        Target(f"fp32 training: tokens/s over the fastest stock peer ({peer})", race.ratio("optforge", peer), 1.15),
        Target("fp32 training: tensor peak over that peer's", race.ratio("optforge", peer, "peak_bytes"), 0.75, True),
        Target("fp32 training: tokens/s over the hand-tuned loop", race.ratio("optforge", "hand-tuned"), 1),
    ]


def train_compiled(rounds: int) -> list[Target]:
    """The closest race of `train`, alone and with more steps."""
    peer = "transformers, compiled"
    race = _shown(Race("GPT-2, fp32, 4 x 256", Work(GPT2, 4, 256, steps=5), _entries("optforge", peer)), rounds)
    _share_of_matmul_ceiling(race, "optforge")
    return [Target("fp32 training: tokens/s over compiled transformers", race.ratio("optforge", peer), 1.2)]


def widened(rounds: int) -> list[Target]:
    work = Work("tiny_gpt", 16, 128, "bf16", steps=9)
    entries = {"optforge": Entry("optforge"), "optforge, fp32": Entry("optforge", work=replace(work, precision="fp32"))}
    entries["optforge, compiled"] = Entry("optforge", ("compile_mode=default",))
    entries |= {name: Entry(name, work=replace(work, steps=1)) for name in ("Accelerate", "Fabric")}
    race = _shown(Race("tiny_gpt, bf16, AVX2 only", work, entries, AVX2_ONLY), rounds)
    return [
        *(
            Target(f"bf16 with no native bf16: tokens/s over {peer}", race.ratio("optforge", peer), 15)
            for peer in ("Accelerate", "Fabric")
        ),
        Target(
            "bf16 with no native bf16: step time over our fp32", race.ratio("optforge, fp32", "optforge"), 1.6, True
        ),
    ]


def decode(rounds: int) -> list[Target]:
    targets = []
    for batch in (1, 12):
        work = Work(GPT2, batch, 128, steps=1, decodes=True)
        race = _shown(Race(f"GPT-2 decoding, fp32, batch {batch}", work, _entries("optforge", "transformers")), rounds)
        _share_of_memory_ceiling(race)
        targets.append(race.target(f"decoding, batch {batch}: tokens/s over generate", "optforge", "transformers", 2))
    return targets


def decode_avx2(rounds: int) -> list[Target]:
    work, entries = Work(GPT2, 1, 128, steps=2, decodes=True), _entries("optforge", "transformers")
    race = _shown(Race("GPT-2 decoding, fp32, batch 1, AVX2 only", work, entries, AVX2_ONLY), rounds)
    return [Target("decoding, batch 1, AVX2: tokens/s over generate", race.ratio("optforge", "transformers"), 1.8)]


def long_sequences(rounds: int) -> list[Target]:
    targets, ours = [], "optforge, transformers model"
    for model in (GPT2, SMOL):
        title = f"{model.partition('/')[2]}, fp32, 2 x 1024"
        race = _shown(Race(title, Work(model, 2, 1024, steps=1), _entries(ours, "Accelerate")), rounds)
        targets.append(Target(f"{title}: tokens/s over Accelerate", race.ratio(ours, "Accelerate"), 1))
        targets.append(
            Target(f"{title}: tensor peak over Accelerate's", race.ratio(ours, "Accelerate", "peak_bytes"), 0.85, True)
        )
    return targets


def overhead(rounds: int) -> list[Target]:
    """In one process, step by step in turn: a difference this small would drown in that between processes."""
    tokens = torch.randint(256, (16, 129))
    inputs, target = tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous()
    model = Gpt(GptConfig())
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)

    def by_hand() -> None:
        token_loss(model(inputs), target).backward()
        optimizer.step()
        optimizer.zero_grad()

    with optforge.apply_recipe(
        model, optimizer, optforge.load_recipe("fusion=none"), loss_fn=token_loss, device="cpu"
    ) as run:
        steps = [by_hand, lambda: run.step(inputs, target)]
        ratios = []
        for number in range(40 * rounds):
            times = {step: time_ms(step, CPU, 1)[0] for step in steps[:: 1 if number % 2 else -1]}
            ratios.append(times[steps[1]] / times[steps[0]])
    return [Target("Run.step with fusion=none: overhead, %", 100 * (statistics.median(ratios) - 1), 3, True)]


def checkpointing(rounds: int) -> list[Target]:
    """Activation memory is the peak of a step less what stays between steps, so the gradients count against us."""
    inputs = {"input_ids": torch.randint(256, (8, 256)), "attention_mask": torch.ones(8, 256, dtype=torch.int64)}
    batch, runs, sizes = (inputs, torch.randint(4, (8,))), {}, {}
    for option in ("none", "half", "selective", "full"):
        recipe = optforge.load_recipe(f"checkpointing={option}")
        runs[option] = optforge.apply_recipe(
            Encoder(256, 256, 4, 8, 128, 4, 0.0), torch.optim.AdamW, recipe, loss_fn=class_loss, device="cpu"
        )
        runs[option].step(*batch)
        with optforge.track_memory("cpu") as memory:
            runs[option].step(*batch)
        sizes[option] = memory.peak_bytes - memory.allocated_bytes
    times = [
        {option: time_ms(lambda run=run: run.step(*batch), CPU, 1)[0] for option, run in runs.items()}
        for _ in range(2 * rounds)
    ]  # type: ignore[misc]
    rows = [
        (o, f"{sizes[o] / 2**20:.1f} MiB", f"{statistics.median(t[o] / t['none'] for t in times):.2f}x") for o in runs
    ]
    print(markdown([("encoder, 8 blocks, 8 x 256", "activations", "step time"), *rows]))
    for run in runs.values():
        run.close()
    return [Target("checkpointing=full: activation memory saved, %", 100 * (1 - sizes["full"] / sizes["none"]), 60)]


def gpu_train(rounds: int) -> list[Target]:
    entries = {"optforge": Entry("optforge", GPU_RECIPE), **_entries("hand-tuned", "Accelerate")}
    race = _shown(
        Race("GPT-2, bf16, 12 x 1024", Work("gpt2_shape", 12, 1024, "bf16", "cuda", steps=30), entries), rounds
    )
    _share_of_matmul_ceiling(race, "optforge")
    return [
        Target("GPT-2 bf16 at 1,024 tokens over the hand-tuned loop", race.ratio("optforge", "hand-tuned"), 1.15),
        Target("GPT-2 bf16 at 1,024 tokens, tokens/s (the bound is an H100's)", race.median("optforge"), 450_000),
    ]


def gpu_lora(rounds: int) -> list[Target]:
    work = Work("llama3_8b_shape", 1, 2048, "bf16", "cuda", steps=10, lora=True)
    race = _shown(Race("Llama 3 8B, LoRA, bf16, 2,048 tokens, uncompiled", work, _entries(OPTFORGE, LIGER)), rounds)
    return [
        Target("Llama 3 8B LoRA: real tokens/s (the bound is an H100's)", race.median(OPTFORGE), 14_000),
        race.target("Llama 3 8B LoRA: real tokens/s over PEFT with Liger", OPTFORGE, LIGER, 1.2),
    ]


def gpu_decode(rounds: int) -> list[Target]:
    work = Work("gpt2_shape", 1, 128, "bf16", "cuda", steps=3, decodes=True)
    race = _shown(
        Race(
            "GPT-2 decoding, bf16, batch 1",
            work,
            {"optforge": Entry("optforge", GPU_RECIPE), **_entries("transformers")},
        ),
        rounds,
    )
    _share_of_memory_ceiling(race)
    return [Target("GPU decoding: tokens/s over generate", race.ratio("optforge", "transformers"), 6)]


def gpu_graphs(rounds: int) -> list[Target]:
    entries = {option: Entry("optforge", (f"cuda_graphs={option}",)) for option in ("step", "none")}
    race = _shown(
        Race("tiny_gpt, bf16, by cuda_graphs", Work("tiny_gpt", 16, 128, "bf16", "cuda", steps=100), entries), rounds
    )
    return [Target("GPU tiny_gpt: tokens/s with graphs over without", race.ratio("step", "none"), 2)]


CPU_SUITES = {
    suite.__name__: suite
    for suite in (train, train_compiled, widened, decode, decode_avx2, overhead, checkpointing, long_sequences)
}
CPU_SUITES |= {suite.__name__: suite for suite in fine_tuning.SUITES}
GPU_SUITES = {
    suite.__name__: suite for suite in (gpu_train, gpu_lora, gpu_fine_tune, gpu_large, gpu_decode, gpu_graphs)
}
HEADER = ("target", "measured", "must be", "result")


def main() -> None:
    suites: dict[str, Callable[[int], Iterable[Target]]] = CPU_SUITES | GPU_SUITES
    parser = argparse.ArgumentParser("compare_peers", description="optforge beside its peers. Keep the machine quiet.")
    parser.add_argument("suites", nargs="*", help=f"of {', '.join(suites)}; by default all for this machine")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    on_gpu = torch.cuda.is_available()
    usable = suites if on_gpu else CPU_SUITES
    if unknown := [name for name in options.suites if name not in usable]:
        parser.error(f"this machine cannot run '{unknown[0]}'; choose from {', '.join(usable)}")
    print(
        f"{device_name(torch.device('cuda' if on_gpu else 'cpu'))}, {usable_cores()} cores, torch {torch.__version__}\n"
    )
    targets = [
        target
        for name in options.suites or (GPU_SUITES if on_gpu else CPU_SUITES)
        for target in suites[name](options.rounds)
    ]
    print(markdown([HEADER, *(target.row() for target in targets)]))


if __name__ == "__main__":
    main()
