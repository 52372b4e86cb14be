"""run.save and run.load."""

import itertools
import json
import os
import pickle
import random
import resource
import shutil
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import optforge
from optforge.checkpoint import folder as on_disk
from optforge.parallel.shards import Shard
from optforge.runtime.launcher import launch
from tests.helpers import (
    SHARDINGS,
    OnRanks,
    Training,
    rank,
    sgd,
    share,
    shared_folder,
    small_gpt,
    token_batches,
    token_loss,
)

two = OnRanks(2, thorough_values=["interleaved", "offload", "zero3_offload", "bf16_true"])
three = OnRanks(3)


class Marking(nn.LayerNorm):
    def __init__(self, width):
        super().__init__(width)
        self.register_buffer("mark", torch.zeros((), dtype=torch.int64))

    def forward(self, x):
        self.mark.fill_(7)
        return super().forward(x)


class Model(nn.Module):
    """Tied, with sizes that no number of ranks divides, a frozen layer, a scalar, a buffer and a weight left unused."""

    def __init__(self, dropout=0.0):
        super().__init__()
        self.gpt = small_gpt(layers=2, dropout=dropout)
        self.gpt.wpe.requires_grad_(False)
        self.scale, self.idle = nn.Parameter(torch.ones(())), nn.Conv2d(1, 5, 3)
        self.gpt.ln_f = Marking(18)
        self.noisy = dropout > 0

    def forward(self, ids):
        noise = 1 + (random.random() + np.random.rand()) / 100 if self.noisy else 1
        return self.gpt(ids) * self.scale * noise


def grouped(model):
    weights = list(model.parameters())
    groups = [{"params": [w for w in weights if w.ndim >= 2]}, {"params": []}]
    groups.append({"params": [w for w in weights if w.ndim < 2], "lr": 3e-3, "weight_decay": 0.0})
    return torch.optim.AdamW(groups, lr=1e-2, eps=1e-4, weight_decay=0.1)


def training(steps=4, dropout=0.0, **changes):
    settings = {"optimizer": grouped, "by_model": True, "batches": lambda: token_batches(steps, size=12)}
    settings |= {"scheduler": lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8)}
    return Training(**{"model": lambda: Model(dropout), **settings, **changes})


def seed(number):
    for function in (random.seed, np.random.seed, torch.manual_seed):
        function(number)


def leg(case, recipe, folder, until, background=False):
    """Continues the checkpoint in `folder`, if there is one, with other weights and random state to begin with."""
    with case.start(*recipe) as run:
        resumes = (folder / "checkpoint.json").exists()
        seed(rank() + 100 * resumes)
        if resumes:
            assert run.load(folder) == {"position": run.steps}
        losses = [run.step(*share(batch, run)).loss.item() for batch in case.batches()[run.steps : until]]
        run.save(folder, {"position": run.steps}, background=background)
        return run.state_dict(), losses, run.applied


def check_bit_identical(case, *recipe):
    with shared_folder() as folder:
        whole, losses, applied = leg(case, recipe, folder / "whole", 4)
        first = leg(case, recipe, folder / "parts", 2, background=True)[1]
        resumed, rest, applied_after = leg(case, recipe, folder / "parts", 4)
    assert first + rest == losses
    torch.testing.assert_close(resumed, whole, atol=0, rtol=0)
    for key in ("loss_scale", "skipped_steps"):
        assert applied_after.get(key) == applied.get(key)
    return applied


@two.case(SHARDINGS, thorough=lambda name: name in ("grad_op", "hybrid", "zero1", "zero2_offload"))
def a_resumed_run_is_bit_identical(sharding):
    check_bit_identical(training(dropout=0.1), f"sharding={sharding}", "clip_norm=1")


@two.case(["1f1b", "interleaved"])
def a_resumed_pipeline_is_bit_identical(schedule):
    check_bit_identical(training(dropout=0.1), f"pipeline={schedule}", "clip_norm=1")


