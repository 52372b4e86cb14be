"""A job as estimates and plans see it: its model with random weights, and a batch of the right shape."""

import functools
from dataclasses import replace

from torch import nn

from optforge.data.samples import Batch, Samples
from optforge.data.splits import build_data
from optforge.errors import RecipeError, first_line
from optforge.estimate.lengths import Lengths
from optforge.estimate.workload import Workload
from optforge.interface import Interface
from optforge.jobs.context import build_with_random_weights, check_has_loss, make_optimizer, read_data, weightless_model
from optforge.recipe.data import DataSettings
from optforge.recipe.defaults import steps_for
from optforge.recipe.hardware import read_hardware
from optforge.recipe.job import Job
from optforge.recipe.layout import Layout
from optforge.recipe.options.precision import Precision
from optforge.runtime.devices import pick_device
from optforge.runtime.launcher import default_ranks
from optforge.techniques.unpad.parity import decoder_of
from optforge.training.model_options import ModelOptions
from optforge.training.token_split import gpu_bytes_of, tokens_that_fit


def as_it_would_train(job: Job) -> Job:
    """With what a training would choose from its data: seq_len, the steps, and its largest micro-batch."""
    if not (job.follows_data("seq_len") or job.follows_data("steps") or job.splits_by_tokens):
        return job
    bundle = weightless_model(job)
    if job.follows_data("seq_len") and job.data.streaming:
        raise RecipeError("A stream's records have no known length. Give seq_len, as in seq_len=2048.")
    if job.follows_data("seq_len") or (job.task == "plan" and not job.data.streaming):
        job, (samples, _) = read_data(job, bundle.interface)
        if samples and job.follows_data("steps"):
            job = replace(job, steps=steps_for(len(samples), job.batch_size))
    if job.task == "estimate" and job.splits_by_tokens and bundle.interface.objective != "image":
        ranks = ranks_of(job)
        named = read_hardware(job.hardware)
        gpu_bytes = int(named.memory_gb * 2**30) if named else gpu_bytes_of(pick_device(job.device))
        rows = max(1, tokens_that_fit(bundle.model, job.recipe, gpu_bytes, ranks) // job.seq_len)
        if rows < job.batch_size // Layout.of(job.recipe, ranks).data_ranks:
            job = replace(job, recipe=replace(job.recipe, micro_batch=rows))
    return job


def workload_of(job: Job) -> tuple[Workload, Interface]:
    if job.task == "plan" and job.recipe.precision == Precision():  # it will try half, where frozen weights stay half
        job = replace(job, recipe=replace(job.recipe, precision=Precision("bf16")))
    bundle = weightless_model(job)
    interface = replace(bundle.interface, image_size=job.image_size or bundle.interface.image_size)
    data = job.data if job.data.kind == "custom" else DataSettings("synthetic")  # as long as a sample can get
    shapes_only = interface if data.kind == "custom" else replace(interface, tokenizer=None)
    samples = samples_of(replace(job, data=data), shapes_only)
    check_has_loss(bundle, samples)

    def make_model() -> nn.Module:
        return build_with_random_weights(job).model

    def take(count: int) -> Batch:
        return samples.batch([index % len(samples) for index in range(count)])

    optimizer = functools.partial(make_optimizer, job)
    workload = Workload(make_model, take, job.batch_size, optimizer, ModelOptions(bundle.loss_fn))
    workload.start_from(bundle.model)
    if job.data.kind in ("text", "hf") and interface.objective == "causal":
        _read_lengths(workload, job, interface, can_unpad=decoder_of(bundle.model) is not None)
    return workload, interface


def _read_lengths(workload: Workload, job: Job, interface: Interface, can_unpad: bool) -> None:
    why = "a stream or a mix has no lengths before it is read" if job.data.streaming or job.data.mix else None
    try:
        real = None if why else samples_of(job, interface)
    except RecipeError as error:  # the shapes alone still give an estimate
        real, why = None, first_line(error).rstrip(".")
    if real is None:
        workload.notes = (f"Every sample is taken to be seq_len long, since the data was not read ({why}).",)
        return
    workload.lengths = Lengths.of(real, job.seq_len, job.data.pack, can_unpad)
    workload.take_real = lambda count: real.batch([index % len(real) for index in range(count)])


def samples_of(job: Job, interface: Interface) -> Samples:
    samples = build_data(job.data, interface, job.seq_len, job.seed)[0]
    assert samples is not None
    return samples


def described(job: Job, interface: Interface) -> str:
    side = interface.image_size
    sample = {"custom": "", "image": f" x {side} x {side}"}.get(interface.objective, f" x {job.seq_len}")
    return f"{job.model.name or job.model._target_ or job.model.kind}, batch {job.batch_size}{sample}"


def ranks_of(job: Job) -> int:
    """With a named GPU, `auto` is one node of them wherever the recipe has a use for several."""
    if job.ranks != "auto":
        return job.ranks
    if not (gpu := read_hardware(job.hardware)):
        return 1 if ":" in job.device else default_ranks(job.recipe, pick_device(job.device))
    return gpu.gpus_per_node if job.recipe.sharding.is_on else Layout.least(job.recipe).ranks
