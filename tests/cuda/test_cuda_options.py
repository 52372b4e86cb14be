"""Every option of every recipe group gives the weights of a CPU run on a GPU, and its steady step does not wait.

The options are read from conf/, so a new one is tested as soon as it is there. The tables below say only where an
option differs from the rest.
"""

import functools
import re
from collections import Counter
from unittest import mock

import pytest
import torch
import yaml

import optforge
from optforge import RecipeError
from optforge.models.partial import add_lora
from optforge.runtime.trees import map_tensors
from tests.cuda.test_cuda import DDP_TIMED_STEPS
from tests.helpers import ROOT, OnRanks, Outcome, Training, adamw, recipe_of, sgd, share, small_gpt
from tests.parallel.parallel_models import decoder
from tests.simulated_gpu import installed_gpu, observing

pytestmark = pytest.mark.cuda


def options_in_conf():
    """Each as an override, such as "precision=bf16". A group's default is left out, since the empty recipe has it."""
    overrides = []
    for entry in yaml.safe_load((ROOT / "conf/recipe.yaml").read_text())["defaults"]:
        if entry == "_self_":
            continue
        ((group, default),) = entry.items()
        names = sorted(file.stem for file in (ROOT / "conf" / group).glob("*.yaml"))
        overrides += [f"{group}={name}" for name in names if name != default]
    return overrides


OPTIONS = [*options_in_conf(), "tensor_parallel=2", "context_parallel=2"]
LAYOUTS = [option for option in OPTIONS if option.startswith(("sharding", "pipeline", "tensor_", "context_"))]
COMPILE_MODES = [option for option in OPTIONS if option.startswith("compile_mode")]
# What lies beside the groups and has code of its own for a GPU. "optimizer=" is read by this file, and not by optforge.
VARIANTS = [
    "precision=fp8 precision.scaling=rowwise",
    "precision=bf16_true precision.rounding=stochastic optimizer=adamw",
    "optimizer=adamw",
    "optimizer=adamw_8bit",
    "optimizer=muon",
]
ON_ONE_GPU = ["", *(option for option in OPTIONS if option not in LAYOUTS + COMPILE_MODES), *VARIANTS]

# What an option cannot run without.
COMPANIONS = {
    "attention=flash": ["precision=fp16"],
    "attention=cudnn": ["precision=fp16"],
    "precision=fp8": ["precision.min_width=16"],
    "sharding=hybrid": ["sharding.shard_size=2"],
    **{option: ["micro_batch=1"] for option in LAYOUTS if option.startswith("pipeline")},
}
# The least compute capability of an option, and what its refusal has to advise on a GPU below that.
LEAST_CAPABILITY = {
    "precision=tf32": ((8, 0), "precision=fp32"),
    "precision=bf16": ((8, 0), "precision=fp16"),
    "precision=bf16_true": ((8, 0), "precision=fp16"),
    "precision=fp8": ((8, 9), "precision=(bf16|fp16)"),
    "attention=flash": ((8, 0), "attention=efficient"),
    "attention=cudnn": ((8, 0), "attention=efficient"),
}
# How far the weights may be from the CPU's, as a share of how far they moved. All others have EXACT.
EXACT = 1e-4
ROUNDING = {
    "precision=tf32": 0.005,
    "precision=fp16": 0.01,
    "precision=fp16_true": 0.05,
    "precision=bf16": 0.05,
    "precision=bf16_true": 0.15,
    "precision=fp8": 0.25,
    "precision.rounding=stochastic": 0.3,
    "optimizer=adamw": 1e-3,
    "optimizer=adamw_8bit": 0.01,
    "optimizer=muon": 0.1,  # it orthogonalizes in half precision on a GPU
}
# These change the result, so the CPU's run has them too. It has nothing else, and no fusion.
CHANGING_THE_MATHS = ("precision", "quantization", "optimizer")
OPTIMIZERS = {
    "optimizer=adamw": lambda model: adamw(trainable(model)),
    "optimizer=adamw_8bit": lambda model: optforge.AdamW8bit(trainable(model), lr=1e-2, eps=1e-4),
    "optimizer=muon": lambda model: optforge.Muon(model, lr=1e-2, eps=1e-4),
}
STEPS = 4  # every step after these is steady


