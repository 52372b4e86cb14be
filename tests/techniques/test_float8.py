"""precision=fp8, emulated, against torchao's own conversion of the model."""

from dataclasses import replace

import pytest
import torch

import optforge
from optforge import RecipeError
from optforge.recipe.options.option import Machine
from optforge.recipe.recipe import check_hardware
from optforge.techniques.precision.float8 import torchao_float8
from scripts.benchmarks.by_hand import Collectives
from tests.helpers import (
    OnRanks,
    Training,
    adamw,
    recipe_of,
    share,
    shared_folder,
    small_gpt,
    token_batches,
    token_loss,
)
from tests.parallel.parallel_models import training

pytestmark = pytest.mark.filterwarnings("ignore:On a CPU, precision=fp8")
two = OnRanks(2, usual_warnings=["On a CPU, precision=fp8"])
gpt = Training(lambda: small_gpt(width=32, layers=2))


@pytest.mark.parametrize("scaling", ["tensorwise", "rowwise"])
def test_a_layer_computes_what_torchaos_own_does(scaling):
    float8, results = torchao_float8(), []
    config = replace(float8.Float8LinearConfig.from_recipe_name(scaling), emulate=True, pad_inner_dim=True)
    theirs = float8.convert_to_float8_training(gpt.build()[0].h[0].mlp, config=config)
    with gpt.start("precision=fp8", f"precision.scaling={scaling}", "fusion=none") as run:
        for mlp in (theirs, run.model.h[0].mlp, gpt.build()[0].h[0].mlp):
            inputs = torch.randn(3, 5, 32, generator=torch.Generator().manual_seed(0)).bfloat16().requires_grad_()
            with torch.autocast("cpu", torch.bfloat16, mlp is not theirs):  # it would round torchao's emulation again
                output = mlp(inputs)
            results.append((output, *torch.autograd.grad(output.square().sum(), (inputs, mlp.c_fc.weight))))
    torch.testing.assert_close(results[1], results[0], atol=0, rtol=0)
    assert not any(map(torch.equal, results[1], results[2]))


def test_small_layers_stay_in_bf16_and_the_emulation_says_so():
    with (
        pytest.warns(UserWarning, match="emulated"),
        training("llama").start("precision=fp8", "precision.min_width=32") as run,
    ):
        facts = run.applied["float8"]
    assert facts["emulated"] and facts["layers"] == 10
    assert facts["layers_in_bf16"] == [f"model.layers.{n}.self_attn.{kind}_proj" for n in (0, 1) for kind in "kv"]


def test_a_model_with_no_layer_that_gains_is_refused():
    with pytest.raises(RecipeError, match="Use precision=bf16"):
        Training().start("precision=fp8")


def test_a_gpu_without_float8_is_refused():
    check_hardware(recipe_of("precision=fp8"), Machine(cuda=True, capability=(8, 9)))
    with pytest.raises(RecipeError, match="no float8 tensor cores"):
        check_hardware(recipe_of("precision=fp8"), Machine(cuda=True, capability=(8, 0)))


def test_verify_has_a_tolerance_for_it():
    verdict = optforge.verify(
        gpt.model, lambda: token_batches()[0], recipe_of("precision=fp8"), optimizer=adamw, loss_fn=token_loss
    )
    assert verdict.ok, str(verdict)


@pytest.mark.thorough
def test_it_compiles_as_one_graph():
    compiled = gpt.under("precision=fp8", "compile_mode=default", "checkpointing=full")
    assert compiled.applied["blocks_compiled"] == 2 and not compiled.applied["graph_breaks"]
    assert compiled.update_error(gpt.plain(), gpt.start_weights()) < 0.15


@two.case()
def fsdp2_gathers_in_float8():
    sent = {}
    for precision in ("bf16", "fp8"):
        with gpt.start("sharding=full", f"precision={precision}") as run:
            for batch in token_batches():
                with Collectives() as sent[precision]:
                    run.step(*share(batch))
            applied = run.applied
    assert applied["float8"]["gathered_in_float8"] == 8
    assert sent["fp8"].bytes["gather"] < 0.6 * sent["bf16"].bytes["gather"]
    assert sent["fp8"].counts.total() == sent["bf16"].counts.total() + 1  # for all the scales


@two.case()
def moving_the_model_to_its_own_device_keeps_the_float8_gathers():
    gathered = []
    with gpt.start("sharding=full", "precision=fp8") as run:
        for batch in token_batches(2):
            with Collectives() as sent:
                run.step(*share(batch))
            gathered.append(sent.bytes["gather"])
            run.model.to("cpu")
    assert gathered[1] == gathered[0]


@two.case()
def float8_gathers_change_no_value():
    exact_in_bf16 = Training(lambda: gpt.model().bfloat16().float(), lambda: token_batches(1))
    gathered, whole = (exact_in_bf16.under("precision=fp8", f"sharding={name}") for name in ("full", "offload"))
    assert [each.applied["float8"]["gathered_in_float8"] for each in (gathered, whole)] == [8, 0]
    assert gathered.losses == pytest.approx(whole.losses, rel=1e-6)
    assert gathered.update_error(whole, exact_in_bf16.start_weights()) < 0.005


@two.case()
def a_loaded_run_takes_new_scales():
    batch = share(token_batches()[0])
    with shared_folder() as folder, gpt.start("precision=fp8", "sharding=full") as run:
        run.save(folder)
        losses = [run.step(*batch).loss.item() for _ in range(3)]
        run.evaluate([batch])
        run.load(folder)
        assert [run.step(*batch).loss.item() for _ in range(3)] == losses


LAYOUTS = [
    "tensor_parallel=2",
    "context_parallel=2 sharding=full",
    "pipeline=1f1b",
    "sharding=zero3",
    "sharding=grad_op micro_batch=2",
    "sharding=full checkpointing=full precision.scaling=rowwise",
    "sharding=full compile_mode=default checkpointing=selective",
]


@two.case(LAYOUTS, thorough=lambda layout: layout not in LAYOUTS[:2])
def under_other_layouts(layout):
    assert gpt.under("precision=fp8", *layout.split()).update_error(gpt.plain(), gpt.start_weights()) < 0.15


test_on_two_ranks = two.as_test()
