"""Every form of record: each text in it is learned, shown, or named."""

import json
import re
import warnings

import pytest
from transformers import AutoTokenizer

from optforge import RecipeError
from optforge.data.summary import figures
from optforge.interface import IGNORE
from tests.data_helpers import GPT2, SMOL, dataset, everything, json_lines, shown, splits, tokens, written
from tests.helpers import ROOT, WIKITEXT

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
SFT = WIKITEXT.with_name("sft")
needs_sft = pytest.mark.skipif(not SFT.exists(), reason="the public fine-tuning files are not in ../shared")
BRIEF = (
    "{% if tools %}[tools {{ tools | tojson }}]{% endif %}{% for m in messages %}{{ m.role }}: "
    "{% if m.reasoning_content %}({{ m.reasoning_content }}){% endif %}{{ m.content }}"
    "{% for c in m.tool_calls or [] %}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"
    "<|im_end|>{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}"
)
TOOL = {"name": "add", "parameters": {}}
TOOLS_SHOWN = '[tools [{"type": "function", "function": {"name": "add", "parameters": {}}}]]'
CALLED = TOOLS_SHOWN + 'user: Q|assistant: «add{"a": 1}|»tool: 2|assistant: «A|»'


def chat(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]


def sharegpt(**turns):
    return [{"from": role, "value": text} for role, text in turns.items()]


def read(tmp_path, *records, **options):
    options = {"tokenizer": SMOL, "template": BRIEF, "seq_len": 200} | options
    samples = dataset(written(tmp_path / "a.jsonl", json_lines(records)), **options)
    # The space before an answer is part of its first token.
    return [text.replace("<|im_end|>", "|").replace("« ", " «") for text in shown(samples)]