@three.case(["ddp", "zero2"])
def sums_over_three_ranks_keep_their_order(sharding):
    check_bit_identical(training(dropout=0.1), f"sharding={sharding}")


@two.case(["full", "zero3"], ["fp16", "bf16_true"])
def other_precisions_resume_exactly(sharding, precision):
    overflowing = training(dropout=0.1, loss_fn=lambda output, target: 8 * token_loss(output, target))
    applied = check_bit_identical(overflowing, f"sharding={sharding}", f"precision={precision}")
    assert precision != "fp16" or applied["skipped_steps"] > 0


@two.case()
def no_rank_gathers_the_model():
    for sharding in ("full", "zero3"):
        case = Training(model=lambda: small_gpt(width=96, layers=8), optimizer=torch.optim.AdamW)
        size = sum(weight.nbytes for weight in case.build()[0].parameters())
        with shared_folder() as folder, case.start(f"sharding={sharding}") as run:
            run.step(*share(case.batches()[0]))
            run.save(folder)
            files = sorted(file.stat().st_size for file in folder.glob("*.distcp"))
            assert 3 * size < sum(files) < 3.3 * size and files[0] > 0.9 * files[1]
            run.optimizer.state.clear()
            with optforge.track_memory() as memory:
                before = memory.allocated_bytes
                run.load(folder)
                run.save(folder)
            assert memory.peak_bytes - before < 1.6 * size, (
                sharding,
                memory.peak_bytes,
                before,
                size,
            )  # half of each of Adam's moments, and under ZeRO the writer's copy of its half of the weights


@two.case()
def a_problem_on_one_rank_is_raised_on_all():
    with shared_folder() as folder, training().start("sharding=ddp") as run:
        with pytest.raises(optforge.RecipeError, match=r"`extra` cannot be stored safely .*SimpleNamespace"):
            run.save(folder, SimpleNamespace() if rank() else None)
        run.save(folder, {"rank": rank()})
        assert run.load(folder) == {"rank": rank()}


test_on_two_ranks, test_on_three_ranks = two.as_test(), three.as_test()


def legs_of(cases, recipe, folder, until):
    return [leg(case, recipe, folder / str(index), until)[0] for index, case in enumerate(cases)]


@pytest.mark.thorough
def test_one_training_passes_through_every_back_end(tmp_path):
    cases = [training(10), training(10, optimizer=lambda model: sgd(model.parameters()))]
    legs = [(2, "sharding=full"), (3, "sharding=zero3 checkpointing=full"), (1, "sharding=none micro_batch=5")]
    legs += [(2, "sharding=zero2"), (4, "sharding=hybrid"), (2, "pipeline=1f1b")]
    legs += [(4, "pipeline=gpipe sharding=full"), (3, "pipeline=zero_bubble pipeline.stages=3"), (1, "fusion=none")]
    for number, (ranks, recipe) in enumerate(legs, 2):
        arguments = (cases, recipe.split(), tmp_path, number)
        weights = legs_of(*arguments) if ranks == 1 else launch(ranks, legs_of, *arguments)[0]
    torch.testing.assert_close(weights, [case.plain().weights for case in cases], atol=1e-5, rtol=0)


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.gpt, self.seen = small_gpt(), 0

    def forward(self, ids):
        self.seen += 1
        return self.gpt(ids) * (1 + self.seen / 10)

    def get_extra_state(self):
        return torch.tensor(self.seen)

    def set_extra_state(self, state):
        self.seen = int(state)


class Tempered(nn.Module):
    def __init__(self):
        super().__init__()
        self.temperature = nn.Parameter(torch.ones(()))

    def forward(self, output, target):
        return token_loss(output * self.temperature, target)


