"""A decoder that numbers its tokens in its own way gets their positions without making the host wait."""

import pytest
import torch

from optforge.runtime.trees import map_tensors
from tests.helpers import never_waiting
from tests.techniques.test_mixers import runs_in_one_row
from tests.techniques.test_unpad_families import packed_batch, shifted_batch
from tests.techniques.test_unpad_numbering import KINDS, training

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize("model_type", KINDS)
def test_a_steady_step_never_waits(model_type):
    with training(model_type, shifted_batch, device="cuda").start("precision=bf16") as run:
        for batch in (shifted_batch, packed_batch):
            run.step(*batch(0))
            run.step(*batch(1))
            pinned = map_tensors(torch.Tensor.pin_memory, batch(2))
            with never_waiting():
                result = run.step(*pinned)
            assert result.loss.isfinite()
        assert runs_in_one_row(run)


@pytest.mark.thorough
@pytest.mark.parametrize("model_type", KINDS)
def test_one_graph_serves_packed_rows_with_other_records(model_type):
    def batch(step):
        inputs, labels = packed_batch(step)
        if step == 3:  # The first record is cut in two.
            inputs["position_ids"][0, 10:27] -= 10
        return inputs, labels

    packed = training(model_type, batch, steps=4, device="cuda")
    captured = packed.under("cuda_graphs=step")
    captured.assert_equals(packed.under(), 1e-4)
    assert captured.applied["replays"] == 2
