"""checkpointing=offload."""

import gc
import weakref

import pytest
import torch

import optforge
from optforge import RecipeError
from optforge.techniques.checkpointing import offload
from tests.helpers import OnRanks, Training, recipe_of, small_gpt, token_batches
from tests.kernel_checks import values_only_for_kernel_checks
from tests.techniques.test_unpad import padded

two = OnRanks(2)
pytestmark = pytest.mark.filterwarnings("ignore:On a CPU, checkpointing=offload")


def test_it_trains_the_same_and_says_that_a_cpu_saves_nothing():
    with pytest.warns(UserWarning, match="saves nothing"):
        assert padded().check("checkpointing=offload").applied["blocks_checkpointed"] == 2


@pytest.mark.thorough
def test_compiled():
    assert Training().check("checkpointing=offload", "compile_mode=default", atol=1e-4).applied["blocks_compiled"] == 3


@two.case(["sharding=full", "sharding=zero3", "pipeline=1f1b"], thorough=lambda choice: choice != "sharding=full")
def on_ranks(choice):
    with pytest.warns(UserWarning, match="saves nothing"):
        Training().check("checkpointing=offload", choice)


@pytest.mark.parametrize(("option", "alive"), [("full", [True, True, True]), ("offload", [False, False, True])])
def test_the_blocks_inputs_are_freed(option, alive):
    with Training().start(f"checkpointing={option}") as run:
        inputs = []
        for block in run.model.h:
            block.register_forward_pre_hook(lambda _, args: inputs.append(weakref.ref(args[0].untyped_storage())))
        output = run(token_batches()[0][0])
        assert output.requires_grad and [each() is not None for each in inputs] == alive


def test_an_input_is_fetched_a_block_ahead(monkeypatch):
    events, copy = [], offload._OffloadedTensor._copy
    monkeypatch.setattr(offload._OffloadedTensor, "_copy", lambda *args: (events.append("copy"), copy(*args)))
    with Training().start("checkpointing=offload") as run:
        for number, block in enumerate(run.model.h):
            block.ln_1.register_forward_hook(lambda *_, number=number: events.append(number))
        run.step(*token_batches()[0])
    assert events == ["copy", 0, "copy", 1, "copy", 2, "copy", 2, "copy", 1, 0]


@pytest.mark.parametrize("extra", ["cuda_graphs=step", "compile_mode=reduce-overhead"])
def test_graphs_are_refused(extra):
    with pytest.raises(RecipeError, match="Use checkpointing=full"):
        recipe_of("checkpointing=offload", extra)


@pytest.mark.cuda
def test_on_a_gpu_it_trains_the_same_in_less_memory():
    Training(device="cuda").check("checkpointing=offload", atol=1e-4)
    deep, peaks = Training(lambda: small_gpt(layers=48, width=64, context=512), device="cuda"), []
    for option in ("full", "offload"):
        gc.collect()
        left_by_earlier_tests = torch.cuda.memory_allocated()
        with (
            values_only_for_kernel_checks(),
            deep.start(f"checkpointing={option}") as run,
            optforge.track_memory(torch.device("cuda")) as memory,
        ):
            run.step(*token_batches(1, 32, 512)[0])
        peaks.append(memory.peak_bytes - left_by_earlier_tests)
        del run
    assert peaks[1] < 0.75 * peaks[0]


test_on_two_ranks = two.as_test()
