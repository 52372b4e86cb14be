"""task=inspect, and what task=evaluate counts."""

import json

import pytest
from transformers import AutoConfig

from tests.data_helpers import SMOL, json_lines, written
from tests.helpers import good_job, job

TINY = ("model.layers=1", "model.width=16", "seq_len=16", "batch_size=2")


def test_inspect_needs_no_weights_and_counts_the_whole_file(tmp_path, capsys):
    AutoConfig.from_pretrained(SMOL).save_pretrained(tmp_path / "model")
    records = [
        {"instruction": "Greet.", "input": "Ann", "output": "Hello\x1b[2J Ann", "system": "Be kind.", "note": "unused"},
        {"instruction": "Count.", "output": "one " * 100, "system": "S"},
        {"instruction": "long " * 100, "output": "late"},
        {"instruction": "Nothing.", "output": ""},
    ]
    path = written(tmp_path / "a.jsonl", json_lines(records))
    model = ("model=hf", f"model.name={tmp_path / 'model'}", f"model.tokenizer={SMOL}")
    results = good_job(tmp_path / "job", "task=inspect", *model, "data=text", f"data.path={path}", "seq_len=40")
    (counts,), printed = results["data"]["sources"], capsys.readouterr().out
    question = "Be kind.<|im_end|>\n<|im_start|>user\nGreet.\n\nAnn<|im_end|>\n<|im_start|>assistant\n"
    assert question + "«Hello\\x1b[2J Ann<|im_end|>\n»" in printed
    assert (counts["records"], counts["samples"], counts["cut"], counts["unused_fields"]) == (4, 2, 1, ["note"])
    assert counts["left_out"] == {"its answer is empty": 1, "nothing to learn is within seq_len": 1}
    assert f"1: its answer is empty (first: {path}, line 4)" in printed
    assert f"{counts['tokens']} real tokens, {counts['learned_tokens']} learned" in printed


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("model=tiny_gpt", "Sample 1: 16 tokens, 16 learned"),
        ("model=tiny_gpt data=synthetic", "Sample 1: inputs of 16"),
        ("model=encoder data=text data.path=FILE", "good\n-> «pos (1)»"),
    ],
)
def test_inspect_shows_other_data(tmp_path, capsys, overrides, expected):
    path = written(tmp_path / "a.csv", "text,label\ngood,pos\nbad,neg\n")
    good_job(tmp_path / "job", "task=inspect", *TINY, *overrides.replace("FILE", str(path)).split())
    assert expected in capsys.readouterr().out


@pytest.mark.parametrize(
    ("overrides", "tokens"), [("", 1 + 2 + 3 + 4 + 5), ("eval_batches=1", 1 + 2), ("ranks=2 sharding=ddp", 15)]
)
def test_evaluate_counts_the_tokens_that_the_loss_averaged(tmp_path, overrides, tokens):
    path = written(tmp_path / "a.json", json.dumps([{"prompt": "Q", "completion": "a" * n} for n in range(1, 6)]))
    data = ("data=text", f"data.val_path={path}", "eval_batches=null", *overrides.split())
    assert good_job(tmp_path / "job", "task=evaluate", *TINY, *data)["metrics"]["val_tokens"] == tokens


def test_evaluate_refuses_classes_whose_numbers_it_cannot_know(tmp_path):
    train = written(tmp_path / "a.csv", "text,label\ngood,pos\nbad,neg\nso so,mixed\n")
    model = ("model=encoder", "model.classes=3", *TINY, "data=text")
    good_job(tmp_path / "train", *model, f"data.path={train}", "data.val_fraction=0", "steps=1")
    other = written(tmp_path / "b.csv", "text,label\ngood,pos\nbuy,spam\n")
    evaluate = ("task=evaluate", *model, f"data.val_path={other}")
    assert (
        "not all among the model's (mixed, neg, pos)"
        in job(tmp_path / "a", *evaluate, f"model.weights={tmp_path}/train/checkpoints")["reason"]
    )
    assert "names 2 of the model's 3 classes" in job(tmp_path / "b", *evaluate)["reason"]
