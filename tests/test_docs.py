"""The examples in the docs run, and their commands compose."""

import re
import shlex
import sys
from pathlib import Path

import pytest

from optforge.launch.arguments import read_arguments
from tests.data_helpers import written
from tests.helpers import ROOT, command, main
from tests.tiny_pretrained import publish, sums

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


SLOW_PAGES = [pytest.param(name, marks=pytest.mark.thorough) for name in ("verify.md", "estimate.md", "plan.md")]


@pytest.mark.parametrize("name", ["python.md", "checkpoints.md", *SLOW_PAGES])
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


def test_links_lead_to_a_file_and_a_heading():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}

    broken = []
    for page in [*PAGES, ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md"]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            file = page.parent / path if path else page
            if not file.exists() or (anchor and anchor not in anchors(file)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []


@pytest.mark.parametrize(
    "name",
    [
        "finetune_lora",
        "finetune_qlora",
        "finetune_classifier",
        pytest.param("finetune_full", marks=pytest.mark.thorough),
    ],
)
def test_an_example_config_trains(tmp_path, name):
    """Only the model and the file are changed, and what makes the job short."""
    base = publish(tmp_path / "base", max_position_embeddings=4096)
    data = sums(tmp_path / "sums.jsonl")
    shorter = ["steps=2", "epochs=null", "batch_size=2", "logger=none"]
    if name == "finetune_classifier":
        data = written(tmp_path / "reviews.csv", "text,label\n" + "".join(f"word {n},{n % 2}\n" for n in range(40)))
    if name == "finetune_full":
        shorter.append("seq_len=128")

    results = main(tmp_path, "--config-name", name, f"model.name={base}", f"data.path={data}", *shorter).results

    assert len(results["metrics"]["losses"]) == 2
    assert Path(results["checkpoints"]["last"]).parent.name == name.removeprefix("finetune_")


def test_the_files_that_the_architecture_page_names_exist():
    text = (ROOT / "docs/architecture.md").read_text()
    named = set(re.findall(r"`((?:\w+/)*\w+\.py)`", text)) - {"optforge/methods/NAME.py"}
    existing = [
        f"/{file.relative_to(ROOT)}" for folder in ("optforge", "tests") for file in (ROOT / folder).rglob("*.py")
    ]
    assert len(named) > 50
    assert [name for name in named if not any(path.endswith(f"/{name}") for path in existing)] == []