FORMS = {
    "alpaca": ({"instruction": "I", "input": "X", "output": "A"}, "user: I\n\nX|assistant: «A|»"),
    "empty input": ({"instruction": "I", "input": "", "output": "A", "system": None}, "user: I|assistant: «A|»"),
    "NaN input": ({"Instruction": "I", "Input": float("nan"), "Output": 7}, "user: I|assistant: «7|»"),
    "history": (
        {"instruction": "I", "output": "A", "system": "S", "history": [["Q0", "A0"]]},
        "system: S|user: Q0|assistant: «A0|»user: I|assistant: «A|»",
    ),
    "dolly": ({"instruction": "I", "context": "C", "response": "A"}, "user: I\n\nC|assistant: «A|»"),
    "squad": (
        {"context": "C", "question": "Q", "answers": {"text": ["A", "A"], "answer_start": [0, 0]}},
        "user: C\n\nQ|assistant: «A|»",
    ),
    "published squad": (
        {
            "version": "1.1",
            "data": [{"paragraphs": [{"context": "C", "qas": [{"question": "Q", "answers": [{"text": "A"}]}]}]}],
        },
        "user: C\n\nQ|assistant: «A|»",
    ),
    "orca": ({"system_prompt": "S", "question": "Q", "response": "A"}, "system: S|user: Q|assistant: «A|»"),
    "input and output": ({"input": "Q", "output": "A", "reasoning": "R"}, "user: Q|assistant: «(R)A|»"),
    "instruction and question": ({"instruction": "I", "question": "Q", "answer": "A"}, "user: I\n\nQ|assistant: «A|»"),
    "messages as prompt": (
        {"prompt": chat("Q0", "A0", "Q"), "completion": chat("", "A")[1:]},
        "user: Q0|assistant: A0|user: Q|assistant: «A|»",
    ),
    "prompt repeated": (
        {"prompt": "Q", "messages": chat("Q", "A"), "system": "S"},
        "system: S|user: Q|assistant: «A|»",
    ),
    "messages as text": ({"messages": json.dumps(chat("Q", "A"))}, "user: Q|assistant: «A|»"),
    "sharegpt": (
        {
            "conversations": sharegpt(
                human="Q", function_call='{"name": "add", "arguments": {"a": 1}}', observation="2", gpt="A"
            ),
            "tools": json.dumps([TOOL]),
        },
        CALLED,
    ),
    "openai": (
        {
            "messages": [
                {"role": "user", "content": [{"type": "text", "text": "Q"}]},
                {
                    "role": "assistant",
                    "content": None,
                    "tool_calls": [{"id": "c", "function": {"name": "add", "arguments": '{"a":1}'}}],
                },
                {"role": "tool", "tool_call_id": "c", "content": 2},
                {"role": "assistant", "content": "A", "tool_calls": None, "refusal": None},
            ],
            "tools": [{"type": "function", "function": TOOL}],
        },
        CALLED,
    ),
    "older openai": (
        {
            "messages": [
                {"role": "User", "content": "Q"},
                {"role": "assistant", "function_call": {"name": "add", "arguments": '{"a": 1}'}},
                {"role": "function", "name": "add", "content": "2"},
                {"role": "assistant", "content": "A"},
            ],
            "functions": [TOOL],
        },
        CALLED,
    ),
    "anthropic": (
        {
            "messages": chat(
                "Q",
                [{"type": "tool_use", "id": "c", "name": "add", "input": {"a": 1}}],
                [{"type": "tool_result", "tool_use_id": "c", "content": [{"type": "text", "text": "2"}]}],
                "A",
            ),
            "tools": [{"name": "add", "input_schema": {}}],
        },
        CALLED,
    ),
    "typed parts": (
        {"messages": chat("Q", [{"type": "reasoning", "value": "R"}, {"type": "tool_call", "value": '{"name": "f"}'}])},
        "user: Q|assistant: «(R)f{}|»",
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_is_one_conversation(tmp_path, form):
    record, expected = FORMS[form]
    assert read(tmp_path, record) == [expected]


def test_forms_may_differ_within_a_file(tmp_path):
    forms = [form for name, form in FORMS.items() if name != "published squad"]
    assert read(tmp_path, *(record for record, _ in forms)) == [expected for _, expected in forms]


def test_models_with_no_template_get_every_field(tmp_path):
    record = FORMS["history"][0] | {"input": "X"}
    assert read(tmp_path, record, tokenizer=GPT2, template=None) == ["S\nQ0\n«A0<|endoftext|>»I\n\nX\n«A<|endoftext|>»"]
    assert read(tmp_path, record, tokenizer=None, template=None) == ["S\nQ0\n«A0»\nI\n\nX\n«A»"]
    assert read(tmp_path, record, tokenizer=None, template=None, objective="seq2seq") == ["S\nQ0\nA0\nI\n\nX\n-> «A»"]


def test_other_text_is_named_once_with_the_setting_that_uses_it(tmp_path):
    records = [
        {"prompt": "Q", "completion": "A", "id": 1, "year": "2020"},
        *[{"prompt": "Q", "completion": "A", "hint": "H"}] * 2,
    ]
    path = written(tmp_path / "a.jsonl", json_lines(records))
    for _ in ("tokenized", "from the cache"):
        with pytest.warns(UserWarning) as caught:
            splits(path, val_path=str(path))
        (told,) = (str(warning.message) for warning in caught)
        assert re.search(r"line 2: .*: 'hint' \(4 records\)\. data.context_fields=\[hint\]", told)
    assert read(tmp_path, *records, context_fields=("hint",))[1] == "user: H\n\nQ|assistant: «A|»"
    assert read(tmp_path, *records, ignore_fields=("hint",))[1] == "user: Q|assistant: «A|»"
    titled = written(tmp_path / "b.jsonl", json_lines([{"title": "Title", "text": "Body text"}]))
    with pytest.warns(UserWarning, match="'title'.*data.target_field"):
        assert bytes(tokens(titled)) == b"Body text"
    assert bytes(tokens(titled, context_fields=("title",))) == b"Title\n\nBody text"
    with pytest.raises(RecipeError, match=r"data.context_fields.*'titel'.*Did you mean 'title'"):
        tokens(titled, context_fields=("titel",))
    with pytest.warns(UserWarning, match="leaves out or rewrites the 'name' of a message of the role 'user'"):
        read(tmp_path, {"messages": [chat("Q")[0] | {"name": "Ann"}, *chat("", "A")[1:]]})


def test_a_label_that_is_no_verdict_is_other_text(tmp_path):
    with pytest.warns(UserWarning, match="'label'"):
        assert read(tmp_path, {"prompt": "Q", "completion": "A", "label": "maths"}) == ["user: Q|assistant: «A|»"]
    assert read(tmp_path, {"prompt": "Q", "completion": "A", "label": False}, ignore_fields=("label",))


GOOD = "user: Q|assistant: «good|»"
LATER = "user: Q0|assistant: A0|" + GOOD
PREFERENCES = {
    "texts": ([{"prompt": "Q", "chosen": "good", "rejected": "bad"}], GOOD),
    "sharegpt": (
        [
            {
                "conversations": chat("Q0", "A0", "Q"),
                "chosen": sharegpt(gpt="good")[0],
                "rejected": sharegpt(gpt="bad")[0],
            }
        ],
        LATER,
    ),
    "whole chats": ([{"chosen": chat("Q0", "A0", "Q", "good"), "rejected": chat("Q0", "A0", "Q", "bad")}], LATER),
    "and a prompt": (
        [{"prompt": "Q", "chosen": chat("Q", "good"), "rejected": chat("Q", "bad"), "messages": chat("Q", "good")}],
        GOOD,
    ),
    "transcripts": (
        [{"chosen": "\n\nHuman: Q\n\nAssistant: good", "rejected": "\n\nHuman: Q\n\nAssistant: bad"}],
        GOOD,
    ),
    "labels": ([{"messages": chat("Q", "good"), "label": True}, {"messages": chat("Q", "bad"), "label": False}], GOOD),
    "labels of a sheet": (
        [{"prompt": "Q", "completion": a, "label": v} for a, v in (("good", "TRUE"), ("bad", "FALSE"))],
        GOOD,
    ),
    "numbers": ([{"instruction": "Q", "output": a, "kto_tag": v} for a, v in (("good", 1), ("bad", 0))], GOOD),
}


@pytest.mark.parametrize("form", PREFERENCES)
def test_preference_data_is_refused_or_gives_its_good_answers(tmp_path, recwarn, form):
    records, expected = PREFERENCES[form]
    with pytest.raises(RecipeError, match=rf"line {len(records)}: .*data\.preferred=true"):
        read(tmp_path, *records)
    assert read(tmp_path, *records, preferred=True) == [expected]
    assert ["labelled as bad" in str(warning.message) for warning in recwarn] == [True] * (len(records) - 1)


def test_the_chosen_answer_can_be_named(tmp_path):
    with pytest.warns(UserWarning, match="'rejected'"):
        assert read(tmp_path, *PREFERENCES["texts"][0], target_field="chosen") == [GOOD]


def test_records_with_nothing_to_learn_are_counted(tmp_path):
    records = [{"messages": chat("Q", "A")}, {"messages": chat("Q")}, {"messages": chat("Q", " ")}, {"messages": []}]
    with pytest.warns(UserWarning) as caught:
        parts = splits(written(tmp_path / "a.jsonl", json_lines(records)), tokenizer=SMOL, seq_len=99)
    (counts,) = figures(*parts)["sources"]
    assert (counts["records"], counts["samples"], sum(counts["left_out"].values()), len(caught)) == (4, 1, 3, 3)
    assert counts["learned_tokens"] == (everything(parts[0])[1] != IGNORE).sum() == 3
    with pytest.raises(RecipeError, match=r"line 1: it has no reply from the role 'assistant'.*user, robot"):
        read(tmp_path, {"messages": [*chat("Q"), {"role": "robot", "content": "A"}]})


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"prompt": "Q", "completion": float("nan")}, "'completion' is missing .*NaN"),
        ({"text": float("nan"), "id": 1}, "'text' is missing .*NaN"),
        ({"messages": chat([{"type": "image_url", "image_url": {"url": "x"}}], "A")}, "this model reads only text"),
        ({"messages": chat("Q", "A"), "tools": "[{'name': 'add'}]"}, "'tools' is text, but not valid JSON"),
        ({"messages": ["Q", "A"]}, "list of messages"),
        ({"messages": [{"role": "user"}]}, "'content' is missing"),
        ({"messages": [*chat("Q"), {"role": "assistant", "content": "A", "weight": 0.5}]}, "weight 0.5"),
        ({"instruction": "I", "output": "A", "history": [["Q"]]}, "has to be a pair"),
        ({"question": "Q", "reply": "A"}, "data.target_field.*reply"),
    ],
    ids=range(9),
)
def test_bad_records(tmp_path, record, message):
    with pytest.raises(RecipeError, match=rf"a\.jsonl, line 1: .*{message}"):
        read(tmp_path, record)


