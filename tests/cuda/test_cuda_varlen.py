"""Windows, image spans, softcaps and sinks on a GPU's attention kernels, alone and in the models that have them."""

import pytest
import torch

from optforge.kernels.varlen_attention import varlen_attention
from tests.cuda.test_cuda_unpad import name_of, waits
from tests.kernels.test_varlen_attention import VARIANTS, both_results, small_tiles  # noqa: F401
from tests.simulated_gpu import observing
from tests.techniques.test_unpad import was_unpadded
from tests.techniques.test_unpad_families import assert_packed_trains_as_apart, images, padded_batch, training

pytestmark = pytest.mark.cuda
thorough = pytest.mark.thorough


@pytest.mark.gpus("t4", "h100")
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.float16, 5e-3)])
@pytest.mark.parametrize("variant", VARIANTS)
def test_it_equals_attention_under_the_dense_mask(variant, dtype, tolerance):
    found, expected = both_results("cuda", dtype, **VARIANTS[variant])
    assert (found - expected).norm() < tolerance * expected.norm()


@pytest.mark.gpus("t4", "h100")
@pytest.mark.parametrize("variant", ["window and sinks", "groups within the window"])
def test_it_compiles_as_one_graph(variant):
    torch.compiler.reset()
    compiled = torch.compile(varlen_attention, backend="aot_eager", fullgraph=True)
    found, expected = both_results("cuda", torch.float16, attend=compiled, **VARIANTS[variant])
    assert (found - expected).norm() < 5e-3 * expected.norm()


@pytest.mark.parametrize("name", ["gemma2", *(pytest.param(name, marks=thorough) for name in ("gpt_oss", "llama4"))])
def test_a_padded_batch_trains_the_same(name):
    outcome = training(name, device="cuda").under()
    outcome.assert_equals(training(name).plain(), 1e-4)
    assert was_unpadded(outcome)


@thorough
def test_a_batch_with_images_trains_the_same():
    assert was_unpadded(images("gemma3", device="cuda").check(atol=1e-4))


@pytest.mark.simulated_only
@pytest.mark.parametrize("lengths", [(19, 5, 12), (19, 19)], ids=["padded", "full"])
@pytest.mark.parametrize("name", ["gpt_oss", *(pytest.param(name, marks=thorough) for name in ("gemma3", "llama4"))])
def test_flash_attention_runs_and_nothing_waits(name, lengths):
    batch = padded_batch(0, lengths=lengths)
    with training(name, device="cuda").start("precision=bf16") as run:
        for _ in range(2):
            run.step(*batch)
        with observing() as calls:
            run.step(*batch)
    assert [name_of(call) for call in calls].count("_flash_attention_forward") == 2
    assert not waits(calls)


@thorough
@pytest.mark.parametrize("name", ["gemma2", "gemma3"])
def test_packed_and_full_rows_are_captured(name):
    settings = {"steps": 5, "device": "cuda"}
    outcome = assert_packed_trains_as_apart(name, "cuda_graphs=step", **settings)
    assert outcome.applied["replays"] and was_unpadded(outcome)

    def full_rows(step):
        inputs, _ = padded_batch(step, lengths=(19, 19))
        return {"input_ids": inputs["input_ids"], "labels": inputs["labels"]}, None

    applied = training(name, full_rows, **settings).check("cuda_graphs=step", atol=1e-4).applied
    assert applied["replays"] and "varlen_attention" in applied["fusions"]
