import json
import os
from pathlib import Path

import numpy as np
import pytest
import tokenizers
import torch

from optforge import RecipeError
from optforge.data.loader import load, training_order, validation_order
from optforge.data.read import plain_text
from optforge.data.splits import build_data
from optforge.interface import IGNORE, Interface
from optforge.methods.sft import Supervised
from optforge.models.tokenizer import load_tokenizer
from optforge.recipe.data import DataSettings
from tests.data_helpers import GPT2, SMOL, dataset, everything, json_lines, tokens, written
from tests.helpers import WIKITEXT, needs_wikitext

TEXT = "A café “quoted” line.\n\nAnd another one, naïvely.\n" * 4


@pytest.mark.parametrize("ranks", [2, 3, 5])
def test_global_batches_do_not_depend_on_the_ranks(ranks):
    samples = build_data(DataSettings("synthetic", samples=10), Interface("causal", 50), 16, 0, Supervised()).train

    def batches(rank, count):
        return [inputs for inputs, _ in load(samples, training_order(10, 6, 20, seed=3), rank, count)]

    shares = zip(*(batches(rank, ranks) for rank in range(ranks)), strict=True)
    torch.testing.assert_close(
        [torch.cat([part for part in step if part is not None]) for step in shares], batches(0, 1)
    )


def test_each_epoch_has_each_sample_once_in_a_new_order():
    order = [index for batch in training_order(10, 4, 20, seed=0) for index in batch]
    assert sorted(order[:10]) == sorted(order[10:]) == list(range(10)) and order[:10] != order[10:]
    assert order != [index for batch in training_order(10, 4, 20, seed=1) for index in batch]
    assert [index for batch in validation_order(10, 4, None) for index in batch] == list(range(10))


def test_loader_processes_give_the_same_batches(tmp_path):
    samples = dataset(written(tmp_path / "a.txt", TEXT))
    batches = [list(load(samples, training_order(len(samples), 4, 12, 0), workers=workers)) for workers in (0, 2)]
    torch.testing.assert_close(*batches)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_saved_forms_give_the_same_tokens(tmp_path, encoding, newline):
    named = encoding if encoding == "cp1252" else None
    plain = written(tmp_path / "my [é] file.txt", TEXT.replace("\n", newline).encode(encoding))
    assert bytes(tokens(plain, encoding=named)) == TEXT.encode()
    lines = json_lines([{"body": TEXT}]) + "\n  \n" + json_lines([{"body": "end"}])
    records = written(tmp_path / "a.jsonl", lines.replace("\n", newline).encode(encoding))
    assert bytes(tokens(records, field="body", encoding=named)) == f"{TEXT}\n\nend".encode()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (
            "a.txt",
            ("plain\n" * 20000 + "café").encode("cp1252"),
            r"a\.txt, line 20001: the byte 0xe9.*data.encoding=cp1252",
        ),
        ("a.txt", TEXT.encode("utf-16-le"), r"a\.txt, line 1: .*UTF-16"),
        ("a.txt", "short", r"a\.txt is too short: it has 5 tokens"),
        ("a.txt", "", "too short"),
        ("a.jsonl", '{"text": "a"}\n\n{"txet": "b"}\n', r"a\.jsonl, line 3: the field 'text' is missing"),
        ("a.jsonl", '{"text": "a"}\n{"text": "b\n', r"a\.jsonl, line 2: not valid JSON"),
        ("a.jsonl", '{"texts": "a"}\n', r"line 1: .*data\.field.*Choose from: texts"),
        ("a.jsonl", '{"text": {"a": 1}}\n', "holds a dict"),
        ("a.jsonl", '"just text"\n', "line 1: a record has to be an object"),
        ("a.jsonl", "\n", "no records"),
        ("a.xlsx", "PK", "a workbook. Save its sheet as CSV"),
    ],
    ids=range(11),
)
def test_bad_files_are_named_with_line_and_cause(tmp_path, name, content, message):
    with pytest.raises(RecipeError, match=message):
        dataset(written(tmp_path / name, content))
    assert not list(Path(os.environ["OPTFORGE_CACHE"]).glob("*.draft"))


