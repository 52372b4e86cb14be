"""scripts/measure_costs: what distributed training costs on this CPU. Keep the machine quiet.

Each suite prints a table. Those here measure a further job of a sweep, gradient compression and checkpoints. Those in
sharded_step.py and layouts.py compare a sharded, tensor-parallel or context-parallel step with one written by hand.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from typing import Any

import psutil
import torch

import optforge
from benchmarks.jobs import run_job
from benchmarks.layouts import experts, layout_collectives, layout_memory
from benchmarks.race import markdown
from benchmarks.sharded_step import collectives, step_time
from optforge.api import apply_managed
from optforge.losses.builtin import token_loss
from optforge.models.gpt import Gpt, GptConfig
from optforge.models.gpt2 import load_gpt2
from optforge.runtime.launcher import launch
from optforge.runtime.world import World

CPU = torch.device("cpu")


def job_start() -> None:
    """Times a sweep of one-step jobs from one results.json to the next, which bounds the cost of a start."""
    tiny = "steps=1 seq_len=16 batch_size=2 model.layers=1 model.width=16 eval_batches=0"
    with tempfile.TemporaryDirectory() as folder:
        sweep = ["-m", "seed=0,1,2,3,4,5", "sharding=ddp,full,zero2", *tiny.split(), f"hydra.sweep.dir={folder}"]
        subprocess.run(
            [sys.executable, "-m", "optforge", *sweep, "logger.mode=offline"], check=True, capture_output=True
        )
        times: dict[str, list[float]] = {}
        files = sorted(Path(folder).glob("*/results.json"), key=lambda file: int(file.parent.name))
        for before, file in pairwise(files):
            sharding = json.loads(file.read_text())["config"]["sharding"]["name"]
            times.setdefault(sharding, []).append(file.stat().st_mtime - before.stat().st_mtime)
    rows = [(key, f"{statistics.median(each):.1f} s", f"{max(each):.1f} s") for key, each in times.items()]
    print(markdown([("a whole two-rank job of one step, with W&B", "median", "slowest"), *rows]))


def _sent_in_a_step(overrides: list[str]) -> int:
    tokens = torch.randint(256, (2, 129))
    recipe = optforge.load_recipe(*overrides)
    with apply_managed(Gpt(GptConfig()), torch.optim.AdamW, recipe, loss_fn=token_loss, device=CPU) as run:
        for _ in range(12):  # PowerSGD begins with exact steps, so only the last one counts.
            before = psutil.Process().io_counters().write_chars
            run.step(tokens[:, :-1], tokens[:, 1:])
        return psutil.Process().io_counters().write_chars - before


def compression() -> None:
    """Measures the bytes that a rank writes to its sockets in a step, and the loss after 150 steps."""
    rows = [("sharding", "compression", "sent in a step", "saved", "validation loss")]
    uncompressed = {}
    for sharding, option in (("ddp", "none"), ("ddp", "bf16"), ("ddp", "powersgd"), ("full", "none"), ("full", "bf16")):
        recipe = [f"sharding={sharding}", f"sharding.compression={option}"]
        sent = max(launch(2, _sent_in_a_step, recipe))
        if option == "none":
            uncompressed[sharding] = sent
        saved = 1 - sent / uncompressed[sharding]
        results = run_job(*recipe, "device=cpu", "steps=150", "seq_len=64", "eval_every=null", "eval_batches=32")
        loss = results["metrics"]["val_loss"]
        rows.append((sharding, option, f"{sent / 2**20:.2f} MiB", f"{saved:.0%}", f"{loss:.4f}"))
    print(markdown(rows))


def _save_and_load(sharding: str, folder: str) -> dict[str, Any]:
    tokens = torch.randint(50257, (1, 33))
    model = load_gpt2("openai-community/gpt2")
    recipe = optforge.load_recipe(f"sharding={sharding}")
    world = World(CPU, alone=sharding == "none")
    figures = {}
    with apply_managed(model, torch.optim.AdamW, recipe, loss_fn=token_loss, device=CPU) as run:
        run.step(tokens[:, :-1], tokens[:, 1:])
        stalls: dict[str, list[float]] = {"blocking": [], "background": []}
        for _ in range(3):
            for kind, times in stalls.items():
                world.exchange(0)  # This is a barrier.
                started = time.perf_counter()
                run.save(folder, background=kind == "background")
                times.append(time.perf_counter() - started)
                run.saver.writer.wait()
        for kind, times in stalls.items():
            figures[kind] = statistics.median(times)

        with optforge.track_memory(CPU) as memory:
            figures["held"] = memory.allocated_bytes
            run.save(folder, background=True)
        figures["staged"] = memory.peak_bytes
        run.saver.writer.wait()

        run.optimizer.state.clear()  # A run that has just started has no state.
        with optforge.track_memory(CPU) as memory:
            run.load(folder)
        figures["load"] = memory.peak_bytes

        with optforge.track_memory(CPU) as memory:
            run.save(folder)
        figures["direct"] = memory.peak_bytes
    return figures


def saving() -> None:
    """Measures how long a save of GPT-2 stalls the training, and the peak memory of saving and of loading."""
    rows = []
    for sharding, ranks in (("none", 1), ("full", 2), ("zero3", 2)):
        with tempfile.TemporaryDirectory() as folder:
            everyone = launch(ranks, _save_and_load, sharding, f"{folder}/checkpoint")
        most = {key: max(figures[key] for figures in everyone) for key in everyone[0]}
        times = [f"{most[key]:.2f} s" for key in ("blocking", "background")]
        sizes = [f"{most[key] / 2**30:.2f} GiB" for key in ("held", "direct", "staged", "load")]
        rows.append((f"{sharding}, {ranks}", *times, *sizes))
    header = ("GPT-2: sharding, ranks", "stall, blocking", "in the background", "held", "peak, blocking")
    print(markdown([(*header, "in the background", "loading"), *rows]))


def main() -> None:
    functions = (job_start, compression, saving, collectives, step_time, layout_memory, layout_collectives, experts)
    suites = {function.__name__: function for function in functions}
    parser = argparse.ArgumentParser("measure_costs", description=__doc__)
    parser.add_argument("suite", choices=suites)
    suites[parser.parse_args().suite]()


if __name__ == "__main__":
    main()
