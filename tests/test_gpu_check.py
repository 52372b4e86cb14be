"""scripts/gpu_check and its bundle, as far as they need no GPU."""

import gzip
import json
import os
import platform
import subprocess
import sys
import zipfile

import pytest

from scripts.benchmarks import gpu_bundle, gpu_check, gpu_parts
from tests.helpers import ROOT, SMALL

PYTHON = "{}.{}".format(*sys.version_info)


def test_rows_outlast_a_crash_or_a_hang_and_later_parts_run(tmp_path, capsys):
    table = gpu_check.Table(tmp_path / "results.md", "A GPU")
    row = f"echo '| part | first | 1 | 1 | met |' >> {table.file}"
    parts = {"crashes": f"{row}; echo 'a | b'; exit 3", "hangs": f"{row}; sleep 600", "silent": "true", "good": row}
    for name, script in parts.items():
        gpu_check.run_part(name, ["sh", "-c", script], 1 if name == "hangs" else 60, table)
    gpu_check.run_part("late", ["true"], 0, table)
    results = [row.split("|")[-2].strip() for row in table.rows]
    assert results == ["met", "CRASHED", "met", "OUT OF TIME", "CRASHED", "met", "NOT RUN"]
    assert len(table.bad_rows()) == 4 and table.rows[1] == "| crashes | exit code 3: a / b |  |  | CRASHED |"
    assert capsys.readouterr().out == table.file.read_text()


@pytest.mark.thorough
def test_each_test_is_a_row_even_if_it_kills_its_process(tmp_path):
    bodies = {"fails": "assert 1 == 2", "dies": "os._exit(1)", "skips": "pytest.skip()", "passes": "pass"}
    tests = "".join(f"@pytest.mark.cuda\ndef test_{name}(): {body}\n" for name, body in bodies.items())
    (tmp_path / "test_some.py").write_text(f"import os, pytest\n{tests}")
    (tmp_path / "test_broken.py").write_text("import is_not_there")
    code = "from benchmarks.gpu_parts import run_tests; run_tests(lambda *row: print('\\nROW', row[0], row[-1]), ['.'])"
    environment = {**os.environ, "PYTHONPATH": str(ROOT / "scripts")}
    output = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, env=environment, text=True)
    assert {
        line.split(" ", 1)[1].removeprefix("test_some.py::") for line in output.splitlines() if line[:3] == "ROW"
    } == {
        *("test_fails FAILED", "test_dies FAILED", "test_skips skipped", "test_passes passed", "test_broken.py FAILED")
    }


def test_the_files_with_cuda_tests_are_found():
    names = {file.stem for file in gpu_parts.cuda_test_files()}
    assert {"test_cuda", "test_cuda_nccl", "test_graphs", "test_masks", "test_ranks"} <= names
    assert "test_recipe" not in names


@pytest.mark.thorough
def test_the_text_part_judges_real_jobs(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    (tmp_path / "train.txt").write_text((ROOT / "README.md").read_text())
    rows, small = [], " ".join(SMALL[:-1])
    jobs = [f"{small} steps=30 optimizer.lr={rate}" for rate in (0.03, 0)] + ["precision=unknown"]
    gpu_parts.train_on_text(lambda *row: rows.append(row), tmp_path, jobs)
    assert [row[-1] for row in rows] == ["met", "MISSED", "FAILED"]


def test_a_bundle_has_what_is_needed_through_others_and_nothing_of_torch():
    names = set(gpu_bundle.needed(["deepspeed", "hydra-core", "transformers", "ruff; sys_platform == 'win32'"], "3.12"))
    assert {"deepspeed", "pydantic-core", "antlr4-python3-runtime"} <= names
    assert not {"torch", "triton", "transformers", "numpy", "ruff"} & names


@pytest.fixture
def bundle(tmp_path, monkeypatch):
    def fetch(folder, *_):
        program = zipfile.ZipInfo("package/program")
        program.external_attr = 0o755 << 16
        with zipfile.ZipFile(folder / "package.whl", "w") as wheel:
            wheel.writestr(program, "#!/bin/sh\necho ran")

    monkeypatch.setattr(gpu_bundle, "_fetch_wheels", fetch)
    monkeypatch.setenv("OPTFORGE_CACHE", str(tmp_path / "cache"))
    gpu_bundle.make(tmp_path / "bundle", PYTHON, platform.machine(), {"train": ROOT / "README.md"})
    return tmp_path / "bundle"


def test_a_bundle_unpacks_with_its_programs_and_text(bundle):
    site = gpu_bundle.unpacked(bundle)
    assert subprocess.check_output([site / "package/program"]) == b"ran\n"
    assert (site / "train.txt").read_bytes() == (ROOT / "README.md").read_bytes()


def test_a_wrong_bundle_is_refused(bundle, monkeypatch):
    (bundle / "train.txt.gz").write_bytes(gzip.compress(b"cut short"))
    with pytest.raises(SystemExit, match=r"train\.txt\.gz is missing or damaged"):
        gpu_bundle.unpacked(bundle)
    (bundle / "bundle.json").write_text(json.dumps({"python": "3.4", "machine": platform.machine()}))
    with pytest.raises(SystemExit, match=f"gpu_bundle --python {PYTHON}"):
        gpu_bundle.unpacked(bundle)
    with pytest.raises(SystemExit, match="something other than a bundle"):
        gpu_bundle.make(bundle.parent, PYTHON, "x86_64", {})
    monkeypatch.setattr(gpu_bundle, "_MOST_BYTES", 10)
    with pytest.raises(SystemExit, match="the limit is 50"):
        gpu_bundle.make(bundle, PYTHON, "x86_64", {})
    assert (bundle / "package.whl").exists()


@pytest.mark.thorough
def test_the_large_part_runs_at_a_small_size():
    from benchmarks.gpu_fine_tuning import Bench
    from benchmarks.gpu_large import rows

    found = list(rows(Bench("cpu", *[(64, 64, 64, 2, 4)] * 2, 16), "none", 32))
    assert len(found) == 4 and all(0 < row.value < float("inf") for row in found)


@pytest.mark.thorough
def test_the_fine_tuning_part_runs_at_a_small_size():
    from benchmarks.gpu_fine_tuning import Bench

    rows = list(Bench("cpu", *[(64, 32, 64, 2, 4)] * 2, 16).rows())
    assert len(rows) == 10 and all(0 < row.value < float("inf") for row in rows)
