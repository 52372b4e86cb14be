"""Saving, resuming and restarting on the command line."""

import json
import os
import shutil

import pytest
import torch
from filelock import FileLock

from optforge.data.loader import training_order
from optforge.jobs import checkpointer as checkpointer
from scripts.benchmarks import crashes
from tests import faulty
from tests.helpers import ROOT, SMALL, final_weights, good_job, job, main
from tests.offline_wandb import read_run

FORMAT_1 = ROOT / "tests/fixtures/format1"
EPOCHS = (*SMALL, "data=synthetic", "data.samples=10", "model.dropout=0.1", "steps=8")  # 2.5 steps an epoch


def steps_in(folder):
    return sorted(int(path.name[5:]) for path in folder.glob("step-*"))


def assert_same(results, other, atol=0.0):
    assert results["metrics"]["losses"] == pytest.approx(other["metrics"]["losses"], abs=atol, rel=0)
    torch.testing.assert_close(final_weights(results), final_weights(other), atol=atol, rtol=0)


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    return folder / "checkpoints", good_job(folder, *EPOCHS, "save.every=1", "save.keep=null")


@pytest.mark.parametrize("step", [4, 5, 8], ids=["within an epoch", "at its end", "at the end of the job"])
def test_a_resumed_job_is_bit_identical(whole, tmp_path, step):
    resumed = good_job(tmp_path, *EPOCHS, f"resume={whole[0]}/step-{step:08d}")
    assert_same(resumed, whole[1])
    assert resumed["metrics"]["resumed_from_step"] == step
    assert resumed["metrics"]["val_loss"] == whole[1]["metrics"]["val_loss"]


def test_the_order_continues_from_any_sample():
    everything = [index for batch in training_order(10, 4, 34, 0) for index in batch]
    for start in range(35):
        assert [index for batch in training_order(10, 3, 34, 0, start) for index in batch] == everything[start:]


def test_auto_passes_over_a_damaged_checkpoint_and_says_so(whole, tmp_path, capsys):
    shutil.copytree(whole[0], tmp_path / "saved")
    os.truncate(tmp_path / "saved/step-00000008/__0_0.distcp", 100)
    assert_same(good_job(tmp_path, *EPOCHS, f"save.dir={tmp_path}/saved", "resume=auto", "save.keep=2"), whole[1])
    assert "is damaged: __0_0.distcp has 100 of" in capsys.readouterr().out
    assert steps_in(tmp_path / "saved") == [7, 8]


def test_steps_is_the_total_and_the_schedule_follows_it(whole, tmp_path):
    done = main(tmp_path, *EPOCHS, "steps=16", f"resume={whole[0]}", "optimizer.lr=0.01", "logger=wandb")
    assert done.results["metrics"]["losses"][:8] == whole[1]["metrics"]["losses"]
    assert len(done.results["metrics"]["losses"]) == 16
    first = read_run(tmp_path).history[0]
    assert (first["_step"], first["lr"]) == (9, pytest.approx(0.005))


def test_the_best_is_kept_beside_the_last(tmp_path):
    overshooting = ("optimizer.lr=0.3", "schedule=constant", "schedule.warmup=30", "steps=12", "eval_every=1")
    done = main(tmp_path, *SMALL, *overshooting, "save.best=true", "save.keep=1", "save.dir=saved", "logger=wandb")
    losses = {row["_step"]: row["val_loss"] for row in read_run(tmp_path).history}
    best = min(losses, key=losses.get)
    assert best < 12 and steps_in(tmp_path / "saved") == [best, 12]
    evaluated = good_job(tmp_path / "eval", *SMALL, "task=evaluate", f"resume={done.results['checkpoints']['best']}")
    assert evaluated["metrics"]["val_loss"] == pytest.approx(losses[best], rel=1e-6)


def test_weights_alone_start_a_new_run(whole, tmp_path):
    results = good_job(tmp_path, *EPOCHS, "steps=2", "optimizer=sgd", "optimizer.lr=0", f"model.weights={whole[0]}")
    assert len(results["metrics"]["losses"]) == 2 and "resumed_from_step" not in results["metrics"]
    torch.testing.assert_close(final_weights(results), final_weights(whole[1]), atol=0, rtol=0)
    assert "checkpoints" not in good_job(tmp_path / "unsaved", *SMALL, "save.final=false")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("save.dir={saved}", "already holds checkpoints"),
        ("save.dir={saved} resume={saved}/step-00000002", "already holds checkpoints"),
        ("resume={saved} steps=3", "`steps` is the total"),
        ("resume={saved}/step-9", "There is no checkpoint at"),
        ("resume={saved} model.width=32", "is (256, 16) there and (256, 32) here"),
        ("model.weights={saved} model.layers=3", "It was saved with: model.layers=2 model.width=16"),
        ("model.weights={saved} model.heads=2", "has heads=4, and this model heads=2"),
        ("resume={saved} optimizer=sgd", "AdamW, not SGD"),
        ("save.dir={saved}/step-00000002/state.pt/x", "Nothing can be saved in"),
        ("save.best=true eval_batches=0", "validation loss"),
        ("task=export", "model.weights="),
    ],
)
def test_refusals_lose_nothing(whole, tmp_path, overrides, message):
    results = job(tmp_path, *EPOCHS, *overrides.format(saved=whole[0]).split())
    assert results["status"] == "refused" and message in results["reason"], results.get("reason")
    assert steps_in(whole[0]) == list(range(1, 9))