def test_a_folder_is_read_in_order(tmp_path):
    for name, content in {
        "b.txt": "second",
        "a.md": "first",
        "c/d.jsonl": '{"text": "third"}',
        ".hidden": "no",
        "e.png": "no",
    }.items():
        written(tmp_path / name, content)
    assert bytes(tokens(tmp_path)) == b"first\n\nsecond\n\nthird"


@needs_wikitext
@pytest.mark.parametrize("name", [GPT2, SMOL, "google-t5/t5-small", "distilbert/distilbert-base-uncased"])
def test_tokenizing_in_pieces_equals_tokenizing_the_whole(tmp_path, monkeypatch, name):
    monkeypatch.setattr(plain_text, "PIECE_LENGTH", 400)
    text = (WIKITEXT / "test.txt").read_text()[:150_000]
    assert tokens(written(tmp_path / "a.txt", text), tokenizer=name) == list(load_tokenizer(name).encode([text])[0])


def test_the_cache_is_keyed_on_content_and_tokenizer(tmp_path):
    path = written(tmp_path / "a.txt", TEXT)
    first = dataset(path).file
    stamp = first.stat().st_mtime_ns
    assert dataset(written(tmp_path / "copy.txt", TEXT)).file == first and first.stat().st_mtime_ns == stamp
    assert dataset(path, tokenizer=GPT2).file != first
    assert dataset(written(path, TEXT.replace("A", "B"))).file != first


def test_a_vocabulary_over_65535(tmp_path):
    large = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(70000)}, "w0"))
    large.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    large.save(str(tmp_path / "tokenizer.json"))
    samples = dataset(written(tmp_path / "a.txt", "w69999 w65536 w7"), tokenizer=str(tmp_path), seq_len=2)
    assert [part.tolist() for part in everything(samples)] == [[[69999, 65536]], [[65536, 7]]]


def test_token_files(tmp_path):
    np.arange(20, dtype=np.uint16).tofile(tmp_path / "train.bin")
    with pytest.raises(RecipeError, match=r"val\.bin is missing"):
        dataset(tmp_path, "tokens")
    np.arange(250, 260, dtype=np.uint16).tofile(tmp_path / "val.bin")
    with pytest.raises(RecipeError, match=r"val\.bin has the token id 259.*model.vocab_size=260"):
        dataset(tmp_path, "tokens")
    inputs, target = everything(dataset(tmp_path, "tokens", tokenizer=GPT2))
    assert inputs.flatten().tolist() == list(range(16)) and torch.equal(target, inputs + 1)


CHAT = [
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "content": "Hello there."},
    {"role": "user", "content": "Two and two?"},
    {"role": "assistant", "content": "Four."},
]


def learnt(samples, tokenizer):
    _, target = everything(samples)
    return load_tokenizer(tokenizer)._core.decode(target[target != IGNORE].tolist(), skip_special_tokens=False)


def test_a_chat_uses_the_template_and_learns_the_answers_only(tmp_path):
    samples = dataset(written(tmp_path / "a.jsonl", json_lines([{"messages": CHAT}])), tokenizer=SMOL, seq_len=128)
    assert learnt(samples, SMOL) == "Hello there.<|im_end|>\nFour.<|im_end|>\n"
    tokenizer = load_tokenizer(SMOL)
    expected = list(tokenizer.encode([tokenizer.render_chat(CHAT, False)])[0])
    inputs, target = everything(samples)
    assert inputs[0, : len(expected) - 1].tolist() == expected[:-1]
    assert all(label in (IGNORE, following) for label, following in zip(target[0].tolist(), expected[1:], strict=False))
    with pytest.raises(RecipeError, match="chat template"):
        dataset(tmp_path / "a.jsonl", tokenizer=GPT2)


@pytest.mark.parametrize(("tokenizer", "end"), [(SMOL, "<|im_end|>\n"), (GPT2, "<|endoftext|>")])
def test_prompts_with_answers(tmp_path, tokenizer, end):
    path = written(tmp_path / "a.jsonl", json_lines([{"q": "Two and two?", "a": "Four."}]))
    assert (
        learnt(dataset(path, tokenizer=tokenizer, seq_len=64, field="q", target_field="a"), tokenizer) == f"Four.{end}"
    )


