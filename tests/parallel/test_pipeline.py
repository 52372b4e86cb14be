"""A pipeline trains as the plain loop does."""

import itertools
import math
import random
import re

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import optforge
from optforge.losses.builtin import class_loss
from optforge.models.encoder import Encoder
from optforge.models.lstm import LstmLanguageModel
from optforge.parallel.pipeline.figures import pipeline_figures
from optforge.parallel.pipeline.partition import partition
from tests.helpers import (
    SMALL,
    OnRanks,
    Training,
    adamw,
    good_job,
    main,
    rank,
    ranks,
    recipe_of,
    sgd,
    share,
    small_gpt,
    token_batches,
    token_loss,
    vector_batches,
)
from tests.offline_wandb import read_run

SCHEDULES = ["gpipe", "1f1b", "interleaved", "zero_bubble"]
two = OnRanks(2, thorough_values=["selective", "bf16_true", "fp16_true", "lstm", "sequential", "gpt2"])
four = OnRanks(4)


def gpt(layers=5, **changes):
    return Training(**{"model": lambda: small_gpt(layers=layers), "batches": lambda: token_batches(3), **changes})


def vectors(model):
    return Training(model=model, batches=lambda: vector_batches(3), loss_fn=nn.MSELoss())


@two.case(SCHEDULES, ["sgd", "adamw"], thorough=lambda *case: case in (("gpipe", "sgd"), ("interleaved", "sgd")))
def a_tied_gpt_matches(schedule, optimizer):
    clip = 0.1 if optimizer == "adamw" else None
    applied = gpt(optimizer=globals()[optimizer]).check(f"pipeline={schedule}", "micro_batch=2", clip=clip).applied
    assert applied["pipeline"]["tied_across_stages"] == ["wte.weight"]
    assert sum(applied["pipeline"]["layers"], []) == ["wte", "wpe", *(f"h.{n}" for n in range(5)), "ln_f", "lm_head"]  # noqa: RUF017


@four.case(SCHEDULES)
def four_stages_match(schedule):
    gpt(7).check(f"pipeline={schedule}", "pipeline.stages=4", "micro_batch=1", clip=0.1)


@four.case(SCHEDULES)
def two_stages_of_two_fsdp_ranks_match(schedule):
    outcome = gpt().check(f"pipeline={schedule}", "sharding=full", "micro_batch=1", clip=0.1)
    assert outcome.applied["mesh"] == {"stages": 2, "replicate": 1, "shard": 2} and min(outcome.norms) > 0.1


@four.case(["ddp", "grad_op"])
def replicas_with_uneven_shares_match_without_clipping(sharding):
    uneven = gpt(3, batches=lambda: [*token_batches(2, size=7), *token_batches(1, size=1)])
    uneven.check("pipeline=gpipe", "pipeline.max_in_flight=1", f"sharding={sharding}", "micro_batch=2")


@four.case()
def each_rank_holds_only_a_shard_of_its_own_stage():
    case = gpt(6, model=lambda: small_gpt(layers=6, width=64), optimizer=adamw)
    total = sum(weight.nbytes for weight in case.build()[0].parameters())
    with case.start("pipeline=1f1b", "sharding=full") as run:
        run.step(*share(case.batches()[0], run))
        tensors = [*run.model.parameters(), *(state["exp_avg"] for state in run.optimizer.state.values())]
        held = sum((t.to_local() if hasattr(t, "to_local") else t).untyped_storage().nbytes() for t in tensors)
    assert 0.3 * total < held < 0.7 * total  # a quarter each of the weights and of one moment


@two.case(SCHEDULES)
def odd_batches_match(schedule):
    shapes = [(8, 12), (7, 5), (1, 16), (13, 12)]
    gpt(3, batches=lambda: [token_batches(1, *shape)[0] for shape in shapes]).check(
        f"pipeline={schedule}", "micro_batch=3"
    )


@two.case(["1f1b", "zero_bubble"], ["full", "selective"])
def checkpointing_matches(schedule, option):
    gpt(3).check(f"pipeline={schedule}", f"checkpointing={option}", "micro_batch=4")


@two.case(["1f1b", "zero_bubble"], thorough=lambda name: name == "1f1b")
def compiled_blocks_match(schedule):
    case = vectors(lambda: nn.Sequential(*(Residual() for _ in range(4))))
    if schedule == "zero_bubble" and torch.__version__ < "2.13":
        with pytest.raises(optforge.RecipeError, match=r"torch 2\.13"):
            case.start("pipeline=zero_bubble", "compile_mode=default")
        return
    assert case.check(f"pipeline={schedule}", "compile_mode=default", "micro_batch=4").applied["blocks_compiled"] == 2