@pytest.mark.parametrize(
    "changes",
    [
        {"model": Counting},
        {"optimizer": lambda model: torch.optim.Adafactor(model.parameters())},
        {"optimizer": lambda model: torch.optim.LBFGS(model.gpt.h.parameters(), 0.1, max_iter=2), "scheduler": None},
        {"scheduler": lambda optimizer: torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, 9)},
        {"scheduler": lambda optimizer: torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: np.cos(n / 4))},
    ],
    ids=["extra state", "adafactor", "lbfgs", "one cycle", "numpy rates"],
)
def test_unusual_state_on_one_device(changes):
    check_bit_identical(training(dropout=0.1, **changes))


def test_a_criterions_weights_are_saved(tmp_path):
    def start():
        model, criterion = small_gpt(), Tempered()
        optimizer = sgd([*model.parameters(), *criterion.parameters()])
        return optforge.apply_recipe(model, optimizer, optforge.Recipe(), loss_fn=criterion), criterion

    (run, trained), (other, fresh) = start(), start()
    with run, other:
        run.step(*token_batches()[0])
        run.save(tmp_path)
        other.load(tmp_path)
        assert fresh.temperature == trained.temperature != 1
        assert other.step(*token_batches()[1]).loss == run.step(*token_batches()[1]).loss


@pytest.mark.parametrize("shape", [(5,), (4, 3), (3, 2, 4), (2, 1, 3, 2)])
def test_any_flat_slice_is_a_few_boxes(shape):
    whole = torch.arange(np.prod(shape)).view(shape)
    for start, stop in itertools.combinations(range(whole.numel() + 1), 2):
        boxes = list(Shard.flat(whole.flatten()[start:stop], whole.shape, start).parts())
        assert sum(box.numel() for _, box in boxes) == stop - start and len(boxes) < 2 * len(shape)
        for corner, box in boxes:
            assert torch.equal(whole[tuple(slice(a, a + n) for a, n in zip(corner, box.shape, strict=True))], box)


@pytest.fixture
def saved(tmp_path):
    """An open run, with checkpoints of steps 1 and 2."""
    with training().start(managed=True) as run:
        for batch in training().batches()[:2]:
            run.step(*batch)
            run.save(tmp_path / f"step-{run.steps}")
        yield run


def test_torch_and_a_meta_model_read_the_weights(saved, tmp_path):
    wanted = saved.state_dict()
    state = {"model": {"gpt.wte.weight": torch.zeros(67, 18)}}
    with pytest.warns(UserWarning, match="single process"):
        dcp.load(state, checkpoint_id=tmp_path / "step-2")
    assert torch.equal(state["model"]["gpt.wte.weight"], wanted["gpt.wte.weight"])
    with torch.device("meta"):
        empty = Model()
    with optforge.apply_recipe(empty, sgd, optforge.Recipe(), weights=tmp_path) as run:
        torch.testing.assert_close(run.state_dict(), wanted, atol=0, rtol=0)


def test_training_goes_on_during_a_background_save(saved, tmp_path, monkeypatch):
    go, save = threading.Event(), dcp.save
    monkeypatch.setattr(dcp, "save", lambda *args, **kwargs: go.wait(60) and save(*args, **kwargs))
    wanted = saved.state_dict()
    saved.save(tmp_path / "late", background=True)
    saved.step(*training().batches()[2])
    assert not (tmp_path / "late").exists()
    go.set()
    saved.load(tmp_path / "late")
    torch.testing.assert_close(saved.state_dict(), wanted, atol=0, rtol=0)


@pytest.mark.parametrize("name", ["__0_0.distcp", ".metadata", "state.pt", "rank0.pt", "checkpoint.json"])
@pytest.mark.parametrize("damage", ["truncated", "altered", "missing"])
def test_damage_is_found_and_the_one_before_is_taken(saved, tmp_path, name, damage):
    file = tmp_path / "step-2" / name
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= damage == "altered"
    file.unlink() if damage == "missing" else file.write_bytes(content[: -9 if damage == "truncated" else None])
    with pytest.raises(optforge.RecipeError, match=f"step-2 is damaged: .*{name}"):
        saved.load(tmp_path / "step-2")
    with pytest.warns(UserWarning, match="Taking the one before, step-1"):
        saved.load(tmp_path)
    assert saved.steps == 1