def allowed_waits(words):
    """None stands for any number."""
    if any(re.fullmatch(r"sharding=(zero.*|offload)", word) for word in words):
        return None  # DeepSpeed reads the gradients' norm, and an optimizer on the host needs the gradients there
    return 1 if "precision=fp16" in words else 0  # fp16 has to learn whether the gradients overflowed


def trainable(model):
    return [weight for weight in model.parameters() if weight.requires_grad]


def words_of(overrides):
    words = overrides.split()
    return [*words, *(companion for word in words for companion in COMPANIONS.get(word, []))]


def training_for(words, device):
    def model():
        if any(word.startswith("pipeline") for word in words):
            return small_gpt(width=32, layers=4)  # two stages of two chunks each
        llama = decoder("llama", hidden_size=64, intermediate_size=64, head_dim=16, use_cache=False)
        if any(word.startswith("quantization") for word in words):
            return add_lora(llama, {"r": 8, "init_lora_weights": False}, "causal")
        return llama

    def batches():
        generator = torch.Generator().manual_seed(0)
        is_real = torch.arange(8) < torch.tensor([[8], [3], [6], [5]])
        if "attention=flash" in words:
            is_real[:] = True  # it takes no mask
        for _ in range(STEPS):
            tokens = torch.randint(3, 67, (4, 8), generator=generator)
            labels = tokens.masked_fill(~is_real, -100)
            if any(word.startswith("pipeline") for word in words):
                yield tokens, labels.roll(1, 0)
            else:
                yield {"input_ids": tokens, "attention_mask": is_real.long(), "labels": labels}, None

    chosen = [OPTIMIZERS[word] for word in words if word in OPTIMIZERS]
    optimizer = chosen[0] if chosen else lambda model: sgd(trainable(model))
    loss = {} if any(word.startswith("pipeline") for word in words) else {"loss_fn": None}
    # The model is built on the CPU, so that both runs start from the same weights.
    return Training(model, batches, optimizer=optimizer, by_model=True, options={"device": device}, **loss)


def overrides_in(words):
    return ["clip_norm=1", *(word for word in words if word not in OPTIMIZERS)]


def as_outcome(run):
    return Outcome({key: value.cpu() for key, value in run.state_dict().items()}, [], [], run.applied)


@functools.cache
def on_cpu(*words):
    """The weights before and after the same steps on one CPU. A pipeline in `words` only chooses the model."""
    training = training_for(words, "cpu")
    overrides = [word for word in overrides_in(words) if not word.startswith("pipeline")]
    with training.start(*overrides, "fusion=none") as run:
        start = {key: value.clone() for key, value in run.state_dict().items()}
        for batch in training.batches():
            run.step(*batch)
        return start, as_outcome(run)


def cpu_words(words):
    kept = [word for word in words if word.startswith(CHANGING_THE_MATHS) and word != "precision=tf32"]
    if "attention=flash" in words:
        kept.append("attention=flash")
    if any(word.startswith("pipeline") for word in words):
        kept.append("pipeline=any")
    return tuple(kept)


def train_on_gpu(words):
    """Returns the outcome, and the waits of one more step by operator. Only the simulated GPU can count those."""
    training = training_for(words, "cuda")
    waits = Counter()

    def count(call):
        if call.stalls:
            waits[f"{call.op}: {call.stalls}"] += 1

    with training.start(*overrides_in(words)) as run:
        batches = [map_tensors(lambda tensor: tensor.pin_memory(), share(each, run)) for each in training.batches()]
        for batch in batches:
            run.step(*batch)
        outcome = as_outcome(run)
        if installed_gpu():
            if run.applied["backend"] == "ddp":
                for _ in range(DDP_TIMED_STEPS - STEPS + 1):
                    run.step(*batches[0])
            with observing(count):
                run.step(*batches[0])
    return outcome, waits


