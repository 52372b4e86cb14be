"""tensor_parallel and context_parallel give the weights of a plain loop, alone and with everything else."""

import peft
import pytest
import torch
import transformers
from benchmarks.layouts import sent_under
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel
from torch.nn import functional as F

import optforge
from optforge import RecipeError
from optforge.runtime.trees import local
from optforge.runtime.world import World
from tests.helpers import (
    SMALL,
    OnRanks,
    Training,
    adamw,
    final_weights,
    good_job,
    rank,
    recipe_of,
    sgd,
    share,
    shared_folder,
    token_loss,
    warns_if,
)
from tests.parallel.parallel_models import (
    OPTIMIZERS,
    any_token_loss,
    decoder,
    labelled_batches,
    odd_batches,
    training,
)

two, four, eight = OnRanks(2), OnRanks(4), OnRanks(8)
TENSOR, CONTEXT = "tensor_parallel=2", "context_parallel=2"
BOTH = [TENSOR, CONTEXT]
LAYOUTS = {
    "tensor_shard": (TENSOR, "sharding=full"),
    "context_shard": (CONTEXT, "sharding=full"),
    "tensor_context": (TENSOR, CONTEXT),
    "tensor_pipeline": (TENSOR, "pipeline=1f1b"),
}
FAMILIES = ["llama", "qwen3", "gemma2", "gpt"]


def off_the_diagonal(layout, family, optimizer):
    distance = (list(LAYOUTS).index(layout) - FAMILIES.index(family)) % 4
    return distance != list(OPTIMIZERS).index(optimizer)


@four.case(LAYOUTS, FAMILIES, OPTIMIZERS, thorough=off_the_diagonal)
def two_dimensions(layout, family, optimizer):
    make, clip = OPTIMIZERS[optimizer]
    applied = training(family, make).check(*LAYOUTS[layout], clip=clip).applied
    assert [name for name in ("tensor", "context", "pipeline") if applied["layout"][name] == 2] == [
        name for name in layout.split("_") if name != "shard"
    ]
    assert "vocab_loss" in applied["fusions"] or layout == "tensor_pipeline"
    assert "tensor" not in layout or applied["tensor_parallel"]["sequence_cut"]


MORE = {
    "tensor_ddp": (TENSOR, "sharding=ddp"),
    "context_ddp": (CONTEXT, "sharding=ddp", "micro_batch=3"),
    "tensor_grad_op": (TENSOR, "sharding=grad_op", "micro_batch=2", "checkpointing=full"),
    "tensor_offload": (TENSOR, "sharding=offload"),
    "context_hybrid": (CONTEXT, "sharding=hybrid", "sharding.shard_size=1"),
    "all_three": (TENSOR, CONTEXT, "sharding=full", "checkpointing=selective"),
    "context_pipeline": (CONTEXT, "pipeline=1f1b", "checkpointing=full"),
    "context_sharded_pipeline": (CONTEXT, "pipeline=gpipe", "sharding=full"),
    "tensor_zero_bubble": (TENSOR, "pipeline=zero_bubble"),
    "tensor_interleaved": (TENSOR, "pipeline=interleaved"),
    "more_ranks_than_key_heads": ("context_parallel=4",),
}


@four.case(MORE, thorough=lambda name: name not in ("tensor_ddp", "all_three", "more_ranks_than_key_heads"))
def other_combinations(name):
    training("llama", num_hidden_layers=4 if "interleaved" in name else 2).check(*MORE[name], clip=1.0)


@eight.case([(TENSOR, CONTEXT, "sharding=full"), (TENSOR, "pipeline=1f1b", "sharding=full")], thorough=lambda _: True)
def three_dimensions(overrides):
    training("llama").check(*overrides)


@two.case(
    BOTH,
    ["checkpointing=full", "checkpointing=offload", "micro_batch=3", "micro_batch=auto", "fusion=none"],
    thorough=lambda _, option: option != "checkpointing=full",
)
def with_another_option(layout, option):
    with warns_if(option == "checkpointing=offload", "On a CPU, checkpointing=offload saves nothing"):
        training("llama").check(layout, option)


@two.case(BOTH, thorough=lambda _: True)
def compiled_blocks_are_whole_graphs(layout):
    torch.compiler.reset()
    case = training("llama")
    case.check(layout, "compile_mode=default", "checkpointing=full", atol=2e-5)
    with torch._dynamo.config.patch(error_on_recompile=False), case.start(layout, "compile_mode=default") as run:
        torch._dynamo.utils.counters.clear()
        run.step(*odd_batches()[0])
        assert not torch._dynamo.utils.counters["graph_break"]