@two.case(["bf16", "fp16", "bf16_true", "fp16_true"])
def half_precisions_come_close(precision):
    case = gpt(3)
    outcome = case.under("pipeline=1f1b", f"precision={precision}", "micro_batch=4")
    most = {"bf16": 0.03, "fp16": 0.005, "bf16_true": 0.5, "fp16_true": 0.1}[precision]
    assert 1e-5 < outcome.update_error(case.plain(), case.start_weights()) < most


@two.case()
def an_overflow_on_the_first_stage_skips_on_both():
    with gpt(3, scheduler=lambda o: torch.optim.lr_scheduler.StepLR(o, 1)).start(
        "pipeline=1f1b", "precision=fp16"
    ) as run:
        run.model.wpe.weight.register_hook(lambda gradient: gradient * math.inf)
        before = run.state_dict()
        assert run.step(*token_batches(1)[0]).skipped and run.scheduler.last_epoch == 0
        torch.testing.assert_close(run.state_dict(), before, atol=0, rtol=0)


def figures(*overrides):
    with gpt(4).start("micro_batch=1", *overrides, managed=True) as run:
        loss = run.step(*token_batches(1)[0]).loss.item()
        return loss, pipeline_figures(run.backend, 1, 1.0)


@two.case()
def micro_batches_in_flight_and_bytes_sent():
    assert figures("pipeline=gpipe")[1]["in_flight"] == [8, 8]
    assert figures("pipeline=gpipe", "pipeline.max_in_flight=3")[1]["in_flight"] == [3, 3]
    (loss, plain), (rounded, halved) = figures("pipeline=1f1b"), figures("pipeline=1f1b", "pipeline.send_dtype=bf16")
    assert plain["in_flight"] == [2, 1] and 2 * halved["sent_bytes"] == plain["sent_bytes"] > 8 * 12 * 18 * 4
    assert loss != rounded == pytest.approx(loss, rel=1e-3)


@two.case(["1f1b", "interleaved"])
def evaluation_and_metrics_are_the_same_on_every_rank(schedule):
    def batches():
        ids = torch.randint(20, (3, 8, 10), generator=torch.Generator().manual_seed(0))
        return [
            ({"input_ids": x, "attention_mask": (torch.arange(10) <= x[:, :1] % 10).long()}, x[:, 1] % 3) for x in ids
        ]

    case = Training(model=lambda: Encoder(20, 10, 3, 3, 8, 2, 0.0), batches=batches, loss_fn=class_loss)
    model = case.build()[0]
    wanted = [class_loss(model(**inputs), target) for inputs, target in batches()]
    with case.start(f"pipeline={schedule}") as run:
        result = run.evaluate(batches())
        assert result.loss.item() == pytest.approx(sum(loss.item() for loss, _ in wanted) / 3, rel=1e-5)
        assert result.metrics["accuracy"].item() == pytest.approx(sum(m["accuracy"].item() for _, m in wanted) / 3)
        assert run.step(*batches()[0]).loss.item() == pytest.approx(wanted[0][0].item(), rel=1e-5)
    case.loss_fn = lambda output, target: class_loss(output, target)[0]
    case.check(f"pipeline={schedule}")


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Sequential(nn.Linear(6, 9), nn.Tanh(), nn.Linear(9, 6))

    def forward(self, x):
        return x + self.inner(x)


class Skips(nn.Module):
    """The parent adds the residuals in place, has weights of its own on both sides, and leaves one layer unused."""

    def __init__(self):
        super().__init__()
        self.blocks, self.idle = nn.ModuleList(Residual() for _ in range(4)), nn.Linear(2, 2)
        self.blocks[3].spare = nn.Parameter(torch.ones(3))
        self.gain = nn.Parameter(torch.ones(6))

    def forward(self, x):
        first = x = self.blocks[0](x * self.gain).clone()
        for block in self.blocks[1:]:
            x = block(x).mul_(0.5) + x
        return x * self.gain + first


def frozen_start():
    model = small_gpt()
    nn.ModuleList([model.wte, model.wpe, *model.h[:2]]).requires_grad_(False)
    return model


def hf(kind):
    import transformers

    if kind == "gpt2":
        config = transformers.GPT2Config(n_layer=3, n_embd=16, n_head=2, vocab_size=67, bos_token_id=0, eos_token_id=0)
        return transformers.GPT2LMHeadModel(config).eval()
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 3, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=67, **sizes))


def labelled():
    return [({"input_ids": x, "attention_mask": (y >= 0).long(), "labels": y}, None) for x, y in token_batches(3)]


MODELS = {
    "sequential": vectors(lambda: nn.Sequential(nn.Linear(6, 9), nn.ReLU(True), nn.Linear(9, 7), nn.Linear(7, 6))),
    "skips": vectors(Skips),
    "lstm": gpt(model=lambda: LstmLanguageModel(67, 3, 8, 0.0)),
    "frozen": gpt(model=frozen_start),
    "gpt2": Training(model=lambda: hf("gpt2"), batches=labelled, loss_fn=None),
    "llama": Training(model=lambda: hf("llama"), batches=labelled, loss_fn=None),
}


