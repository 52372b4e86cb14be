"""A kernel that differs from its reference, or does not build, is named and is not used."""

import pytest
import torch

from optforge.kernels import checked, gated, lora, rotary
from tests.techniques.fused_models import lora_training

pytestmark = pytest.mark.cuda


@pytest.fixture(autouse=True)
def _nothing_checked_yet(monkeypatch):
    monkeypatch.setattr(checked, "_failures", {})
    for kernel in (rotary.ROTATE, gated.BACKWARD, lora.CHECK):
        monkeypatch.setattr(kernel, "_passed", {})


def does_not_build(*_):
    raise RuntimeError("ptxas is missing")


def turns_slightly_too_far(*args):
    return [1.01 * each for each in rotary.plain_rotation(*args)]


def damages_its_input(heads, *rest):
    results = rotary.plain_rotation(heads, *rest)
    heads[0].zero_()
    return results


@pytest.mark.parametrize(
    ("kernel", "fault", "words"),
    [
        (rotary.ROTATE, does_not_build, "does not build.*ptxas is missing"),
        (rotary.ROTATE, turns_slightly_too_far, "gives other results"),
        (rotary.ROTATE, damages_its_input, "gives other results"),
        (gated.BACKWARD, lambda *_: None, "gives other results"),
        (lora.CHECK, does_not_build, "does not build"),
    ],
)
def test_a_faulty_kernel_gives_way_to_its_reference(monkeypatch, kernel, fault, words):
    monkeypatch.setattr(kernel, "fast", fault)
    training = lora_training(device="cuda", steps=1)
    with pytest.warns(UserWarning, match=f"The {kernel.name} kernel {words}"):
        outcome = training.check()
    assert list(outcome.applied["not_fused"]) == [kernel.name]


def test_each_variant_is_checked_once_and_draws_no_random_numbers(monkeypatch):
    examples = []
    example = rotary.ROTATE.example
    monkeypatch.setattr(rotary.ROTATE, "example", lambda *variant: examples.append(variant) or example(*variant))
    form = rotary.RotaryForm(4, rotary.HALVES, rotary.HALVES, rotary.HALVES)
    states = torch.get_rng_state(), torch.cuda.get_rng_state()
    for length, dtype in ((3, torch.float32), (5, torch.float32), (5, torch.float16)):
        heads = torch.ones(1, 2, length, 8, dtype=dtype, device="cuda")
        rotary.rotate([heads], heads[:, 0], heads[:, 0], form, dtype)
    assert [variant[2] for variant in examples] == [torch.float32, torch.float16]
    assert torch.equal(torch.get_rng_state(), states[0]) and torch.equal(torch.cuda.get_rng_state(), states[1])
