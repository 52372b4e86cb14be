"""Kills a rank or the launcher at seeded random moments, and checks that training ends with the same weights."""

import argparse
import json
import random
import re
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import torch

from optforge.checkpoint.reader import MODEL, open_checkpoint

STEPS_A_KILL = 6
KILLS_A_RUN = 5


@dataclass(frozen=True)
class Kill:
    victim: str  # "rank0", "rank1" or "launcher"
    after_step: int  # once this step's checkpoint, or a later one, is there
    in_save: bool  # wait for the draft of the next
    delay_s: float


@dataclass(frozen=True)
class Outcome:
    results: dict[str, Any]
    made: list[tuple[Kill, bool]]  # and whether each left a half-written checkpoint


def settings(sharding: str, kills: int) -> list[str]:
    model = "model.layers=2 model.width=48 model.dropout=0.1 data=synthetic data.samples=26 seq_len=32 batch_size=4"
    return [
        *model.split(),
        f"sharding={sharding}",
        f"steps={(kills + 2) * STEPS_A_KILL}",
        "eval_every=4",
        "logger=none",
    ]


def plan_kills(count: int, seed: int) -> list[Kill]:
    draw = random.Random(seed)
    kills = []
    for number in range(count):
        victim = "launcher" if number % 3 == 2 else draw.choice(["rank0", "rank1"])
        in_save = (number + seed) % 2 == 0
        step = number * STEPS_A_KILL + draw.randrange(1, STEPS_A_KILL)
        kills.append(Kill(victim, step, in_save, draw.uniform(0, 0.05 if in_save else 0.2)))
    return kills


def run_with_kills(folder: Path, sharding: str, kills: list[Kill]) -> Outcome:
    folder.mkdir()
    saved, made = folder / "checkpoints", []
    recovery = ["save.every=2", "resume=auto", f"max_restarts={len(kills)}", f"hydra.run.dir={folder}"]
    arguments = [sys.executable, "-m", "optforge", *settings(sharding, len(kills) or KILLS_A_RUN), *recovery]
    with (folder / "output.txt").open("a") as output:
        process = psutil.Popen(arguments, stdout=output, stderr=subprocess.STDOUT)
        try:
            ranks: list[psutil.Process] = []
            for kill in kills:
                ranks = _wait_for_moment(process, folder, kill, earlier=ranks)
                with suppress(psutil.NoSuchProcess):
                    (process if kill.victim == "launcher" else ranks[int(kill.victim[-1])]).kill()
                    made.append((kill, any(saved.glob(".step-*.draft"))))
                if kill.victim == "launcher":
                    process.wait()
                    process = psutil.Popen(arguments, stdout=output, stderr=subprocess.STDOUT)
            if process.wait(600):
                raise RuntimeError((folder / "output.txt").read_text())
        finally:
            with suppress(psutil.NoSuchProcess):
                process.kill()
    return Outcome(json.loads((folder / "results.json").read_text()), made)


def _wait_for_moment(process: Any, folder: Path, kill: Kill, earlier: list[psutil.Process]) -> list[psutil.Process]:
    """Returns the ranks, which are not the `earlier` ones."""
    saved = folder / "checkpoints"

    def until(ready: Any) -> Any:
        while not (found := ready()):
            if process.poll() is not None:
                raise RuntimeError(f"The job ended before {kill}:\n{(folder / 'output.txt').read_text()}")
            time.sleep(0.005)
        return found

    def new_ranks() -> list[psutil.Process]:
        time.sleep(0.05)
        own = {child.pid: child for child in process.children(recursive=True) if child not in earlier}
        logs = [file.read_text() for file in sorted(folder.glob("rank*.log"))]
        pids = [int(found[-1]) for log in logs if (found := re.findall(r"process (\d+)", log))]
        return [own[pid] for pid in pids] if len(pids) == 2 and set(pids) <= set(own) else []

    def newest(pattern: str) -> int:
        return max((int(re.sub(r"\D", "", path.name)) for path in saved.glob(pattern)), default=0)

    ranks = until(new_ranks)
    reached = max(kill.after_step, newest("step-*") + 1)  # so these ranks are training
    until(lambda: newest("step-*") >= reached)
    if kill.in_save:
        until(lambda: newest(".step-*.draft") > newest("step-*"))
    time.sleep(kill.delay_s)
    return ranks


def _weights(results: dict[str, Any]) -> list[torch.Tensor]:
    checkpoint = open_checkpoint(results["checkpoints"]["last"])
    return [checkpoint.read_full(MODEL + key) for key in checkpoint.shapes(MODEL)]


def main() -> None:
    parser = argparse.ArgumentParser("crash_test", description=__doc__)
    parser.add_argument("--kills", type=int, default=30, help=f"for each back end, {KILLS_A_RUN} to a run")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("shardings", nargs="*", default=["full", "zero3"])
    options = parser.parse_args()
    all_equal = True
    for sharding in options.shardings:
        with tempfile.TemporaryDirectory() as folder:
            wanted = run_with_kills(Path(folder, "undisturbed"), sharding, []).results
            for number in range(-(-options.kills // KILLS_A_RUN)):
                kills = plan_kills(KILLS_A_RUN, options.seed * 1000 + number)
                outcome = run_with_kills(Path(folder, str(number)), sharding, kills)
                equal = outcome.results["metrics"]["losses"] == wanted["metrics"]["losses"]
                equal &= all(map(torch.equal, _weights(outcome.results), _weights(wanted)))
                all_equal &= equal
                victims = ", ".join(kill.victim + " in a save" * in_save for kill, in_save in outcome.made)
                recovery = ", ".join(
                    f"{failure['recovery_s']:.1f} s" for failure in outcome.results.get("failures", [])
                )
                verdict = "bit-identical" if equal else "DIFFERENT"
                print(f"sharding={sharding}: {verdict} after killing {victims}; last recoveries {recovery}", flush=True)
    raise SystemExit(not all_equal)


if __name__ == "__main__":
    main()