def test_records_are_padded_to_the_longest_or_to_few_lengths_and_cuts_are_reported(tmp_path):
    records = [{"prompt": "p", "answer": "a" * n} for n in range(1, 130)] + [{"prompt": "p" * 200, "answer": "a"}]
    with pytest.warns(UserWarning, match="30 record.* cut.* 1 are left out"):
        samples = dataset(written(tmp_path / "a.jsonl", json_lines(records)), seq_len=100)
        fixed = dataset(tmp_path / "a.jsonl", seq_len=100, model={"has_fixed_shapes": True})
    assert {fixed.batch([index])[0].shape[1] for index in range(len(fixed))} == {16, 32, 64, 100}
    for index in range(1, len(samples)):
        longest = len(samples.sample(index).ids)
        assert longest <= samples.batch([0, index])[0].shape[1] <= min(100, 1.0625 * longest)


def test_masked_windows(tmp_path):
    name = "distilbert/distilbert-base-uncased"
    inputs, target = everything(
        dataset(written(tmp_path / "a.txt", TEXT * 40), objective="masked", tokenizer=name, seq_len=42)
    )
    ids = inputs["input_ids"]
    assert set(ids[:, 0].tolist()) == {101} and set(ids[:, -1].tolist()) == {102}
    assert set((target != IGNORE).sum(1).tolist()) == {6}
    assert (ids[target != IGNORE] == 103).float().mean().item() == pytest.approx(0.8, abs=0.08)


ROWS = [{"review": "bad, très", "stars": "low"}, {"review": "NA", "stars": "high"}, {"review": "007", "stars": "low"}]


@pytest.mark.parametrize(
    "form", ["a.csv", "semicolon.csv", "a.json", "a.jsonl", "a [1].parquet", "folder [1]/train.parquet", "saved"]
)
def test_tables(tmp_path, form):
    import datasets

    path, table = tmp_path / form, datasets.Dataset.from_list(ROWS)
    path.parent.mkdir(exist_ok=True)
    if form == "semicolon.csv":
        written(path, "review;stars\r\nbad, très;low\r\n;\r\nNA;high\r\n007;low\r\n".encode("utf-16"))
    elif form == "a.json":
        written(path, json.dumps(ROWS, indent=1))
    elif form == "saved":
        table.save_to_disk(path)
    else:
        plain = tmp_path / "plain"
        {".csv": table.to_csv, ".jsonl": table.to_json, ".parquet": table.to_parquet}[path.suffix](plain)
        plain.rename(path)
    options = {"objective": "classification", "field": "review", "label_field": "stars", "seq_len": 16}
    location = path.parent if "/" in form else path
    inputs, target = everything(dataset(location, "hf", **options))
    texts = [bytes(ids[mask == 1].tolist()).decode() for ids, mask in zip(*inputs.values(), strict=True)]
    assert (texts, target.tolist()) == ([row["review"] for row in ROWS], [1, 0, 1])
    with pytest.raises(RecipeError, match=r"model\.classes=2"):
        dataset(location, "hf", classes=1, **options)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("a,b,1\n", "line 3: 3 values under 2"),
        ("a,\n", "line 3: the field 'label' is missing"),
        ("a,-1\n", "line 3: the label"),
    ],
)
def test_bad_csv_rows(tmp_path, rows, message):
    with pytest.raises(RecipeError, match=message):
        dataset(written(tmp_path / "a.csv", f"text,label\nfine,0\n{rows}"), "hf", "classification")


def test_a_stray_name_among_numbered_labels_is_pointed_out(tmp_path):
    with pytest.warns(UserWarning, match="line 3: the label 'n/a' is a name"):
        dataset(written(tmp_path / "a.csv", "Text,Label\nfine,0\nodd,n/a\n"), "hf", "classification")


def test_an_image_folder(tmp_path):
    from PIL import Image

    for colour in ("blue", "red"):
        (tmp_path / colour).mkdir()
        Image.new("RGB", (20, 12), colour).save(tmp_path / colour / "a.png")
    images, labels = everything(dataset(tmp_path, "hf", "image"))
    assert images.shape == (2, 3, 8, 8) and labels.tolist() == [0, 1]
    assert images.mean((2, 3)).tolist() == [[-1, -1, 1], [1, -1, -1]]