def check(overrides):
    words = words_of(overrides)
    for word in words:
        least, advice = LEAST_CAPABILITY.get(word, ((0, 0), None))
        if torch.cuda.get_device_capability() < least:
            with pytest.raises(RecipeError, match=f"Use {advice}"):
                train_on_gpu(words)
            return None

    outcome, waits = train_on_gpu(words)
    start, reference = on_cpu(*cpu_words(words))
    error = outcome.update_error(reference, start)
    assert error < max([EXACT, *(ROUNDING.get(word, 0) for word in words)]), f"the update is off by {error:.1e}"
    assert "not_fused" not in outcome.applied, outcome.applied["not_fused"]
    if allowed_waits(words) is not None:
        assert waits.total() <= allowed_waits(words), waits
    return outcome


def in_ci(cases, is_in_ci):
    return [pytest.param(case, marks=[] if is_in_ci(case) else pytest.mark.thorough, id=case) for case in cases]


def test_the_tables_name_only_options_that_exist():
    known = {word for case in (*OPTIONS, *VARIANTS) for word in case.split()}
    assert {*COMPANIONS, *LEAST_CAPABILITY, *ROUNDING} <= known
    assert {"precision=bf16", "quantization=nf4", "sharding=zero3", "compile_mode=default"} <= known


@pytest.mark.parametrize("overrides", ON_ONE_GPU)
def test_on_one_gpu(overrides):
    check(overrides)


@pytest.mark.simulated_only
@pytest.mark.gpus("t4", "a100", "rtx4090")
@pytest.mark.parametrize("overrides", in_ci(ON_ONE_GPU, lambda case: case.startswith(("precision", "attention"))))
def test_on_older_gpus(overrides):
    """Precision and attention are where torch and optforge look at the GPU's capability."""
    check(overrides)


@pytest.mark.parametrize("mode", in_ci(COMPILE_MODES, lambda mode: "autotune" not in mode))
def test_each_compile_mode(mode):
    applied = check(mode).applied
    assert applied["blocks_compiled"] == 2
    assert applied["inductor_cuda_graphs"] == recipe_of(mode).compile_mode.makes_graphs


@pytest.mark.parametrize("overrides", in_ci(ON_ONE_GPU[1:], lambda case: case == "precision=bf16"))
def test_compiled(overrides):
    outcome = check(f"{overrides} compile_mode=default")
    assert outcome is None or outcome.applied["blocks_compiled"] == 2


two = OnRanks(2, "cuda", usual_warnings=["On a CPU, precision=fp8"])  # The reference runs on a CPU.
EACH_OPTION_SHARDED = [f"sharding=full {option}" for option in [*ON_ONE_GPU[1:], *COMPILE_MODES]]
EACH_LAYOUT_COMPILED = [f"{layout} compile_mode=default" for layout in LAYOUTS]
SHARDED_IN_CI = ["sharding=full precision=bf16", "sharding=full precision=fp8", "sharding=full quantization=nf4"]


@two.case(LAYOUTS + EACH_OPTION_SHARDED + EACH_LAYOUT_COMPILED, thorough=lambda x: x not in LAYOUTS + SHARDED_IN_CI)
def matches_one_cpu(overrides):
    if "cuda_graphs=step" in overrides:
        with pytest.raises(RecipeError, match="Use sharding=none or cuda_graphs=none"):
            check(overrides)
        return
    with mock.patch("optforge.training.assembly.launched_ranks", return_value=1):  # the CPU's run is no part of a job
        on_cpu(*cpu_words(words_of(overrides)))
    check(overrides)


test_on_two_gpus = pytest.mark.usefixtures("two_gpus")(two.as_test())
