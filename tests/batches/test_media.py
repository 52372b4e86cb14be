"""A batch with uneven numbers of images is split into micro-batches, and over ranks, with each image at its sample."""

import pytest
import torch

from optforge import RecipeError
from optforge.batches.media import media_in, media_tokens_of
from optforge.batches.micro_batches import SlicedBatch
from optforge.training.token_split import SplitByTokens
from tests import image_families
from tests.families import IMAGE, VIDEO
from tests.helpers import OnRanks, Outcome, Training, in_ci, rank, ranks

FAMILIES = ("gemma3", "gemma4", "qwen3_vl", "qwen2_5_vl", "qwen3_5", "mistral3", "llama4", "llava")
COUNTS = (2, 0, 1, 1)
TOKENS = {"image": IMAGE}
two = OnRanks(2)


def training(family, counts=COUNTS):
    batches = [(image_families.batch(family, counts), None)] * 2
    return Training(lambda: image_families.build(family), lambda: batches, None, optimizer=sgd)


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.05)


@pytest.mark.parametrize("counts", [COUNTS, (0, 0, 3, 1)], ids=str)
@pytest.mark.parametrize("family", FAMILIES)
def test_each_sample_gets_the_images_that_it_has_alone(family, counts):
    inputs = image_families.batch(family, counts)
    by_tokens = SplitByTokens(1, TOKENS)(inputs, None, 1)
    longest_first = inputs["attention_mask"].sum(1).argsort(descending=True, stable=True).tolist()
    for row, chat in enumerate(image_families.chats(counts)):
        alone = media_in(image_families.as_processed(family, chat))
        sliced, _ = SlicedBatch(inputs, None, TOKENS).take(slice(row, row + 1))
        for taken in (media_in(sliced), media_in(by_tokens[longest_first.index(row)][0])):
            assert set(taken) == set(alone)
            for name, tensor in alone.items():
                # Mistral pads the images of a batch to the largest.
                assert len(taken[name]) == len(tensor)
                assert torch.equal(taken[name][tuple(map(slice, tensor.shape))], tensor)


def test_images_that_touch_are_split_by_the_counts_that_the_batch_states():
    """LLaVA-OneVision's tokens follow from no size in the batch, and nothing stands between two of its images."""
    is_image = torch.arange(12) < torch.tensor([[11], [0], [4]])
    inputs = {"input_ids": is_image * IMAGE, "pixel_values": torch.rand(3, 2, 3, 4, 4)}
    inputs |= {"image_sizes": torch.tensor([[9, 9], [5, 7], [8, 3]]), "batch_num_images": torch.tensor([2, 1])}
    batch = SlicedBatch(inputs, None, TOKENS)
    first, second, third = (batch.take([row])[0] for row in range(3))
    assert first["image_sizes"].tolist() == [[9, 9], [5, 7]] and first["batch_num_images"].tolist() == [2]
    assert list(second) == ["input_ids"]
    assert torch.equal(third["pixel_values"], inputs["pixel_values"][2:]) and third["batch_num_images"].tolist() == [1]


def test_a_video_follows_its_own_token():
    input_ids = torch.tensor([[VIDEO] * 4 + [1], [IMAGE, 1, VIDEO, VIDEO, 1]])
    inputs = {"input_ids": input_ids, "pixel_values": torch.rand(4, 8), "image_grid_thw": torch.tensor([[1, 2, 2]])}
    inputs |= {"pixel_values_videos": torch.rand(24, 8), "video_grid_thw": torch.tensor([[4, 2, 2], [2, 2, 2]])}
    batch = SlicedBatch(inputs, None, TOKENS | {"video": VIDEO})
    first, second = (batch.take([row])[0] for row in range(2))
    assert "pixel_values" not in first and torch.equal(first["pixel_values_videos"], inputs["pixel_values_videos"][:16])
    assert second["video_grid_thw"].tolist() == [[2, 2, 2]] and len(second["pixel_values"]) == 4


def test_a_row_of_images_that_is_only_padding_is_dropped():
    """SmolVLM's processor gives every sample a row, which is zeros for a sample without images."""
    inputs = {"input_ids": torch.tensor([[IMAGE, 1], [1, 1]]), "pixel_values": torch.rand(2, 1, 3, 4, 4)}
    batch = SlicedBatch(inputs, None, TOKENS)
    assert torch.equal(batch.take([0])[0]["pixel_values"], inputs["pixel_values"][:1])
    assert list(batch.take([1])[0]) == ["input_ids"]


def test_a_batch_that_was_truncated_inside_an_image_is_refused():
    inputs = image_families.batch("qwen3_vl")
    inputs["input_ids"][0, (inputs["input_ids"][0] == IMAGE).nonzero()[5:]] = 0
    with pytest.raises(RecipeError, match="truncated inside an image"):
        SlicedBatch(inputs, None, TOKENS)


@pytest.mark.parametrize("family", in_ci(FAMILIES, "qwen3_vl"))
def test_micro_batches_give_the_weights_of_one_batch(family):
    assert media_tokens_of(image_families.build(family))["image"] == IMAGE
    applied = training(family).check("micro_batch=1", atol=2e-5).applied
    assert {"unpad", "vocab_loss"} <= set(applied["fusions"]), applied


@pytest.mark.thorough
@pytest.mark.parametrize("family", FAMILIES)
def test_micro_batches_of_several_samples_in_a_loop_of_ones_own(family):
    training(family).check("micro_batch=3", own_loop=True, atol=2e-5)


@two.case(["qwen3_vl", "llama4"], ["ddp", "full"], thorough=lambda *_: True)
def ranks_give_the_weights_of_one_batch(family, sharding):
    """In each pair of micro-batches, one rank runs the vision tower and the other does not."""
    case = training(family, (2, 0, 0, 1))
    own_rows = slice(rank() * 4 // ranks(), (rank() + 1) * 4 // ranks())
    with case.start(f"sharding={sharding}", "micro_batch=1") as run:
        results = [run.step(*SlicedBatch(*batch, TOKENS).take(own_rows)) for batch in case.batches()]
        losses = [result.loss.item() for result in results]
        outcome = Outcome(run.state_dict(), losses, [result.grad_norm.item() for result in results])
    outcome.assert_equals(case.plain(), atol=2e-5)


test_on_two_ranks = two.as_test()
