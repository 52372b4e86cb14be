"""The examples in the docs run, and their commands compose."""

import re
import shlex
import sys

import pytest

from optforge.launch.arguments import read_arguments
from tests.helpers import ROOT, command

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.parametrize("name", ["python.md", "verify.md", "checkpoints.md", "estimate.md", "plan.md"])
def test_python_examples(tmp_path, name):
    examples = [block for block in blocks(ROOT / "docs" / name, "python") if not block.startswith("# app.py")]
    (tmp_path / "example.py").write_text("\n".join(examples))
    assert "Warning" not in command(tmp_path, program=(sys.executable, "example.py")).output


def test_the_hydra_app(tmp_path):
    page = ROOT / "docs/python.md"
    (tmp_path / "conf").mkdir()
    (tmp_path / "conf/config.yaml").write_text(blocks(page, "yaml")[0])
    (tmp_path / "app.py").write_text(next(block for block in blocks(page, "python") if block.startswith("# app.py")))
    assert (
        "'compute': 'bfloat16'"
        in command(tmp_path, "precision=bf16", "micro_batch=2", program=(sys.executable, "app.py")).output
    )


def test_commands_compose():
    lines = [
        line for page in PAGES for block in blocks(page, "bash") for line in block.replace("\\\n", "").splitlines()
    ]
    commands = [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("scripts/run ")]
    assert len(commands) > 5
    for arguments in commands:
        read_arguments(arguments)
