"""The fine-tuning rows of scripts/gpu_check: what QLoRA, unpadding, offloading and small optimizers gain.

Each row compares the speed or the peak memory of two recipes on a Llama with random weights. A measurement is four
steps of warm-up, one whose memory is tracked, and the median time of three more.
"""

import functools
import gc
import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

import optforge
from benchmarks.race import Target
from optforge.interface import IGNORE
from optforge.losses.builtin import token_loss
from optforge.models.partial import add_lora
from optforge.parallel.stored_weights import Stored
from optforge.runtime.clock import time_ms

SIZE_NAMES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
_OPTIMIZERS = {"adamw": torch.optim.AdamW, "adamw_8bit": optforge.AdamW8bit}


class Measured(NamedTuple):
    real_tokens_per_s: float
    peak_gib: float


@dataclass(frozen=True)
class Bench:
    """Two Llamas, each given by the sizes in `SIZE_NAMES`, and the length of their rows."""

    device: str = "cuda"
    large: tuple[int, ...] = (128256, 4096, 14336, 32, 32)  # Llama 3 8B
    small: tuple[int, ...] = (32000, 2048, 8192, 16, 32)
    length: int = 2048

    def rows(self) -> Iterator[Target]:
        """Yields each target as soon as it is measured."""
        qlora = self.measure(self.large, "quantization=nf4 checkpointing=full", lora=True)
        yield Target("Llama 3 8B QLoRA at 2,048 tokens: peak GiB", qlora.peak_gib, 7.2, at_most=True)
        lora = self.measure(self.large, "compile_mode=default", lora=True, rows=4, ragged=True)
        yield Target(
            "Llama 3 8B LoRA, compiled: real tokens/s (the bound is an H100's)", lora.real_tokens_per_s, 13_000
        )
        padded, unpadded = (self.measure(self.small, f"fusion.unpad={on}", rows=4, ragged=True) for on in (False, True))
        yield Target("unpad: real tokens/s over padded", unpadded.real_tokens_per_s / padded.real_tokens_per_s, 1.2)
        packed = self.measure(self.small, "cuda_graphs=step" if self.device == "cuda" else "", rows=4, packed=True)
        yield Target(
            "packed and captured: real tokens/s over unpad", packed.real_tokens_per_s / unpadded.real_tokens_per_s, 1
        )
        full, offload, int8 = (
            self.measure(self.small, recipe, lora=True, rows=16)
            for recipe in ("checkpointing=full", "checkpointing=offload", "checkpointing=full quantization=int8")
        )
        yield Target("offload: peak over checkpointing=full", offload.peak_gib / full.peak_gib, 0.9, at_most=True)
        yield Target(
            "offload: tokens/s over checkpointing=full", offload.real_tokens_per_s / full.real_tokens_per_s, 0.95
        )
        yield Target("int8: peak over bf16", int8.peak_gib / full.peak_gib, 0.95, at_most=True)
        adamw = self.measure(self.small, "checkpointing=full")
        for name, recipe in (
            ("adamw_8bit", ""),
            ("muon", ""),
            ("adamw", "precision=bf16_true precision.rounding=stochastic"),
        ):
            found = self.measure(self.small, f"checkpointing=full {recipe}", optimizer=name)
            what = f"{recipe or name}, at {found.real_tokens_per_s / adamw.real_tokens_per_s:.2f}x the speed"
            yield Target(f"{what}: peak over AdamW's", found.peak_gib / adamw.peak_gib, 0.9, at_most=True)

    def measure(
        self, sizes: tuple[int, ...], recipe: str, lora: bool = False, optimizer: str = "adamw", **shape: Any
    ) -> Measured:
        """Measures one recipe, which is in bf16 unless it names a precision. `shape` is passed to `_batch`."""
        import transformers

        gc.collect()
        torch.cuda.empty_cache()
        named_sizes = dict(zip(SIZE_NAMES, sizes, strict=True))
        config = transformers.LlamaConfig(**named_sizes, num_key_value_heads=named_sizes["num_attention_heads"] // 4)
        config.use_cache = False
        config.max_position_embeddings = self.length
        with torch.device("meta"):
            model = transformers.LlamaForCausalLM(config)
        weights = {name: self._random(weight.shape) for name, weight in model.named_parameters()}
        model = add_lora(model, 16, "causal") if lora else model
        trained = [weight for weight in model.parameters() if weight.requires_grad]
        if optimizer == "muon":
            made = optforge.Muon(model, 1e-5, dtype=torch.bfloat16)
        else:
            made = _OPTIMIZERS[optimizer](trained, 1e-5)
        overrides = recipe.split()
        if "precision=" not in recipe:
            overrides.insert(0, "precision=bf16")
        chosen = optforge.load_recipe(*overrides)
        device = torch.device(self.device)
        inputs, target = self._batch(config.vocab_size, **shape)
        options: dict[str, Any] = {"loss_fn": token_loss, "weights": weights, "device": device}
        with optforge.apply_recipe(model, made, chosen, **options) as run:
            step = functools.partial(run.step, inputs, target)
            time_ms(step, device, 4)
            with optforge.track_memory(device) as memory:
                step()
            ms = statistics.median(time_ms(step, device, 3))
        peak = memory.peak_reserved_bytes if device.type == "cuda" else memory.peak_bytes
        return Measured(int((target != IGNORE).sum()) * 1e3 / ms, peak / 2**30)

    def _random(self, shape: torch.Size) -> Stored:
        def read() -> torch.Tensor:
            values = torch.ones(shape, dtype=torch.bfloat16, device=self.device)
            return values.normal_(std=0.02) if len(shape) > 1 else values

        return Stored(tuple(shape), torch.bfloat16, read)

    def _batch(self, vocabulary: int, rows: int = 1, ragged: bool = False, packed: bool = False) -> tuple[Any, Any]:
        """Returns full rows, `ragged` ones of 25 to 100% of the length, or `packed` ones of two sequences each."""
        tokens = torch.randint(vocabulary, (rows, self.length))
        positions = torch.arange(self.length)
        if packed:
            return {"input_ids": tokens, "position_ids": (positions % (self.length // 2)).repeat(rows, 1)}, tokens
        lengths = torch.linspace(0.25 if ragged else 1, 1, rows)[:, None] * self.length
        return tokens, tokens.masked_fill(positions >= lengths, IGNORE)


def gpu_fine_tune(rounds: int) -> Iterator[Target]:
    return Bench().rows()
