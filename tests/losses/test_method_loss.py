"""The stages of a `MethodLoss` run in a step, and on a GPU they never make the host wait."""

import numpy as np
import peft
import pytest
import torch
from torch.nn import functional as F

import optforge
from optforge.data.samples import Sample
from optforge.interface import Interface
from optforge.losses.method_loss import MethodLoss
from optforge.methods.dpo import Dpo, DpoLoss
from optforge.methods.kto import Kto, KtoLoss
from optforge.techniques.private_adapters import AdapterSwitch
from tests import families
from tests.helpers import Training, never_waiting, recipe_of, sgd, vector_batches


def with_adapters(**settings):
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False, **settings)
    return peft.get_peft_model(families.build("llama"), config)


def test_the_switch_gives_the_base_and_leaves_the_adapters_trainable():
    model = with_adapters(modules_to_save=["norm"])
    trainable = [weight for weight in model.parameters() if weight.requires_grad]
    with torch.no_grad():
        for weight in trainable:
            weight += 0.1
    tokens = torch.arange(12)[None]
    adapted = model(tokens).logits
    with AdapterSwitch(model).off():
        assert all(weight.requires_grad for weight in trainable)
        torch.testing.assert_close(model(tokens).logits, families.build("llama")(tokens).logits)
    torch.testing.assert_close(model(tokens).logits, adapted)


class InBatchNegatives(MethodLoss):
    couples_samples = True

    def count(self, inputs, target):
        return len(target)

    def __call__(self, output, target):
        return F.cross_entropy(output @ target.T, torch.arange(len(target)))


def test_a_loss_that_couples_its_samples_sees_the_whole_batch():
    outcome = Training(lambda: torch.nn.Linear(6, 6), vector_batches, InBatchNegatives()).check("micro_batch=3")
    assert "gradient cache" in outcome.applied["loss_rule"]


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["dpo", "kto"])
@pytest.mark.parametrize("graphs", ["none", pytest.param("step", marks=pytest.mark.thorough)])
def test_a_steady_step_never_waits_for_the_gpu(name, graphs):
    method, loss_class = (Dpo(), DpoLoss) if name == "dpo" else (Kto(), KtoLoss)
    samples = [method.from_random_tokens(Sample(np.arange(end), np.arange(end) + 1)) for end in (9, 12, 16, 11)]
    inputs, target = method.collate(samples, Interface("causal"), 16)
    batch = inputs.pin_memory(), {key: tensor.pin_memory() for key, tensor in target.items()}

    def losses(device, *overrides):
        recipe = recipe_of("micro_batch=2", *overrides)
        with optforge.apply_recipe(with_adapters(), sgd, recipe, loss_fn=loss_class(method, 0.0), device=device) as run:
            results = [run.step(*batch) for _ in range(3)]
            with never_waiting():
                results.append(run.step(*batch))
            return [result.loss.item() for result in results]

    assert losses("cuda", f"cuda_graphs={graphs}") == pytest.approx(losses("cpu"), rel=1e-3)