def test_the_samples_of_one_chat_are_held_out_together(tmp_path):
    records = [{"messages": chat(f"Chat{n}", "A", "Q", "B")} for n in range(8)]
    parts = splits(
        written(tmp_path / "a.jsonl", json_lines(records)), tokenizer=SMOL, seq_len=99, turns="each", val_fraction=0.25
    )
    texts = shown(parts[0].parent)
    train, validation = ({re.search(r"Chat\d", texts[index])[0] for index in part.indices} for part in parts)
    assert (len(parts[0]), len(parts[1]), len(train), len(validation), train & validation) == (12, 4, 6, 2, set())


def test_a_pair_of_texts_is_encoded_as_transformers_does(tmp_path):
    name = "distilbert/distilbert-base-uncased"
    pairs = [
        ("A man sleeps.", "He is awake."),
        ("word " * 30, "short"),
        ("one " * 9, "two " * 30),
        ("a " * 20, "b " * 20),
    ]
    records = [{"premise": first, "hypothesis": second, "label": 0} for first, second in pairs]
    with pytest.warns(UserWarning, match="3 record.* cut"):
        samples = dataset(
            written(tmp_path / "a.jsonl", json_lines(records)),
            "text",
            "classification",
            name,
            16,
            model={"token_types": True},
        )
    options = {"truncation": True, "max_length": 16, "padding": True, "return_token_type_ids": True}
    expected = AutoTokenizer.from_pretrained(name)(*map(list, zip(*pairs, strict=True)), **options)
    assert {key: value.tolist() for key, value in everything(samples)[0].items()} == dict(expected)