def test_two_jobs_cannot_share_a_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpointer, "_LOCK_WAIT_S", 0)
    with FileLock(tmp_path / ".lock"):
        assert "Another job is saving" in job(tmp_path, *SMALL, f"save.dir={tmp_path}")["reason"]


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    return good_job(tmp_path_factory.mktemp("undisturbed"), *faulty.settings("sharding=full", "steps=8"))


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("SIGKILL", "Rank 1 was killed by SIGKILL"),
        pytest.param("raise", "Rank 1 raised KeyError", marks=pytest.mark.thorough),
        pytest.param("SIGSTOP", "stopped answering", marks=pytest.mark.thorough),
    ],
)
def test_the_agent_restarts_from_the_last_checkpoint(undisturbed, tmp_path, fault, reason):
    planted = (f"+model.fault={fault}", "+model.at=6", f"+model.once={tmp_path}/once")
    saving = ("save.every=3", "save.background=false", "max_restarts=1", f"stall_s={8 if fault == 'SIGSTOP' else 600}")
    results = main(tmp_path, *faulty.settings("sharding=full", "steps=8", *planted, *saving)).results
    assert_same(results, undisturbed)
    (failure,) = results["failures"]
    assert reason in failure["reason"] and (failure["step"], failure["lost_steps"]) == (5, 2)
    assert results["metrics"]["recovery_s"] == failure["recovery_s"] > 0
    run = read_run(tmp_path)
    assert [row["loss"] for row in run.history] == results["metrics"]["losses"] and run.exit_codes == [0]


@pytest.mark.thorough
def test_a_killed_stage_recovers(tmp_path):
    settings = faulty.settings("pipeline=1f1b", "steps=6", "save.every=2", "save.background=false")
    planted = ("+model.fault=SIGKILL", "+model.at=14", f"+model.once={tmp_path}/once", "max_restarts=1")
    results = good_job(tmp_path / "killed", *settings, *planted)
    assert results["metrics"]["resumed_from_step"] == 2 and "Rank 1 was killed" in results["failures"][0]["reason"]
    assert_same(results, good_job(tmp_path / "whole", *settings))


def test_restarts_run_out(tmp_path):
    results = job(tmp_path, *faulty.settings("+model.fault=raise", "max_restarts=1"))
    assert (results["status"], len(results["failures"])) == ("failed", 1)


def test_sigterm_on_one_rank_saves_on_all(undisturbed, tmp_path):
    settings = faulty.settings("sharding=full", "steps=8", f"save.dir={tmp_path}/saved", "resume=auto")
    stopped = job(tmp_path, *settings, "+model.fault=SIGTERM", "+model.at=3", "max_restarts=2")
    assert stopped["status"] == "interrupted" and "failures" not in stopped and steps_in(tmp_path / "saved") == [3]
    assert_same(good_job(tmp_path, *settings, "+model.fault=none"), undisturbed)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_loss_that_stays_nan_stops_the_job_and_replaces_nothing(tmp_path, precision):
    saving = ("steps=50", "save.every=1", "save.keep=1", "max_restarts=3", f"precision={precision}")
    results = job(tmp_path, *faulty.settings("+model.fault=diverge", "+model.at=4", *saving))
    assert results["status"] == "failed" and "not been finite since step 4" in results["reason"]
    assert "failures" not in results and len(results["metrics"]["losses"]) == 8
    assert steps_in(tmp_path / "checkpoints") == [3]
    assert all(weight.isfinite().all() for weight in final_weights(results).values())


@pytest.mark.parametrize("sharding", ["full", pytest.param("zero2", marks=pytest.mark.thorough)])
@pytest.mark.thorough
def test_kills_at_random_moments(tmp_path, sharding, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    kills = crashes.plan_kills(3, seed=1) if sharding == "full" else crashes.plan_kills(2, seed=2)
    outcome = crashes.run_with_kills(tmp_path / "killed", sharding, kills)
    assert len(outcome.made) == len(kills)
    assert_same(outcome.results, good_job(tmp_path, *crashes.settings(sharding, len(kills))))


def test_format_1_still_opens(tmp_path):
    """The fixture is a two-rank FSDP2 job of four steps, with its checkpoint of step 2."""
    stored = json.loads((FORMAT_1 / "results.json").read_text())
    settings = [text for text in stored["arguments"] if not text.startswith(("sharding", "save"))]
    resumed = good_job(tmp_path, *settings, f"resume={FORMAT_1}")
    assert resumed["metrics"]["resumed_from_step"] == 2
    assert resumed["metrics"]["losses"] == pytest.approx(stored["metrics"]["losses"], rel=1e-5)
    assert resumed["metrics"]["val_loss"] == pytest.approx(stored["metrics"]["val_loss"], rel=1e-5)
