"""A steady step sends, reads and keeps no more than one written by hand, and ranks that part ways still never hang."""

import contextlib
from unittest import mock

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from optforge import RecipeError
from optforge.recipe.options.precision import Precision
from optforge.runtime import private
from optforge.runtime.launcher import launch
from optforge.runtime.trees import tensors_in
from optforge.techniques.patches import Patches
from optforge.techniques.precision.casting import set_precision
from scripts.benchmarks.by_hand import Collectives, step_by_hand
from tests.helpers import (
    OnRanks,
    Outcome,
    Training,
    adamw,
    rank,
    sgd,
    share,
    small_gpt,
    token_batches,
    token_loss,
    vector_batches,
)
from tests.training.test_any_model import Stack, regression

two, four = OnRanks(2), OnRanks(4)
WARM_UPS = 3


def sent_by(step):
    batch = share(token_batches()[0])
    for _ in range(WARM_UPS):
        step(*batch)
    with Collectives() as sent:
        step(*batch)
    return sent


def assert_as_lean_as_by_hand(sharding, micro_batches):
    model = lambda: small_gpt(width=32, vocab_size=68)  # noqa: E731
    size = len(share(token_batches()[0])[0]) // micro_batches
    options = f"sharding={sharding}", "precision=bf16", f"micro_batch={size}", "clip_norm=1"
    with Training(model=model, optimizer=adamw).start(*options) as run:
        ours = sent_by(run.step)
    by_hand = sent_by(step_by_hand(model(), token_loss, sharding.replace("zero3", "full"), True, micro_batches))
    assert 0 < ours.bytes["gather"] <= by_hand.bytes["gather"] * (1.1 if sharding == "zero3" else 1.005)
    if sharding != "zero3":
        assert ours.counts.total() <= by_hand.counts.total() + 3
        assert ours.bytes.total() == pytest.approx(by_hand.bytes.total(), rel=0.005)


@two.case(["full", "zero3"], [1, 4])
def sends_what_fsdp2_by_hand_does(sharding, micro_batches):
    assert_as_lean_as_by_hand(sharding, micro_batches)


@four.case()
def hybrid_sends_what_fsdp2_by_hand_does():
    assert_as_lean_as_by_hand("hybrid", 2)


@two.case(["full", "zero3"])
def fp32_gathers_send_twice_the_bytes(sharding):
    sent = {}
    for gather in ("auto", "fp32"):
        with Training().start(f"sharding={sharding}", "precision=bf16", f"sharding.gather={gather}") as run:
            sent[run.applied["dtypes"].get("gathered")] = sent_by(run.step).bytes["gather"]
    assert sent[None] == pytest.approx(2 * sent["bfloat16"], rel=0.01)


@two.case(["ddp", "grad_op", "zero1"])
def micro_batches_send_nothing_more(sharding):
    sent = []
    for size in (4, 1):
        with Training().start(f"sharding={sharding}", f"micro_batch={size}") as run:
            sent.append(sent_by(run.step).bytes)
    assert sent[0] == sent[1]


@two.case(["zero1", "zero2"])
def zero_reduces_during_the_backward_pass(sharding):
    with Training().start(f"sharding={sharding}", managed=True) as run, Collectives() as sent:
        before_the_end = []
        run.model.wpe.weight.register_hook(lambda _: before_the_end.append(sent.bytes["reduce"]))
        run.backend.engine.optimizer.reduce_bucket_size = 2000  # or this model would fill none
        run.step(*share(token_batches()[0]))
        assert run.backend.engine.optimizer.overlap_comm
    assert before_the_end[0] > 0


def batches_in_an_update_vary(sharding):
    """Each update has the samples of one plain batch, in 2, 2, 1 and 4 calls."""
    training = Training()
    with training.start(f"sharding={sharding}") as run:
        for batch, calls in zip(token_batches(), (2, 2, 1, 4), strict=True):
            for part in zip(*(tensor.tensor_split(calls) for tensor in batch), strict=True):
                for inputs, target in run.microbatches(*share(part)):
                    run.backward(token_loss(run(inputs), target))
            run.update()
        torch.testing.assert_close(run.state_dict(), training.plain().weights, atol=1e-5, rtol=0)


two.case(["ddp", "grad_op", "zero1"])(batches_in_an_update_vary)
four.case(["hybrid"])(batches_in_an_update_vary)


class SkipsABlockOnce(Stack):
    """In the last micro-batch of each update, whose backward pass is the one that reduces."""

    def forward(self, x):
        rows = x[:, :1] > 0
        x = self.blocks[0](self.stem(x))
        return self.head(torch.where(rows, self.blocks[1](x), x) if rows.any() else x)