@two.case(BOTH)
def in_bf16(layout):
    case = training("llama")
    assert case.under(layout, "precision=bf16").update_error(case.plain(), case.start_weights()) < 0.05


@two.case(BOTH)
def the_users_own_loop(layout):
    training("gpt").check(layout, "micro_batch=5", own_loop=True, clip=1.0)


@two.case(
    BOTH,
    ["llama", "mistral"],
    ["fusion.unpad=true", "fusion.unpad=false"],
    thorough=lambda _, family, unpad: (family == "llama") != ("true" in unpad),
)
def padded_batches_and_the_models_own_loss(layout, family, unpad):
    applied = (
        Training(lambda: decoder(family), lambda: labelled_batches(padded=True), None).check(layout, unpad).applied
    )
    assert ("unpad" in applied["fusions"]) == ("true" in unpad)


def packed_batches():
    positions = torch.cat([torch.arange(5), torch.arange(8)]).expand(8, -1)
    return [
        ({"input_ids": tokens, "position_ids": positions, "use_cache": False}, target)
        for tokens, target in odd_batches()
    ]


@two.case(BOTH)
def packed_rows(layout):
    Training(lambda: decoder("llama"), packed_batches, any_token_loss).check(layout)


@two.case(BOTH)
def lora(layout):
    def model():
        config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
        return peft.get_peft_model(decoder("qwen2"), config)

    Training(model, labelled_batches, None, lambda weights: sgd([w for w in weights if w.requires_grad])).check(layout)


@two.case(BOTH, ["phi3", "gpt_neox", "olmo2", "gemma3_text"], thorough=lambda *_: True)
def other_families(layout, family):
    training(family).check(layout)


@two.case()
def a_rank_holds_its_part_and_never_whole_logits():
    from optforge.runtime.private import TorchDispatchMode

    class Widths(TorchDispatchMode):
        seen = set()  # noqa: RUF012

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor) and result.ndim > 1 and not result.is_meta and result.stride(-1):
                self.seen.add(result.shape[-1])
            return result

    with training("gemma2").start(TENSOR) as run:
        run.step(*odd_batches()[0])
        norms = []
        run.model.model.layers[1].input_layernorm.register_forward_hook(lambda _, args, __: norms.append(args[0].shape))
        with Widths():
            run.step(*odd_batches()[0])
        assert run.model.model.layers[0].mlp.up_proj.weight.shape == (24, 32)
        with pytest.raises(RecipeError, match=r"run\.state_dict"):
            run.model.state_dict()
    assert norms == [(8, 7, 32)]
    assert 34 - rank() in Widths.seen and 67 not in Widths.seen


@two.case()
def context_ranks_shard_the_weights():
    with training("gpt").start(CONTEXT, "sharding=full") as run:
        assert (run.data_rank, run.data_ranks) == (0, 1)
        assert local(run.model.h[0].mlp.c_fc.weight).shape == (48, 24)


@two.case(BOTH)
def dropout_is_drawn_apart_and_recomputed_alike(layout):
    case = training("gpt", dropout=0.3)
    kept, recomputed = case.under(layout), case.under(layout, "checkpointing=full")
    kept.assert_equals(recomputed)
    assert kept.losses != pytest.approx(training("gpt").plain().losses, rel=1e-4)
    with case.start(layout) as run:
        masks = []
        block, drop = run.model.h[0], run.model.h[0].drop
        block.drop = lambda x: (masks.append((dropped := drop(x)) == 0), dropped)[1]
        for batch in odd_batches():
            run.step(*batch)
        ours, theirs = World(torch.device("cpu")).gather((masks[0], run.model.h[0].ln_1.weight.detach()))
    assert 0.2 < ours[0].float().mean() < 0.4
    assert not torch.equal(ours[0], theirs[0]) and not torch.equal(masks[0], masks[1])
    assert torch.equal(ours[1], theirs[1])


