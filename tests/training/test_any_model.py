"""What ordinary PyTorch allows in a model trains as it does unwrapped, or is refused by name. Nothing hangs."""

import copy
import random
from dataclasses import dataclass
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import optforge
from optforge import RecipeError
from tests.helpers import BACK_ENDS, OnRanks, Training, adamw, rank, sgd, share, vector_batches, warns_if

two = OnRanks(2, thorough_values=["zero1"])  # ZeRO-1 runs nearly the same code as ZeRO-2.
GATHERING = ("full", "zero3")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(6, 7), nn.Linear(7, 6)

    def forward(self, x):
        return x + self.second(self.first(x).tanh())


class Stack(nn.Module):
    block = Block

    def __init__(self):
        super().__init__()
        self.stem, self.head = nn.Linear(6, 6), nn.Linear(6, 6)
        self.blocks = nn.ModuleList(self.block() for _ in range(3))
        self.extend()

    def extend(self):
        pass

    def body(self, x):
        for block in self.blocks:
            x = block(x)
        return x

    def forward(self, x):
        return self.head(self.body(self.stem(x)))


def regression(model, **changes):
    return Training(
        **{"model": model, "batches": vector_batches, "loss_fn": nn.MSELoss(), "optimizer": adamw, **changes}
    )


def signed_batches():
    """The first rank's samples have a positive first feature, and the second's a negative one."""
    batches = vector_batches()
    for inputs, _ in batches:
        inputs[:, 0] = inputs[:, 0].abs() * torch.tensor([1] * 4 + [-1] * 4)
    return batches


class Unused(Stack):
    def extend(self):
        self.spare, self.blocks[1].spare = nn.Linear(6, 6), nn.Linear(6, 6)

    def body(self, x):
        self.blocks[2](x)  # run, and its result dropped
        return self.blocks[1](x)


class SharedAcrossBlocks(Stack):
    def extend(self):
        self.blocks[2].first.weight = self.blocks[0].first.weight
        self.head.weight = self.stem.weight


class RepeatedBlock(Stack):
    def extend(self):
        self.blocks[2] = self.blocks[0]


class UnusedInRepeatedBlock(RepeatedBlock):
    def extend(self):
        super().extend()
        self.blocks[0].spare = nn.Linear(6, 6)


class Scalars(Stack):
    def extend(self):
        self.gain, self.blocks[0].first.gain = nn.Parameter(torch.tensor(1.5)), nn.Parameter(torch.tensor(0.5))
        self.single, self.empty = nn.Parameter(torch.ones(1)), nn.Parameter(torch.ones(0))

    def forward(self, x):
        return super().forward(x) * self.gain * self.single


class PartlyFrozen(Stack):
    def extend(self):
        for module in (self.stem, self.blocks[0], self.blocks[2].first):
            module.requires_grad_(False)
        self.order = nn.Parameter(torch.arange(6).flip(0), requires_grad=False)

    def forward(self, x):
        return super().forward(x[:, self.order])


class Parametrized(Stack):
    def extend(self):
        nn.utils.parametrizations.weight_norm(self.blocks[0].first)
        nn.utils.parametrizations.orthogonal(self.head)
        self.stem.weight = nn.Parameter(self.stem.weight.detach().t().contiguous().t())


class ReadsWeightsDirectly(Stack):
    def forward(self, x):
        return F.linear(self.body(self.stem(x)), self.stem.weight.t()) + self.head.bias


@dataclass
class Boxed:
    value: torch.Tensor
    note: str = ""


class BoxedBlock(Block):
    def forward(self, *, box):
        return Boxed(super().forward(box.value))


class CustomContainers(Stack):
    block = BoxedBlock

    def body(self, x):
        for block in self.blocks:
            x = block(box=Boxed(x)).value
        return x


class InPlaceBlock(Block):
    def forward(self, x):
        return self.second(self.first(x).relu_()).view(-1, 6)


class InPlace(Stack):
    block = InPlaceBlock

    def body(self, x):
        for block in self.blocks:
            x = block(x).mul_(2)
        return x


class OwnCheckpoints(Stack):
    def body(self, x):
        for index, block in enumerate(self.blocks):
            x = checkpoint(block, x, use_reentrant=index == 1)
        return x


class Hooked(Stack):
    def extend(self):
        self.blocks[0].first.weight.register_hook(lambda gradient: gradient * 0.5)
        self.blocks[1].register_forward_hook(lambda module, args, output: output * 2)


class ExpertBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(Block() for _ in range(3))

    def forward(self, x, choice):
        output = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            if (choice == index).any():
                output[choice == index] = expert(x[choice == index])
        return output


