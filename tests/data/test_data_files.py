"""A file reads the same however it is stored, or gets a message that names the cause."""

import bz2
import csv
import gzip
import io
import json
import lzma
import multiprocessing
import resource
import zipfile

import psutil
import pytest
import zstandard

from optforge import RecipeError
from optforge.data.notes import Notes
from optforge.data.read import files
from optforge.data.read.csv_records import read_csv
from optforge.data.read.json_records import read_json
from tests.data_helpers import SMOL, dataset, json_lines, shown, splits, stream_of, tokens, written

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
TEXTS = ["007", "NA", 'café, "quoted"', "two\nlines"]
RECORDS = [{"text": text} for text in TEXTS]
JOINED = "\n\n".join(TEXTS).encode()


def table(separator, rows=(["text"], *([text] for text in TEXTS))):
    out = io.StringIO()
    csv.writer(out, delimiter=separator).writerows(rows)
    return out.getvalue()


def zipped(**members):
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return out.getvalue()


def parquet(records):
    import pyarrow.parquet

    out = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), out)
    return out.getvalue()


LINES = json_lines(RECORDS).encode()
STORED = {
    **dict.fromkeys(("train.jsonl", "a.jl", "a.jsonlines", "A.NDJSON", "lines.json", "a.jsonl.txt"), LINES),
    "list.json": json.dumps(RECORDS, indent=2).encode("utf-16"),
    "wrapped.json": json.dumps({"version": 1, "data": RECORDS}, indent=2),
    "indented.jsonl": "".join(json.dumps(record, indent=2) + "\n" for record in RECORDS),
    "joined.jsonl": b"".join(json_lines([record]).encode("utf-8-sig") for record in RECORDS),
    "train.csv": table(",").encode("utf-8-sig"),
    "excel.txt.tsv": table("\t", [["text", "n"], *([text, 1] for text in TEXTS)]).encode("utf-16"),
    "a.parquet": lambda: parquet(RECORDS),
    "a.parquet.gz": lambda: gzip.compress(parquet(RECORDS)),
    "train.jsonl.gz": gzip.compress(LINES),
    "compressed.jsonl": gzip.compress(LINES),
    "A.JSONL.GZIP": gzip.compress(LINES),
    "a.jsonl.lzma": lzma.compress(LINES, lzma.FORMAT_ALONE),
    "a.parquet.zst": lambda: zstandard.compress(parquet(RECORDS)),
    "a.csv.bz2": bz2.compress(table(",").encode()),
    "a.txt.xz": lzma.compress(JOINED.decode().encode("utf-16")),
    "a.jsonl.zst": zstandard.compress(LINES[:20]) + zstandard.compress(LINES[20:]),
    "a.zip": zipped(**{"inner/a.csv": table(","), "__MACOSX/._a.csv": "\0"}),
    "a.txt": JOINED,
}


@pytest.mark.parametrize("name", STORED)
def test_alone_or_in_a_folder_under_text_or_hf(tmp_path, name):
    path = written(tmp_path / name, STORED[name]() if callable(STORED[name]) else STORED[name])
    assert {bytes(tokens(place, kind)) for place in (path, tmp_path) for kind in ("text", "hf")} == {JOINED}


def test_an_encoding_reaches_the_files_of_a_folder_and_yields_to_a_byte_order_mark(tmp_path):
    written(tmp_path / "train-1.csv", table(",").encode("cp1252"))
    written(tmp_path / "train-2.csv", table(",").encode("utf-8-sig"))
    assert bytes(tokens(tmp_path, "hf", encoding="cp1252")) == JOINED + b"\n\n" + JOINED


def test_chats_in_parquet_gain_no_arguments_from_other_rows(tmp_path):
    def chat(arguments):
        call = {"function": {"name": "f", "arguments": arguments}}
        return {"messages": [{"role": "user", "content": "Q"}, {"role": "assistant", "tool_calls": [call]}]}

    records = [chat({"a": 1}), chat({"b": "x"})]
    paths = written(tmp_path / "a.parquet", parquet(records)), written(tmp_path / "a.jsonl", json_lines(records))
    with pytest.warns(UserWarning, match="no place for"):
        assert len({tuple(shown(dataset(path, tokenizer=SMOL, seq_len=99))) for path in paths}) == 1


