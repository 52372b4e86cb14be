"""Whole jobs from the command line on a GPU, to a falling loss, a checkpoint and one W&B run."""

import statistics

import pytest
import torch

from tests.helpers import command, final_weights, optforge_command

pytestmark = pytest.mark.cuda
JOB = "steps=12 seq_len=16 batch_size=4 model.layers=2 model.width=32 eval_batches=1 optimizer.lr=0.02 precision=bf16"


@pytest.mark.parametrize(
    ("overrides", "ranks"),
    [
        ("sharding=hybrid", 2),
        pytest.param("sharding=hybrid compile_mode=default", 2, marks=pytest.mark.thorough),
        pytest.param("cuda_graphs=step", 1, marks=pytest.mark.thorough),
        pytest.param("pipeline=1f1b", 2, marks=pytest.mark.thorough),
    ],
)
def test_a_job_learns_saves_and_logs(overrides, ranks, tmp_path, request):
    if ranks > 1:
        request.getfixturevalue("two_gpus")
    arguments = [*JOB.split(), *overrides.split(), f"ranks={ranks}"]
    results = command(tmp_path, *arguments, program=optforge_command(gpus=ranks)).results

    losses = results["metrics"]["losses"]
    assert statistics.mean(losses[-3:]) < losses[0] - 1
    assert results["applied"]["ranks"] == ranks
    assert torch.cuda.get_device_name() in str(results)
    assert all(weight.isfinite().all() for weight in final_weights(results).values())
    assert len(list(tmp_path.rglob("wandb/offline-run-*"))) == 1