class Experts(Stack):
    """Each rank's samples go to another expert, and none to the third."""

    block = ExpertBlock

    def forward(self, x):
        choice, x = (x[:, 0] > 0).long(), self.stem(x)
        for block in self.blocks:
            x = block(x, choice)
        return self.head(x)


class RoutedBlocks(Stack):
    def forward(self, x):
        choice, x = x[:, 0] > 0, self.stem(x)
        for block, rows in zip(self.blocks, (choice, ~choice), strict=False):
            if rows.any():
                x = x.index_put((rows,), block(x[rows]))
        return self.head(x)


MODELS = [Unused, SharedAcrossBlocks, RepeatedBlock, Scalars, PartlyFrozen, Parametrized, ReadsWeightsDirectly]
MODELS += [CustomContainers, InPlace, OwnCheckpoints, Hooked, Experts, UnusedInRepeatedBlock]
BY_NAME = {model.__name__: model for model in MODELS}


@two.case(BY_NAME, BACK_ENDS)
def matches(name, sharding):
    regression(BY_NAME[name], batches=signed_batches).check(f"sharding={sharding}", "micro_batch=3")


@pytest.mark.parametrize("name", BY_NAME)
@pytest.mark.parametrize("checkpointing", ["full", "selective"])
def test_checkpointing_matches(name, checkpointing):
    regression(BY_NAME[name], batches=signed_batches).check(f"checkpointing={checkpointing}", "micro_batch=3")


@two.case(BACK_ENDS)
def a_custom_output_works_in_the_users_loop(sharding):
    class Wrapped(Stack):
        def forward(self, x):
            return Boxed(super().forward(x))

    regression(Wrapped, loss_fn=lambda box, target: F.mse_loss(box.value, target)).check(
        f"sharding={sharding}", own_loop=True
    )


@two.case(BACK_ENDS)
def ranks_that_run_different_blocks(sharding):
    training = regression(RoutedBlocks, batches=signed_batches)
    training.check(f"sharding={sharding}", *["sharding.scope=model"] * (sharding in GATHERING))
    if sharding in GATHERING:
        with pytest.raises(RecipeError, match=r"blocks\.0 while rank 1 is at .*blocks\.1.*sharding.scope=model"):
            training.under(f"sharding={sharding}")


@two.case(BACK_ENDS)
def a_block_skipped_by_all_in_some_steps(sharding):
    class Skipping(Stack):
        skipped = 0

        def body(self, x):
            for index, block in enumerate(self.blocks):
                x = x if index == self.skipped else block(x)
            return x

    regression(Skipping, between=lambda step, model, _: setattr(model, "skipped", step)).check(f"sharding={sharding}")


@two.case(BACK_ENDS, ["call", "penalty"])
def a_weight_used_outside_its_block(sharding, how):
    class Reaching(Stack):
        def forward(self, x):
            if how == "call":
                return self.blocks[0].second(self.blocks[1].first(x))
            return super().forward(x) + self.blocks[1].first.weight.square().sum()

    training = regression(Reaching)
    training.check(f"sharding={sharding}", *["sharding.scope=model"] * (sharding in GATHERING))
    if sharding in GATHERING:
        with pytest.raises(RecipeError, match=r"blocks\.1.*sharding.scope=model"):
            training.under(f"sharding={sharding}")


def normalised(momentum=0.1):
    return nn.Sequential(
        *(nn.Sequential(nn.Linear(6, 6, bias=False), nn.BatchNorm1d(6, momentum=momentum), nn.Tanh()) for _ in range(2))
    )


@two.case(BACK_ENDS, [0.1, None])
def batch_norm_equals_a_plain_loop_over_the_same_pieces(sharding, momentum):
    training = regression(lambda: normalised(momentum), batches=lambda: vector_batches(size=16))
    training.check(
        f"sharding={sharding}", "micro_batch=4", "checkpointing=half", "allow_resplit=true", pieces=4, atol=2e-5
    )


@two.case(["ddp", "full", "zero3"])
def padding_leaves_batch_norm_alone(sharding):
    training, batch = regression(normalised), vector_batches()[0]
    with training.start(f"sharding={sharding}") as run:
        run.step(*(batch if rank() == 0 else (part[:0] for part in batch)))
        torch.testing.assert_close(run.state_dict(), regression(normalised, batches=lambda: [batch]).plain().weights)


