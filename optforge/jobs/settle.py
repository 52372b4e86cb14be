"""From a composed config to the job that runs: with a checkpoint's settings, and with this machine's precision."""

from collections.abc import Sequence
from typing import Any

from omegaconf import OmegaConf

from optforge.errors import RecipeError
from optforge.jobs.stored_settings import with_stored_settings
from optforge.recipe.given import is_given
from optforge.recipe.hardware import read_hardware
from optforge.recipe.job import Job, parse_job
from optforge.recipe.loading import compose_config
from optforge.recipe.options.precision import Precision
from optforge.recipe.recipe import Recipe, check_hardware

_TASKS_IN_BF16 = ("train", "evaluate", "verify", "bench", "estimate")  # a plan tries each precision itself


def settled_job(config: dict[str, Any], arguments: Sequence[str], in_sweep: bool) -> tuple[Job, list[str]]:
    """Also returns the keys that an earlier command gave, and that this one got from its checkpoint."""
    config, given, taken = with_stored_settings(config, arguments)
    job = parse_job(config, in_sweep, given)
    is_open = job.recipe.precision == Precision() and not is_given("precision", given)
    if job.is_fine_tune and job.task in _TASKS_IN_BF16 and is_open and _is_gpu_with_bf16(job):
        bf16 = OmegaConf.to_container(compose_config("recipe", ["precision=bf16"]).precision)
        choices = config.get("choices", {}) | {"precision": "bf16"}
        job = parse_job(config | {"precision": bf16, "choices": choices}, in_sweep, given)
    return job, taken


def _is_gpu_with_bf16(job: Job) -> bool:
    from optforge.runtime.devices import machine_of, pick_device  # here, since it imports torch

    named = read_hardware(job.hardware)
    machine = named.machine if named else machine_of(pick_device(job.device))
    try:
        check_hardware(Recipe(precision=Precision("bf16")), machine)
    except RecipeError:
        return False
    return machine.cuda
