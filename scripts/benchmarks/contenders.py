"""Runs one contender on one workload in this process, and prints its figures as a line of JSON."""

import json
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import optforge
from benchmarks.llama_contenders import time_lora
from benchmarks.sft_contenders import fine_tune
from optforge.generation.decoders import make_decoder
from optforge.generation.gpt_decoder import Sampling
from optforge.generation.inference import Inference
from optforge.interface import Interface
from optforge.losses.builtin import token_loss
from optforge.models.bundle import ModelBundle
from optforge.models.gpt import Gpt, GptConfig
from optforge.models.gpt2 import load_gpt2
from optforge.runtime.clock import time_ms
from optforge.runtime.devices import synchronize
from optforge.runtime.memory import peak_rss_bytes

Step = Callable[[Tensor], Tensor]
_RATE = 1e-4


@dataclass(frozen=True)
class Work:
    model: str  # a hub id, "tiny_gpt", or with random weights "gpt2_shape" or "llama3_8b_shape"
    batch: int
    length: int  # of a sample, or the new tokens when decoding
    precision: str = "fp32"
    device: str = "cpu"
    steps: int = 3
    decodes: bool = False
    records: str | None = None  # a file to fine-tune on, `batch` records an update
    lora: bool = False

    @property
    def half(self) -> torch.dtype | None:
        return torch.bfloat16 if self.precision == "bf16" else None


def our_model(work: Work) -> Gpt:
    torch.manual_seed(0)
    sizes = {"tiny_gpt": GptConfig(), "gpt2_shape": GptConfig(50257, 1024, 12, 768, 12)}
    return Gpt(sizes[work.model]) if work.model in sizes else load_gpt2(work.model)


def their_model(work: Work) -> Any:
    """The same weights in transformers, with SDPA and no dropout."""
    import transformers

    no_dropout = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
    if "/" in work.model:
        changes = no_dropout if "gpt2" in work.model else {}
        model = transformers.AutoModelForCausalLM.from_pretrained(work.model, dtype=torch.float32, **changes)
        for weight in model.parameters():  # off the memory map, so that every contender's weights count alike
            weight.data = weight.data.clone()
    else:
        ours = our_model(work)
        sizes = ours.config
        config = transformers.GPT2Config(
            vocab_size=sizes.vocab_size, n_embd=sizes.width, n_layer=sizes.layers, n_head=sizes.heads, **no_dropout
        )
        model = transformers.GPT2LMHeadModel(config)
        state = {k: v.t() if k.startswith("h.") and v.ndim == 2 else v for k, v in ours.state_dict().items()}
        del state["lm_head.weight"]
        model.transformer.load_state_dict(state)
    model.config.use_cache = work.decodes
    return model.to(work.device).train(not work.decodes)


def shifted(tokens: Tensor) -> Tensor:
    return F.pad(tokens[:, 1:], (0, 1), value=-100)


def with_optforge(work: Work, *overrides: str, theirs: bool = False) -> Step:
    recipe = optforge.load_recipe(f"precision={work.precision}", *overrides)
    model, loss_fn = (their_model(work), None) if theirs else (our_model(work), token_loss)
    run = optforge.apply_recipe(
        model, torch.optim.AdamW(model.parameters(), _RATE), recipe, loss_fn=loss_fn, device=work.device
    )
    if theirs:
        return lambda tokens: run.step({"input_ids": tokens, "labels": tokens}).loss
    return lambda tokens: run.step(tokens, shifted(tokens)).loss


def loop(
    work: Work,
    loss_of: Step,
    optimizer: Any,
    backward: Callable[[Tensor], Any] = Tensor.backward,
    autocast: bool = True,
) -> Step:
    def step(tokens: Tensor) -> Tensor:
        with torch.autocast(work.device, work.half, enabled=autocast and bool(work.half)):
            loss = loss_of(tokens)
        backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def plain(work: Work, compiled: bool) -> Step:
    model = their_model(work)
    call = torch.compile(model) if compiled else model
    return loop(work, lambda tokens: call(tokens, labels=tokens).loss, torch.optim.AdamW(model.parameters(), _RATE))


def with_accelerate(work: Work) -> Step:
    from accelerate import Accelerator

    accelerator = Accelerator(mixed_precision="bf16" if work.half else "no", cpu=work.device == "cpu")
    model = their_model(work)
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), _RATE))
    return loop(work, lambda tokens: model(tokens, labels=tokens).loss, optimizer, accelerator.backward, autocast=False)