@pytest.mark.parametrize("kind", ["text", "hf"])
@pytest.mark.parametrize(
    ("train", "validation", "others"),
    [
        (["train.jsonl.gz"], ["test.jsonl"], ["README.md", "LICENSE", "dataset_info.json"]),
        (
            ["data/train-00000-of-00002.jsonl", "data/train-00001-of-00002.jsonl"],
            ["data/dev.jsonl"],
            ["data/test.jsonl"],
        ),
        (["wiki.train.raw", "more.txt"], ["wiki.valid.raw"], ["wiki.test.raw", "readme.txt"]),
        (["Train/a.txt", "Train/test.txt"], ["Test/a.txt"], []),
        (["chats.jsonl"], ["chats_test_v2.jsonl"], ["run.py"]),
        (["contest.txt", "unit-test-guide.md", "dev-notes.md"], [], ["docs/README.md"]),
        (["train.jsonl"], [], ["submission.jsonl", "notes.txt"]),
        (["a.txt"], [], ["index.csv"]),
    ],
    ids=range(8),
)
def test_a_folders_test_split_and_readme_are_not_trained_on(tmp_path, recwarn, kind, train, validation, others):
    for name in train + validation + others:
        content = (json_lines([{"text": f"<{name}>"}]) if ".jsonl" in name else f"<{name}>\n1").encode()
        written(tmp_path / name, gzip.compress(content) if name.endswith(".gz") else content)
    for samples, names in zip(splits(tmp_path, kind, seq_len=2), (train, validation), strict=True):
        text = bytes(stream_of(samples)).decode() if samples else ""
        assert [name for name in train + validation + others if f"<{name}>" in text] == names
    told = " ".join(str(warning.message) for warning in recwarn)
    assert all(name.rpartition("/")[2] in told for name in others) and bool(told) == bool(others)


def test_splits_by_name_and_by_the_dataset_card(tmp_path, recwarn):
    for name in ("valid", "test"):
        written(tmp_path / f"{name}.txt", name * 5)
    with pytest.raises(RecipeError, match=r"no split 'other'.*Choose from: test, validation"):
        splits(tmp_path, split="other")
    with pytest.warns(UserWarning, match="no train split"):
        assert [bytes(stream_of(part))[:4] for part in splits(tmp_path)] == [b"vali", b"test"]
    assert [bytes(stream_of(part))[:4] for part in splits(tmp_path, split="valid", val_split="test")] == [
        b"vali",
        b"test",
    ]
    assert bytes(stream_of(splits(None, val_path=str(tmp_path))[1]))[:5] == b"valid"
    listed = [{"split": "train", "path": "one.csv"}, {"split": "test", "path": "two.csv"}]
    written(
        tmp_path / "set/README.md",
        f"---\nconfigs:\n- {json.dumps({'config_name': 'default', 'data_files': listed})}\n---\n",
    )
    written(tmp_path / "set/one.csv", table(","))
    written(tmp_path / "set/two.csv", "text\nheld out text\n")
    for kind in ("text", "hf"):
        assert [bytes(stream_of(part)) for part in splits(tmp_path / "set", kind)] == [JOINED, b"held out text"]


