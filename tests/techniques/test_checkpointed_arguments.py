"""A block that writes to its arguments is recomputed with them as they were, and leaves them as they are."""

import pytest
import torch
import transformers
from torch import nn

from tests import families
from tests.helpers import Training, vector_batches, warns_if
from tests.techniques.fused_models import decoder, training_of, without_inductor

OPTIONS = ["full", "selective", "offload"]


def check(training, option, *overrides):
    with warns_if(option == "offload", "saves nothing"):
        outcome = training.check(f"checkpointing={option}", *overrides)
    assert outcome.applied["blocks_checkpointed"] >= 2
    return outcome


@pytest.mark.parametrize("option", OPTIONS)
def test_a_model_that_always_makes_a_cache(option):
    config = transformers.XLMConfig(vocab_size=67, emb_dim=32, n_layers=2, n_heads=4, causal=True)
    check(training_of(lambda: transformers.XLMWithLMHeadModel(config), steps=2), option)


def test_a_call_that_asks_for_a_cache():
    training = training_of(decoder, steps=2)
    batches = [({"input_ids": tokens, "use_cache": True}, target) for tokens, target in training.batches()]
    training.batches = lambda: batches
    check(training, "full")


@pytest.mark.parametrize("option", OPTIONS)
def test_layers_that_read_the_keys_of_earlier_layers(option):
    check(training_of(lambda: families.build("gemma4"), steps=2), option)


@pytest.mark.thorough
def test_compiled_layers_that_read_the_keys_of_earlier_layers():
    with without_inductor():
        outcome = check(training_of(lambda: families.build("gemma4"), steps=2), "full", "compile_mode=default")
    assert not outcome.applied.get("graph_breaks")


class Appending(nn.Module):
    """It adds to all earlier blocks' outputs, which it finds in a list."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(6, 6)

    def forward(self, hidden, earlier):
        earlier.append(self.linear(hidden).tanh())
        return torch.stack(earlier).square().mean(0)


class DenselyConnected(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Appending() for _ in range(3))

    def forward(self, hidden):
        self.outputs = []
        for block in self.blocks:
            hidden = block(hidden, self.outputs)
        return hidden


def test_a_list_is_left_as_the_forward_pass_left_it():
    training = Training(DenselyConnected, vector_batches, lambda output, _: output.mean())
    check(training, "full")
    with training.start("checkpointing=full") as run:
        run.step(*vector_batches()[0])
        assert len(run.model.outputs) == 3
