"""The parity check that the techniques share: the model's copy, and the comparison."""

import pytest
import torch
from torch import nn

from optforge.tracing import parity
from optforge.tracing.parity import Mismatch, ModelCopy, compare, float_outputs, output_and_gradients
from optforge.tracing.weightless import lacks_values


def test_the_copy_has_the_same_random_weights_each_time_and_leaves_no_trace():
    model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.Linear(4, 4)).bfloat16()
    nn.init.zeros_(model[2].weight)
    hook_calls = []
    model[0].register_forward_hook(lambda *_: hook_calls.append(1))
    copy, random_state = ModelCopy(model), torch.get_rng_state()

    outputs = []
    for _ in range(2):
        with copy.with_random_weights([]):
            outputs.append(copy.model(torch.eye(4)))

    assert outputs[0].dtype == torch.float32 and torch.equal(*outputs)
    assert not torch.equal(outputs[0][0], outputs[0][1])  # which a weight of zeros would make equal
    assert all(lacks_values(weight) for weight in copy.model.parameters())
    assert not hook_calls and model.training and not model[2].weight.any()
    assert torch.equal(random_state, torch.get_rng_state())


def test_a_large_model_runs_one_block_of_each_kind(monkeypatch):
    monkeypatch.setattr(parity, "_MOST_WEIGHTS_RUN", 0)
    copy = ModelCopy(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 2)))
    first, _, last = copy.model
    with copy.with_random_weights(list(copy.model)):
        assert torch.equal(copy.model(torch.eye(4)), last(first(torch.eye(4))))


VALUES = torch.tensor([100.0, 1.0])


@pytest.mark.parametrize(
    ("found", "agrees"),
    [
        ([VALUES + 0.05], True),
        ([VALUES + 0.2], False),
        ([VALUES * float("nan")], False),
        ([VALUES[None]], False),
        ([VALUES, VALUES], False),
    ],
)
def test_the_error_is_held_against_the_largest_value(found, agrees):
    assert compare([VALUES], found, reason="wrong") == (None if agrees else Mismatch("wrong"))


def test_masked_logits_and_outputs_of_zeros_agree():
    output = {"logits": torch.tensor([1.0, -torch.inf]), "aux_loss": torch.zeros(()), "ids": torch.arange(2)}
    assert compare(float_outputs(output), float_outputs(output)) is None


def test_a_wrong_gradient_of_a_right_output_is_a_mismatch():
    x = VALUES.clone().requires_grad_()
    expected = output_and_gradients(x * 2, [x])
    assert compare(expected, output_and_gradients(x + x, [x])) is None
    assert compare(expected, output_and_gradients(x + x.detach(), [x])) == Mismatch("its outputs differ")