def a_block_that_the_last_micro_batch_skips(sharding):
    def batches():
        made = vector_batches()
        for inputs, _ in made:
            inputs[:, 0] = inputs[:, 0].abs() * torch.tensor([1, -1] * 4)
        return made

    regression(SkipsABlockOnce, batches=batches).check(f"sharding={sharding}", "micro_batch=1")


two.case(["grad_op", "zero1"])(a_block_that_the_last_micro_batch_skips)
four.case(["hybrid"])(a_block_that_the_last_micro_batch_skips)


def a_failed_step_leaves_no_sums_behind(sharding):
    calls = []

    def loss_fn(logits, target):
        if logits.grad_fn and poisoned and calls.append(1) is None and len(calls) == 2:
            raise KeyError
        return token_loss(logits, target)

    poisoned, batches = False, token_batches(WARM_UPS + 1)
    with Training(loss_fn=loss_fn).start(f"sharding={sharding}", "micro_batch=1", "fusion=none") as run:
        for batch in batches[:-1]:
            run.step(*share(batch))
        poisoned = True
        with pytest.raises(KeyError):
            run.step(*share(batches[0]))
        poisoned = False
        run.step(*share(batches[-1]))
        torch.testing.assert_close(
            run.state_dict(), Training(batches=lambda: batches).plain().weights, atol=1e-5, rtol=0
        )


two.case(["ddp", "grad_op"])(a_failed_step_leaves_no_sums_behind)
four.case(["hybrid"])(a_failed_step_leaves_no_sums_behind)


def weight_bytes_saved(*overrides):
    """What the backward pass holds of the blocks' widest weights once the forward pass is over."""
    saved = []
    with Training().start("precision=bf16", *overrides) as run:
        for inputs, target in run.microbatches(*share(token_batches()[0])):
            with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append((t, t.shape)) or t, lambda t: t):
                logits = run(inputs)
            widest = [tensor.untyped_storage().nbytes() for tensor, shape in saved if sorted(shape) == [18, 72]]
            run.backward(token_loss(logits.float(), target))
        run.update()
    assert len(widest) == 6, widest
    return sum(widest)


@two.case(["full none", "full default", "zero3 none"], thorough=lambda choice: choice == "full default")
def no_block_keeps_its_gathered_weights_or_a_copy(choice):
    sharding, compile_mode = choice.split()
    assert weight_bytes_saved(f"sharding={sharding}", f"compile_mode={compile_mode}") == 0
    assert weight_bytes_saved("sharding=ddp") == 6 * 2 * 18 * 72


@two.case()
def no_compiled_block_keeps_a_view_of_what_zero3_gathered():
    gathered = []

    def note(unit, weights):
        gathered.extend(StorageWeakRef(weight.untyped_storage()) for weight in weights if unit.index)
        mark_end(unit, weights)

    training = regression(Stack, optimizer=sgd, batches=lambda: vector_batches(1))
    with training.start("sharding=zero3", "precision=bf16", "compile_mode=default", managed=True) as run:
        backend = run.backend
        mark_end, backend.mark_end = backend.mark_end, note
        for inputs, target in run.microbatches(*share(training.batches()[0])):
            output = run(inputs)
            assert [storage.expired() for storage in gathered] == [True] * 12
            run.backward(training.loss_fn(output.float(), target))
        run.update()
        assert (run.applied["blocks_compiled"], run.applied["graph_breaks"]) == (3, {})
        assert Outcome(run.state_dict(), [], []).update_error(training.plain(), training.start_weights()) < 0.03


class _NoReads(private.TorchDispatchMode):
    READS = ("_local_scalar_dense", "nonzero", "masked_select", "unique", "equal", "is_nonzero", "bincount")

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if any(kind.__name__ == "DTensor" for kind in types):
            return NotImplemented
        name = operator.overloadpacket.__name__
        masks = name.startswith("index") and any(t.dtype == torch.bool for t in tensors_in(args[1:2]))
        assert not masks and not name.removeprefix("_").startswith(self.READS) and name not in self.READS, operator
        return operator(*args, **(kwargs or {}))


@contextlib.contextmanager
def no_host_reads():
    """What would make the host wait for a GPU fails here too."""
    with contextlib.ExitStack() as stack:
        for method in ("tolist", "numpy", "cpu", "__array__"):
            stack.enter_context(mock.patch.object(torch.Tensor, method, side_effect=AssertionError(method)))
        stack.enter_context(_NoReads())
        yield