class Layer(nn.Module):
    def __init__(self, mixer=None):
        super().__init__()
        self.norm, self.mixer = nn.LayerNorm(16), mixer
        self.q, self.k, self.v, self.out = (nn.Linear(16, 16) for _ in range(4))
        self.mlp = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16))

    def forward(self, x):
        h = self.norm(x)
        if self.mixer:
            h = self.mixer(F.pad(h.transpose(1, 2), (2, 0))).transpose(1, 2)
        q, k, v = (each(h).unflatten(-1, (-1, 4)).transpose(1, 2) for each in (self.q, self.k, self.v))
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Own(nn.Module):
    def __init__(self, convolves=False):
        super().__init__()
        self.embed, self.places = nn.Embedding(67, 16), nn.Embedding(64, 16)
        self.layers = nn.ModuleList(Layer(nn.Conv1d(16, 16, 3) if convolves else None) for _ in range(2))
        self.norm, self.head = nn.LayerNorm(16), nn.Linear(16, 67)

    def forward(self, ids):
        x = self.embed(ids) + self.places(torch.arange(ids.shape[1]))
        for layer in self.layers:
            x = layer(x)
        return self.head(self.norm(x))


PLANS = {
    "names": {
        "layers.*.[qkv]": "colwise",
        "out": "rowwise",
        "mlp.0": "colwise",
        "mlp.2": "rowwise",
        "head": "colwise_gather_output",
    },
    "torch_styles": {"layers.*.mlp.0": ColwiseParallel(), "layers.*.mlp.2": RowwiseParallel()},
}


@two.case(PLANS, [False, True])
def a_users_model_and_plan(plan, convolves):
    Training(lambda: Own(convolves), odd_batches, options={"tensor_plan": PLANS[plan]}).check(TENSOR, clip=1.0)


@two.case()
def a_users_model_shares_its_sequences():
    Training(Own, odd_batches).check(CONTEXT)


class CountingAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(16, 48), nn.Linear(16, 16)

    def forward(self, x):
        x = x + torch.arange(x.shape[1]).sin()[:, None]
        q, k, v = self.qkv(x).unflatten(-1, (3, 4, 4)).permute(2, 0, 3, 1, 4)
        return self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))


class CountingLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.attention = nn.LayerNorm(16), CountingAttention()

    def forward(self, x):
        return x + self.attention(self.norm(x))


@two.case(["checkpointing=none", "checkpointing=full"])
def attention_that_numbers_its_positions_gets_the_full_sequence(checkpointing):
    def model():
        own = Own()
        own.layers = nn.ModuleList(CountingLayer() for _ in range(2))
        return own

    with pytest.warns(UserWarning, match="attention in each block has to see every position"):
        applied = Training(model, odd_batches).check(CONTEXT, checkpointing).applied
    assert applied["context_parallel"] == {"modules_on_whole_sequences": ["attention"]}


def mamba():
    return transformers.MambaForCausalLM(transformers.MambaConfig(vocab_size=67, hidden_size=16, num_hidden_layers=2))


REFUSED = {
    "convolution": (lambda: Own(convolves=True), CONTEXT, None, "outputs differ.*mixes positions outside of attention"),
    "state_space": (mamba, CONTEXT, None, "mixes positions outside of attention"),
    "heads": (
        lambda: decoder("llama", num_attention_heads=6, num_key_value_heads=3, hidden_size=48),
        TENSOR,
        None,
        "3 key value heads. Use one of: 1, 3.",
    ),
    "context_heads": (lambda: decoder("gpt", heads=3), CONTEXT, None, "3 heads. Use one of: 1, 3."),
    "no_plan": (Own, TENSOR, None, "needs a plan"),
    "typo": (Own, TENSOR, {"layers.*.otu": "rowwise"}, "no module is named like"),
    "style": (Own, TENSOR, {"out": "rowise"}, "Did you mean.*rowwise"),
    "unpaired": (Own, TENSOR, {"mlp.0": "colwise"}, "Pair each colwise layer"),
}


@two.case(REFUSED)
def refused(name):
    model, layout, plan, message = REFUSED[name]
    with pytest.raises(RecipeError, match=message):
        Training(model, odd_batches, any_token_loss, options={"tensor_plan": plan}).under(layout)


@two.case(BOTH)
def different_batches_are_refused(layout):
    with training("gpt").start(layout) as run, pytest.raises(RecipeError, match=r"run\.data_rank"):
        run.step(*share(odd_batches()[0]))


@two.case()
def an_optimizer_that_needs_whole_matrices_is_refused():
    with pytest.raises(RecipeError, match="needs the whole of"):
        training("gpt", lambda weights: torch.optim.Adafactor(weights)).start(TENSOR)