@two.case()
def other_buffers_follow_the_first_rank_if_that_is_allowed():
    class Tracking(Stack):
        def extend(self):
            self.register_buffer("mean", torch.zeros(()))

        def forward(self, x):
            self.mean.lerp_(x.mean(), 0.5)
            return super().forward(x)

    inputs, target = vector_batches()[0]
    with regression(Tracking).start("sharding=ddp", "allow_resplit=true") as run:
        run.step(*share((inputs, target)))
        torch.testing.assert_close(run.model.mean, inputs[:4].mean() / 2)


@two.case(BACK_ENDS, ["SGD", "SparseAdam"])
def sparse_embeddings(sharding, kind):
    def batches():
        return [((inputs.abs() * 9).long()[:, 0], target) for inputs, target in vector_batches()]

    def optimizer(model):
        return getattr(torch.optim, kind)((model if kind == "SGD" else model[0]).parameters(), lr=0.1)

    model = lambda: nn.Sequential(nn.Embedding(40, 6, sparse=True), Stack())  # noqa: E731
    regression(model, batches=batches, optimizer=optimizer, by_model=True).check(
        f"sharding={sharding}", "micro_batch=3"
    )


@two.case(BACK_ENDS)
def recurrent_and_attention_layers(sharding):
    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn = nn.LSTM(2, 4, num_layers=2, batch_first=True)
            layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0, batch_first=True)
            self.encoder, self.head = nn.TransformerEncoder(layer, 2), nn.Linear(12, 6)

        def forward(self, x):
            return self.head(self.encoder(self.rnn(x.view(-1, 3, 2))[0]).flatten(1))

    regression(Mixed).check(f"sharding={sharding}")


@two.case(["full", "zero2", "zero3"])
def recurrent_weights_are_not_moved_as_cudnn_would(sharding):
    def flatten(module):
        for weight in module.parameters():
            weight.data = weight.data.clone()

    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = nn.ModuleList(nn.GRU(6, 6) for _ in range(2))

        def forward(self, x):
            for block in self.blocks:
                block.flatten_parameters()
                x = block(x[None])[0][0]
            return x

    with mock.patch.object(nn.RNNBase, "flatten_parameters", flatten):
        regression(Recurrent).check(f"sharding={sharding}")


def test_recurrent_weights_are_flattened_where_they_end_up():
    model, dtypes = nn.LSTM(6, 6), []
    model.flatten_parameters = lambda: dtypes.append(model.weight_ih_l0.dtype)
    regression(lambda: model).start("precision=bf16_true").close()
    assert dtypes == [torch.bfloat16]


@two.case()
def a_weight_moved_by_the_forward_pass_is_refused():
    class Moving(Block):
        def forward(self, x):
            self.first.weight.data = self.first.weight.data.clamp(-1, 1)
            return super().forward(x)

    with pytest.raises(RecipeError, match=r"replaces the data of blocks\.0\.first\.weight"):
        regression(type("Model", (Stack,), {"block": Moving})).under("sharding=full")


class Fp32Norm(nn.LayerNorm):
    def forward(self, x):
        return super().forward(x.float())


