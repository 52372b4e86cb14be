"""The peak memory of the simulated ranks against that of real ones, under every sharding and every pipeline schedule.

The batch is small and comes in several micro-batches, so most of a peak is what the back end holds. The estimates of
tests/cuda/test_cuda_estimates.py, whose peaks are mostly activations, would pass with a bucket or a partition missing.
"""

import functools
import gc
from typing import get_args, get_type_hints

import pytest
import torch

import optforge
from optforge.estimate.estimator import Estimator
from optforge.estimate.workload import Workload
from optforge.recipe.options.pipeline import Pipeline
from optforge.recipe.options.sharding import Sharding
from optforge.runtime.world import World
from optforge.training.model_options import ModelOptions
from tests.helpers import OnRanks, rank, ranks, recipe_of, share, small_gpt, token_loss
from tests.kernel_checks import values_only_for_kernel_checks
from tests.simulated_gpu import with_values

# An H100 keeps 64 MiB for cuBLAS, beside which an error would look small.
pytestmark = [pytest.mark.cuda, pytest.mark.gpus("a100")]
TOLERANCE = 0.03
FURTHER_TOLERANCE = 0.05  # Some of those peaks are 50 MiB, of which the allocator's rounding alone moves 1 or 2.
VOCABULARY = 1024
LENGTH = 64


def names_of(group):
    """They are read from the recipe, so that a new option is tested without a change here."""
    return [name for name in get_args(get_type_hints(group)["name"]) if name != "none"]


SHARDINGS = [f"sharding={name}" for name in names_of(Sharding) if name != "hybrid"]
SHARDINGS.append("sharding=hybrid sharding.shard_size=1")  # By default, two ranks would be one replica.
SCHEDULES = [f"pipeline={name}" for name in names_of(Pipeline)]

USUAL = [f"{layout} precision=bf16 micro_batch=2" for layout in SHARDINGS + SCHEDULES]
FURTHER = [
    *(f"{layout} micro_batch=2" for layout in SHARDINGS + SCHEDULES),
    *(f"{layout} precision=bf16" for layout in SHARDINGS),
    "sharding=ddp sharding.compression=bf16 micro_batch=2",
    "sharding=full sharding.compression=bf16 micro_batch=2",
    "sharding=full sharding.gather=fp32 precision=bf16 micro_batch=2",
    "sharding=full sharding.scope=model micro_batch=2",
    "sharding=zero3 sharding.scope=model micro_batch=2",
]
ON_FOUR_RANKS = [
    f"{layout} precision=bf16 micro_batch=1"
    for layout in (
        "sharding=hybrid",
        "sharding=zero2",
        "sharding=zero3",
        "pipeline=1f1b sharding=ddp",
        "pipeline=1f1b sharding=full",
        "pipeline=gpipe sharding=grad_op",
        "pipeline=zero_bubble pipeline.stages=4",
    )
]


@functools.cache  # It keeps its traces, which most cases share.
def workload():
    def make_model():
        return small_gpt(vocab_size=VOCABULARY, context=LENGTH, width=384, heads=6, layers=4)

    def make_batch():
        tokens = torch.randint(VOCABULARY, (8, LENGTH))
        return tokens, tokens.roll(1, 1)

    return Workload.of(make_model, make_batch, torch.optim.AdamW, ModelOptions(token_loss))


def real_peak(recipe):
    """Of the second step, since the first makes the optimizer's state."""
    gc.collect()
    torch._C._cuda_clearCublasWorkspaces()  # The estimate counts those of its own run.
    torch.cuda.empty_cache()
    left_by_earlier_cases = torch.cuda.memory_allocated()
    work = workload()
    # ZeRO-3 skips an update whose gradients are not finite, as those of a simulated GPU without values may be.
    with with_values() if recipe.sharding.zero_stage == 3 else values_only_for_kernel_checks():
        with torch.device("cuda"):
            model = work.make_model()
        with optforge.apply_recipe(model, work.optimizer, recipe, device="cuda", loss_fn=token_loss) as run:
            batch = share(work.take(work.batch_size), run)
            run.step(*batch)
            with optforge.track_memory("cuda") as memory:
                run.step(*batch)
    return memory.peak_bytes - left_by_earlier_cases


def estimated_peaks(recipe):
    """By stage."""
    estimate = Estimator(workload(), "local", "roofline", "cuda").estimate(recipe, ranks())
    return [stage.peak_active_bytes for stage in estimate.ranks]


def peak_is_real(case):
    """The estimate of each stage is held to the fullest of its ranks."""
    recipe = recipe_of(*case.split())
    peaks = World(torch.device("cuda", torch.cuda.current_device())).gather(real_peak(recipe))
    if rank() == 0:
        real = torch.tensor(peaks).view(recipe.pipeline.depth, -1).amax(1).tolist()
        assert estimated_peaks(recipe) == pytest.approx(real, rel=TOLERANCE if case in USUAL else FURTHER_TOLERANCE)


two = OnRanks(2, "cuda")
two.case(USUAL + FURTHER, thorough=FURTHER.__contains__)(peak_is_real)
test_on_two_gpus = pytest.mark.usefixtures("two_gpus")(two.as_test())

four = OnRanks(4, "cuda")
four.case(ON_FOUR_RANKS, thorough=lambda _: True)(peak_is_real)
test_on_four_gpus = pytest.mark.simulated_only(pytest.mark.usefixtures("four_gpus")(four.as_test()))


@pytest.fixture
def four_gpus(monkeypatch):
    """Each launched rank has a simulated GPU of its own."""
    monkeypatch.setattr("tests.helpers.gpu_ranks", lambda: 4)
