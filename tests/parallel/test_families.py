"""The named families, as they are published, give the weights of a plain loop on several ranks, or are refused."""

import dataclasses
import warnings

import peft
import pytest
import torch

from optforge import RecipeError
from optforge.parallel.tensor.plan import styles_by_name
from optforge.recipe.options.quantization import Quantization
from optforge.runtime.trees import local
from optforge.techniques.quantization.quantized_linear import quantized_layouts
from tests import families
from tests.families import FAMILIES, IMAGE, MIXTURES, WITH_IMAGES
from tests.helpers import OnRanks, Outcome, Training

two = OnRanks(2, usual_warnings=["has to see every position"])
four = OnRanks(4, usual_warnings=["has to see every position"])
TENSOR = "tensor_parallel=2"
CONTEXT = "context_parallel=2"
PIPELINE = "pipeline=1f1b"
HYBRIDS = ("qwen3_5", "qwen3_5_moe", "lfm2")
SEES_EVERY_POSITION = {
    "qwen3_5": ["linear_attn"],
    "qwen3_5_moe": ["linear_attn"],
    "lfm2": ["conv"],
    "llama4": ["self_attn"],  # It counts the positions for its attention temperature.
}
LENGTHS = (13, 9, 11, 13)  # Each is longer than a window, and no number of ranks divides the longest.
TOKENS_OF_AN_IMAGE = 4
NO_IMAGES = ((), (), ())
ATTENTION = ("q_proj", "k_proj", "v_proj", "o_proj", "q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj")
PROJECTIONS = (*ATTENTION, "qkv_proj", "in_proj", "in_proj_qkv", "gate_proj", "up_proj", "down_proj")


@dataclasses.dataclass
class Record:
    tokens: torch.Tensor
    pixels: torch.Tensor | None  # One image of 16 x 16.


def records(step, with_image):
    generator = torch.Generator().manual_seed(step)
    made = []
    for number, length in enumerate(LENGTHS):
        tokens = torch.randint(3, 120, (length,), generator=generator)
        pixels = None
        if number in with_image:
            tokens[2 : 2 + TOKENS_OF_AN_IMAGE] = IMAGE
            pixels = torch.randn(3, 16, 16, generator=generator)
        made.append(Record(tokens, pixels))
    return made


def collated(family, rows):
    """Returns the batch that the family's processor would give."""
    tokens = torch.nn.utils.rnn.pad_sequence([row.tokens for row in rows], True, families.PAD)
    is_real = tokens != families.PAD
    is_image = tokens == IMAGE
    inputs = {"input_ids": tokens, "attention_mask": is_real.long(), "labels": tokens.where(is_real & ~is_image, -100)}
    images = [row.pixels for row in rows if row.pixels is not None]
    if not images:
        return inputs, None

    pixels = torch.stack(images)
    count = len(images)
    if family.startswith("qwen"):
        inputs["pixel_values"] = pixels.view(count * 16, 48).repeat(1, 2)
        inputs["image_grid_thw"] = torch.tensor([[1, 4, 4]] * count)
        inputs["mm_token_type_ids"] = is_image.long()
    elif family.startswith("gemma4"):
        inputs["pixel_values"] = pixels.view(count, 16, 48)
        inputs["image_position_ids"] = torch.cartesian_prod(torch.arange(4), torch.arange(4)).repeat(count, 1, 1)
        inputs["mm_token_type_ids"] = is_image.long()
    else:
        inputs["pixel_values"] = pixels
    if family == "gemma3":
        inputs["token_type_ids"] = is_image.long()
    if family == "mistral3":
        inputs["image_sizes"] = torch.tensor([[16, 16]] * count)
    return inputs, None


def packed(rows):
    tokens = torch.cat([row.tokens for row in rows])[None]
    positions = torch.cat([torch.arange(len(row.tokens)) for row in rows])[None]
    return {"input_ids": tokens, "position_ids": positions, "labels": tokens.masked_fill(positions == 0, -100)}, None


def is_in_tower(name):
    return any(word in name for word in ("vision", "visual", "projector"))


def with_lora(model):
    """Adapts the language model's projections and its experts. B starts at random, so that every factor matters."""
    modules = [
        name for name, _ in model.named_modules() if name.rpartition(".")[2] in PROJECTIONS and not is_in_tower(name)
    ]
    experts = [name for name, weight in model.named_parameters() if ".experts." in name and weight.ndim == 3]
    config = peft.LoraConfig(r=2, lora_alpha=2, target_modules=modules, target_parameters=experts or None)
    with warnings.catch_warnings(action="ignore"):
        model = peft.get_peft_model(model, config)
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.05)
    return model