class MixesDtypes(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.activation, self.late_norm = nn.LayerNorm(6), nn.PReLU(), Fp32Norm(6)
        self.lstm, self.gru, self.attention = nn.LSTM(6, 6), nn.GRU(6, 6), nn.MultiheadAttention(6, 2)
        self.batch_norm, self.group_norm, self.router = nn.BatchNorm1d(6), nn.GroupNorm(2, 6), nn.Linear(6, 6)

    def forward(self, x):
        steps = x[None]
        parts = [self.norm(x), self.activation(x), self.group_norm(x), self.batch_norm(self.router(x))]
        parts += [self.lstm(steps)[0][0], self.gru(steps)[0][0], self.attention(steps, steps, steps)[0][0]]
        with torch.autocast("cpu", enabled=False):
            routed = self.router(x.float())
        assert routed.dtype == torch.float32
        return x + routed + self.late_norm(parts[3]) + sum(parts)


@two.case(GATHERING, ["checkpointing=none", "checkpointing=full"])
def half_gathers_serve_layers_that_get_fp32(sharding, checkpointing):
    training = regression(lambda: nn.Sequential(MixesDtypes(), MixesDtypes()), optimizer=sgd)
    training.batches = lambda: vector_batches(steps=2, size=32)
    outcome = training.under(f"sharding={sharding}", "precision=bf16", checkpointing)
    assert outcome.update_error(training.plain(), training.start_weights()) < 0.02


@two.case(GATHERING)
def what_half_gathers_cannot_serve_names_the_override(sharding):
    class Blending(Stack):
        def forward(self, x):
            return super().forward(x).float().index_add(0, torch.arange(1), self.head.bias[None])

    with pytest.raises(RecipeError, match=r"sharding\.gather=fp32"):
        regression(Blending).under(f"sharding={sharding}", "precision=bf16")
    regression(Blending).under(f"sharding={sharding}", "precision=bf16", "sharding.gather=fp32")


@two.case(BACK_ENDS)
def a_tied_vocabulary_of_seven(sharding):
    from tests.helpers import small_gpt, token_batches

    Training(model=lambda: small_gpt(vocab_size=7), batches=lambda: token_batches(vocab=7)).check(
        f"sharding={sharding}"
    )


@two.case(BACK_ENDS, ["bf16", "bf16_true"])
def frozen_weights_are_not_widened_and_buffers_not_narrowed(sharding, precision):
    def model():
        built = nn.Sequential(PartlyFrozen(), normalised()).bfloat16()
        built[1].float()
        return built

    with regression(model).start(f"sharding={sharding}", f"precision={precision}") as run:
        assert run.step(*share(vector_batches()[0])).loss.isfinite()
        state = run.state_dict()
    assert state["0.blocks.0.first.weight"].dtype == torch.bfloat16
    assert state["0.head.weight"].dtype == (torch.float32 if precision == "bf16" else torch.bfloat16)
    assert state["1.0.1.running_mean"].dtype == torch.float32


@two.case(["ddp", "full", "zero2", "zero3"], ["step", "own loop"])
def a_rank_that_runs_out_of_data(sharding, loop):
    training, batches = regression(Stack), vector_batches(3)
    short = tuple(part[:4] for part in batches[2])
    with training.start(f"sharding={sharding}", "micro_batch=3") as run:
        for batch in [*map(share, batches[:2]), *([short] if rank() == 0 else [])]:
            run.step(*batch) if loop == "step" else training._own_loop(run, batch)
        with warns_if(rank() == 1, "Rank 1 is at run.evaluate while others still train"):
            loss = run.evaluate([share(batches[0])]).loss
        state = run.state_dict()
        assert run.applied["padded_micro_batches"] == 2
    torch.testing.assert_close(
        state, regression(Stack, batches=lambda: [*batches[:2], short]).plain().weights, atol=1e-5, rtol=0
    )
    plain = Stack()
    plain.load_state_dict(state)
    torch.testing.assert_close(loss, F.mse_loss(plain(batches[0][0]), batches[0][1]))


@two.case()
def calls_that_differ_between_ranks_are_named():
    with (
        regression(Stack).start("sharding=full") as run,
        pytest.raises(RecipeError, match=r"run\.state_dict.*run\.evaluate"),
    ):
        run.state_dict() if rank() == 0 else run.evaluate(vector_batches())


@two.case()
def models_that_differ_between_ranks_are_named():
    with pytest.raises(RecipeError, match=r"Rank 1 has weight \(6, 7\)"):
        regression(lambda: nn.Linear(6 + rank(), 6)).start("sharding=ddp")


@two.case()
def what_acts_on_one_ranks_batch_is_refused():
    with pytest.raises(RecipeError, match="0 has max_norm"):
        regression(lambda: nn.Sequential(nn.Embedding(5, 6, max_norm=1))).start("sharding=ddp")
    with pytest.raises(RecipeError, match="sharding=none runs on one rank"):
        regression(Stack).start()


def test_a_lazy_module_is_refused_by_name():
    with pytest.raises(RecipeError, match=r"0\.weight is lazy"):
        regression(lambda: nn.Sequential(nn.LazyLinear(6))).start()


def test_recomputation_repeats_python_randomness():
    class Jitter(Block):
        def forward(self, x):
            return super().forward(x * random.random())

    class Jittering(Stack):
        block = Jitter

    regression(Jittering, between=lambda step, *_: random.seed(step)).check("checkpointing=full")


def test_a_deep_copy_runs_on_its_own_weights():
    inputs, target = vector_batches()[0]
    with regression(Stack).start("checkpointing=full") as run:
        average = copy.deepcopy(run.model)
        before = average(inputs)
        run.step(inputs, target)
        assert torch.equal(average(inputs), before)
        assert not torch.equal(run.model(inputs), before)


def test_closing_takes_the_patches_off_and_allows_another_run():
    with regression(Stack).start("checkpointing=full") as run, pytest.raises(RecipeError, match="open run"):
        optforge.apply_recipe(run.model, adamw, optforge.Recipe())
    assert not any("forward" in vars(module) for module in run.model.modules())
    optforge.apply_recipe(run.model, adamw, optforge.Recipe()).close()


test_on_two_ranks = two.as_test()
