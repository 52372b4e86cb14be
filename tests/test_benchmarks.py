"""The count of a step, and the race that a real GPU runs, on a small Llama."""

import pytest
import torch
from benchmarks import llama_contenders
from benchmarks.contenders import Work
from benchmarks.llama_contenders import OPTFORGE, PEFT
from benchmarks.step_counter import Counts, count_case

from optforge.kernels.gated import gated_activation
from tests.simulated_gpu import observing

pytestmark = pytest.mark.cuda


@pytest.fixture
def _small_llama(monkeypatch):
    sizes = {"vocab_size": 128, "hidden_size": 256, "intermediate_size": 128, "num_hidden_layers": 2}
    monkeypatch.setattr(llama_contenders, "LLAMA_3_8B", llama_contenders.LLAMA_3_8B | sizes)


@pytest.mark.simulated_only
def test_what_is_changed_in_place_counts_as_read_and_as_written():
    def step():
        hidden = gated_activation([total.clone().requires_grad_(), total.clone()], "silu", may_overwrite=True)
        hidden.backward(total)
        total.addmm_(total.clone(), total.clone())

    total = torch.ones(16, 16, device="cuda")
    step()
    with observing(counts := Counts()):
        step()
    operands = {name: figures["bytes_moved"] / total.nbytes for name, figures in counts.by_operator.items()}
    assert (operands["_swiglu_forward_kernel"], operands["_swiglu_backward_kernel"]) == (3, 5)
    assert (operands["addmm_.default"], operands["copy_.default"]) == (4, 4 * 2)


@pytest.mark.simulated_only
@pytest.mark.usefixtures("_small_llama")
def test_the_fused_step_needs_less_than_half_of_pefts_launches_and_bytes():
    ours, theirs = (count_case(name, (), "adamw", lora=True, verbose=False) for name in (OPTFORGE, PEFT))
    assert ours["launches"] < theirs["launches"] / 2 and ours["bytes_moved"] < theirs["bytes_moved"] / 2
    assert ours["waits"] == 0


@pytest.mark.usefixtures("_small_llama")
def test_the_contenders_of_the_race_train_alike():
    work = Work("llama3_8b_shape", 1, 16, "bf16", "cuda", steps=1, lora=True)
    ours, theirs = (llama_contenders.time_lora(work, name, []) for name in (OPTFORGE, PEFT))
    assert ours["check"] == pytest.approx(theirs["check"], rel=2e-3)