@two.case()
def a_penalty_on_cut_weights_is_refused():
    with training("gpt").start(TENSOR) as run, pytest.raises(RecipeError, match="each tensor rank holds a part"):
        for inputs, target in run.microbatches(*odd_batches()[0]):
            run.backward(token_loss(run(inputs), target) + run.model.h[0].mlp.c_fc.weight.square().sum())


@four.case(["gpt", "llama"], thorough=lambda family: family == "llama")
def one_training_passes_through_every_layout(family):
    layouts = [*LAYOUTS.values(), ("sharding=full",), (TENSOR, "sharding=ddp")]
    case = training(family, adamw)
    case.batches = lambda: odd_batches() * 2
    with shared_folder() as folder:
        for step, (layout, batch) in enumerate(zip(layouts, case.batches(), strict=True)):
            with case.start(*layout) as run:
                if step:
                    run.load(folder / str(step - 1))
                run.step(*share(batch, run))
                run.save(folder / str(step))
                weights = run.state_dict()
    torch.testing.assert_close(dict(weights), case.plain().weights, atol=1e-5, rtol=0)


@two.case(BOTH)
def evaluation_and_generation_use_the_same_weights(layout):
    case, (inputs, target) = training("llama"), odd_batches()[0]
    plain = case.build()[0]
    with case.start(layout) as run, torch.no_grad():
        assert run.evaluate([(inputs, target)]).loss == pytest.approx(any_token_loss(plain(inputs), target).item())
        torch.testing.assert_close(run(inputs).logits, plain(inputs).logits)
        states = run(inputs, output_hidden_states=True).hidden_states
        torch.testing.assert_close(states, plain(inputs, output_hidden_states=True).hidden_states)
        options = {"max_new_tokens": 4, "do_sample": False}
        assert torch.equal(run.model.generate(inputs[:1], **options), plain.generate(inputs[:1], **options))


@four.case(LAYOUTS, thorough=lambda layout: layout != "tensor_context")
def verify_passes(layout):
    model, recipe = lambda: decoder("gpt", dropout=0.1), recipe_of(*LAYOUTS[layout])
    verdict = optforge.verify(model, lambda: odd_batches()[0], recipe, optimizer=adamw, loss_fn=token_loss)
    assert verdict.ok, str(verdict)


@four.case([(2, 1), (1, 2), (2, 2)], thorough=lambda layout: layout != (2, 2))
def a_step_sends_no_more_than_one_by_hand(layout):
    ours, by_hand = sent_under(*layout, True)
    assert 0 < ours[0] <= by_hand[0]
    assert ours[1] <= by_hand[1] + 200  # ours also tells the loss and its count


test_on_two_ranks = two.as_test()
test_on_four_ranks = pytest.mark.thorough(four.as_test())
test_on_eight_ranks = eight.as_test()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ((TENSOR, "sharding=zero3"), "DeepSpeed.*sharding=full"),
        ((CONTEXT, "sharding=zero1"), "DeepSpeed.*sharding=grad_op"),
        ((TENSOR, "quantization=nf4"), "cannot shard quantized weights"),
        (("tensor_parallel=0",), "tensor_parallel"),
    ],
)
def test_what_cannot_be_combined_is_refused(overrides, message):
    with pytest.raises(RecipeError, match=message):
        optforge.load_recipe(*overrides)


def test_a_tensor_group_across_machines_gets_a_warning():
    from types import SimpleNamespace

    from optforge.parallel.tensor.checks import warn_across_machines

    machines = SimpleNamespace(rank=0, size=16, local_size=4)
    warn_across_machines(SimpleNamespace(all_ranks=machines, layout=SimpleNamespace(tensor=4)))
    with pytest.warns(UserWarning, match="tensor_parallel=8 spans machines"):
        warn_across_machines(SimpleNamespace(all_ranks=machines, layout=SimpleNamespace(tensor=8)))


def test_a_job_trains_as_on_one_rank(tmp_path):
    common = *SMALL, "model.heads=4", "save.final=true"
    alone, shared = good_job(tmp_path / "alone", *common), good_job(tmp_path / "shared", *common, TENSOR, CONTEXT)
    assert shared["applied"]["layout"] == {"pipeline": 1, "replicate": 1, "shard": 1, "context": 2, "tensor": 2}
    assert shared["metrics"]["val_loss"] == pytest.approx(alone["metrics"]["val_loss"], rel=1e-5)
    torch.testing.assert_close(final_weights(shared), final_weights(alone), atol=1e-4, rtol=0)
