"""Files as other tools write them, and the marks that say what is not to be learned."""

import json
import re

import pytest

from optforge import RecipeError
from optforge.data.summary import figures
from tests.data.test_records import BRIEF, chat
from tests.data_helpers import GPT2, SMOL, dataset, json_lines, shown, splits, written

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
QUESTION = {"role": "user", "content": "Sky?"}
BLUE = "user: Sky?|assistant: «Blue.|»"
BRIEFLY_BLUE = "system: Be brief.|" + BLUE


def answer(content, **more):
    return {"role": "assistant", "content": content, **more}


def vertex(role, *parts):
    return {"role": role, "parts": [part if isinstance(part, dict) else {"text": part} for part in parts]}


def reply(text, rank, *replies, role="assistant", **more):
    return {"role": role, "text": text, "rank": rank, "replies": list(replies), **more}


def read(tmp_path, *records, **options):
    options = {"tokenizer": SMOL, "template": BRIEF, "seq_len": 200} | options
    samples = dataset(written(tmp_path / "a.jsonl", json_lines(records)), **options)
    return [text.replace("<|im_end|>", "|") for text in shown(samples)]


PLAIN_FORMS = {
    "Vertex AI": (
        {
            "systemInstruction": vertex("system", "Be brief."),
            "contents": [vertex("user", "Sky?"), vertex("model", "Blue.")],
        },
        BRIEFLY_BLUE,
    ),
    "Bedrock": (
        {
            "schemaVersion": "bedrock-conversation-2024",
            "system": [{"text": "Be brief."}],
            "messages": [{"role": "user", "content": [{"text": "Sky?"}]}, answer([{"text": "Blue."}])],
        },
        BRIEFLY_BLUE,
    ),
    "ms-swift's pairs": (
        {"system": "Be brief.", "conversation": [{"human": "Sky?", "assistant": "Blue."}]},
        BRIEFLY_BLUE,
    ),
    "ms-swift's query": ({"system": "Be brief.", "query": "Sky?", "response": "Blue."}, BRIEFLY_BLUE),
    "XTuner": ({"conversation": [{"system": "Be brief.", "input": "Sky?", "output": "Blue."}]}, BRIEFLY_BLUE),
    "Pygmalion": ({"conversations": [{"role": "user", "value": "Sky?"}, {"role": "model", "value": "Blue."}]}, BLUE),
    "Metharme": ({"prompt": "Sky?", "generation": "Blue."}, BLUE),
    "CAMEL": ({"message_1": "Sky?", "message_2": "Blue."}, BLUE),
    "segments": (
        {"segments": [{"label": False, "text": "Q: Sky?\n"}, {"label": True, "text": "Blue."}]},
        "Q: Sky?\n«Blue.»",
    ),
    "no images": ({"messages": chat("Sky?", "Blue."), "images": [], "audio": None}, BLUE),
}
PREFERENCES = {
    "OpenAI": {
        "input": {"messages": [QUESTION], "tools": [], "parallel_tool_calls": True},
        "preferred_output": [answer("Blue.")],
        "non_preferred_output": [answer("Red.")],
    },
    "Vertex AI": {
        "contents": [vertex("user", "Sky?")],
        "completions": [
            {"score": 0, "completion": vertex("model", "Red.")},
            {"score": 1, "completion": vertex("model", "Blue.")},
        ],
    },
    "ms-swift": {"messages": chat("Sky?", "Blue."), "rejected_response": "Red."},
    "ms-swift's messages": {"messages": chat("Sky?", "Blue."), "rejected_messages": chat("Sky?", "Red.")},
    "ms-swift's query": {"query": "Sky?", "response": "Blue.", "rejected_response": "Red."},
    "LLaMA-Factory": {"chosen_messages": chat("Sky?", "Blue."), "rejected_messages": chat("Sky?", "Red.")},
}


@pytest.mark.parametrize("name", PLAIN_FORMS)
def test_a_form_of_another_tool(tmp_path, name):
    record, expected = PLAIN_FORMS[name]
    assert read(tmp_path, record) == [expected]


@pytest.mark.parametrize("name", PREFERENCES)
def test_preferences_are_refused_with_advice_that_works(tmp_path, name):
    with pytest.raises(RecipeError, match=r"Use method=dpo .* or data\.preferred=true"):
        read(tmp_path, PREFERENCES[name])
    assert read(tmp_path, PREFERENCES[name], preferred=True) == [BLUE]


