"""data.streaming and data.mix."""

import csv
import gzip
import io
import itertools
import json
from collections import Counter

import datasets
import pytest
import tokenizers
import torch
import zstandard

from optforge import RecipeError
from optforge.data.read import files
from optforge.data.stats import Stats
from optforge.data.stream.position import StreamPosition, earliest_position
from optforge.models.tokenizer import load_tokenizer
from tests.data.test_records import FORMS as RECORD_FORMS
from tests.data_helpers import GPT2, SMOL, as_lists, json_lines, splits, tokens, written
from tests.helpers import ROOT, SMALL, final_weights, good_job, job, main
from tests.offline_wandb import read_run

RECORDS = [{"prompt": f"é{n}?", "completion": f"{n}\n" + "x" * (n % 9)} for n in range(300)]


def as_csv(records):
    writer = csv.DictWriter(text := io.StringIO(), list(records[0]))
    writer.writeheader()
    writer.writerows(records)
    return text.getvalue()


FORMS = {
    "a.jsonl": lambda: json_lines(RECORDS).replace("\n", "\r\n"),
    "list.json": lambda: json.dumps(RECORDS, indent=1).encode("utf-16"),
    "wrapped.json": lambda: json.dumps({"data": RECORDS}),
    "big-endian.jsonl": lambda: ("\ufeff" + json_lines(RECORDS).replace("\n", "\r\n")).encode("utf-16-be"),
    "a.csv": lambda: "\ufeff" + as_csv(RECORDS),
    "a.jsonl.gz": lambda: gzip.compress(json_lines(RECORDS).encode()),
    "a.jsonl.zst": lambda: zstandard.compress(json_lines(RECORDS).encode()),
}


def source(folder, form):
    if form in FORMS:
        return written(folder / form, FORMS[form]())
    if form == "a.txt":
        return written(folder / form, "\n".join(f"Line {n} of a text." for n in range(3000)))
    table = datasets.Dataset.from_list(RECORDS)
    if form == "a.parquet":
        table.to_parquet(folder / form, batch_size=64)
    elif form == "saved":
        table.save_to_disk(folder / form)
    for start in (0, 100, 200) if form == "folder" else ():
        written(folder / form / f"{start}.jsonl", json_lines(RECORDS[start : start + 100]))
    return folder / form


def streamed(path, **settings):
    return splits(path, **{"seq_len": 24, "streaming": True, "shuffle_buffer": 40, **settings})


def taken(samples, count, rank=0, ranks=1, place=None):
    """The tokens of each sample, and the position after it as a checkpoint would give it back."""
    start = StreamPosition.from_stored(place) if place else StreamPosition()
    rows = itertools.islice(samples.stream(rank, ranks, start, Stats()), count)
    return [(tuple(row.ids.tolist()), json.loads(json.dumps(position.to_stored()))) for row, position in rows]


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    monkeypatch.setattr(files, "_CHUNK", 256)


@pytest.mark.parametrize("form", [*FORMS, "a.parquet", "saved", "folder"])
def test_an_epoch_has_each_record_once_over_the_ranks(tmp_path, form):
    path = source(tmp_path, form)
    whole, (train, held) = splits(path, seq_len=24)[0], streamed(path, val_fraction=0.15)
    rows = [ids for rank in range(3) for ids, _ in taken(train, 98, rank, 3)]
    expected = [tuple(whole.sample(index).ids.tolist()) for index in range(300)]
    assert Counter(rows + [tuple(held.sample(index).ids.tolist()) for index in range(len(held))]) == Counter(expected)
    assert len(held) == 6 and [ids for ids, _ in taken(train, 30)] != expected[:30]


@pytest.mark.parametrize("form", [*FORMS, "a.parquet", "saved", "folder", "a.txt", "packed"])
def test_a_stream_goes_on_from_any_place(tmp_path, form):
    train = streamed(source(tmp_path, form.replace("packed", "a.jsonl")), pack=form == "packed", shuffle_buffer=7)[0]
    whole = taken(train, 420, 1, 2)
    for index in range(0, 380, 23):
        assert taken(train, 40, 1, 2, whole[index][1]) == whole[index + 1 : index + 41]