def classified(tmp_path, labels, **options):
    path = written(tmp_path / "a.csv", "text,label\n" + "".join(f"text,{label}\n" for label in labels))
    samples = dataset(path, objective="classification", **options)
    return everything(samples)[1].tolist(), samples.facts.classes


def test_labels_keep_the_models_numbers(tmp_path):
    model = {"class_ids": {"NEUTRAL": 0, "POS": 1, "NEG": 2}}
    assert classified(tmp_path, ["neg", "POS"], model=model) == ([2, 1], ("NEUTRAL", "POS", "NEG"))
    assert classified(tmp_path, [2, 1], model=model) == ([2, 1], ())
    assert classified(tmp_path, ["b", "a"], model={"class_ids": {"LABEL_0": 0, "LABEL_1": 1}}) == ([1, 0], ("a", "b"))
    with pytest.warns(UserWarning, match="line 3: the label 'spam' is not among the model's"):
        assert classified(tmp_path, ["NEG", "spam"], model=model) == ([0, 1], ("NEG", "spam"))


def test_spellings_of_a_label_and_a_repeated_header_make_no_classes(tmp_path):
    with pytest.warns(UserWarning) as caught:
        assert classified(tmp_path, ["pos", "neg", "label", "Pos", " pos "], classes=2) == (
            [1, 0, 1, 1],
            ("neg", "pos"),
        )
    assert re.search(
        "'pos' and 'Pos'.*line 4: left out, since it repeats the header", " ".join(str(w.message) for w in caught)
    )


def test_class_names_stored_in_a_table(tmp_path):
    import datasets

    kinds = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=["worse", "better"]))
    datasets.Dataset.from_dict({"text": ["a"], "label": [1]}, kinds).to_parquet(tmp_path / "a.parquet")
    samples = dataset(tmp_path / "a.parquet", objective="classification")
    assert (everything(samples)[1].tolist(), samples.facts.classes) == ([1], ("worse", "better"))


def test_the_hash_follows_the_tokens_and_not_the_file(tmp_path):
    def content(name, text, **options):
        return dataset(written(tmp_path / name, text), **options).facts.content

    pairs = json_lines([{"prompt": "Q", "completion": "A"}, {"prompt": "R", "completion": "B"}])
    assert content("a.jsonl", pairs) == content("a.csv", "prompt,completion\r\nQ,A\r\nR,B\r\n")
    assert content("a.jsonl", pairs) != content("a.jsonl", pairs.replace("B", "C"))
    assert (
        content("a.txt", "one\ntwo three") == content("b.txt", "one\r\ntwo three") != content("a.txt", "one\ntwo there")
    )


def test_the_examples_in_the_docs(tmp_path):
    examples = re.findall(r"```json\n(.*?)```", (ROOT / "docs/data.md").read_text(), re.DOTALL)
    records = [json.loads(line) for example in examples for line in example.splitlines()]
    assert len(records) > 10
    for record in records:
        classes = isinstance(record.get("label"), str)
        options = {"objective": "classification"} if classes else {"preferred": bool({"label", "chosen"} & set(record))}
        text = "".join(read(tmp_path, record, **options, seq_len=2 if set(record) == {"text"} else 200))
        assert "«" in text


@needs_sft
@pytest.mark.parametrize(
    ("name", "records", "samples", "calls"),
    [
        pytest.param("alpaca_en_demo.json", 999, 999, 0, marks=pytest.mark.thorough),
        pytest.param("glaive_toolcall_en_demo.json", 300, 300, 211, marks=pytest.mark.thorough),
        ("reason_tool_use_demo_50.jsonl", 50, 50, 68),
        ("kto_en_demo.json", 40, None, 0),
        ("dpo_en_demo.json", 20, 20, 0),
    ],
)
def test_real_files(name, records, samples, calls):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        built = dataset(SFT / name, tokenizer=SMOL, seq_len=16384, preferred=name[:3] in ("kto", "dpo"))
    assert all(re.search("no place for|labelled as bad", str(warning.message)) for warning in caught)
    stored = [] if name.endswith("l") else json.loads((SFT / name).read_text())
    texts = shown(built)
    learned = ["".join(re.findall("«(.*?<\\|im_end\\|>\n)»", text, re.DOTALL)) for text in texts]
    assert (built.counts.records, len(built)) == (records, samples or sum(record["label"] for record in stored))
    assert sum(text.count('<tool_call>\n{"name"') for text in learned) == calls
    for record, text, answer in zip([r for r in stored if r.get("label", True)], texts, learned, strict=False):
        assert record.get("input", "") in text and (
            "tools" not in record or ("<tools>" in text) == (record["tools"] != "[]")
        )
        if "chosen" in record:
            assert answer == record["chosen"]["value"] + "<|im_end|>\n"
