"""The command line, in processes of its own."""

import json
import os
import pty
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import torch

from tests.helpers import ROOT, SMALL, command, final_weights, good_job
from tests.offline_wandb import read_run


def test_the_headline_command(tmp_path, monkeypatch):
    for name in ("WANDB_MODE", "WANDB_API_KEY"):
        monkeypatch.delenv(name, raising=False)
    done = command(tmp_path, "precision=bf16", "sharding=hybrid", "steps=12", "eval_every=6", NETRC=os.devnull)
    results, metrics = done.results, done.results["metrics"]
    assert (results["format"], results["status"], results["config"]["choices"]["sharding"]) == (1, "ok", "hybrid")
    assert (results["applied"]["backend"], results["applied"]["mesh"]) == ("fsdp2", {"replicate": 2, "shard": 2})
    assert len(metrics["losses"]) == 12 and metrics["losses"][-1] < metrics["losses"][0] - 1
    assert (
        0 < metrics["mfu"] < 1 and metrics["peak_rss_bytes"] > metrics["peak_memory_bytes"] > 4 * metrics["parameters"]
    )
    for text in (
        "step  6/12  validation loss",
        "step time",
        "tokens/s",
        "MFU",
        "peak memory",
        "warm-up",
        "wandb sync ",
    ):
        assert text in done.output
    assert "\x1b" not in done.output and "Warning" not in done.output
    assert sorted(file.name for file in tmp_path.rglob("rank*.log")) == [f"rank{n}.log" for n in range(4)]

    run = read_run(tmp_path)
    config, history, summary = run.config, run.history, run.summary
    assert (config["choices"]["precision"], config["optimizer"]["lr"]) == ("bf16", 2e-3)
    assert [row["loss"] for row in history] == metrics["losses"]
    assert [row["_step"] for row in history if "val_loss" in row] == [6, 12]
    assert summary["tokens_per_s"] == metrics["tokens_per_s"]


