"""precision=fp8, emulated, against torchao's own conversion of the model."""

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
from tests.parallel.sharing_models import training

pytestmark = pytest.mark.filterwarnings("ignore:On a CPU, precision=fp8")
two = OnRanks(2)
gpt = Training(lambda: small_gpt(width=32, layers=2))


@pytest.mark.parametrize("scaling", ["tensorwise", "rowwise"])
def test_it_trains_as_torchaos_own_layers_do(scaling):
    def converted():
        from dataclasses import replace

        float8, model = torchao_float8(), gpt.model()
        config = replace(float8.Float8LinearConfig.from_recipe_name(scaling), emulate=True, pad_inner_dim=True)
        return float8.convert_to_float8_training(
            model, module_filter_fn=lambda _, name: name != "lm_head", config=config
        )

    ours, start = gpt.under("precision=fp8", f"precision.scaling={scaling}", "fusion=none"), gpt.start_weights()
    theirs = Training(converted).plain(autocast=torch.bfloat16)
    assert ours.update_error(theirs, start) < 0.2 * ours.update_error(gpt.plain(autocast=torch.bfloat16), start)
    assert ours.update_error(gpt.plain(), start) < 0.15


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
def float8_gathers_change_no_value():
    gathered, whole = (gpt.under("precision=fp8", f"sharding={name}") for name in ("full", "ddp"))
    assert gathered.update_error(whole, gpt.start_weights()) < 0.6 * whole.update_error(
        gpt.plain(), gpt.start_weights()
    )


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
