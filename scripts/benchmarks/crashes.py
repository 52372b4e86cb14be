"""scripts/crash_test: kills a rank or the launcher at random moments, and checks that nothing is lost.

A two-rank job saves every other step and restarts from its checkpoints. Half of the kills are aimed at a save in
progress. The job has to end with the same losses and weights, bit for bit, as one that nobody disturbed. The moments
follow a seed.
"""

import argparse
import json
import math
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
    """One planned kill.

    Attributes:
        victim: "rank0", "rank1" or "launcher".
        after_step: It waits until the checkpoint of this step, or a later one, is there.
        in_save: Whether it then waits for the draft of the next checkpoint.
        delay_s: A further wait after that.
    """

    victim: str
    after_step: int
    in_save: bool
    delay_s: float


@dataclass(frozen=True)
class Outcome:
    """A job's results, and the kills that were `made`, each with whether it left a half-written checkpoint."""

    results: dict[str, Any]
    made: list[tuple[Kill, bool]]


def settings(sharding: str, kills: int) -> list[str]:
    """Returns the overrides of a small job with dropout that is long enough for this many kills."""
    model = "model.layers=2 model.width=48 model.dropout=0.1 data=synthetic data.samples=26 seq_len=32 batch_size=4"
    return [
        *model.split(),
        f"sharding={sharding}",
        f"steps={(kills + 2) * STEPS_A_KILL}",
        "eval_every=4",
        "logger=none",
    ]


def plan_kills(count: int, seed: int) -> list[Kill]:
    """Returns `count` kills, spread over the job. Every third one hits the launcher."""
    draw = random.Random(seed)
    kills = []
    for number in range(count):
        victim = "launcher" if number % 3 == 2 else draw.choice(["rank0", "rank1"])
        in_save = (number + seed) % 2 == 0
        step = number * STEPS_A_KILL + draw.randrange(1, STEPS_A_KILL)
        kills.append(Kill(victim, step, in_save, draw.uniform(0, 0.05 if in_save else 0.2)))
    return kills


def run_with_kills(folder: Path, sharding: str, kills: list[Kill]) -> Outcome:
    """Runs the job in `folder` to its end, and starts it again whenever its launcher was the victim."""
    folder.mkdir()
    saved = folder / "checkpoints"
    made = []
    recovery = ["save.every=2", "resume=auto", f"max_restarts={len(kills)}", f"hydra.run.dir={folder}"]
    arguments = [sys.executable, "-m", "optforge", *settings(sharding, len(kills) or KILLS_A_RUN), *recovery]
    with (folder / "output.txt").open("a") as output:
        process = psutil.Popen(arguments, stdout=output, stderr=subprocess.STDOUT)
        try:
            ranks: list[psutil.Process] = []
            for kill in kills:
                ranks = _wait_for_moment(process, folder, kill, earlier=ranks)
                victims = {"launcher": process, "rank0": ranks[0], "rank1": ranks[1]}
                with suppress(psutil.NoSuchProcess):
                    victims[kill.victim].kill()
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
    """Waits until it is time for `kill`, and returns the job's two ranks, which are not the `earlier` ones."""
    saved = folder / "checkpoints"

    def until(ready: Any) -> Any:
        while True:
            found = ready()
            if found:
                return found
            if process.poll() is not None:
                raise RuntimeError(f"The job ended before {kill}:\n{(folder / 'output.txt').read_text()}")
            time.sleep(0.005)

    def new_ranks() -> list[psutil.Process]:
        time.sleep(0.05)
        own = {child.pid: child for child in process.children(recursive=True) if child not in earlier}
        logs = [file.read_text() for file in sorted(folder.glob("rank*.log"))]
        pids = []
        for log in logs:
            starts = re.findall(r"process (\d+)", log)
            if starts:
                pids.append(int(starts[-1]))
        return [own[pid] for pid in pids] if len(pids) == 2 and set(pids) <= set(own) else []

    def newest(pattern: str) -> int:
        return max((int(re.sub(r"\D", "", path.name)) for path in saved.glob(pattern)), default=0)

    ranks = until(new_ranks)
    reached = max(kill.after_step, newest("step-*") + 1)  # A new checkpoint shows that these ranks are training.
    until(lambda: newest("step-*") >= reached)
    if kill.in_save:
        until(lambda: newest(".step-*.draft") > newest("step-*"))
    time.sleep(kill.delay_s)
    return ranks


def _weights(results: dict[str, Any]) -> list[torch.Tensor]:
    checkpoint = open_checkpoint(results["checkpoints"]["last"])
    return [checkpoint.read_full(MODEL + key) for key in checkpoint.shapes(MODEL)]


def _describe(outcome: Outcome, equal: bool) -> str:
    victims = [f"{kill.victim} in a save" if in_save else kill.victim for kill, in_save in outcome.made]
    recoveries = [f"{failure['recovery_s']:.1f} s" for failure in outcome.results.get("failures", [])]
    verdict = "bit-identical" if equal else "DIFFERENT"
    return f"{verdict} after killing {', '.join(victims)}; last recoveries {', '.join(recoveries)}"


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
            for number in range(math.ceil(options.kills / KILLS_A_RUN)):
                kills = plan_kills(KILLS_A_RUN, options.seed * 1000 + number)
                outcome = run_with_kills(Path(folder, str(number)), sharding, kills)
                same_losses = outcome.results["metrics"]["losses"] == wanted["metrics"]["losses"]
                same_weights = all(map(torch.equal, _weights(outcome.results), _weights(wanted)))
                equal = same_losses and same_weights
                all_equal = all_equal and equal
                print(f"sharding={sharding}: {_describe(outcome, equal)}", flush=True)
    raise SystemExit(not all_equal)


if __name__ == "__main__":
    main()
