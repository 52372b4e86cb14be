"""task=bench: the speed and memory of one recipe."""

import gc
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from optforge.batches.micro_batches import MicroBatch
from optforge.data.loader import training_order
from optforge.data.samples import Samples
from optforge.generation.decoders import can_decode, decoding_obstacle, make_decoder
from optforge.generation.gpt_decoder import Sampling
from optforge.generation.inference import Inference
from optforge.jobs.context import Context
from optforge.jobs.metrics import WARM_UP_STEPS, ceiling, flops_per_token, memory_figures, profiled, stage_figures
from optforge.models.bundle import ModelBundle
from optforge.runtime.clock import median_and_spread, time_ms
from optforge.runtime.devices import synchronize
from optforge.runtime.memory import track_memory
from optforge.runtime.trees import as_arguments
from optforge.techniques.graphs import graphed
from optforge.training.step_log import tokens_in

PROMPT_TOKENS = 8


def run_task(context: Context) -> None:
    settings = context.job.bench
    bundle = context.build_model()
    samples, validation = context.build_data(bundle)
    assert samples is not None
    context.describe(bundle)
    bench = _Bench(context, samples, flops_per_token(context, bundle, samples.batch([0] * 2)))
    if validation is not None and context.job.eval_batches != 0:
        with context.apply(bundle, 1, validation) as run:
            bench.metrics["val_loss"] = run.evaluate(context.validation_batches(validation)).loss.item()
        del run
    on_meta, decodes = bundle.weights is not None, can_decode(bundle)
    if decodes and (obstacle := decoding_obstacle(bundle, context.job.recipe, context.world.device)):
        decodes = False
        context.say(f"No decoding figures: {obstacle}")
    del bundle
    for size in settings.train_batches:
        bench.train(size)
        bench.report()
    if on_meta:
        context.say("No inference figures: model.meta=true never holds the whole model.")
    elif context.world.rank == 0:
        bench.forward()
        bench.report()
        for size in settings.decode_batches if decodes else ():
            bench.decode(size)
            bench.report()
    context.world.exchange(0)
    bench.report()


class _Bench:
    """Each measurement gets a fresh model, so that none inherits another's compiled shapes or memory."""

    def __init__(self, context: Context, samples: Samples, flops: float | None) -> None:
        self.context, self.job, self.device = context, context.job, context.world.device
        self.samples, self.flops = samples, flops
        self.metrics: dict[str, Any] = defaultdict(dict, ceiling(context))
        self.spread: dict[str, Any] = defaultdict(dict)

    def train(self, size: int) -> None:
        context, job = self.context, self.job
        context.say(f"Training at batch {size}")
        recipe, total = job.recipe, size * job.bench.accumulation
        if job.bench.accumulation > 1:
            recipe = replace(recipe, micro_batch=size // context.mesh.data_group.size)
        order = training_order(len(self.samples), total, total, job.seed)
        batch = next(context.batches(self.samples, order, prefetch=False))
        tokens = tokens_in(batch[0])[1] * context.mesh.data_group.size
        with context.apply(self._fresh(), WARM_UP_STEPS + job.bench.repeats + 2, self.samples, recipe, total) as run:

            def step() -> None:
                run.step(*batch)

            self._warm_up(f"train_{size}", step, WARM_UP_STEPS - 1)
            with track_memory(self.device) as memory:
                step()
            while run.applied.get("replays") == 0 and run.applied["skipped_steps"] < 32:  # fp16 settles its scale first
                step()
            times = time_ms(step, self.device, job.bench.repeats)
            for key, value in memory_figures(run, memory).items():
                self.metrics[key] = max(self.metrics.get(key, value), value)
                self.metrics[f"train_{key}"][str(size)] = value
            if job.profile and size == job.bench.train_batches[-1]:
                tables: list[str] = []
                with profiled(context, tables):
                    step()
                context.say(tables[0])
            self.metrics |= stage_figures(context, run, len(times), median_and_spread(times)[0])
            context.report(applied=run.applied)
        self._record("train_step_time_ms", size, times)
        self._record("train_tokens_per_s", size, [tokens * 1e3 / ms for ms in times])
        if self.flops:
            ms_at_peak = self.flops * tokens * 1e3 / self.metrics["peak_flops"]
            self._record("train_mfu", size, [ms_at_peak / ms for ms in times])

    def forward(self) -> None:
        size, bundle = self.job.batch_size, self._fresh()
        self.context.say(f"Forward pass at batch {size}")
        inputs, _ = self.samples.batch([index % len(self.samples) for index in range(size)])
        with Inference(bundle.model, self.job.recipe, self.device) as inference, inference.running():
            floats = inference.dtypes.storage
            inputs = MicroBatch(inputs, None, 0, 0).to(self.device, None if floats == torch.float32 else floats).inputs
            args, kwargs = as_arguments(inputs)
            started = time.perf_counter()
            model = graphed(bundle.model, inputs) if inference.captures else bundle.model

            def call() -> None:
                inference.start_call()
                model(*args, **kwargs)

            self._warm_up("forward", call, 3 if self.device.type == "cuda" else 1, started)
            times = time_ms(call, self.device, self.job.bench.repeats)
        self.metrics["forward_latency_ms"], self.spread["forward_latency_ms"] = median_and_spread(times)

    def decode(self, size: int) -> None:
        bundle, count = self._fresh(), self.job.bench.new_tokens
        self.context.say(f"Decoding at batch {size}")
        generator = torch.Generator().manual_seed(self.job.seed)
        prompts = torch.randint(bundle.interface.vocab_size or 256, (size, PROMPT_TOKENS), generator=generator).tolist()
        with Inference(bundle.model, self.job.recipe, self.device, decoding_rows=size) as inference:
            decode = make_decoder(bundle, inference, prompts, count, Sampling())
            steps = iter(range(8))
            self._warm_up(f"decode_{size}", lambda: decode(lambda _: next(steps, None) is None), 1)
            times = time_ms(lambda: decode(lambda _: False), self.device, self.job.bench.repeats)
            weight_bytes = sum(weight.nbytes for weight in bundle.model.parameters())
        self._record("decode_tokens_per_s", size, [size * count * 1e3 / ms for ms in times])
        self._record("decode_gb_per_s", size, [weight_bytes * count / ms / 1e6 for ms in times])

    def report(self) -> None:
        """The figures so far, which a later part that fails cannot take away."""
        for key in ("step_time_ms", "tokens_per_s", "mfu"):  # those of task=train, so that jobs compare
            for figures in (self.metrics, self.spread):
                if by_size := figures.get(f"train_{key}"):
                    figures[key] = list(by_size.values())[-1]
        warmup_s = sum(self.metrics["warmup_parts_s"].values())
        self.context.report(metrics={**self.metrics, "warmup_s": warmup_s, "spread": dict(self.spread)})

    def _fresh(self) -> ModelBundle:
        gc.collect()
        torch.cuda.empty_cache()
        return self.context.build_model()

    def _warm_up(self, name: str, function: Callable[[], None], calls: int, started: float | None = None) -> None:
        started = started or time.perf_counter()
        for _ in range(calls):
            function()
        synchronize(self.device)
        self.metrics["warmup_parts_s"][name] = time.perf_counter() - started

    def _record(self, key: str, size: int, values: list[float]) -> None:
        self.metrics[key][str(size)], self.spread[key][str(size)] = median_and_spread(values)
