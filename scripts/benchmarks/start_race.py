"""The suite of scripts/compare_peers that times the start of the README's fine-tune, against TRL's SFTTrainer.

Each side is a fresh process, timed from its launch to the end of its first step, so that checks which wait for the
first batch count too. That step has two short records, and so is a small part of the time. An untimed run of each side
fills the caches first.

optforge runs the README's command, with its quantization and its W&B run. TRL gets neither: it needs bitsandbytes to
quantize, and logs nowhere by default. The target is for that command. A third side, optforge without quantization,
shows what the quantization costs. The variable RECORDS names a file of instructions with their outputs.
"""

import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.fine_tuning import SMOL, records_work
from benchmarks.race import Target, markdown

_CHATS = 300
_BATCH_SIZE = 2

# This is a program of its own, since any module of the benchmarks would import optforge too.
_TRL_PROGRAM = f"""
import torch
from datasets import load_dataset
from peft import LoraConfig
from transformers import TrainerCallback
from trl import SFTConfig, SFTTrainer

class FirstStep(TrainerCallback):
    def on_step_end(self, *_, **__):
        print("step 1/", flush=True)

config = SFTConfig(
    "chat", per_device_train_batch_size={_BATCH_SIZE}, gradient_checkpointing=False, disable_tqdm=True,
    bf16=torch.cuda.is_available(), use_cpu=not torch.cuda.is_available(),
)
chats = load_dataset("json", data_files="chats.json", split="train")
lora = LoraConfig(r=16, target_modules="all-linear")
SFTTrainer("{SMOL}", config, train_dataset=chats, peft_config=lora, callbacks=[FirstStep()]).train()
"""

_FINE_TUNE = f"model.name={SMOL} model.lora=16 data.path=chats.json batch_size={_BATCH_SIZE}"
COMMANDS = {
    "optforge": [sys.executable, "-m", "optforge", *_FINE_TUNE.split(), "quantization=nf4"],
    "optforge, not quantized": [sys.executable, "-m", "optforge", *_FINE_TUNE.split()],
    "TRL": [sys.executable, "-c", _TRL_PROGRAM],
}


def write_chats(folder: Path) -> None:
    """Writes the shortest records as chats.json, so that the first batches are alike whatever their order."""
    records = json.loads(Path(str(records_work(lora=True).records)).read_bytes())
    chats = []
    for record in records:
        question = f"{record['instruction']}\n{record.get('input', '')}".strip()
        chats.append([{"role": "user", "content": question}, {"role": "assistant", "content": record["output"]}])
    chats.sort(key=lambda chat: sum(len(message["content"]) for message in chat))
    (folder / "chats.json").write_text(json.dumps([{"messages": chat} for chat in chats[:_CHATS]]))


def seconds_to_first_step(command: list[str], folder: Path) -> float:
    """Runs the command until it prints its first step, and then ends it."""
    environment = {**os.environ, "PYTHONUNBUFFERED": "1", "WANDB_MODE": "offline"}
    started = time.perf_counter()
    process = subprocess.Popen(
        command, cwd=folder, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, start_new_session=True
    )
    assert process.stdout is not None
    output = []
    with process:
        try:
            for line in process.stdout:
                if line.replace(b" ", b"").startswith(b"step1/"):
                    return time.perf_counter() - started
                output.append(line.decode(errors="replace"))
        finally:
            os.killpg(process.pid, signal.SIGKILL)
    raise SystemExit(f"{command[:3]} took no step:\n{''.join(output)[-3000:]}")


def trl_start(rounds: int) -> list[Target]:
    """Times each side from its launch to its first step, with the data and the model cached."""
    seconds: dict[str, list[float]] = {label: [] for label in COMMANDS}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_chats(folder)
        for command in COMMANDS.values():
            seconds_to_first_step(command, folder)
        for number in range(rounds):
            for label in sorted(COMMANDS, reverse=number % 2 == 1):
                seconds[label].append(seconds_to_first_step(COMMANDS[label], folder))
            print(f"The first step: round {number + 1} of {rounds}", file=sys.stderr, flush=True)

    rows = [("SmolLM2 with LoRA, from the launch to the first step", "median", "range")]
    for label, times in seconds.items():
        rows.append((label, f"{statistics.median(times):.1f} s", f"{min(times):.1f} to {max(times):.1f} s"))
    print(markdown(rows), flush=True)
    ratios = [ours / theirs for ours, theirs in zip(seconds["optforge"], seconds["TRL"], strict=True)]
    what = "The README's fine-tune: time to the first step over TRL's"
    return [Target(what, statistics.median(ratios), 1, at_most=True, extremes=(min(ratios), max(ratios)))]


SUITES = (trl_start,)
