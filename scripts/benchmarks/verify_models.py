"""scripts/verify_models: runs task=verify on six pretrained models, and prints the errors that it finds.

Each model runs under DDP, FSDP2 and ZeRO-3, with a half precision and two kinds of checkpointing among them. The models
come from the hub.
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.jobs import run_job
from benchmarks.race import markdown

RECIPES = ("sharding=ddp checkpointing=selective", "sharding=full precision=bf16", "sharding=zero3 checkpointing=full")
SMOL = "model=hf model.name=HuggingFaceTB/SmolLM2-135M-Instruct"
MODELS = {
    "GPT-2": "model=hf model.name=openai-community/gpt2 data=text data.path=TEXT",
    "SmolLM2": f"{SMOL} data=text data.path=TEXT",
    "SmolLM2, LoRA, chats": f"{SMOL} model.lora=8 data=text data.path=CHATS seq_len=128",
    "T5-small": "model=hf model.name=google-t5/t5-small data=text data.path=TEXT",
    "DistilBERT": "model=hf model.name=distilbert/distilbert-base-uncased data=text data.path=TEXT",
    "ResNet-18": "model=timm model.name=timm/resnet18.a1_in1k batch_size=8",
}


def write_chats(text: Path, file: Path) -> None:
    """Writes chats that each ask how a paragraph of the text goes on, with turns of uneven length."""
    paragraphs = [line.split() for line in text.read_text(encoding="utf-8").splitlines() if len(line.split()) > 60]
    with file.open("w") as out:
        for number, words in enumerate(paragraphs[:200]):
            prompt_end = 4 + number % 9
            answer_end = prompt_end + 2 + number * 7 % 40
            messages = [
                {"role": "user", "content": f"Go on: {' '.join(words[:prompt_end])}"},
                {"role": "assistant", "content": " ".join(words[prompt_end:answer_end])},
            ]
            print(json.dumps({"messages": messages}), file=out)


def _cells(results: dict[str, Any]) -> list[str]:
    """Returns the three errors, what they are measured against, and the verdict."""
    cells = []
    for quantity in ("loss", "grad_norm", "update"):
        error = results["metrics"].get(f"{quantity}_error")
        cells.append("" if error is None else f"{error:.0e}")
    cells.append(results.get("verify", {}).get("reference", ""))
    if results.get("reason"):
        cells.append(results["reason"])
    else:
        cells.append("pass (coupled)" if results["verify"]["coupled"] else "pass")
    return cells


def main() -> None:
    parser = argparse.ArgumentParser("verify_models", description=__doc__)
    parser.add_argument("text", type=Path, help="English text with a paragraph on each line, such as WikiText")
    parser.add_argument("--only", default="", help="the models whose name has this in it")
    options = parser.parse_args()
    rows = [("model", "recipe", "loss", "gradient norm", "worst update", "against", "verdict")]
    with tempfile.TemporaryDirectory() as folder:
        paths = {
            "data.path=TEXT": f"data.path='{options.text.resolve()}'",
            "data.path=CHATS": f"data.path='{folder}/chats.jsonl'",
        }
        write_chats(options.text, Path(folder, "chats.jsonl"))
        for name, model in MODELS.items():
            if options.only not in name:
                continue
            for recipe in RECIPES:
                overrides = [paths.get(word, word) for word in f"seq_len=32 batch_size=4 {model} {recipe}".split()]
                results = run_job("task=verify", *overrides)
                rows.append((name, recipe, *_cells(results)))
                print(*rows[-1], sep="  ", flush=True)
    print("\n" + markdown(rows))
    raise SystemExit(not all(row[-1].startswith("pass") for row in rows[1:]))


if __name__ == "__main__":
    main()
