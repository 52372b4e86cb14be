"""Every sharding option trains as the plain loop does, and really shards."""

import pytest
import torch
import torch.distributed as dist
from torch.multiprocessing.reductions import StorageWeakRef

import optforge
from optforge.runtime import private
from tests.helpers import (
    BACK_ENDS,
    SHARDINGS,
    OnRanks,
    Training,
    adamw,
    rank,
    ranks,
    sgd,
    share,
    small_gpt,
    token_batches,
    token_loss,
)

# On two ranks, hybrid is one replica, as full is.
two = OnRanks(2, thorough_values=["hybrid", "zero1", "zero2_offload", "zero3_offload", "half"])
three = OnRanks(3, thorough_values=["zero1", "zero2"])
four = OnRanks(4)


@pytest.mark.parametrize("optimizer", [sgd, adamw])
@pytest.mark.parametrize("micro_batch", ["null", 3])
@pytest.mark.parametrize("clip", [None, 0.1])
@pytest.mark.parametrize("fusion", ["auto", "none"])
def test_one_device(optimizer, micro_batch, clip, fusion):
    Training(optimizer=optimizer).check(f"micro_batch={micro_batch}", f"fusion={fusion}", clip=clip)


@two.case(SHARDINGS, ["null", 3], [None, 0.1], thorough=lambda _, *rest: rest in (("null", 0.1), (3, None)))
def sgd_matches(sharding, micro_batch, clip):
    outcome = Training().check(f"sharding={sharding}", f"micro_batch={micro_batch}", clip=clip)
    assert clip is None or min(outcome.norms) > clip


@two.case(SHARDINGS)
def adamw_matches_in_both_loops(sharding):
    for own_loop in (False, True):
        Training(optimizer=adamw).check(f"sharding={sharding}", "micro_batch=3", clip=0.1, own_loop=own_loop)


@two.case(BACK_ENDS)
def sgd_without_momentum_matches(sharding):
    Training(optimizer=lambda parameters: torch.optim.SGD(parameters, 0.1)).check(f"sharding={sharding}")


@four.case(["null", 1], [None, 0.1])
def hybrid_is_two_by_two(micro_batch, clip):
    outcome = Training().check("sharding=hybrid", f"micro_batch={micro_batch}", clip=clip)
    assert outcome.applied["mesh"] == {"replicate": 2, "shard": 2}


