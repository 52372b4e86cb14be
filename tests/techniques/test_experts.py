"""The experts of transformers' models, as grouped matmuls, against transformers' own loop over them."""

import pytest
import torch

from optforge.runtime.private import TorchDispatchMode
from tests.helpers import SMALL, OnRanks, Training, good_job
from tests.parallel.parallel_models import decoder, labelled_batches

FAMILIES = ["mixtral", "qwen3_moe", "gpt_oss"]
two = OnRanks(2)


def experts(family, balancing=True, **changes):
    options = {"output_router_logits": balancing, "router_aux_loss_coef": 0.5, "experts_implementation": "eager"}
    return Training(lambda: decoder(family, **options, **changes), labelled_batches, None)


@pytest.mark.parametrize("family", FAMILIES)
def test_they_train_as_the_loop_does_and_report_their_balancing_loss(family):
    case = experts(family)
    assert "experts" in case.check().applied["fusions"]
    inputs, _ = batch = labelled_batches()[0]
    with case.start() as run:
        reported = run.step(*batch).metrics["balancing_loss"]
    assert reported.item() == pytest.approx(case.build()[0](**inputs).aux_loss.item())


def test_unpadded_batches_keep_their_balancing_loss():
    case = experts("qwen3_moe")
    case.batches = lambda: labelled_batches(padded=True)
    case.check()


@pytest.mark.parametrize("family", FAMILIES)
def test_no_value_of_the_routing_is_read(family):
    class Reads(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.add(func.__name__.split(".")[0])
            return func(*args, **(kwargs or {}))

    seen = set()
    with experts(family).start() as run, Reads():
        run.model.model.layers[0].mlp(torch.randn(2, 5, 32))[0].sum().backward()
    assert "grouped_product" in seen and not seen & {"nonzero", "_local_scalar_dense", "bincount", "unique"}


@pytest.mark.parametrize(
    "family", ["qwen3_moe", *(pytest.param(name, marks=pytest.mark.thorough) for name in ("mixtral", "gpt_oss"))]
)
@pytest.mark.thorough
def test_a_block_compiles_as_one_graph(family):
    applied = experts(family).check("compile_mode=default", atol=3e-5).applied
    assert applied["blocks_compiled"] == 2 and not applied["graph_breaks"]


def test_in_bf16():
    case = experts("qwen3_moe", num_experts_per_tok=6)  # so that rounding changes no token's experts
    assert case.under("precision=bf16").update_error(case.plain(), case.start_weights()) < 0.05


@two.case(
    FAMILIES,
    ["sharding=full", "sharding=zero3", "pipeline=1f1b"],
    thorough=lambda f, o: (f, o) != ("mixtral", "sharding=full"),
)
def over_ranks(family, option):
    experts(family, balancing=False).check(option)


@two.case(FAMILIES, ["tensor_parallel=2", "context_parallel=2"], thorough=lambda family, _: family != "gpt_oss")
def ranks_that_share_a_sample_keep_the_balancing_loss(family, layout):
    experts(family).check(layout, "checkpointing=full")


test_on_two_ranks = two.as_test()


def test_a_job_logs_the_balancing_loss_and_counts_the_active_experts_only(tmp_path):
    def flops(count, active):
        folder, sizes = tmp_path / f"{count}-{active}", {"num_experts": count, "num_experts_per_tok": active}
        decoder("qwen3_moe", vocab_size=256, output_router_logits=True, **sizes).save_pretrained(folder)
        options = "model=hf", f"model.name={folder}", "data=synthetic", "eval_batches=1"
        metrics = good_job(folder / "job", *SMALL[:3], *options)["metrics"]
        assert metrics["balancing_loss"] > 0
        return metrics["mfu"] * metrics["peak_flops"] / metrics["real_tokens_per_s"]

    layers, width, hidden, few = 2, 32, 16, flops(4, 1)
    assert flops(16, 1) - few == pytest.approx(6 * layers * width * 12)  # the router's
    assert flops(4, 3) - few == pytest.approx(6 * layers * 2 * 3 * width * hidden)