@pytest.mark.thorough
def test_two_machines_shard_within_and_replicate_across(tmp_path):
    """Two torchrun agents of two ranks each."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    settings = (*SMALL, "optimizer=sgd", "optimizer.lr=0.1")

    def agent(node):
        torchrun = (sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=2")
        where = (f"--node-rank={node}", "--master-addr=127.0.0.1", f"--master-port={port}", "--local-addr=127.0.0.1")
        program = (*torchrun, *where, "-m", "optforge")
        return command(tmp_path, *settings, "sharding=hybrid", program=program, GLOO_SOCKET_IFNAME="lo")

    with ThreadPoolExecutor() as pool:
        first, _ = pool.map(agent, range(2))
    results = first.results
    assert len(list(tmp_path.glob("outputs/*/*"))) == len(list(tmp_path.rglob("config.yaml"))) == 1
    assert (results["applied"]["nodes"], results["applied"]["mesh"]) == (2, {"replicate": 2, "shard": 2})
    single = good_job(tmp_path / "single", *settings)
    assert results["metrics"]["losses"] == pytest.approx(single["metrics"]["losses"], rel=1e-5)
    assert results["metrics"]["val_loss"] == pytest.approx(single["metrics"]["val_loss"], rel=1e-5)
    torch.testing.assert_close(final_weights(results), final_weights(single), atol=1e-5, rtol=0)


@pytest.mark.thorough
def test_a_terminal_gets_a_bar_and_ctrl_c_leaves_no_process(tmp_path):
    reader, terminal = pty.openpty()
    arguments = [sys.executable, "-m", "optforge", *SMALL, "steps=100000", "sharding=ddp"]
    environment = {**os.environ, "TERM": "xterm", "PYTHONPATH": str(ROOT)}
    process = subprocess.Popen(arguments, cwd=tmp_path, stdout=terminal, stderr=terminal, env=environment)
    os.close(terminal)
    seen = b""
    try:
        while b"tokens/s" not in seen:
            seen += os.read(reader, 4096)
        children = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(signal.SIGINT)
        with pytest.raises(OSError):  # the terminal closes with its last user
            while True:
                seen += os.read(reader, 4096)
        assert process.wait(60) == 130
    finally:
        process.kill()
    assert "━".encode() in seen and b"Traceback" not in seen
    results = json.loads(next(tmp_path.rglob("results.json")).read_text())
    assert results["status"] == "interrupted"
    assert Path(results["checkpoints"]["last"]).name == f"step-{len(results['metrics']['losses']):08d}"
    time.sleep(1)
    assert not [child for child in children if child.is_running() and child.status() != psutil.STATUS_ZOMBIE]


@pytest.fixture
def without_torch(tmp_path):
    (tmp_path / "torch.py").write_text("raise SystemExit('torch was imported')")
    return tmp_path


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("precision=bf61", "Did you mean 'bf16'"),
        ("-m precision=fp32,bf61", "Did you mean 'bf16'"),
        ("stpes=3", "Did you mean 'steps'"),
        ("lr=0.1", "optimizer.lr"),
        ("--steps 3", "key=value"),
        ("steps=many", "steps must be a whole number"),
        ("task=trian", "Did you mean 'train'"),
        ("cuda_graphs=true", "none, step"),
        ("sharding=zero3 precision=fp16_true", "precision=fp16"),
        ("sharding=ddp ranks=3 batch_size=8 micro_batch=2", "batch_size=6 or batch_size=9, or ranks=2"),
        ("ranks=2", "sharding=ddp"),
        ("data=text data.path=absent.txt", "does not exist"),
        ("data=text data.path=café[1].txt", "\"data.path='café[1].txt'\""),
        ("model=hf", "model.name"),
        ("-m precision=fp32,bf16 objective=token_per_s", "Did you mean 'tokens_per_s'"),
        ("precision=fp32,bf16", "Sweep them with -m"),
        ("hydra/launcher=slurm", "Add -m"),
        ("device=gpu", "cuda"),
        ("seq_len=${nothing}", "nothing"),
    ],
)
def test_config_errors_are_short_and_come_before_torch(without_torch, overrides, message):
    output = command(without_torch, *overrides.split(), expect=2).output
    assert message in output and len(output.splitlines()) <= 4


def test_help_lists_every_group_before_torch(without_torch):
    output = command(without_torch, "--help").output
    for group in (path.name for path in (ROOT / "conf").iterdir() if path.is_dir() and path.name[0] != "_"):
        if group == "hydra":
            continue
        assert f"{group}: " in output


CONFIG = "# café\ndefaults:\n  - config\n  - override precision: {}\n  - _self_\n\noptimizer:\n  lr: 1e-4\n"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CONFIG.format("bf16").encode(), None),
        (CONFIG.format("bf16").replace("\n", "\r\n").encode("utf-8-sig"), None),
        (CONFIG.format("bf16").encode("utf-16"), "mine.yaml, line 1: the file is UTF-16"),
        (CONFIG.format("bf16").encode("cp1252"), "mine.yaml, line 1: the byte 0xe9"),
        (CONFIG.format("no").encode(), "precision"),
        (CONFIG.format("bf61").encode(), "bf16"),
        (CONFIG.format("bf16").encode() + b"compile_mode: off\n", "compile_mode is not an on/off switch"),
        (CONFIG.format("bf16").encode() + b"stesp: 3\n", "Did you mean 'steps'"),
        (CONFIG.format("bf16").encode() + b"steps: [3\n", "line 9"),
    ],
    ids=["clean", "bom crlf", "utf-16", "cp1252", "no", "typo", "off", "key", "syntax"],
)
def test_a_users_own_yaml(without_torch, content, message):
    folder = without_torch / "my confs [é]"
    folder.mkdir()
    (folder / "mine.yaml").write_bytes(content)
    arguments = ["--config-dir", str(folder), "--config-name", "mine"]
    if message is None:
        output = command(without_torch, *arguments, "--cfg", "job").output
        assert "name: bf16" in output and "lr: 0.0001" in output
    else:
        output = command(without_torch, *arguments, expect=2).output
        assert message in output and "Traceback" not in output


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.thorough)])
def test_installed_outside_the_checkout(tmp_path, source):
    """The new environment sees this one's libraries, but not its optforge."""
    if source == "git" and not (ROOT / ".git").exists():
        pytest.skip("not a git checkout")
    wanted = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        command(tmp_path, "--outdir", str(tmp_path), str(ROOT), program=(sys.executable, "-m", "build"))
        wanted = str(next(tmp_path.glob("*.whl")))
    command(tmp_path, "--without-pip", "env", program=(sys.executable, "-m", "venv"))
    python = tmp_path / "env/bin/python"
    command(
        tmp_path,
        "--python",
        str(python),
        "install",
        "--no-deps",
        wanted,
        program=(sys.executable, "-m", "pip"),
        PYTHONPATH="",
    )
    (next(tmp_path.glob("env/lib/*/site-packages")) / "libraries.pth").write_text(str(Path(pytest.__file__).parents[1]))
    assert (
        str(tmp_path)
        in command(tmp_path, program=(python, "-c", "import optforge; print(optforge)"), PYTHONPATH="").output
    )
    assert "zero3_offload" in command(tmp_path, "--help", program=(python, "-m", "optforge"), PYTHONPATH="").output
    done = command(
        tmp_path,
        *SMALL,
        "precision=bf16",
        f"sharding={'hybrid' if source == 'wheel' else 'none'}",
        program=(tmp_path / "env/bin/optforge",),
        PYTHONPATH="",
    )
    assert done.results["status"] == "ok"


def test_apply_recipe_logs_to_wandb(tmp_path, monkeypatch):
    from tests.helpers import Training, token_batches

    monkeypatch.chdir(tmp_path)
    with Training(options={"logger": {"project": "mine"}}).start("precision=bf16") as run:
        losses = [run.step(*batch).loss.item() for batch in token_batches()]
        run.evaluate(token_batches(1))
    history = read_run(tmp_path).history
    assert [row["loss"] for row in history] == losses
    assert {"grad_norm", "lr", "step_time_ms", "tokens_per_s", "val_loss"} <= set(history[-1])