def test_a_tree_of_messages_gives_its_best_thread(tmp_path):
    unanswered = reply("Why?", None, role="prompter")
    follow_up = reply("Grass?", None, reply("Green.", 0, unanswered), role="prompter")
    replies = [reply("Red.", 2), reply("Spam.", 0, deleted=True), reply("Blue.", 1, unanswered, follow_up)]
    tree = {"message_tree_id": "t1", "prompt": reply("Sky?", None, *replies, role="prompter")}
    with pytest.warns(UserWarning, match="best-ranked"):
        assert read(tmp_path, tree) == [BLUE + "user: Grass?|assistant: «Green.|»"]


def test_the_calls_of_vertex_and_of_ms_swift(tmp_path):
    call = {"name": "add", "args": {"a": 1}}
    result = {"functionResponse": {"name": "add", "response": {"sum": 2}}}
    contents = [
        vertex("user", "Q"),
        vertex("model", {"functionCall": call}),
        vertex("user", result),
        vertex("model", "A"),
    ]
    (text,) = read(tmp_path, {"contents": contents, "tools": [{"functionDeclarations": [{"name": "add"}]}]})
    assert text.endswith(
        '"function": {"name": "add"}}]]user: Q|assistant: «add{"a": 1}|»tool: {"sum": 2}|assistant: «A|»'
    )

    calls = [{"role": "tool_call", "content": json.dumps(call)}] * 2
    assert read(tmp_path, {"messages": [*chat("Q", "So:"), *calls]}) == [
        'user: Q|assistant: «So:add{"a": 1}add{"a": 1}|»'
    ]


@pytest.mark.parametrize(
    "mark",
    [
        *({name: False} for name in ("loss", "train", "training", "trainable", "loss_mask")),
        *({name: 0} for name in ("weight", "loss_weight", "loss_scale")),
        *({"masked": True}, {"Loss": "false"}, {"weight": 1, "loss": False}),
    ],
    ids=str,
)
def test_a_marked_answer_is_only_shown(tmp_path, mark):
    messages = [QUESTION, answer("Red.", **mark), QUESTION, answer("Blue.")]
    assert read(tmp_path, {"messages": messages}) == ["user: Sky?|assistant: Red.|" + BLUE]


def test_a_marked_record_is_left_out_and_counted(tmp_path):
    records = [{"prompt": "Sky?", "answer": "Red.", "weight": 0}, {"prompt": "Sky?", "answer": "Blue.", "weight": 1}]
    with pytest.warns(UserWarning, match="line 1: left out, since 'weight' marks it"):
        assert read(tmp_path, *records) == [BLUE]


PARTS = [{"type": "text", "text": "Not red,", "train": False}, {"type": "text", "text": " but blue."}]
DETAILS = [{"begin_offset": 0, "end_offset": 7, "train": False}, {"begin_offset": 8, "end_offset": 17, "train": True}]


@pytest.mark.parametrize("message", [answer(PARTS), answer("Not red, but blue.", train_detail=DETAILS)])
def test_a_marked_part_is_only_shown(tmp_path, message):
    earlier = chat("Not red,", "Not red, ever.")  # the same words must not be taken for the part
    expected = "user: Not red,|assistant: «Not red, ever.|»user: Sky?|assistant: Not red,« but blue.|»"
    assert read(tmp_path, {"messages": [*earlier, QUESTION, message]}) == [expected]
    without_template = read(tmp_path, {"prompt": "Sky?", "completion": [message]}, tokenizer=GPT2, template=None)
    assert without_template == ["Sky?\nNot red,« but blue.<|endoftext|>»"]


def test_marked_reasoning_is_only_shown(tmp_path):
    parts = [{"type": "reasoning", "value": "Look up", "loss_weight": 0}, {"type": "text", "value": "Blue."}]
    assert read(tmp_path, {"messages": [QUESTION, answer(parts)]}) == ["user: Sky?|assistant: «(»Look up«)Blue.|»"]


@pytest.mark.parametrize(
    "media",
    [
        {"images": ["a.jpg"]},
        {"image": "000123"},
        {"audios": ["0001"]},
        {"video_path": "clips/1"},
        {"scan": "pages/1.PNG"},
        {"speech": {"array": [0.0], "sampling_rate": 16000}},
    ],
    ids=str,
)
@pytest.mark.parametrize("record", [{"messages": chat("Sky?", "Blue.")}, {"text": "The sky is blue. " * 80}])
def test_media_are_refused_with_advice_that_works(tmp_path, record, media):
    with pytest.raises(RecipeError, match=r"has images|holds (images|audio|video)") as refusal:
        read(tmp_path, record | media)
    ignored = re.search(r"data\.ignore_fields=\[(\w+)\]", str(refusal.value))[1]
    assert read(tmp_path, record | media, ignore_fields=(ignored,)) == read(tmp_path, record)


