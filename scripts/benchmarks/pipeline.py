"""scripts/measure_pipeline: the balance, bubble and memory of GPT-2 on two stages. Keep the machine quiet.

Each stage has one core, and a step has 8 micro-batches. Three pipelines take turns, step by step: 1F1B with optforge's
split, 1F1B with six blocks on each stage, and GPipe.
"""

import argparse
import statistics
import time
from typing import Any

import torch

import optforge
from benchmarks.race import Target, markdown, target_table
from optforge.api import apply_managed
from optforge.losses.builtin import token_loss
from optforge.models.gpt2 import load_gpt2
from optforge.parallel.pipeline.figures import pipeline_figures
from optforge.runtime.launcher import launch

LENGTH = 128
RECIPES = {
    "1f1b, balanced": ("pipeline=1f1b",),
    "1f1b, six blocks each": ("pipeline=1f1b", "pipeline.split_points=[h.6]"),
    "gpipe, balanced": ("pipeline=gpipe",),
}


def _on_each_stage(rounds: int) -> dict[str, dict[str, Any]]:
    torch.set_num_threads(1)
    tokens = torch.randint(50257, (8, LENGTH + 1), generator=torch.Generator().manual_seed(0))
    batch = (tokens[:, :-1], tokens[:, 1:])
    runs = {}
    figures = {}
    for name, overrides in RECIPES.items():
        recipe = optforge.load_recipe(*overrides, "micro_batch=1")
        with optforge.track_memory("cpu") as memory:
            others = memory.allocated_bytes
        model = load_gpt2("openai-community/gpt2")
        runs[name] = apply_managed(model, torch.optim.AdamW, recipe, loss_fn=token_loss, device="cpu")
        runs[name].step(*batch)
        with optforge.track_memory("cpu") as memory:
            runs[name].step(*batch)
        figures[name] = {"peak": memory.peak_bytes - others, "times": []}
    for _ in range(rounds):
        for name, run in runs.items():
            started = time.perf_counter()
            run.step(*batch)
            run.backend.mesh.all_ranks.exchange(0)  # The step ends when both stages have finished.
            figures[name]["times"].append((time.perf_counter() - started) * 1e3)
    for name, run in runs.items():
        backend: Any = run.backend
        figures[name] |= pipeline_figures(backend, rounds, statistics.median(figures[name]["times"]))
        figures[name]["split_point"] = run.applied["pipeline"]["layers"][1][0]
    for run in reversed(runs.values()):
        run.close()
    return figures


def main() -> None:
    parser = argparse.ArgumentParser("measure_pipeline", description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    first_stage = launch(2, _on_each_stage, parser.parse_args().rounds)[0]
    rows = [(f"GPT-2, fp32, 8 x {LENGTH}", "cut before", "step", "stages", "bubble", "ideal", "first stage's peak")]
    for name, each in first_stage.items():
        stages = ", ".join(f"{ms / 1e3:.2f} s" for ms in each["stage_time_ms"])
        bubbles = (f"{each[key]:.1%}" for key in ("bubble_ratio", "ideal_bubble_ratio"))
        step = f"{statistics.median(each['times']) / 1e3:.2f} s"
        rows.append((name, each["split_point"], step, stages, *bubbles, f"{each['peak'] / 2**30:.2f} GiB"))
    balanced, equal, gpipe = first_stage.values()
    speed_up = statistics.median(a / b for a, b in zip(equal["times"], balanced["times"], strict=True))
    excess = 100 * (balanced["bubble_ratio"] - balanced["ideal_bubble_ratio"])
    targets = [
        Target("balanced over equal layer counts", speed_up, 1.15),
        Target("1F1B's bubble over the ideal, points", excess, 10, at_most=True),
        Target("first stage's peak, 1F1B over GPipe", balanced["peak"] / gpipe["peak"], 1, at_most=True),
    ]
    print(markdown(rows))
    print(target_table(targets))


if __name__ == "__main__":
    main()
