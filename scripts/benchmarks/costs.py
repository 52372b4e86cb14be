"""What a sharded step, a further job of a sweep, gradient compression and a checkpoint cost. Keep the machine quiet."""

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
    """From one job's results.json to the next, in a sweep of one-step jobs: an upper bound on the cost of starting."""
    tiny = "steps=1 seq_len=16 batch_size=2 model.layers=1 model.width=16 eval_batches=0"
    with tempfile.TemporaryDirectory() as folder:
        sweep = ["-m", "seed=0,1,2,3,4,5", "sharding=ddp,full,zero2", *tiny.split(), f"hydra.sweep.dir={folder}"]
        subprocess.run(
            [sys.executable, "-m", "optforge", *sweep, "logger.mode=offline"], check=True, capture_output=True
        )
        times: dict[str, list[float]] = {}
        for before, file in pairwise(sorted(Path(folder).glob("*/results.json"), key=lambda f: int(f.parent.name))):
            sharding = json.loads(file.read_text())["config"]["sharding"]["name"]
            times.setdefault(sharding, []).append(file.stat().st_mtime - before.stat().st_mtime)
    rows = [(key, f"{statistics.median(each):.1f} s", f"{max(each):.1f} s") for key, each in times.items()]
    print(markdown([("a whole two-rank job of one step, with W&B", "median", "slowest"), *rows]))


def _sent_in_a_step(overrides: list[str]) -> int:
    tokens = torch.randint(256, (2, 129))
    recipe = optforge.load_recipe(*overrides)
    with apply_managed(Gpt(GptConfig()), torch.optim.AdamW, recipe, loss_fn=token_loss, device=CPU) as run:
        for _ in range(12):  # PowerSGD begins with exact steps
            before = psutil.Process().io_counters().write_chars
            run.step(tokens[:, :-1], tokens[:, 1:])
        return psutil.Process().io_counters().write_chars - before


def compression() -> None:
    """The bytes are those that a rank writes to its sockets."""
    rows, plain = [], {}
    for sharding, option in (("ddp", "none"), ("ddp", "bf16"), ("ddp", "powersgd"), ("full", "none"), ("full", "bf16")):
        recipe = [f"sharding={sharding}", f"sharding.compression={option}"]
        sent = max(launch(2, _sent_in_a_step, recipe))
        loss = run_job(*recipe, "device=cpu", "steps=150", "seq_len=64", "eval_every=null", "eval_batches=32")
        saved = 1 - sent / plain.setdefault(sharding, sent)
        rows.append((sharding, option, f"{sent / 2**20:.2f} MiB", f"{saved:.0%}", f"{loss['metrics']['val_loss']:.4f}"))
    print(markdown([("sharding", "compression", "sent in a step", "saved", "validation loss"), *rows]))


def _save_and_load(sharding: str, folder: str) -> dict[str, Any]:
    tokens, figures = torch.randint(50257, (1, 33)), {}
    model, recipe = load_gpt2("openai-community/gpt2"), optforge.load_recipe(f"sharding={sharding}")
    world = World(CPU, alone=sharding == "none")
    with apply_managed(model, torch.optim.AdamW, recipe, loss_fn=token_loss, device=CPU) as run:
        run.step(tokens[:, :-1], tokens[:, 1:])
        stalls: dict[bool, list[float]] = {False: [], True: []}
        for background in (False, True) * 3:
            world.exchange(0)
            started = time.perf_counter()
            run.save(folder, background=background)
            stalls[background].append(time.perf_counter() - started)
            run.saver.writer.wait()
        figures["blocking"], figures["background"] = (statistics.median(stalls[key]) for key in (False, True))
        for name, call in (("staged", lambda: run.save(folder, background=True)), ("load", lambda: run.load(folder))):
            if name == "load":
                run.optimizer.state.clear()  # as in a run that has just started
            with optforge.track_memory(CPU) as memory:
                figures.setdefault("held", memory.allocated_bytes)
                call()
            figures[name] = memory.peak_bytes
            run.saver.writer.wait()
        with optforge.track_memory(CPU) as memory:
            run.save(folder)
        figures["direct"] = memory.peak_bytes
    return figures


def saving() -> None:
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
    suites = {
        suite.__name__: suite
        for suite in (
            job_start,
            compression,
            saving,
            collectives,
            step_time,
            layout_memory,
            layout_collectives,
            experts,
        )
    }
    parser = argparse.ArgumentParser("measure_costs", description=__doc__)
    parser.add_argument("suite", choices=suites)
    suites[parser.parse_args().suite]()


if __name__ == "__main__":
    main()
