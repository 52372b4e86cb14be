"""Inductor together with CUDA graphs."""

import pytest

from tests.cuda.test_cuda import on_gpu
from tests.helpers import small_gpt, token_batches
from tests.tasks.test_generate import PROMPTS, decode

pytestmark = pytest.mark.cuda


def test_compiled_blocks_inside_a_captured_step():
    overrides = ("compile_mode=default", "cuda_graphs=step", "checkpointing=selective", "micro_batch=4")
    applied = on_gpu(batches=lambda: token_batches(6)).check(*overrides, clip=0.5).applied
    assert (applied["blocks_compiled"], applied["replays"]) == (3, 4)


@pytest.mark.thorough
def test_compiled_dropout_draws_anew_on_each_replay():
    training = on_gpu(model=lambda: small_gpt(width=64, dropout=0.3))
    with training.start("compile_mode=default", "cuda_graphs=step", "checkpointing=full") as run:
        run.optimizer.param_groups[0]["lr"] = 0.0
        losses = [run.step(*token_batches()[0]).loss for _ in range(6)]
    assert len({loss.item() for loss in losses}) == 6


@pytest.mark.thorough
def test_inductors_own_graphs():
    assert (
        on_gpu(batches=lambda: token_batches(6)).check("compile_mode=reduce-overhead").applied["inductor_cuda_graphs"]
    )


@pytest.mark.thorough
def test_compiled_and_captured_decoding():
    assert decode(PROMPTS, "compile_mode=default", "cuda_graphs=step", device="cuda") == decode(PROMPTS, device="cuda")
