"""scripts/measure_memory: the peak resident memory of a process, where it should not grow with the input.

`corpus` tokenizes text files of 50 and 500 MB, and `streaming` trains on streams of 50 MB and 5 GB. `loading` sets a
large model up on four ranks, once built in full on each rank and once built on the meta device and loaded block by
block. `quantized` sets up QLoRA in those two ways, on a mixture whose files hold each expert apart and in FP8.
"""

import argparse
import itertools
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

import psutil
import torch
import transformers
from safetensors.torch import load_file, save_file

import optforge
from benchmarks.jobs import run_job
from benchmarks.race import markdown
from optforge.models.build import build_model
from optforge.models.gpt import Gpt, GptConfig
from optforge.recipe.settings import ModelSettings
from optforge.runtime.launcher import launch

_LARGE = GptConfig(vocab_size=8192, layers=24, width=1024, heads=16)
_RANKS = 4


def corpus(folder: Path) -> None:
    """Prints the peak and the time of a short job on a growing text file."""
    text = "\n".join(topics.values()).encode()
    rows = [("corpus (half of it one line)", "tokenizer", "process peak", "time")]
    for megabytes in (50, 500):
        file = folder / "corpus.txt"
        with file.open("wb") as out:
            for part in (text, text.replace(b"\n", b" ")):
                for _ in range(megabytes * 10**6 // 2 // len(text)):
                    out.write(part)
        for tokenizer in ("null", "openai-community/gpt2"):
            started = time.perf_counter()
            data = ("data=text", f"data.path={file}", f"model.tokenizer={tokenizer}")
            peak = run_job(*data, "steps=3", "batch_size=2", "eval_batches=1")["metrics"]["peak_rss_bytes"]
            seconds = time.perf_counter() - started
            rows.append((f"{megabytes} MB", tokenizer.replace("null", "bytes"), _mib(peak), f"{seconds:.0f} s"))
    print(markdown(rows), flush=True)


def streaming(folder: Path) -> None:
    """Prints the start-up time and the peak of a job that streams a growing file of prompts with answers."""
    paragraphs = [part for text in topics.values() for part in text.split("\n\n")]
    lines = "".join(
        json.dumps({"prompt": a[:80], "completion": b}) + "\n"
        for a, b in itertools.pairwise(paragraphs)
        if a.strip() and b.strip()
    )
    rows = [("JSON Lines", "from the command to its first step", "process peak", "loader's share of a step")]
    file = folder / "a.jsonl"
    for megabytes in (50, 5000):
        with file.open("w") as out:
            out.writelines(itertools.repeat(lines, megabytes * 10**6 // len(lines)))
        data = "data=text", f"data.path={file}", "data.streaming=true", "model.tokenizer=openai-community/gpt2"
        command = [sys.executable, "-m", "optforge", *data, "logger=none", f"hydra.run.dir={folder / str(megabytes)}"]
        started = time.perf_counter()
        first = None
        with subprocess.Popen([*command, "steps=200", "save.final=false"], stdout=subprocess.PIPE, text=True) as job:
            for line in job.stdout:
                if first is None and line.startswith("step"):
                    first = time.perf_counter() - started
        metrics = json.loads((folder / str(megabytes) / "results.json").read_text())["metrics"]
        figures = f"{first:.1f} s", _mib(metrics["peak_rss_bytes"]), f"{metrics['data_wait_share']:.3%}"
        rows.append((f"{megabytes:,} MB", *figures))
    print(markdown(rows), flush=True)


def _set_up(sharding: str, weights: str | None) -> int:
    """Returns the growth of this rank's peak memory from before the model is built until it is ready to train."""
    recipe = optforge.load_recipe(f"sharding={sharding}")
    # A small run first loads the libraries, so that they do not count.
    optforge.apply_recipe(Gpt(GptConfig()), torch.optim.AdamW, recipe, device="cpu").close()
    before = psutil.Process().memory_info().rss
    with torch.device("meta" if weights else "cpu"):
        model = Gpt(_LARGE)
    with optforge.apply_recipe(model, torch.optim.AdamW, recipe, weights=weights, device="cpu"):
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before


def loading(folder: Path) -> None:
    """Prints the peak of the fullest rank while a model is set up, also as a multiple of the model's size."""
    state = {name: weight.detach() for name, weight in Gpt(_LARGE).named_parameters()}
    size = sum(weight.nbytes for weight in state.values())
    save_file(state, folder / "model.safetensors")
    del state
    rows = [(f"a model of {_mib(size)} on {_RANKS} ranks", "built whole", "built on meta")]
    for sharding in ("full", "zero3"):
        peaks = [max(launch(_RANKS, _set_up, sharding, weights)) for weights in (None, str(folder))]
        rows.append((f"sharding={sharding}", *(f"{_mib(peak)} ({peak / size:.2f}x)" for peak in peaks)))
    print(markdown(rows), flush=True)


def _publish_fp8_mixture(folder: Path, layers: int) -> int:
    """Saves a random Qwen3-MoE as Qwen publishes its FP8 models, and returns the bytes of one block in bf16."""
    sizes = {"hidden_size": 1024, "moe_intermediate_size": 512, "num_experts": 32, "num_attention_heads": 8}
    config = transformers.Qwen3MoeConfig(vocab_size=1024, num_hidden_layers=layers, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.config.quantization_config = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    model.save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    for key in [key for key in tensors if key.endswith("proj.weight")]:
        rows, columns = tensors[key].shape
        tensors[key] = (1024 * tensors[key]).to(torch.float8_e4m3fn)
        tensors[f"{key}_scale_inv"] = torch.full((rows // 128, columns // 128), 1 / 1024)
    save_file(tensors, folder / "model.safetensors")
    return sum(weight.nbytes for weight in model.model.layers[0].parameters())


def _set_up_qlora(folder: str, meta: bool) -> tuple[int, int]:
    """Returns the growth of this process's peak memory until it is ready to train, and the bytes of its weights."""
    recipe = optforge.load_recipe("quantization=nf4", "precision=bf16")
    # A model of one small layer first loads the libraries, so that they do not count.
    small = {"num_hidden_layers": 1, "num_experts": 8, "moe_intermediate_size": 64}
    warm_up = build_model(ModelSettings("hf", folder, pretrained=False, config=small, lora=16), half=True)
    optforge.apply_recipe(warm_up.model, torch.optim.AdamW, recipe, device="cpu").close()
    before = psutil.Process().memory_info().rss
    bundle = build_model(ModelSettings("hf", folder, meta=meta, lora=16), half=True)
    with optforge.apply_recipe(bundle.model, torch.optim.AdamW, recipe, weights=bundle.weights, device="cpu"):
        return _own_peak_bytes() - before, sum(weight.nbytes for weight in bundle.model.parameters())


def _own_peak_bytes() -> int:
    """Unlike `ru_maxrss`, this does not start from the peak of the process that launched this one."""
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["VmHWM"].split()[0]) * 1024


def quantized(folder: Path) -> None:
    """Prints the peak while QLoRA is set up, and by how many blocks in bf16 it exceeds the weights that are kept."""
    layers = 8
    block = _publish_fp8_mixture(folder, layers)
    rows = [(f"{layers} blocks of {_mib(block)}", "peak", "weights kept", "the difference, in blocks")]
    for meta in (False, True):
        [(peak, kept)] = launch(1, _set_up_qlora, str(folder), meta)
        rows.append((f"model.meta={str(meta).lower()}", _mib(peak), _mib(kept), f"{(peak - kept) / block:.1f}"))
    print(markdown(rows), flush=True)


def _mib(count: int) -> str:
    return f"{count / 2**20:,.0f} MiB"


def main() -> None:
    parser = argparse.ArgumentParser("measure_memory", description=__doc__)
    parser.add_argument("what", choices=["corpus", "loading", "quantized", "streaming"])
    what = parser.parse_args().what
    with tempfile.TemporaryDirectory() as folder:
        os.environ["OPTFORGE_CACHE"] = f"{folder}/cache"
        {"corpus": corpus, "loading": loading, "quantized": quantized, "streaming": streaming}[what](Path(folder))


if __name__ == "__main__":
    main()