@four.case([1, 4])
def shard_size_sets_the_mesh(size):
    outcome = Training(optimizer=adamw).check("sharding=hybrid", f"sharding.shard_size={size}", clip=0.1)
    assert outcome.applied["mesh"] == {"replicate": 4 // size, "shard": size}


@three.case(BACK_ENDS)
def uneven_shares_match(sharding):
    Training(optimizer=adamw).check(f"sharding={sharding}", "micro_batch=2", clip=0.1)


@three.case(BACK_ENDS)
def a_rank_with_no_samples_matches(sharding):
    Training(batches=lambda: token_batches(size=2)).check(f"sharding={sharding}")


def local_elements(tensors):
    return sum(getattr(t, "ds_tensor", t.to_local() if hasattr(t, "to_local") else t).numel() for t in tensors)


@two.case(SHARDINGS)
def shards_are_smaller(sharding):
    whole = local_elements(small_gpt().parameters())
    with Training(optimizer=adamw).start(f"sharding={sharding}", managed=True) as run:
        run.step(*share(token_batches()[0]))
        weights = local_elements(run.model.parameters()) / whole
        state = local_elements(state["exp_avg"] for state in run.optimizer.state.values()) / whole
        assert state == pytest.approx(1 if sharding == "ddp" else 0.5, abs=0.02)
        assert weights == pytest.approx(1 if sharding in ("ddp", "zero1", "zero2", "zero2_offload") else 0.5, abs=0.02)
        if sharding.startswith("zero"):
            engine = run.backend.engine
            assert (type(engine).__name__, engine.zero_optimization_stage(), engine.global_steps) == (
                "DeepSpeedEngine",
                int(sharding[4]),
                1,
            )
            assert bool(engine.zero_offload_optimizer()) == sharding.endswith("offload")


@two.case()
def sharding_lowers_the_measured_peak():
    def peak(*overrides):
        with Training(model=lambda: small_gpt(width=192, layers=8), optimizer=adamw).start(*overrides) as run:
            batch = share(token_batches(size=2)[0])
            for _ in range(2):
                run.step(*batch)
            # On a busy machine, gloo's thread may free a finished collective's buffer late, which only raises a peak.
            peaks = []
            for _ in range(3):
                with optforge.track_memory() as memory:
                    run.step(*batch)
                peaks.append(memory.peak_bytes)
            return min(peaks)

    ddp, full = peak("sharding=ddp"), peak("sharding=full")
    assert full < 0.6 * ddp
    assert full < peak("sharding=grad_op")
    assert peak("sharding=full", "precision=bf16") < 1.05 * full
    assert peak("sharding=zero3") < 0.9 * ddp


@two.case(["zero3", "full", "ddp"])  # ZeRO-3 first: its F.linear must not reach the others
def fp32_gathers_keep_no_half_copy_of_the_weights(sharding):
    copies = []

    class Casts(private.TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            result = operator(*args, **(kwargs or {}))
            if operator is torch.ops.aten._to_copy.default and result.shape == (72, 18):  # a block's widest weight
                copies.append(StorageWeakRef(result.untyped_storage()))
            return result

    with Training().start(f"sharding={sharding}", "precision=bf16", "sharding.gather=fp32", "fusion=none") as run:
        for inputs, target in run.microbatches(*share(token_batches()[0])):
            with Casts():
                logits = run(inputs)
            kept = sum(not copy.expired() for copy in copies)
            run.backward(token_loss(logits.float(), target))
        run.update()
    assert (len(copies), kept) == (3, 3 if sharding == "ddp" else 0)


@two.case(
    ["ddp", "full", "hybrid", "zero2", "zero3", "zero3_offload"],
    ["bf16", "fp16"],
    thorough=lambda name, _: name in ("hybrid", "zero3_offload"),
)
def mixed_precision_is_autocast_on_fp32_masters(sharding, precision):
    training = Training()
    outcome = training.under(f"sharding={sharding}", f"precision={precision}", "micro_batch=2", "clip_norm=1")
    error = outcome.update_error(training.plain(clip=1), training.start_weights())
    assert 1e-5 < error < {"bf16": 0.03, "fp16": 0.005}[precision]
    assert {weight.dtype for weight in outcome.weights.values()} == {torch.float32}
    on_ddp = training.under("sharding=ddp", f"precision={precision}", "micro_batch=2", "clip_norm=1")
    assert outcome.update_error(on_ddp, training.start_weights()) < 2 * error


@two.case(["full", "zero3"])
def fp32_gathers_compute_what_ddp_does(sharding):
    options = "precision=bf16", "micro_batch=2", "sharding.gather=fp32"
    training = Training(batches=lambda: token_batches(1))
    training.under(f"sharding={sharding}", *options).assert_equals(training.under("sharding=ddp", *options))


@two.case(["ddp bf16", "full bf16", "zero1 bf16", "zero2 bf16", "zero3 bf16", "ddp fp16", "full fp16"])
def true_half_stores_everything_in_half(choice):
    sharding, half = choice.split()
    dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}[half]
    training = Training(optimizer=adamw)
    with training.start(f"sharding={sharding}", f"precision={half}_true") as run:
        losses = [run.step(*share(batch)).loss.item() for batch in token_batches()]
        assert {weight.dtype for weight in run.state_dict().values()} == {dtype}
        assert {state["exp_avg"].dtype for state in run.optimizer.state.values()} == {dtype}
    assert losses == pytest.approx(training.plain().losses, rel=0.01)


@two.case(
    ["ddp", "full", "zero2", "zero3"],
    ["full", "half", "selective"],
    thorough=lambda name, kind: name in ("ddp", "zero2") and kind != "full",
)
def checkpointing_matches(sharding, checkpointing):
    outcome = Training().check(f"sharding={sharding}", f"checkpointing={checkpointing}", "micro_batch=3")
    assert outcome.applied["blocks_checkpointed"] == (2 if checkpointing == "half" else 3)


@two.case([*BACK_ENDS, "zero2_offload", "zero3_offload"])
def an_overflow_on_one_rank_skips_on_all(sharding):
    poisoned = False

    def loss_fn(logits, target):
        return token_loss(logits, target) * (float("inf") if poisoned and rank() == 1 else 1)

    def start():
        decay = lambda optimizer: torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)  # noqa: E731
        training = Training(loss_fn=loss_fn, optimizer=adamw, scheduler=decay)
        return training.start(f"sharding={sharding}", "precision=fp16", "micro_batch=2", "clip_norm=0.5")

    first, second = map(share, token_batches(2))
    with start() as run:
        assert not run.step(*first).skipped
        before, poisoned = run.state_dict(), True
        assert run.step(*second).skipped
        torch.testing.assert_close(run.state_dict(), before, atol=0, rtol=0)
        assert (run.scheduler.last_epoch, run.applied["skipped_steps"], run.applied["loss_scale"]) == (1, 1, 2**15)
        poisoned = False
        assert not run.step(*second).skipped
        after = run.state_dict()
    with start() as run:
        for batch in (first, second):
            run.step(*batch)
        torch.testing.assert_close(after, run.state_dict(), atol=2e-4, rtol=0)