def test_a_newer_format_is_refused_by_name(saved, tmp_path):
    file = tmp_path / "step-2/checkpoint.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"format": 3}))
    with pytest.raises(optforge.RecipeError, match=r"has format 3, .* up to format 2"):
        saved.load(tmp_path)


@pytest.mark.parametrize("name", [".metadata", "state.pt", "rank0.pt"])
def test_loading_runs_no_code(saved, tmp_path, name):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    folder = tmp_path / "step-2"
    (folder / name).write_bytes(pickle.dumps(Payload())) if name == ".metadata" else torch.save(
        Payload(), folder / name
    )
    manifest = on_disk.read_manifest(folder)
    manifest["files"][name] = on_disk.fingerprint(folder / name)  # the checksums agree
    folder.rename(on_disk.draft_of(folder))
    on_disk.publish(folder, manifest)
    with pytest.raises(optforge.RecipeError, match="None of it was run"):
        saved.load(folder)
    assert not (tmp_path / "ran").exists()


def test_another_model_or_optimizer_is_named_and_changes_nothing(saved, tmp_path):
    def wider():
        model = Model()
        model.gpt, model.more = small_gpt(layers=1, vocab_size=70), nn.Linear(1, 1, bias=False)
        return model

    for changes, messages in (
        ({"model": wider}, ["more.weight (1, 1)", "gpt.h.1.ln_1.weight", "wte.weight is (67, 18) there and (70, 18)"]),
        ({"optimizer": lambda model: sgd(model.parameters())}, ["AdamW, not SGD"]),
        ({"optimizer": lambda model: torch.optim.AdamW(model.parameters())}, ["scale is in group 2"]),
        ({"scheduler": None}, ["StepLR"]),
    ):
        with training(**changes).start() as run:
            before = run.state_dict()
            with pytest.raises(optforge.RecipeError) as raised:
                run.load(tmp_path)
            assert all(message in str(raised.value) for message in messages), raised.value
            torch.testing.assert_close(run.state_dict(), before, atol=0, rtol=0)


@pytest.mark.parametrize("when", ["before", "while writing", "in the background"])
def test_a_full_disk_loses_nothing(saved, tmp_path, monkeypatch, when):
    saved.step(*training().batches()[2])
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    if when == "before":
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    else:
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))  # the system then refuses a write
    try:
        with pytest.raises(optforge.RecipeError, match=r"cannot be written: (The disk is full|File too large)"):
            saved.save(tmp_path / "step-2", background=when == "in the background")
            saved.saver.writer.wait()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert sorted(os.listdir(tmp_path)) == ["step-1", "step-2"]
    saved.load(tmp_path)
    assert saved.steps == 2


def test_saving_again_replaces_only_a_checkpoint(saved, tmp_path):
    (tmp_path / "step-1/notes.txt").write_text("mine")
    saved.save(tmp_path / "step-1")
    assert (tmp_path / "step-1/notes.txt").read_text() == "mine"
    (tmp_path / "step-1").rename(on_disk.replaced_of(tmp_path / "step-1"))  # as a crash between the renames leaves it
    saved.load(tmp_path / "step-1")
    assert saved.steps == 2
    with pytest.raises(optforge.RecipeError, match="is not a checkpoint"):
        saved.save(tmp_path)


def test_weights_that_are_not_finite_replace_nothing(saved, tmp_path):
    saved.model.scale.data.fill_(float("nan"))
    with pytest.raises(optforge.RecipeError, match="scale is not finite"):
        saved.save(tmp_path / "step-2")
    saved.load(tmp_path)
    assert saved.model.scale.isfinite()