def with_fabric(work: Work) -> Step:
    try:
        from lightning_fabric import Fabric
    except ImportError:
        from lightning.fabric import Fabric

    fabric = Fabric(accelerator=work.device, devices=1, precision="bf16-mixed" if work.half else "32-true")
    model = their_model(work)
    model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters(), _RATE))
    return loop(work, lambda tokens: model(tokens, labels=tokens).loss, optimizer, fabric.backward, autocast=False)


def hand_tuned(work: Work) -> Step:
    """A lean GPT-2 with SDPA, compiled together with its loss, and fused AdamW."""
    model: nn.Module = our_model(work).to(work.device)
    loss_of = torch.compile(lambda tokens: token_loss(model(tokens), shifted(tokens)))
    return loop(work, loss_of, torch.optim.AdamW(model.parameters(), _RATE, fused=True))


def train(work: Work, name: str, overrides: list[str]) -> dict[str, Any]:
    makers: dict[str, Callable[[], Step]] = {
        "optforge": lambda: with_optforge(work, *overrides),
        "optforge, transformers model": lambda: with_optforge(work, *overrides, theirs=True),
        "transformers": lambda: plain(work, compiled=False),
        "transformers, compiled": lambda: plain(work, compiled=True),
        "Accelerate": lambda: with_accelerate(work),
        "Fabric": lambda: with_fabric(work),
        "hand-tuned": lambda: hand_tuned(work),
    }
    step, device, generator = makers[name](), torch.device(work.device), torch.Generator().manual_seed(0)
    tokens = torch.randint(256, (work.batch, work.length), generator=generator).to(device)
    started = time.perf_counter()
    losses = [step(tokens).item() for _ in range(3 if device.type == "cuda" else 1)]
    warmup_s = time.perf_counter() - started
    with optforge.track_memory(device) as memory:
        losses.append(step(tokens).item())
    peak = (
        memory.peak_reserved_bytes if "cuda_graphs=step" in overrides else memory.peak_bytes
    )  # a replay allocates nothing
    ms = statistics.median(time_ms(lambda: step(tokens), device, work.steps))
    figures = {"tokens_per_s": tokens.numel() * 1e3 / ms, "peak_bytes": peak, "rss_bytes": peak_rss_bytes()}
    return figures | {"warmup_s": warmup_s, "check": losses}


def decode(work: Work, name: str, overrides: list[str]) -> dict[str, Any]:
    device = torch.device(work.device)
    prompts = torch.randint(256, 5000, (work.batch, 8), generator=torch.Generator().manual_seed(0))
    if name == "optforge":
        model = our_model(work)
        inference = Inference(
            model, optforge.load_recipe(f"precision={work.precision}", *overrides), device, work.batch
        )
        decoder = make_decoder(
            ModelBundle(model, Interface("causal"), None), inference, prompts.tolist(), work.length, Sampling()
        )

        def generate(count: int) -> Tensor:
            steps: list[Tensor] = []
            decoder(lambda tokens: steps.append(tokens) or len(steps) == count)  # type: ignore[func-returns-value]
            return torch.stack(steps, 1)
    else:
        theirs = their_model(work).to(work.half or torch.float32)
        inputs = {"input_ids": prompts.to(device), "attention_mask": torch.ones_like(prompts).to(device)}

        def generate(count: int) -> Tensor:
            return theirs.generate(**inputs, max_new_tokens=count, do_sample=False, eos_token_id=None, pad_token_id=0)[
                :, 8:
            ]

    started, outputs = time.perf_counter(), []
    generate(8)
    synchronize(device)
    warmup_s = time.perf_counter() - started
    ms = statistics.median(time_ms(lambda: outputs.append(generate(work.length)), device, work.steps))
    check = [] if work.half else outputs[0].flatten().tolist()  # in bf16 a near tie may go either way
    return {"tokens_per_s": work.batch * work.length * 1e3 / ms, "warmup_s": warmup_s, "check": check}


if __name__ == "__main__":
    settings, contender, *recipe_overrides = sys.argv[1:]
    chosen = Work(**json.loads(settings))
    if chosen.records:
        job = fine_tune
    elif chosen.decodes:
        job = decode
    elif chosen.lora:
        job = time_lora
    else:
        job = train
    print(json.dumps(job(chosen, contender, recipe_overrides)))