@pytest.mark.parametrize(
    ("content", "texts"),
    [
        ('text\tn\n"Open quote\t1\nplain\t2\nsize 5"\t3\n', ['"Open quote', "plain", 'size 5"']),
        ('text\tn\n"Well", he said\t1\n', ['"Well", he said']),
        ('n\ttext\n1\t"two\nlines"\n2\t"a ""b"""\n', ["two\nlines", 'a "b"']),
        ('text\nOne, two, three\n"Four\n', ["One, two, three", '"Four']),
        ("text,n\na,1\n", ["a"]),
    ],
    ids=["unbalanced", "stray", "quoted", "one column", "commas"],
)
def test_tsv(tmp_path, content, texts):
    records = read_csv(written(tmp_path / "a.tsv", content), None, Notes())
    assert [record.values["text"] for record in records] == texts


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", 'text,n\n"Open quote,1\nplain,2\nsize 5",3\n', "line 2: A cell that opens with a quote runs over"),
        ("a.tsv", 'text\n"Open quote\nplain\nsize 5"\n', "line 2: A cell that opens with a quote runs over"),
        ("a.csv", "text,note,note\nsome long text,a,b\n", r"'note' \(1 record\), 'note \(2\)'"),
        ("chats.txt", LINES, "looks like JSON, but is learned as raw text"),
        ("a.txt", "cafe\u0301 au lait", "separate characters"),
    ],
    ids=range(5),
)
def test_doubtful_files_are_read_with_a_warning(tmp_path, name, content, message):
    with pytest.warns(UserWarning, match=message):
        dataset(written(tmp_path / name, content))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "text,text\na,b\n", "line 2: two fields are named 'text'"),
        ("a.jsonl", '{"text": "a", "text": "b"}', "line 1: two fields are named 'text'"),
        ("a.csv", "Reviews\n\nbody,stars\na,b\n", "line 3: 2 values under 1 .*give the column with data.field"),
        ("a.csv", 'text\n"open\nmore\n', "line 2: not valid CSV"),
        ("a.jsonl", zipped(a=LINES), "line 1: a NUL byte.*end its name in .parquet or .zip"),
        ("a.jsonl.gz", LINES, "not what its name says"),
        ("a.jsonl.gz", gzip.compress(LINES)[:-12], "cut short"),
        ("a.jsonl.zst", zstandard.compress(LINES)[:-3], "cut short"),
        ("a.parquet", LINES, "cannot be read as a table"),
        ("a.zip", LINES, "cannot be opened"),
        ("a.tar.gz", b"", "Unpack it"),
        ("a.jsonl.lz4", b"", "LZ4. Unpack it"),
        ("a.jsonl.gz", gzip.compress(LINES)[:12] + bytes(range(200, 256)), "cut short, damaged"),
        ("a.json", json.dumps(RECORDS, indent=1)[:-2], "line 13: .*cut short"),
        ("a.json", '[\n{"text": "a"},\n{"text":\n\'b\'}]', "line 3: not valid JSON .* on line 4"),
        ("a.json", '{"text": {"0": "a", "1": "b"}}', 'orient="records"'),
        ("folder/README.md", "All about it, at length.", "holds no data"),
    ],
    ids=range(17),
)
def test_messages_name_the_cause(tmp_path, name, content, message):
    written(tmp_path / name, content)
    with pytest.raises(RecipeError, match=message):
        dataset(tmp_path / name.partition("/")[0])


@pytest.mark.parametrize("size", [1, 2, 7])
def test_json_does_not_depend_on_where_a_chunk_ends(tmp_path, monkeypatch, size):
    monkeypatch.setattr(files, "_CHUNK", size)
    records = [{"text": "😀" * n, "n": -1.5e10, "more": [True, None, {"a": "\\"}]} for n in range(9)]
    for text in (json.dumps(records, indent=1), "".join(json.dumps(record) + "\n" for record in records)):
        assert [record.values for record in read_json(written(tmp_path / "a.json", text), None)] == records


def _under_a_cap(path, answers):
    cap = psutil.Process().memory_info().vms + 500 * 2**20
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    try:
        answers.send(f"read {dataset(path).counts}")
    except BaseException as error:
        answers.send(f"{type(error).__name__}: {error}")


FINE = b'{"prompt": "Q", "completion": "A"}\n'


@pytest.mark.parametrize(
    ("name", "start", "megabytes", "end", "message"),
    [
        (
            "a.jsonl.gz",
            FINE + b'{"prompt": "Q", "completion": "',
            200,
            b'"}',
            "line 2: the record is past the limit of 50,",
        ),
        ("a.csv.gz", b"prompt,completion\nQ,A\nQ,", 200, b"\n", "line 3: the record is past the limit of 50,"),
        (
            "a.jsonl.gz",
            FINE + b'{"x": ' + b"[" * 100_000,
            0,
            b"]" * 100_000 + b"}",
            "line 2: the record is nested past",
        ),
        ("a.jsonl.gz", FINE + b'{"x": ' + b"[" * 100, 0, b"]" * 100 + b"}", "line 2: the record is nested past"),
        ("a.jsonl.gz", b'{"messages": [], "tools": "' + b"[" * 100_000, 0, b'"}', "line 1: the record is nested past"),
        (
            "a.jsonl.gz",
            FINE + b'{"prompt": "Q", "completion": ' + b"9" * 5000,
            0,
            b"}",
            "line 2: a number is past the limit",
        ),
        ("a.jsonl.gz", b'{"prompt": "Q", "completion": "', 40, b'"}', "'longest': 40000001}, cut=1"),
    ],
    ids=["200 MB", "200 MB cell", "100,000 deep", "101 deep", "deep in text", "5,000 digits", "40 MB is read"],
)
def test_limits_under_a_cap_on_memory(tmp_path, recwarn, name, start, megabytes, end, message):
    written(tmp_path / name, gzip.compress(start) + gzip.compress(b"word " * 200_000) * megabytes + gzip.compress(end))
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    child = context.Process(target=_under_a_cap, args=(tmp_path / name, theirs))
    child.start()
    theirs.close()
    answer = ours.recv()
    child.join()
    assert message in answer and (answer.startswith("read") or f"RecipeError: {tmp_path / name}, " in answer)