class Family(Training):
    """Trains a family for three steps.

    `images` has, for each step, the numbers of the records that have an image. With `is_rounded`, the weights that nf4
    quantizes have its values. With `packs`, a run gets its records as one row, and the plain loop still pads them.
    """

    def __init__(
        self, family, lora=False, trains_tower=False, images=NO_IMAGES, is_rounded=False, packs=False, **changes
    ):
        self.family = family
        self.packs = packs
        self.steps = [records(step, with_image) for step, with_image in enumerate(images)]

        def model():
            built = families.build(family, **changes)
            built = with_lora(built) if lora else built
            for name, weight in built.named_parameters():
                if is_in_tower(name):
                    weight.requires_grad_(trains_tower)
            if is_rounded:
                for name, layout in quantized_layouts(built, Quantization("nf4")).items():
                    built.get_parameter(name).data = layout.rounded(built.get_parameter(name))
            return built

        def optimizer(weights):
            # Gemma 4 does not scale its attention scores, so at the usual rate it multiplies a rounding error by 1,000.
            rate = 0.005 if family.startswith("gemma4") else 0.1
            return torch.optim.SGD([weight for weight in weights if weight.requires_grad], rate, momentum=0.9)

        super().__init__(model, lambda: [collated(family, rows) for rows in self.steps], None, optimizer)

    def under(self, *overrides, own_loop=False):
        with self.start(*overrides) as run:
            size = len(LENGTHS) // run.data_ranks
            own = slice(run.data_rank * size, (run.data_rank + 1) * size)
            batches = [packed(rows[own]) if self.packs else collated(self.family, rows[own]) for rows in self.steps]
            results = [run.step(*batch) for batch in batches]
            losses = [result.loss.item() for result in results]
            weights = dict(sorted(run.state_dict().items()))
            return Outcome(weights, losses, [result.grad_norm.item() for result in results], run.applied)

    def plain(self, *args):
        outcome = super().plain(*args)
        # PEFT registers an adapted weight of the experts anew at each call, which changes the order of the names.
        return dataclasses.replace(outcome, weights=dict(sorted(outcome.weights.items())))

    def check(self, *overrides, **options):
        return super().check(*overrides, atol=3e-5, **options)


def balanced(family):
    """The settings that add the router's balancing loss, for the families that have one."""
    has_loss = family in ("qwen3_moe", "gpt_oss", "qwen3_5_moe")
    return {"output_router_logits": True, "router_aux_loss_coef": 0.5} if has_loss else {}


IN_CI = {
    ("gpt_oss", TENSOR, True),
    ("llama4", TENSOR, True),
    ("gemma4-moe", TENSOR, True),
    ("qwen3_5_moe", CONTEXT, True),
}


@two.case(FAMILIES, [TENSOR, CONTEXT], [False, True], thorough=lambda *case: case not in IN_CI)
def model_parallel(family, layout, lora):
    case = Family(family, lora, **balanced(family))
    applied = case.check(layout, *(["checkpointing=full"] if lora else [])).applied
    if layout == TENSOR and family in MIXTURES and family not in HYBRIDS:
        assert applied["tensor_parallel"]["sequence_cut"], applied["tensor_parallel"]
    if layout == TENSOR and family in HYBRIDS:  # An estimate counts on this.
        assert not applied["tensor_parallel"]["sequence_cut"]
    if layout == CONTEXT:
        assert applied["context_parallel"]["modules_on_whole_sequences"] == SEES_EVERY_POSITION.get(family, [])


@two.case([*MIXTURES, "gemma3", "lfm2"], [TENSOR, CONTEXT], thorough=lambda *_: True)
def packed_records(family, layout):
    Family(family, lora=True, packs=True).check(layout)


@two.case(["gpt_oss", "llama4"], thorough=lambda _: True)
def the_code_of_peft_runs_on_sharded_experts(family):
    Family(family, lora=True).check(TENSOR, "fusion=none")