@two.case(MODELS, ["1f1b", "zero_bubble"])
def other_models_match(name, schedule):
    MODELS[name].check(f"pipeline={schedule}", "micro_batch=3")


@four.case(["gpipe", "zero_bubble"])
def skip_connections_cross_several_stages_and_shards(schedule):
    vectors(Skips).check(f"pipeline={schedule}", "pipeline.stages=4")
    vectors(Skips).check(f"pipeline={schedule}", "sharding=full")


@two.case()
def batch_norm_follows_the_same_pieces():
    case = vectors(lambda: nn.Sequential(*(layer for _ in range(2) for layer in (nn.Linear(6, 6), nn.BatchNorm1d(6)))))
    case.check("pipeline=1f1b", "micro_batch=4", "allow_resplit=true", pieces=2)
    case.check("pipeline=1f1b", "micro_batch=8")  # with padding


@two.case()
def the_split_counts_the_head_and_follows_split_points():
    def first_stage(vocab, *overrides):
        case = Training(model=lambda: small_gpt(layers=6, vocab_size=vocab), options={"sample": token_batches(1)[0]})
        with case.start("pipeline=1f1b", *overrides) as run:
            return sum(name.startswith("h.") for name in run.applied["pipeline"]["layers"][0])

    assert first_stage(67) == 3 < first_stage(3000)
    assert first_stage(67, "pipeline.split_points=[h.1]") == 1


@two.case()
def the_smallest_memory_limit_is_named_and_fits():
    case = gpt(model=lambda: small_gpt(layers=6, width=64), options={"sample": token_batches(1)[0]}, optimizer=adamw)
    with pytest.raises(optforge.RecipeError, match="smallest limit") as raised:
        case.start("pipeline=gpipe", "pipeline.memory_limit_mb=1")
    least = float(re.search(r"would is ([\d.]+)\. ", str(raised.value))[1])
    with pytest.raises(optforge.RecipeError, match="smallest limit"):
        case.start("pipeline=gpipe", f"pipeline.memory_limit_mb={least - 0.02}")
    with optforge.track_memory() as memory:
        others = memory.allocated_bytes
    with case.start("pipeline=gpipe", f"pipeline.memory_limit_mb={least}") as run:
        run.step(*token_batches(1)[0])
        with optforge.track_memory() as memory:
            run.step(*token_batches(1)[0])
        predicted = run.applied["pipeline"]["predicted_memory_bytes"][rank()]
        assert 0.75 < (memory.peak_bytes - others) / predicted < 1.25, (memory.peak_bytes, others, predicted)


@two.case()
def a_meta_model_loads_only_its_stage():
    case = gpt(3)
    with torch.device("meta"):
        empty = small_gpt()
    options = {"loss_fn": token_loss, "weights": case.start_weights(), "sample": token_batches(1)[0]}
    with optforge.apply_recipe(empty, sgd, recipe_of("pipeline=1f1b"), **options) as run:
        for batch in case.batches():
            run.step(*batch)
        torch.testing.assert_close(run.state_dict(), case.plain().weights, atol=1e-5, rtol=0)


class Odd(nn.Module):
    def __init__(self, fault):
        super().__init__()
        self.fault, self.first, self.second = fault, Residual(), Residual()
        self.register_buffer("seen", torch.zeros(()))
        if fault == "side channel":
            self.first.inner.register_forward_hook(lambda module, _, output: setattr(module, "kept", output))

    def forward(self, x):
        mask = F.dropout(torch.ones_like(x)) if self.fault == "random" else 1
        if self.fault == "buffer":
            self.seen += 1
        x = self.first(x * mask)
        x = -x if self.fault == "branch" and x.sum() > 0 else x
        return self.second(x * mask) + getattr(self.first.inner, "kept", 0)


@two.case(
    [
        ("side channel", "a value from inside first, which it does not return"),
        ("random", "both sides use one random draw"),
        ("branch", "does not run on weights that have no values"),
        ("buffer", "changes its buffer seen"),
    ]
)
def a_model_that_cannot_be_split_is_refused_untouched(fault):
    case = vectors(lambda: Odd(fault[0]))
    with case.start("pipeline=1f1b") as run:
        with pytest.raises(optforge.RecipeError, match=fault[1]):
            run.step(*vector_batches(1)[0])
        torch.testing.assert_close(run.state_dict(), case.start_weights())