def test_images_in_a_message_are_refused_for_a_model_of_text(tmp_path):
    with pytest.raises(RecipeError, match="line 1: the record has images, and this model reads only text"):
        read(tmp_path, {"messages": [QUESTION | {"images": ["aGk="]}, answer("Blue.")]})


def test_every_field_that_a_refusal_offers_is_accepted(tmp_path):
    record = {"about": {"id": 1}, "scores": [1, 2], "dialog": chat("Sky?", "Blue.")}
    with pytest.raises(RecipeError, match=r"Set data\.field\. .*from: dialog\.$"):
        read(tmp_path, record)
    assert read(tmp_path, record, field="dialog") == [BLUE]

    record = {"prompt": "Sky?", "about": {"id": 1}, "said": "Blue."}
    with pytest.raises(RecipeError, match=r"Set data\.target_field\. .*from: said\.$"):
        read(tmp_path, record)
    assert read(tmp_path, record, target_field="said") == [BLUE]

    with pytest.raises(RecipeError, match="no other field holds text"):
        read(tmp_path, {"about": {"id": 1}})


@pytest.mark.parametrize("streaming", [False, True])
def test_empty_records_give_the_clean_result(tmp_path, streaming):
    record = {"prompt": "Sky?", "answer": "Blue."}
    found = read(tmp_path, {}, record, None, {"prompt": None, "answer": None}, streaming=streaming)
    assert set(found) == {BLUE} and (streaming or len(found) == 1)


TITLES = [
    "Sky facts\n",
    "Sky facts,\n,\n",
    "Exported on 1 May, 2024\nSource: a survey; by us\n\n",
    'A "quoted title\n',
    "Question\n",
]


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize(("name", "separator"), [("a.csv", ","), ("a.csv", ";"), ("a.tsv", "\t")])
@pytest.mark.parametrize("title", TITLES)
def test_a_title_gives_the_clean_result(tmp_path, title, name, separator, streaming):
    table = "Question,Answer\nSky?,Blue.\nanswer,text\n".replace(",", separator)
    options = {"tokenizer": SMOL, "template": BRIEF, "seq_len": 64, "streaming": streaming}
    clean = shown(dataset(written(tmp_path / "clean" / name, table), **options))
    with pytest.warns(UserWarning, match="read as the header"):
        assert shown(dataset(written(tmp_path / name, title + table), **options)) == clean


def test_a_title_above_columns_that_the_user_names(tmp_path):
    path = written(tmp_path / "a.csv", "Sky facts, 2024\nasked,said\nSky?,Blue.\n")
    with pytest.warns(UserWarning, match="line 2: This line is read as the header"):
        samples = dataset(path, tokenizer=SMOL, template=BRIEF, seq_len=64, field="asked", target_field="said")
    assert shown(samples) == [BLUE.replace("|", "<|im_end|>")]


def test_a_row_of_data_is_not_taken_for_the_header(tmp_path):
    path = written(tmp_path / "a.csv", "utterance,intent\nHello,greeting\nSend a note,text\nBye,greeting\n")
    with pytest.raises(RecipeError, match="line 2: no field is named"):
        dataset(path)


def test_no_record_is_cut_unless_it_passes_the_context(tmp_path):
    records = [{"prompt": "Q", "answer": "a" * length} for length in (300, 700, 20)]
    path = written(tmp_path / "a.jsonl", json_lines(records))
    samples = dataset(path, seq_len=None, model={"context": 1024})
    assert samples.seq_len == 701 and samples.counts.cut == 0
    assert samples.batch([2])[0].shape == (1, 21)
    assert dataset(path, seq_len=None, model={"context": 4096}, pack=True).batch([0])[1].shape == (1, 1024)

    with pytest.warns(UserWarning, match=r"1 record.* past the model's context of 512\. The first is .*line 2"):
        train, _ = splits(path, seq_len=None, model={"context": 512})
    assert train.seq_len == 512 and figures(train, None)["sources"][0]["cut"] == 1


def test_the_length_that_a_warning_advises_is_accepted(tmp_path):
    path = written(tmp_path / "a.jsonl", json_lines([{"prompt": "Q", "answer": "a" * 700}]))
    for context in (512, 1024):
        with pytest.warns(UserWarning) as caught:
            dataset(path, seq_len=64, model={"context": context})
        advised = int(re.search(r"seq_len=(\d+) holds", str(caught[0].message))[1])
        assert advised == min(context, 701)


def test_the_largest_weights_of_a_mix_keep_their_shares(tmp_path):
    mix = [{"path": str(written(tmp_path / f"{name}.txt", "text " * 50)), "weight": 1e308} for name in "ab"]
    assert dataset(None, mix=tuple(mix)).shares == {"a": 0.5, "b": 0.5}
