"""A step of Llama 3 8B with optforge, with transformers and PEFT, or with those and Liger's kernels.

The weights are random. step_counter.py counts the step on the simulated GPU, and `time_lora` times it on a real one.
"""

import contextlib
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

import optforge
from optforge.models.partial import add_lora
from optforge.runtime.clock import time_ms
from optforge.runtime.memory import peak_rss_bytes

OPTFORGE = "optforge"
PEFT = "transformers with PEFT"
LIGER = "transformers with PEFT and Liger"
LLAMA_3_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "use_cache": False,
}
WARM_UP_STEPS = 2
_RATE = 1e-5

Step = Callable[[dict[str, Tensor]], Tensor]  # It returns the loss.


def build_llama(contender: str, device: str) -> nn.Module:
    """Returns the model in bf16. For Liger it first patches transformers, for the whole process."""
    import transformers

    if contender == LIGER:
        from liger_kernel.transformers import apply_liger_kernel_to_llama

        apply_liger_kernel_to_llama()
    torch.manual_seed(0)
    with torch.device(device):
        config = transformers.LlamaConfig(**LLAMA_3_8B)
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def make_optimizer(model: nn.Module, name: str = "adamw") -> torch.optim.Optimizer:
    """Returns fused AdamW, or 8-bit AdamW, for the weights that train."""
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    return optforge.AdamW8bit(trained, _RATE) if name == "adamw_8bit" else torch.optim.AdamW(trained, _RATE, fused=True)


def one_row(length: int) -> dict[str, Tensor]:
    """Returns a batch of one sequence of random tokens."""
    tokens = torch.randint(LLAMA_3_8B["vocab_size"], (1, length), generator=torch.Generator().manual_seed(0))
    return {"input_ids": tokens, "labels": tokens}


@contextlib.contextmanager
def training(contender: str, model: nn.Module, optimizer: Any, overrides: Sequence[str]) -> Iterator[Step]:
    """Yields the contender's step. The peers run what the transformers Trainer runs for bf16, with no clipping."""

    def plain_step(batch: dict[str, Tensor]) -> Tensor:
        on_gpu = {key: value.pin_memory().cuda(non_blocking=True) for key, value in batch.items()}
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(**on_gpu).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    if contender != OPTFORGE:
        model.cuda()
        yield plain_step
        return
    recipe = optforge.load_recipe("precision=bf16", *overrides)
    with optforge.apply_recipe(model, optimizer, recipe, device="cuda") as run:
        yield lambda batch: run.step(batch).loss
        not_fused = run.applied.get("not_fused")
        if not_fused:
            raise SystemExit(f"This is not the fused step: {not_fused}")


def time_lora(work: Any, contender: str, overrides: list[str]) -> dict[str, Any]:
    """Returns a race's figures for LoRA of rank 16, on a GPU."""
    model = add_lora(build_llama(contender, "cuda"), 16, "causal")
    batch = one_row(work.length)
    with training(contender, model, make_optimizer(model), overrides) as step:
        started = time.perf_counter()
        losses = [step(batch).item() for _ in range(WARM_UP_STEPS)]
        warmup_s = time.perf_counter() - started
        ms = statistics.median(time_ms(lambda: step(batch), torch.device("cuda"), work.steps))
    memory = {"peak_bytes": torch.cuda.max_memory_allocated(), "rss_bytes": peak_rss_bytes()}
    return {"tokens_per_s": work.length * 1e3 / ms, "warmup_s": warmup_s, "check": losses} | memory
