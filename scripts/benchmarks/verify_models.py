"""task=verify on pretrained models, each under three back ends, with a precision and checkpointing among them."""

import argparse
import json
import tempfile
from pathlib import Path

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
    """Each chat asks how a paragraph of the text goes on, so the prompts and the answers are of uneven length."""
    paragraphs = [line.split() for line in text.read_text(encoding="utf-8").splitlines() if len(line.split()) > 60]
    with file.open("w") as out:
        for number, words in enumerate(paragraphs[:200]):
            cut = 4 + number % 9
            turns = {
                "user": f"Go on: {' '.join(words[:cut])}",
                "assistant": " ".join(words[cut : cut + 2 + number * 7 % 40]),
            }
            print(
                json.dumps({"messages": [{"role": role, "content": content} for role, content in turns.items()]}),
                file=out,
            )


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
            for recipe in RECIPES if options.only in name else ():
                overrides = [paths.get(word, word) for word in f"seq_len=32 batch_size=4 {model} {recipe}".split()]
                results = run_job("task=verify", *overrides)
                errors = [results["metrics"].get(f"{key}_error") for key in ("loss", "grad_norm", "update")]
                verdict = results.get("reason") or "pass" + " (coupled)" * results["verify"]["coupled"]
                against = results.get("verify", {}).get("reference", "")
                rows.append(
                    (name, recipe, *("" if error is None else f"{error:.0e}" for error in errors), against, verdict)
                )
                print(*rows[-1], sep="  ", flush=True)
    print("\n" + markdown(rows))
    raise SystemExit(not all(row[-1].startswith("pass") for row in rows[1:]))


if __name__ == "__main__":
    main()