@pytest.mark.parametrize("form", ["a.jsonl", "a.csv", "list.json", "a.txt"])
def test_it_goes_on_without_reading_from_the_start(tmp_path, form):
    path = source(tmp_path, form)
    train = streamed(path, shuffle_buffer=7)[0]
    whole, content = taken(train, 1000 if form == "a.txt" else 240), bytearray(path.read_bytes())
    content[400:1400] = bytes(1000)
    path.write_bytes(content)
    assert taken(train, 10, place=whole[-11][1]) == whole[-10:]
    with pytest.raises(RecipeError, match="NUL"):
        taken(train, 240)


def assert_stream_gives_the_cached_samples(path, **settings):
    """With blocks of one unit, a stream keeps the order of its source."""
    cached = splits(path, **{"seq_len": 24, **settings}).train
    stream = streamed(path, shuffle_buffer=1, **settings).train.stream(0, 1, StreamPosition(), Stats())
    samples = [as_lists(sample) for sample, _ in itertools.islice(stream, len(cached))]
    assert samples == [as_lists(cached.sample(index)) for index in range(len(cached))]


@pytest.mark.parametrize("form", [*FORMS, "a.parquet", "saved", "folder", "a.txt"])
def test_a_stream_gives_the_tokens_and_labels_of_the_cache(tmp_path, form):
    assert_stream_gives_the_cached_samples(source(tmp_path, form), tokenizer=GPT2)


@pytest.mark.filterwarnings("ignore:.*chat template")
@pytest.mark.parametrize("form", [form for form in RECORD_FORMS if form != "published squad"])
def test_a_stream_encodes_each_form_of_record_as_the_cache_does(tmp_path, form):
    path = written(tmp_path / "a.jsonl", json_lines([RECORD_FORMS[form][0]] * 2))
    assert_stream_gives_the_cached_samples(path, tokenizer=SMOL, seq_len=200)


def joining_tokenizer(folder):
    """Like Llama 3's, it adds a BOS, and has one token for a full stop with the newlines after it."""
    core = tokenizers.Tokenizer(tokenizers.models.BPE())
    core.pre_tokenizer = tokenizers.pre_tokenizers.Split(tokenizers.Regex(r" ?\w+|[^\w\s]+\n*|\s+"), "isolated")
    core.train_from_iterator([PARAGRAPHS], tokenizers.trainers.BpeTrainer(special_tokens=["<s>", "</s>"]))
    core.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    assert core.token_to_id(".\n\n") is not None
    core.save(str(written(folder / "tokenizer.json", "")))
    return str(folder)


PARAGRAPHS = "".join(f"Paragraph {n} is café number {n * n}.\n\n" for n in range(200))


@pytest.mark.parametrize("tokenizer", [None, GPT2, "google-t5/t5-small", "joining"])
def test_running_text_has_the_tokens_of_its_uncut_documents(tmp_path, tokenizer):
    name = joining_tokenizer(tmp_path / "tokenizer") if tokenizer == "joining" else tokenizer
    documents = [PARAGRAPHS, "A short one.", "One from a record."]
    written(tmp_path / "data/a.txt", documents[0])
    written(tmp_path / "data/b.md", documents[1])
    written(tmp_path / "data/c.jsonl", json_lines([{"text": documents[2]}]))
    assert_stream_gives_the_cached_samples(tmp_path / "data", tokenizer=name, seq_len=4)

    loaded = load_tokenizer(name)
    separator = [10, 10] if name is None else [loaded.special_id("eos")]
    expected = [token for ids in loaded.encode(documents) for token in (*separator, *loaded.opening(), *ids)]
    assert tokens(tmp_path / "data", tokenizer=name) == expected[len(separator) :]


