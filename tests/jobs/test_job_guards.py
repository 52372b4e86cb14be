"""What a job must never do in silence: diverge, lose its fallback, change its data, leak a secret, fill the memory."""

import contextlib
import csv
import json
import os
import resource
import subprocess
import sys
from unittest import mock

import pytest
import torch

from optforge import RecipeError
from optforge.jobs.stopping import check_outcome
from optforge.recipe.hardware import read_hardware
from optforge.reporting.secrets import hiding, redacted
from optforge.runtime.launcher import launch
from tests import faulty
from tests.helpers import ROOT, SMALL, good_job, job, main
from tests.jobs.test_recovery import steps_in

NAN = float("nan")


@pytest.mark.parametrize(
    "overrides",
    [
        "steps=2 optimizer.lr=1e30 save.final=false",
        "steps=2 optimizer.lr=1e30 save.final=false eval_batches=0",
        "steps=1 optimizer.lr=1e30",
        "steps=1 optimizer.lr=1e30 eval_batches=0",
        "steps=3 optimizer.lr=1e3",
    ],
)
def test_a_diverged_job_fails_and_saves_nothing(tmp_path, overrides):
    results = job(tmp_path, *SMALL, *overrides.split())
    assert results["status"] == "failed" and "lower" in results["reason"]
    assert not steps_in(tmp_path / "checkpoints")


def test_one_loss_that_is_not_finite_may_be_no_divergence():
    check_outcome([5.0, 4.0, NAN], grad_norm=0.0, val_loss=None)  # a batch with no labels
    check_outcome([5.0, 4.0, NAN], grad_norm=NAN, val_loss=4.0)  # fp16 skipped the update
    check_outcome([0.001, 0.9], grad_norm=1.0, val_loss=None)
    with pytest.raises(RecipeError, match="since step 2"):
        check_outcome([5.0, NAN, NAN], grad_norm=0.0, val_loss=4.0)


def test_a_validation_loss_that_is_not_finite_fails_any_task(tmp_path):
    results = job(tmp_path, *faulty.settings("+model.fault=diverge", "+model.at=0", "task=evaluate", "eval_batches=1"))
    assert results["status"] == "failed" and "not finite" in results["reason"]


def truncate(folder):
    os.truncate(folder / "__0_0.distcp", 100)