@pytest.mark.parametrize(
    "read", [bool, float, torch.nonzero, lambda t: t.tolist(), lambda t: t[t > 0], lambda t: t.cpu()]
)
def test_the_guard_sees_reads(read):
    with pytest.raises(AssertionError), no_host_reads():
        read(torch.ones(1))


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "num_key_value_heads": 1}
    return LlamaForCausalLM(LlamaConfig(vocab_size=67, num_hidden_layers=2, **sizes))


def llama_batches():
    return [({"input_ids": x, "labels": y, "attention_mask": (y >= 0).long()}, None) for x, y in token_batches()]


def steady_steps_read_nothing(sharding, precision, model):
    rows = []
    logger = type("Logger", (), {"log": lambda _, row, **__: rows.append(row)})()
    decay = lambda optimizer: torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)  # noqa: E731
    kind = {"model": llama, "batches": llama_batches, "loss_fn": None} if model == "llama" else {}
    training = Training(optimizer=adamw, scheduler=decay, options={"logger": logger}, **kind)
    options = f"sharding={sharding}", f"precision={precision}", "micro_batch=2", "clip_norm=1"
    with training.start(*options) as run:
        results = []
        for step, batch in enumerate((training.batches() * 3)[:10]):
            with no_host_reads() if step >= WARM_UPS else contextlib.nullcontext():
                results.append(run.step(*share(batch)))
        assert [row["loss"] for row in rows] == ([] if rank() else [result.loss.item() for result in results])


two.case(["ddp", "full", "grad_op"], ["fp32", "bf16"], ["gpt"], thorough=lambda name, *_: name == "grad_op")(
    steady_steps_read_nothing
)
two.case(["full"], ["bf16"], ["llama"])(steady_steps_read_nothing)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("model", ["gpt", "llama"])
def test_steady_steps_read_nothing(precision, model):
    steady_steps_read_nothing("none", precision, model)


def test_the_log_does_not_wait_for_a_device_that_is_behind():
    from optforge.runtime.clock import Stopwatch

    rows, batch = [], token_batches()[0]
    with Training().start(managed=True) as run:
        log, losses = run.make_step_log(rows.append, every=2), []
        for finished, emitted in ((False, 0), (False, 0), (True, 2), (False, 3)):
            log.start()
            result = run.step(*batch)
            with mock.patch.object(Stopwatch, "has_finished", return_value=finished):
                log.finish(result)
            losses.append(result.loss.item())
            assert len(rows) == emitted
        log.flush()
    assert [row["loss"] for row in rows] == losses


class Wandering(Stack):
    order = (0, 1, 2)

    def body(self, x):
        for index in self.order:
            x = self.blocks[index](x)
        return x


@two.case(["full", "zero3"])
def all_ranks_change_their_path_late(sharding):
    def change(step, model, _):
        model.order = {4: (0, 2), 8: (0, 2, 1, 1)}.get(step, model.order)

    regression(Wandering, batches=lambda: vector_batches(10), between=change).check(f"sharding={sharding}")


def _part_ways_late(sharding, orders):
    with regression(Wandering).start(f"sharding={sharding}") as run:
        for batch in vector_batches(WARM_UPS + 1):
            run.step(*share(batch))
        run.model.order = orders[rank()]
        with pytest.raises(RecipeError) as refusal:
            run.step(*share(batch))
    return str(refusal.value)


@pytest.mark.parametrize(
    ("sharding", "orders"),
    [
        ("full", [(0, 1, 2), (0, 2)]),
        pytest.param("zero3", [(0, 1), (0, 1, 2)], marks=pytest.mark.thorough),
        pytest.param("full", [(0, 2), (0, 0)], marks=pytest.mark.thorough),
        pytest.param("grad_op", [(0, 1, 2, 2), (0, 1, 2)], marks=pytest.mark.thorough),
    ],
)
def test_ranks_that_part_ways_late_all_get_the_error(sharding, orders):
    for message in launch(2, _part_ways_late, sharding, orders):
        assert "Rank 0 is at" in message and "sharding.scope=model" in message


def test_fp32_on_a_gpu_turns_cudnns_tf32_off_while_the_model_runs():
    cudnn = torch.backends.cudnn
    with Patches() as patches:
        set_precision(torch.nn.Identity(), Precision("fp32"), torch.device("cuda"), patches)
        with patches.in_scope():
            assert not cudnn.allow_tf32 and "tf32" not in (cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision)
        assert cudnn.allow_tf32


@two.case()
def deepspeed_takes_the_runs_device_and_not_the_local_rank():
    with Training().start("sharding=zero2", managed=True) as run:
        assert run.backend.engine.local_rank == 0  # the index of a CPU, on both ranks


test_on_two_ranks, test_on_four_ranks = two.as_test(), four.as_test()