@two.case(BACK_ENDS)
def every_rank_starts_from_the_first_ranks_weights(sharding):
    def different_on_each_rank():
        torch.manual_seed(rank())
        return small_gpt()

    Training(model=different_on_each_rank).under(f"sharding={sharding}").assert_equals(Training().plain())


@three.case(BACK_ENDS)
def evaluation_counts_each_sample_once(sharding):
    batches = token_batches(steps=4, size=3)
    model = Training().build()[0]
    inputs, target = (torch.cat(part) for part in zip(*batches, strict=True))
    logits = model(inputs)

    def with_accuracy(logits, target):
        return token_loss(logits, target), {"accuracy": (logits.argmax(-1) == target).sum() / (target != -100).sum()}

    with Training(loss_fn=with_accuracy).start(f"sharding={sharding}", "micro_batch=2") as run:
        result = run.evaluate([batches[:3], batches[3:], []][rank()])
        assert run.model.training
    assert result.loss.item() == pytest.approx(token_loss(logits, target).item(), rel=1e-6)
    assert result.metrics["accuracy"].item() == pytest.approx(with_accuracy(logits, target)[1]["accuracy"].item())


@two.case(BACK_ENDS)
def the_state_dict_loads_into_a_plain_model(sharding):
    with Training().start(f"sharding={sharding}", "checkpointing=full") as run:
        inputs, target = token_batches()[0]
        run.step(*share((inputs, target)))
        assert bool(run.state_dict(rank0_only=True)) == (rank() == 0)
        plain, state = small_gpt(), run.state_dict()
        plain.load_state_dict(state, strict=True)
        assert state["lm_head.weight"] is state["wte.weight"]
        with torch.no_grad():
            torch.testing.assert_close(run(inputs), plain(inputs))
            torch.testing.assert_close(run.model(inputs), plain(inputs))


@two.case()
def ddp_reduces_once_an_update():
    with Training().start("sharding=ddp", "micro_batch=1", managed=True) as run:
        calls = []

        def counting(_, bucket):
            calls.append(bucket.index())
            work = dist.all_reduce(bucket.buffer().div_(ranks()), async_op=True)
            return work.get_future().then(lambda done: done.value()[0])

        run.backend.replicas.ddp.register_comm_hook(None, counting)
        run.step(*share(token_batches()[0]))
        assert calls == [0]


test_on_two_ranks, test_on_three_ranks, test_on_four_ranks = two.as_test(), three.as_test(), four.as_test()