@two.case()
def misuse_is_refused():
    batch, model = token_batches(1)[0], small_gpt()

    def penalised(output, target):
        return token_loss(output, target) + model.h[0].mlp.c_fc.weight.square().sum()

    with optforge.apply_recipe(model, sgd, recipe_of("pipeline=1f1b"), loss_fn=penalised) as run:
        before = run.state_dict()
        for call, message in (
            (lambda: run.step(*share(batch)), "different batches"),
            (lambda: run.step(*batch), "The loss reads h.0.mlp.c_fc.weight"),
            (lambda: run.microbatches(*batch), "use run.step"),
            (lambda: run(batch[0]), "is on another stage"),
            (lambda: run.state_dict() if rank() else run.step(*batch), "same calls"),
        ):
            with pytest.raises(optforge.RecipeError, match=message):
                call()
        torch.testing.assert_close(run.state_dict(), before, atol=0, rtol=0)
    for overrides, message in (("split_points=[h.9]", "no module 'h.9'"), ("split_points=[wte]", "cannot begin")):
        with pytest.raises(optforge.RecipeError, match=message):
            gpt(options={"sample": batch}).start("pipeline=1f1b", f"pipeline.{overrides}")


@four.case()
def verify_passes():
    verdict = optforge.verify(
        small_gpt,
        lambda: token_batches(1)[0],
        recipe_of("pipeline=1f1b", "sharding=full"),
        optimizer=adamw,
        loss_fn=token_loss,
    )
    assert verdict.ok and verdict.applied["ranks"] == ranks() and verdict.worst("optimizer_state"), verdict


test_on_two_ranks = two.as_test()
test_on_four_ranks = pytest.mark.thorough(four.as_test())


@pytest.mark.parametrize("seed", range(20))
def test_the_partition_is_the_best_there_is(seed):
    draw = random.Random(seed)
    items, runs, limit = draw.randint(4, 10), draw.randint(2, 4), draw.randint(10, 60)
    costs, sizes = ([draw.randint(1, 9) for _ in range(items)] for _ in range(2))
    cuts = [cut for cut in range(1, items) if draw.random() < 0.8]

    def measure(run, first, end):
        return sum(costs[first:end]) if sum(sizes[first:end]) * (runs - run) <= limit else math.inf

    def worst_of(bounds):
        return max(measure(run, *pair) for run, pair in enumerate(itertools.pairwise(bounds)))

    best = min((worst_of((0, *each, items)) for each in itertools.combinations(cuts, runs - 1)), default=math.inf)
    worst, bounds = partition(items, runs, cuts, measure)
    assert worst == best and (best == math.inf or (worst_of(bounds), len(bounds)) == (best, runs + 1))


@pytest.mark.thorough
def test_the_command_line_reports_the_stages_and_draws_them(tmp_path):
    settings = (*SMALL, "steps=6", "batch_size=8")
    done = main(tmp_path, *settings, "pipeline=1f1b", "pipeline.stages=2", "profile=true", "logger=wandb")
    metrics, summary = done.results["metrics"], read_run(tmp_path).summary
    single = good_job(tmp_path / "single", *settings)["metrics"]
    assert (*metrics["losses"], metrics["val_loss"]) == pytest.approx((*single["losses"], single["val_loss"]), rel=1e-5)
    assert metrics["ideal_bubble_ratio"] == pytest.approx(1 / 9) and 0 < metrics["bubble_ratio"] < 1
    assert 0 < metrics["pipeline_efficiency"] < 1 <= metrics["stage_imbalance"]
    assert metrics["peak_samples_per_s"] >= metrics["mean_samples_per_s"] > 0
    for key in ("stage_time_ms", "stage_peak_memory_bytes", "in_flight"):
        assert len(metrics[key]) == 2 and summary[key] == metrics[key]
    assert len(list(tmp_path.rglob("timeline*.png"))) == 2  # one is W&B's


@pytest.mark.parametrize("task", ["evaluate", "bench", "verify"])
@pytest.mark.thorough
def test_the_other_tasks(tmp_path, task):
    bench = ("bench.train_batches=[4]", "bench.decode_batches=[]", "bench.repeats=2")
    results = good_job(tmp_path, *SMALL, *bench, f"task={task}", "pipeline=gpipe")
    assert results["applied"]["backend"] == "pipeline"
    assert {"evaluate": "val_loss", "bench": "bubble_ratio", "verify": "update_error"}[task] in results["metrics"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("pipeline=1f1b sharding=zero2", "sharding=ddp, grad_op or full"),
        ("pipeline=1f1b pipeline.chunks=2", "pipeline=interleaved"),
        ("pipeline=1f1b pipeline.max_in_flight=2", "caps pipeline=gpipe"),
        ("pipeline=interleaved pipeline.split_points=[h.1]", "into 4 pieces"),
        ("pipeline=gpipe pipeline.stages=1", "two or more"),
        ("pipeline=gpipe cuda_graphs=step", "cuda_graphs=none"),
    ],
)
def test_refused_combinations(overrides, message):
    with pytest.raises(optforge.RecipeError, match=message):
        optforge.load_recipe(*overrides.split())