RELEASED = json.loads((ROOT / "tests/fixtures/stream_positions.json").read_text())


@pytest.mark.parametrize("form", RELEASED)
def test_a_stream_goes_on_from_a_position_of_the_first_release(tmp_path, form):
    """That release wrote the fixture: its fingerprint of the data, a position of rank 1, and the next samples."""
    stored = RELEASED[form]
    train = streamed(source(tmp_path, form), shuffle_buffer=7).train
    assert train.facts.content == stored["content"]
    resumed = [bytes(ids).decode(errors="replace") for ids, _ in taken(train, 10, 1, 2, stored["position"])]
    if form == "a.txt":  # It put two newlines after each piece of a text, which the cached reader never did.
        assert "".join(resumed)[100:200] in "".join(stored["next"]).replace("\n\n\n", "\n")
    else:
        assert resumed == stored["next"]


def test_a_stored_position_holds_only_numbers(tmp_path):
    def leaves(value):
        if isinstance(value, dict | list):
            return [leaf for item in (value.values() if isinstance(value, dict) else value) for leaf in leaves(item)]
        return [value]

    stream = streamed(source(tmp_path, "a.txt"), shuffle_buffer=7).train.stream(0, 1, StreamPosition(), Stats())
    stored = next(itertools.islice(stream, 1000, None)).position_after.to_stored()
    assert {type(leaf) for leaf in leaves(stored)} == {int, type(None)} and stored["block_start"]["anchor"]["byte"] > 0


def test_other_ranks_go_on_with_no_record_lost(tmp_path):
    train = streamed(source(tmp_path, "a.jsonl"))[0]
    before = [taken(train, 50, rank, 2) for rank in range(2)]
    place = earliest_position(StreamPosition.from_stored(rows[-1][1]) for rows in before).to_stored()
    after = [taken(train, 79, rank, 3, place) for rank in range(3)]
    assert len({ids for rows in (*before, *after) for ids, _ in rows}) == 300


def test_a_hub_set_is_an_iterable_one(tmp_path, monkeypatch):
    path, load = source(tmp_path, "a.jsonl"), datasets.load_dataset
    monkeypatch.setattr(
        datasets, "load_dataset", lambda _, name, **options: load("json", data_files=str(path), **options)
    )
    train = streamed("someone/set", kind="hf")[0]
    assert isinstance(train.source.table, datasets.IterableDataset)
    whole = taken(train, 150)
    assert taken(train, 50, place=whole[99][1]) == whole[100:]


def test_a_source_with_nothing_to_learn_is_refused(tmp_path):
    with pytest.raises(RecipeError, match="anything to learn"):
        streamed(written(tmp_path / "a.jsonl", json_lines([{"prompt": "x" * 99, "completion": "y"}] * 3)))


def text_job(folder, *overrides):
    return good_job(folder, *SMALL, "data=text", "schedule=constant", *overrides)


def mix(folder):
    return f"data.mix=[{{path:'{source(folder, 'a.txt')}',weight:3,label:text}},{{path:'{source(folder, 'a.csv')}'}}]"


@pytest.mark.parametrize(
    "options",
    [
        "data.streaming=true sharding=ddp",
        "data.streaming=false data.pack=true",
        pytest.param("data.streaming=true data.pack=true", marks=pytest.mark.thorough),
    ],
)
@pytest.mark.thorough
def test_a_mix_has_its_shares_and_resumes_exactly(tmp_path, options):
    common = mix(tmp_path), "seq_len=24", *options.split()
    whole = text_job(tmp_path / "whole", *common, "steps=12")
    for steps in (5, 12):
        parts = text_job(tmp_path / str(steps), *common, f"steps={steps}", f"save.dir={tmp_path}/saved", "resume=auto")
    torch.testing.assert_close(final_weights(parts), final_weights(whole), atol=0, rtol=0)
    metrics = whole["metrics"]
    assert parts["metrics"]["source_tokens"] == metrics["source_tokens"] and "data_changed" not in parts["metrics"]
    assert metrics["source_tokens"]["text"] == pytest.approx(36 * 24, abs=24) and metrics["source_tokens"]["a"] > 0
    assert metrics["val_loss"] == pytest.approx(0.75 * metrics["val_loss/text"] + 0.25 * metrics["val_loss/a"])