@two.case(MIXTURES, thorough=lambda family: family != "qwen3_moe")
def a_tensor_rank_holds_half_of_the_experts_and_of_one_factor_of_each_adapter(family):
    case = Family(family, lora=True)
    full = {name: weight.numel() for name, weight in case.build()[0].named_parameters() if ".experts." in name}
    with case.start(TENSOR) as run:
        shares = {name: run.model.get_parameter(name).numel() / size for name, size in full.items()}
    assert {share for name, share in shares.items() if name.endswith("_proj")} == {0.5}
    of_adapters = [share for name, share in shares.items() if "lora_" in name]
    assert of_adapters.count(0.5) == of_adapters.count(1) > 0


@four.case(
    ["qwen3_moe", "gpt_oss", "llama4", "deepseek_v3", "gemma4-moe", "qwen3_5_moe"],
    [(TENSOR, CONTEXT), (TENSOR, "sharding=full")],
    thorough=lambda *_: True,
)
def a_mixture_with_lora_in_two_dimensions(family, layout):
    Family(family, lora=True, **(balanced(family) if CONTEXT in layout else {})).check(*layout)


# In the first step only rank 0 has images, in the second no rank, and in the third only rank 1.
UNEVEN = ((0, 1), (), (3,))
SHARDINGS = ["sharding=ddp", "sharding=full", "sharding=zero2", "sharding=zero3"]


@two.case(FAMILIES, [*SHARDINGS, PIPELINE], thorough=lambda *_: True)
def on_text(family, layout):
    Family(family).check(layout)


IMAGES_IN_CI = [
    ("gemma3", "sharding=full", "beside_lora"),
    ("gemma3", "sharding=zero2", "beside_lora"),
    ("gemma4", "sharding=zero3", "frozen"),
]


@two.case(
    WITH_IMAGES,
    [*SHARDINGS, TENSOR, CONTEXT],
    ["frozen", "trained", "beside_lora"],
    thorough=lambda *case: case not in IMAGES_IN_CI,
)
def only_some_ranks_have_images(family, layout, tower):
    case = Family(family, lora=tower == "beside_lora", trains_tower=tower != "frozen", images=UNEVEN)
    case.check(layout, *(["checkpointing=full"] if tower == "trained" else []))


@two.case(["gemma3", "qwen3_vl"], [*SHARDINGS, "sharding=grad_op", "sharding=zero1"], thorough=lambda *_: True)
def only_some_micro_batches_have_images(family, layout):
    Family(family, lora=True, trains_tower=True, images=((0,), (1, 2), (3,))).check(layout, "micro_batch=1")


@two.case(WITH_IMAGES, thorough=lambda _: True)
def a_pipeline_refuses_images_in_only_some_micro_batches(family):
    with pytest.raises(RecipeError, match="pipeline=none"):
        Family(family, images=UNEVEN).under(PIPELINE)


@two.case()
def a_frozen_tower_is_not_sharded():
    case = Family("gemma3")
    full = {name: weight.numel() for name, weight in case.build()[0].named_parameters() if ".layers.0.mlp." in name}
    with case.start("sharding=full") as run:
        for name, size in full.items():
            assert local(run.model.get_parameter(name)).numel() == (size if is_in_tower(name) else size // 2)


QUANTIZED_LAYOUTS = ["sharding=ddp", "sharding=full", "sharding=zero2", CONTEXT]


@two.case(FAMILIES, QUANTIZED_LAYOUTS, thorough=lambda *case: case != ("qwen3_moe", "sharding=full"))
def qlora(family, layout):
    images = UNEVEN if family in WITH_IMAGES else NO_IMAGES
    outcome = Family(family, lora=True, images=images).under(layout, "quantization=nf4", "checkpointing=full")
    outcome.assert_equals(Family(family, lora=True, images=images, is_rounded=True).plain(), atol=3e-5)


@two.case([TENSOR, "sharding=zero3"])
def qlora_is_refused_with_a_layout_that_works(layout):
    with pytest.raises(RecipeError, match="Use sharding=full"):
        Family("qwen3_moe", lora=True).under(layout, "quantization=nf4")


def test_a_vocabulary_that_the_model_reads_directly_is_not_sharded():
    class ReadsItsPadding(type(families.build("gemma3"))):
        def forward(self, input_ids, **kwargs):
            embedding = self.get_input_embeddings()
            return super().forward(inputs_embeds=embedding(input_ids) + embedding.weight[families.PAD], **kwargs)

    name = "model.language_model.embed_tokens"
    assert styles_by_name(families.build("gemma3"), None)[name] == "rowwise"
    assert name not in styles_by_name(ReadsItsPadding(families.tiny_config("gemma3")), None)


test_on_two_ranks = two.as_test()
test_on_four_ranks = four.as_test()