def flip_a_byte(folder):
    content = bytearray((folder / "__0_0.distcp").read_bytes())
    content[len(content) // 2] ^= 1
    (folder / "__0_0.distcp").write_bytes(content)


@pytest.mark.parametrize("damage", [truncate, flip_a_byte, lambda folder: (folder / "checkpoint.json").unlink()])
def test_a_damaged_checkpoint_never_takes_a_good_ones_place(tmp_path, damage):
    saving = (*SMALL, f"save.dir={tmp_path}/saved", "resume=auto")
    good_job(tmp_path, *saving, "steps=6", "save.every=3")
    damage(tmp_path / "saved/step-00000006")
    assert good_job(tmp_path, *saving, "steps=8", "save.every=null")["metrics"]["resumed_from_step"] == 3
    assert steps_in(tmp_path / "saved") == [3, 8]


def test_resuming_says_whether_the_data_changed(tmp_path, capsys):
    text = tmp_path / "book.txt"
    resuming = (*SMALL, "data=text", f"data.path={text}", f"save.dir={tmp_path}/saved", "resume=auto")
    for steps, content, changed in [(2, "one two ", False), (3, "one two ", False), (4, "two one ", True)]:
        text.write_text(content * 100)
        metrics = good_job(tmp_path, *resuming, f"steps={steps}", "allow_data_change=true")["metrics"]
        assert ("The data differs in its content" in capsys.readouterr().out) == changed
        assert metrics.get("data_changed") == (["content"] if changed else None)


def test_compare_keeps_the_objective_of_the_jobs(tmp_path):
    for name, val_loss, speed in [("good", 1.0, 10), ("fast", 2.0, 20)]:
        (tmp_path / name).mkdir()
        results = {"format": 1, "status": "ok", "config": {"objective": "val_loss"}, "arguments": [f"seed={name}"]}
        results["metrics"] = {"val_loss": val_loss, "tokens_per_s": speed}
        (tmp_path / name / "results.json").write_text(json.dumps(results))
    comparing = ("task=compare", "compare.paths=[good,fast]", "logger=none")
    assert main(tmp_path, *comparing).output.endswith("seed=good\n")
    assert main(tmp_path, *comparing, "objective=tokens_per_s").output.endswith("seed=fast\n")


def test_estimates_csv_holds_no_formula(tmp_path, monkeypatch):
    from concurrent.futures import ThreadPoolExecutor

    from optforge.jobs import estimate_cases as cases

    monkeypatch.setattr(cases, "ProcessPoolExecutor", lambda *_: ThreadPoolExecutor(1))
    good_job(tmp_path, *SMALL, "task=estimate", "hardware=h100", "estimate.cases=['++seed=1']")
    (row,) = csv.DictReader((tmp_path / "estimates.csv").read_text().splitlines())
    assert row["overrides"] == "'++seed=1"


def test_a_syntax_error_in_a_hardware_file_has_its_line(tmp_path):
    (tmp_path / "gpu.yaml").write_text("name: mine\ncapability: [9, 0\nmemory_gb: 80\n")
    with pytest.raises(RecipeError, match=r"gpu.yaml, line 3: .* begins on line 2"):
        read_hardware(tmp_path / "gpu.yaml")


@pytest.mark.parametrize(
    ("override", "secret"),
    [
        ("+data.api_key=sk-1234567890", "sk-1234567890"),
        ("+data.apiKey=abc12", "abc12"),
        ("+data.password=xy", "xy"),
        ("+data.password=123456", "123456"),
        ("+data.token='hf_abcdefgh'", "hf_abcdefgh"),
        ("+data.url=pg://user:hunter2@db/x", "hunter2"),
        ("+data.url=pg://user:p@ss@db/x", "p@ss"),
        ("+data.url=pg://user:pw@db/x", "pw"),
        ("+data.url='https://db/x?a=1&access_token=t0k3n&b=2'", "t0k3n"),
        ("+data.dsn='host=db password=s3cret user=me'", "s3cret"),
        ("+data.header='Authorization: Bearer abcdef123'", "abcdef123"),
    ],
)
def test_a_typed_secret_is_known_by_its_key(override, secret):
    with hiding([override]):
        assert redacted(override) == override.replace(secret, "***")
    assert redacted(override) == override


@pytest.mark.parametrize("name", ["PGPASSWORD", "MYSQL_PWD", "DB_PASS", "AWS_SECRET_ACCESS_KEY", "HF_TOKEN", "apiKey"])
def test_a_variables_secret_is_hidden_however_it_is_quoted(monkeypatch, name):
    secret = "back\\slash'é\"quote"
    monkeypatch.setenv(name, secret)
    for text in (secret, repr(secret), json.dumps(secret), repr(KeyError(repr(secret)))):
        assert "slash" not in redacted(text) and "quote" not in redacted(text)


def test_what_only_looks_like_a_secret_stays(monkeypatch):
    monkeypatch.setenv("PWD", "/home/me/project")
    monkeypatch.setenv("HF_TOKEN_PATH", "/home/me/token")
    config = {"pad_token_id": 0, "eos_token": "<|endoftext|>", "text_key": "sentence_one", "new_tokens": 64}
    config |= {"num_key_value_heads": 8, "tokenizer": "org/tokenizer", "password_file": "/home/me/token"}
    config |= {"path": "/home/me/project/book.txt", "prompts": ["The secret: patience"], "url": "https://db:80/a@b"}
    with hiding(config):
        assert redacted(config) == config


@pytest.mark.parametrize("ranks", [(), pytest.param(("sharding=ddp",), marks=pytest.mark.thorough)], ids=["1", "2"])
def test_no_secret_reaches_a_file(tmp_path, monkeypatch, ranks):
    monkeypatch.setenv("PGPASSWORD", "sh\\0rt")
    held = "+model.token=['${oc.env:PGPASSWORD}','pg://me:hunter2@db/x']", "+data.api_key=sk-typed-here"
    data = "data=custom", "data._target_=tests.jobs.test_job_guards.tokens"
    done = main(
        tmp_path, *faulty.settings(*data, *held, "+model.fault=raise", "+model.at=3", "save.every=1", *ranks), expect=1
    )
    assert "planted ***" in done.results["reason"]
    written = b"".join(file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()) + done.output.encode()
    assert b"***" in written and list(tmp_path.rglob("*.wandb")) and list(tmp_path.rglob("checkpoint.json"))
    assert not [secret for secret in (b"\\0rt", b"hunter2", b"sk-typed-here") if secret in written]


def tokens(api_key):
    assert api_key == "sk-typed-here"
    return torch.utils.data.TensorDataset(*[torch.zeros(16, 4, dtype=torch.long)] * 2)


def limited(folder, limit, size, *arguments):
    def cap():
        resource.setrlimit(limit, (size, size))

    environment = {**os.environ, "PYTHONPATH": str(ROOT), "PYTHONDONTWRITEBYTECODE": "1"}
    options = {"cwd": folder, "env": environment, "capture_output": True, "text": True, "timeout": 120}
    return subprocess.run([sys.executable, "-m", "optforge", *arguments], preexec_fn=cap, check=False, **options)


PAST_A_LIMIT = [
    "batch_size=1000000000000",
    "batch_size=1000000000000 task=estimate",
    "batch_size=1000000000000 task=plan",
    "batch_size=1000000 seq_len=1000000",
    "task=bench bench.train_batches=[4,1000000000]",
    "model.layers=1000000",
    "model=llama32_1b +model.config.num_hidden_layers=1000000",
    "sharding=ddp ranks=100000 batch_size=100000",
    "sharding=ddp ranks=4096 batch_size=4096 task=estimate estimate.check=true",
    "sharding=ddp ranks=1000000000000 task=estimate",
    "pipeline=gpipe pipeline.stages=4000",
]


def test_sizes_past_a_limit_are_refused_within_half_a_gib(tmp_path):
    """That is too little to import torch in."""
    script = f"""
import pathlib, resource
resource.setrlimit(resource.RLIMIT_AS, (2**29, 2**29))
from omegaconf import OmegaConf
from optforge.recipe.loading import compose_config
from optforge.reporting.results import Origin
from optforge.launch.run_job import run_job
for case in {PAST_A_LIMIT}:
    config = OmegaConf.to_container(compose_config("config", case.split()), resolve=True)
    assert run_job(config, pathlib.Path(), Origin())["status"] == "refused", case
"""
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0 and done.stderr.count("past the limit of") == len(PAST_A_LIMIT), done.stderr


def test_the_largest_real_jobs_are_within_the_limits():
    from omegaconf import OmegaConf

    from optforge.recipe.job import parse_job
    from optforge.recipe.loading import compose_config

    huge = ["task=estimate", "batch_size=16384", "seq_len=8192", "ranks=16384", "sharding=full", "model.layers=1000"]
    assert parse_job(OmegaConf.to_container(compose_config("config", huge), resolve=True)).ranks == 16384


@pytest.mark.parametrize("folder", ["file/below", "out"])
def test_a_folder_that_cannot_be_written_gives_no_traceback(tmp_path, folder):
    (tmp_path / "file").touch()
    for name in ("results.json", "rank0.log"):
        (tmp_path / "out" / name).mkdir(parents=True)
    output = main(tmp_path, *SMALL, f"hydra.run.dir={folder}", expect=1).output
    assert "set another hydra.run.dir" in output and "Traceback" not in output


@pytest.mark.thorough
@pytest.mark.parametrize("ranks", ["sharding=none", "sharding=ddp"])
def test_a_full_disk_gives_no_traceback(tmp_path, ranks):
    done = limited(tmp_path, resource.RLIMIT_FSIZE, 1000, *SMALL, ranks, "hydra.output_subdir=null")
    assert done.returncode == 1 and "results.json cannot be written" in done.stderr and "Traceback" not in done.stderr


def _between_steps(folder):
    """The collectives of the loop itself, from the end of each step to the start of the next."""
    from omegaconf import OmegaConf

    from optforge.jobs.context import Context
    from optforge.recipe.job import parse_job
    from optforge.recipe.loading import compose_config
    from optforge.runtime.world import World
    from optforge.tasks import train
    from optforge.training.run import Run
    from scripts.benchmarks.by_hand import Collectives
    from tests.parallel.test_steady_step import no_host_reads

    step, watching, seen = Run.step, contextlib.ExitStack(), []

    def watched(run, *batch):
        watching.close()
        result = step(run, *batch)
        if 3 < run.steps < 8:
            seen.append(watching.enter_context(Collectives()))
            watching.enter_context(no_host_reads())
        return result

    config = compose_config("config", [*SMALL, "steps=8", "log_every=2", "sharding=full"])
    with mock.patch.object(Run, "step", watched):
        settings = parse_job(OmegaConf.to_container(config, resolve=True))
        train.run_task(Context(settings, folder, World(torch.device("cpu")), lambda _: None))
    return [sent.counts.total() for sent in seen]


def test_the_loop_adds_no_collective_and_no_read_to_a_step(tmp_path):
    assert launch(2, _between_steps, tmp_path) == [[0] * 4] * 2
