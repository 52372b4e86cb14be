"""How the simulated GPU is built and kept apart from the product, and how tests are sent to it."""

import ast
import ctypes
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests import run_all
from tests.helpers import ROOT
from tests.simulated_gpu import CannotSimulateError, install, stub

SOME_TESTS = """
import pytest
from tests.simulated_gpu import installed_gpu

def test_cpu():
    assert installed_gpu() is None

@pytest.mark.cuda
def test_by_default():
    assert installed_gpu() == "h100"

@pytest.mark.cuda
@pytest.mark.gpus("t4")
def test_that_fails_on_one_gpu():
    assert installed_gpu() != "t4"

@pytest.mark.cuda
@pytest.mark.real_gpu("it is timed")
def test_timed():
    assert False
"""


def imported_modules(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module or ""


def test_the_product_knows_nothing_of_it():
    for file in (ROOT / "optforge").rglob("*.py"):
        assert "tests" not in {module.partition(".")[0] for module in imported_modules(file)}, file
        assert "SIMULATED_GPU" not in file.read_text(), file


def test_importing_it_does_not_import_torch():
    code = "import sys, tests.simulated_gpu; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)


def test_it_is_refused_after_torch_and_for_an_unknown_name():
    with pytest.raises(CannotSimulateError, match="before torch is imported"):
        install("h100")
    with pytest.raises(CannotSimulateError, match="Choose from t4, a100"):
        install("v100")


@pytest.mark.parametrize(
    ("cuda", "message"), [(None, "not a CUDA build"), ("12.8", r"built for CUDA 12\.8"), ("13.0", r"g\+\+")]
)
def test_what_a_machine_lacks_is_named(cuda, message, tmp_path, monkeypatch):
    (tmp_path / "version.py").write_text(f"cuda = {cuda!r}")
    monkeypatch.setattr(sys, "platform", "linux")
    monkeypatch.setattr(stub, "_folder_of", lambda _: tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(CannotSimulateError, match=message):
        stub.check_requirements()


def test_a_machine_that_cannot_simulate_fails_and_says_so(monkeypatch, capsys):
    monkeypatch.setattr(stub, "CUDA_MAJOR", "none")
    assert all(run_all.run_on_simulated_gpus(["h100"], []).values())
    assert "The CUDA tests were NOT RUN" in capsys.readouterr().out


@pytest.mark.cuda
@pytest.mark.simulated_only
@pytest.mark.thorough
def test_two_builds_at_once_both_give_a_whole_library(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with ThreadPoolExecutor(2) as pool:
        (library,) = set(pool.map(lambda _: stub.build(), range(2)))
    assert ctypes.CDLL(str(library)).stub_take_log
    assert os.listdir(library.parent) == [library.name]


@pytest.fixture
def project(tmp_path):
    (tmp_path / "conftest.py").write_text('pytest_plugins = ["tests.simulated_gpu.pytest_plugin"]')
    (tmp_path / "pytest.ini").write_text("[pytest]\nmarkers = cuda")
    (tmp_path / "test_some.py").write_text(SOME_TESTS)
    return tmp_path


def run_in(folder, *arguments):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST")}
    environment["PYTHONPATH"] = str(ROOT)
    done = subprocess.run(
        [sys.executable, "-m", *arguments], cwd=folder, env=environment, capture_output=True, text=True
    )
    return done.returncode, done.stdout + done.stderr


@pytest.mark.thorough
@pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
def test_each_test_runs_where_its_markers_say(project):
    code, output = run_in(project, "tests.run_all", "-q")
    assert code == 1, output
    summary = "#### Passed on the CPU\n#### Passed on the simulated h100\n#### FAILED on the simulated t4\n"
    assert output.endswith(summary), output
    assert "needs a real GPU: it is timed" in output

    code, output = run_in(project, "tests.run_all", "-q", "-k", "by_default")
    assert code == 0 and output.endswith("\n\n#### Passed on the simulated h100\n"), output


@pytest.mark.parametrize(
    ("markers", "message"),
    [
        (["cuda", "gpus('h200')"], "Choose from"),
        (["cuda", "real_gpu"], "has to say why"),
        (["simulated_only"], "has to be marked `cuda` too"),
    ],
)
def test_a_marker_that_would_keep_a_test_from_running_is_refused(project, markers, message):
    decorators = "".join(f"@pytest.mark.{marker}\n" for marker in markers)
    (project / "test_some.py").write_text(f"import pytest\n{decorators}def test_it(): pass")
    code, output = run_in(project, "pytest")
    assert code == pytest.ExitCode.USAGE_ERROR and message in output