def test_a_bad_record_late_in_a_stream_is_named(tmp_path):
    path = written(tmp_path / "a.jsonl", json_lines(RECORDS) + "{oops\n")
    results = job(
        tmp_path,
        *SMALL,
        "data=text",
        f"data.path={path}",
        "data.streaming=true",
        "data.shuffle_buffer=50",
        "batch_size=64",
        "steps=9",
        "save.every=1",
    )
    assert "a.jsonl, line 301: not valid JSON" in results["reason"] and len(results["metrics"]["losses"]) >= 3


def test_what_a_stream_leaves_out_is_told(tmp_path):
    path = written(tmp_path / "a.jsonl", json_lines([*RECORDS[:150], {**RECORDS[0], "hint": "Count."}, *RECORDS]))
    settings = "data=text", f"data.path={path}", "data.streaming=true", "data.shuffle_buffer=50", "batch_size=64"
    done = main(tmp_path, *SMALL, *settings, "seq_len=32")
    assert done.output.count("line 151: text that is neither learned nor shown") == 1
    assert done.results["data"]["sources"][0]["unused_fields"] == ["hint"]
    assert "«" in main(tmp_path / ".", "task=inspect", *settings).output


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["data.mix=[{weight:2}]"], "data.mix.0 needs a path"),
        (["data.mix=[{path:README.md,wieght:2}]"], "Unknown key 'data.mix.0.wieght'"),
        (["data.mix=[{path:README.md,weight:0}]"], "data.mix.0.weight"),
        (["data.mix=[{path:README.md},{path:README.md}]"], "Give one a label"),
        (["data.mix=[{path:README.md}]", "data.path=README.md"], "Move them into it"),
        (["data.path=README.md", "data.streaming=true", "epochs=1"], "Use steps"),
        (["data.path=README.md", "early_stop.patience=1", "eval_every=null"], "Set eval_every"),
    ],
)
def test_bad_settings_are_refused(tmp_path, overrides, message):
    written(tmp_path / "README.md", "Text.")
    assert message in main(tmp_path, "data=text", "logger=none", *overrides, expect=2).output


def test_a_job_stops_early_and_saves(tmp_path):
    settings = "steps=40", "eval_every=2", "early_stop.patience=3", "early_stop.min_delta=10", "save.best=true"
    results = good_job(tmp_path, *SMALL, *settings)
    assert results["metrics"]["stopped_early_at"] == len(results["metrics"]["losses"]) == 8
    assert results["checkpoints"]["last"].endswith("8")
    improving = good_job(tmp_path / "b", *SMALL, "steps=12", "eval_every=2", "early_stop.patience=1")
    assert "stopped_early_at" not in improving["metrics"]


@pytest.mark.parametrize("layout", ["sharding=none", "sharding=full"])
@pytest.mark.thorough
def test_samples_are_shown_and_change_nothing(tmp_path, layout):
    common = *SMALL[:-1], layout, "eval_every=2", "model.dropout=0.1", "generate.new_tokens=4", "generate.temperature=1"
    done = main(tmp_path, *common, "generate.at_eval=true", "generate.prompts=[One,Two]")
    assert done.output.count("'Two' -> ") == 2
    assert done.results["metrics"]["losses"] == good_job(tmp_path / "b", *common)["metrics"]["losses"]
    tables = [json.loads(file.read_text()) for file in read_run(tmp_path / "outputs").files.rglob("samples*.json")]
    assert [row[:2] for row in max(tables, key=lambda table: len(table["data"]))["data"]] == [
        [2, "One"],
        [2, "Two"],
        [4, "One"],
        [4, "Two"],
    ]
