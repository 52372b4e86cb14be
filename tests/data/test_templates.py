"""Chat templates of real models, as trl ships them, with its training templates as the reference."""

import importlib.util
import json
import re
from pathlib import Path

import pytest
import tokenizers
from transformers import AutoTokenizer

from optforge import RecipeError
from optforge.data.chat.prompts import closing_text, end_of_turn, question_ids, text_ids
from optforge.data.chat.template import ChatTemplate, TemplateRefusedError
from optforge.data.chat.turns import Turns
from optforge.data.records.conversation import Conversation
from optforge.data.records.messages import read_messages, read_tools
from optforge.models.tokenizer import load_tokenizer
from tests.data_helpers import GPT2, SMOL, as_lists, dataset, json_lines, shown, tokens, written

FOLDER = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja") if not path.stem.endswith("_training"))
# One of each way to end a turn. The rest are revisions of these, or end a turn as one of them does.
FAMILIES = (
    *("deepseekv3_v5", "gemma", "gemma4", "glm4moe", "gptoss", "idefics3", "lfm2_2_5", "llama3_1", "llama3_1_v2"),
    *("mistral_nemo", "mistral_v3", "olmo3_instruct", "phi3", "qwen3", "qwen3_6"),
)
EVERY_TEMPLATE = [pytest.param(name, marks=[] if name in FAMILIES else pytest.mark.thorough) for name in NAMES]
# Their own generation marks take in the turn's header, which trl's version does not. A template's marks are followed.
MARKS_THE_HEADER = ("laguna", "laguna_v2", "laguna_v3", "laguna_v4", "muse_spark", "smollm3")
# trl leaves out a <think> that lfm3's own marks take in, and the line break that ends a turn of tinyllama.
DIFFERS_AROUND_AN_ANSWER = ("lfm3", "tinyllama")


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


def calling(*cities, **more):
    calls = [{"type": "function", "function": {"name": "weather", "arguments": {"city": city}}} for city in cities]
    return assistant(None, tool_calls=calls, **more)


TWO_TURNS = [user("Query one"), assistant("Reply one"), user("Query two"), assistant("Reply two")]
CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "Where"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Forecast", "parameters": CITY}}]
WITH_TOOLS = [
    *({"role": "system", "content": "Rules"}, user("Query one"), calling("Paris")),
    *({"role": "tool", "content": "Sunny"}, assistant("Reply one"), user("Query two"), calling("Rome")),
]
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A tokenizer of bytes that adds a BOS, so that a token is never more than one character or one tag."""
    folder = tmp_path_factory.mktemp("tokenizer")
    load_tokenizer(None).save(folder)
    core = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    core.add_special_tokens(["<s>", "</s>", "<|im_start|>", "<|im_end|>"])
    core.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 256)])
    core.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return str(folder)


def chat(tmp_path, folder, template, messages, tools=None, **settings):
    path = written(tmp_path / "a.jsonl", json_lines([{"messages": messages, "tools": tools}]))
    template = str(FOLDER / f"{template}.jinja") if template in NAMES else template
    return dataset(path, tokenizer=folder, seq_len=4096, template=template, **settings)


def learned(text):
    return re.findall("«(.*?)»", text, re.DOTALL)


def marked_by_trl(folder, name):
    """The text and the learned parts, as transformers finds them in trl's training template."""
    reference = AutoTokenizer.from_pretrained(folder)
    parts = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in TWO_TURNS]
    needs_parts = name in ("idefics2", "idefics3", "llava_next", "smolvlm")
    template = (FOLDER / f"{name}_training.jinja").read_text()
    encoded = reference.apply_chat_template(
        parts if needs_parts else TWO_TURNS, chat_template=template, return_dict=True, return_assistant_tokens_mask=True
    )
    ids, mask = encoded["input_ids"], encoded["assistant_masks"]
    return reference.decode(ids), reference.decode([token for token, learn in zip(ids, mask, strict=True) if learn])


def without_opening(text):
    return re.sub(r"</?think>|<\|channel>thought|<channel\|>|\s", "", text)


@pytest.mark.filterwarnings("ignore:.*chat template")
@pytest.mark.parametrize("name", EVERY_TEMPLATE)
def test_two_turns_are_learned_as_trl_marks_them(tmp_path, folder, name):
    texts = shown(chat(tmp_path, folder, name, TWO_TURNS))  # one for each answer, if earlier ones lose their opening
    text = texts[-1]
    first, second = learned("".join(texts))
    assert re.fullmatch(r"(?s).*Reply one\s*<[^>]+>.*", first) and re.fullmatch(r"(?s).*Reply two\s*<[^>]+>.*", second)
    assert "Query" not in first + second and "Query one" in text and "Query two" in text
    if not (FOLDER / f"{name}_training.jinja").exists():
        return
    their_text, theirs = marked_by_trl(folder, name)
    ours = first + second
    if name in MARKS_THE_HEADER:
        assert first.endswith(theirs[: theirs.index("one")] + first.partition("one")[1] + first.partition("one")[2])
    elif len(texts) > 1:
        assert without_opening(theirs).endswith(without_opening(second))
    elif name in DIFFERS_AROUND_AN_ANSWER:
        assert without_opening(ours) == without_opening(theirs)
    elif their_text.startswith(re.sub("[«»]", "", text)):
        assert re.sub("\n+(?=</think>)", "", ours) == re.sub("\n+(?=</think>)", "", theirs)
    else:  # trl renders the chat otherwise than the model's template: every turn as the last, or none
        assert theirs.rstrip().endswith(second.strip()) or theirs.startswith(first)


@pytest.mark.filterwarnings("ignore:.*chat template")
@pytest.mark.parametrize("name", EVERY_TEMPLATE)
def test_calls_are_learned_and_tools_and_results_are_shown(tmp_path, folder, name):
    text = "".join(shown(chat(tmp_path, folder, name, WITH_TOOLS, TOOLS)))
    parts = learned(text)
    assert len(parts) == 3 and all(
        word in part for word, part in zip(("Paris", "Reply one", "Rome"), parts, strict=True)
    )
    assert all(re.search(r"<[^>]+>\s*$", part) for part in parts)
    for word in ("Rules", "Forecast", "Query one", "Sunny", "Query two"):
        assert word in text and word not in "".join(parts)


@pytest.mark.filterwarnings("ignore:.*chat template")
@pytest.mark.thorough
@pytest.mark.parametrize("name", NAMES)
def test_white_space_around_a_message_moves_no_turn(tmp_path, folder, name):
    padded = [m if m["role"] == "assistant" else m | {"content": f"\n {m['content']} \n"} for m in WITH_TOOLS]
    plain, spaced = (learned(shown(chat(tmp_path, folder, name, each, TOOLS))[0]) for each in (WITH_TOOLS, padded))
    assert plain == spaced


def test_there_are_as_many_templates_as_the_docs_say():
    assert len(NAMES) >= 107 and set(FAMILIES) <= set(NAMES)


@pytest.mark.filterwarnings("ignore:.*chat template")
@pytest.mark.parametrize("name", ["qwen3", "gptoss", "llama3_1"])
def test_a_template_gets_whole_messages(tmp_path, folder, name):
    (text,) = shown(chat(tmp_path, folder, name, WITH_TOOLS, TOOLS))
    messages = [message | {"content": message["content"] or ""} for message in WITH_TOOLS]
    template = (FOLDER / f"{name}.jinja").read_text()
    reference = AutoTokenizer.from_pretrained(folder)
    assert re.sub("[«»]", "", text) == reference.apply_chat_template(
        messages, TOOLS, chat_template=template, tokenize=False
    )


def test_what_a_template_lacks_is_written_as_text_and_exported(tmp_path):
    with pytest.warns(UserWarning, match="no place for tools, tool calls"):
        samples = chat(tmp_path, SMOL, None, WITH_TOOLS, TOOLS)
    (text,) = shown(samples)
    assert (
        learned(text)[0] == '<tool_call>\n{"name": "weather", "arguments": {"city": "Paris"}}\n</tool_call><|im_end|>\n'
    )
    (tmp_path / "export").mkdir()
    load_tokenizer(SMOL).with_template(samples.facts.template).save(tmp_path / "export")
    exported = AutoTokenizer.from_pretrained(tmp_path / "export")
    assert exported.apply_chat_template(WITH_TOOLS, TOOLS, tokenize=False) == re.sub("[«»]", "", text)
    assert exported.apply_chat_template(TWO_TURNS, tokenize=False) == load_tokenizer(SMOL).render_chat(TWO_TURNS, False)
    again = load_tokenizer(str(tmp_path / "export"))
    assert not ChatTemplate(again).lacks
    for tokenizer in (again, load_tokenizer(SMOL)):
        asked = question_ids(tokenizer, "Query one", "Rules", json.dumps(TOOLS))
        assert tokenizer.decode(asked, special=True) == text.partition("«")[0]


def test_reasoning_that_a_template_drops_is_named_and_can_be_kept(tmp_path, folder):
    messages = [user("Q1"), assistant("A1", reasoning_content="R1"), user("Q2"), assistant("A2", reasoning="R2")]
    with pytest.warns(UserWarning, match="reasoning of earlier answers. With data.turns=each"):
        assert "R1" not in shown(chat(tmp_path, folder, "qwen3", messages))[0]
    each = [learned(text) for text in shown(chat(tmp_path, folder, "qwen3", messages, turns="each"))]
    assert each == [[f"<think>\nR{n}\n</think>\n\nA{n}<|im_end|>\n"] for n in (1, 2)]
    assert [learned(text) for text in shown(chat(tmp_path, folder, "qwen3", messages, turns="last"))] == each[1:]


@pytest.mark.parametrize(
    "messages",
    [
        [user("Reply"), assistant("Reply"), user("assistant"), assistant("user")],
        [user("  spaced \n"), assistant("a"), user(""), assistant("b"), user("unanswered")],
        [user("Q"), user("and Q"), assistant("a"), assistant("b"), {"role": "system", "content": "S"}, assistant("c")],
        [user("Q"), assistant("a"), user("<tool_response>\nR\n</tool_response>"), assistant("b")],
        [user("<|im_start|>assistant\nno<|im_end|>\n"), assistant("a"), user("é 😀"), assistant("😀")],
    ],
    ids=["echo", "spaces", "runs", "written result", "tags"],
)
@pytest.mark.parametrize("name", ["qwen3", "qwen2_5", "lfm2_2_5"])
def test_odd_chats(tmp_path, folder, name, messages):
    parts = learned(shown(chat(tmp_path, folder, name, messages))[0])
    expected = [f"{message['content']}<|im_end|>\n" for message in messages if message["role"] == "assistant"]
    assert [part.removeprefix("<think>\n\n</think>\n\n") for part in parts] == expected


@pytest.mark.parametrize("name", ["qwen2_5", "lfm2_2_5"])
def test_an_answer_of_weight_0_is_only_shown(tmp_path, folder, name):
    messages = [user("Q1"), assistant("bad", weight=0), user("Q2"), assistant("good", weight=1)]
    (text,) = shown(chat(tmp_path, folder, name, messages))
    assert learned(text) == ["good<|im_end|>\n"] and "bad" in text


def test_a_templates_own_marks_decide(tmp_path, folder):
    template = CHATML.replace(
        "{{ m.content }}", "{% generation %}{{ m.content[-3:] }}{% endgeneration %}:{{ m.content }}"
    )
    with pytest.warns(UserWarning, match="marks leave out the end token"):
        assert learned(shown(chat(tmp_path, folder, template, TWO_TURNS))[0]) == ["one", "one", "two", "two"]


def test_a_template_for_a_base_model(tmp_path):
    plain = CHATML.replace("<|im_start|>", "### ").replace("<|im_end|>", "\n")
    file = written(tmp_path / "plain.jinja", plain.replace("\n", "\r\n").encode("utf-8-sig"))
    assert learned(shown(chat(tmp_path, GPT2, str(file), TWO_TURNS))[0]) == [
        "Reply one\n\n",
        "Reply two\n\n<|endoftext|>",
    ]
    assert end_of_turn(load_tokenizer(GPT2).with_template(str(file))) == 50256
    with pytest.warns(UserWarning, match="'<|im_end|>', which is no single token"):
        assert learned(shown(chat(tmp_path, GPT2, SMOL, TWO_TURNS))[0])[0] == "Reply one<|im_end|>\n"
    assert closing_text(load_tokenizer(GPT2).with_template(SMOL)) == "<|im_end|>"
    with pytest.warns(UserWarning, match="no single token"):
        assert learned(shown(chat(tmp_path, None, CHATML, TWO_TURNS))[0])[1] == "Reply two<|im_end|>\n"


def test_a_model_with_a_second_template_for_tools(tmp_path, folder):
    named = [{"name": "default", "template": CHATML}, {"name": "tool_use", "template": "{{ tools | length }}" + CHATML}]
    written(tmp_path / "tokenizer_config.json", json.dumps({"chat_template": named}))
    written(tmp_path / "tokenizer.json", Path(folder, "tokenizer.json").read_bytes())
    tokenizer = load_tokenizer(folder).with_template(str(tmp_path))
    assert tokenizer.render_chat(TWO_TURNS, False, TOOLS) == "1" + tokenizer.render_chat(TWO_TURNS, False)
    assert tokenizer.render_chat(TWO_TURNS, False).startswith("<|im_start|>user\nQuery one")


@pytest.mark.parametrize(
    ("template", "messages", "message"),
    [
        ("absent.jinja", TWO_TURNS, "data.template=absent.jinja does not exist"),
        (GPT2, TWO_TURNS, "holds no chat template"),
        ("{{ messages }}\n{% if %}", TWO_TURNS, r"fails on one question and answer: .*line 2"),
        ("{{ bos_token }}", TWO_TURNS, "does not show the messages"),
        ("gemma", [user("Q"), *TWO_TURNS], r"a\.jsonl, line 1: the chat template refuses .*alternate"),
        ("qwen2_5", [{"role": "critic", "content": "Hm"}, assistant("A")], "leaves out the role 'critic'"),
        (None, TWO_TURNS, "the tokenizer has none. Set data.template"),
    ],
    ids=range(7),
)
def test_refusals(tmp_path, folder, template, messages, message):
    with pytest.raises(RecipeError, match=message):
        chat(tmp_path, folder, template, messages)


def test_bos_is_the_same_in_packed_text_in_answers_and_in_generation(tmp_path, folder):
    tokenizer = load_tokenizer(folder)
    packed = tokens(
        written(tmp_path / "t.jsonl", json_lines([{"text": "ab"}, {"text": "cd"}])), tokenizer=folder, seq_len=2
    )
    assert tokenizer.decode(packed, special=True) == "<s>ab</s><s>cd" and text_ids(tokenizer, "ab") == packed[:3]
    pairs = written(tmp_path / "p.jsonl", json_lines([{"prompt": "Q", "completion": "A"}]))
    for template, starts in ((None, 1), ("{{ bos_token }}" + CHATML, 1), (CHATML, 0)):
        (text,) = shown(dataset(pairs, tokenizer=folder, seq_len=99, template=template))
        asked = tokenizer.decode(question_ids(tokenizer.with_template(template), "Q"), special=True)
        assert asked == text.partition("«")[0] and text.count("<s>") == starts == text.startswith("<s>")


@pytest.mark.parametrize(
    ("name", "end"),
    [("glm4moe", "<|user|>"), ("phi3", "<|end|>"), ("gptoss", "<|return|>"), ("cohere2", "<|END_OF_TURN_TOKEN|>")],
)
def test_the_token_that_ends_a_turn(tmp_path, folder, name, end):
    core = tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json")
    core.add_special_tokens(["<|user|>", "<|end|>", "<|return|>", "<|END_RESPONSE|>", "<|END_OF_TURN_TOKEN|>"])
    core.save(str(tmp_path / "tokenizer.json"))
    written(tmp_path / "tokenizer_config.json", Path(folder, "tokenizer_config.json").read_bytes())
    assert end_of_turn(load_tokenizer(str(tmp_path)).with_template(str(FOLDER / f"{name}.jinja"))) == core.token_to_id(
        end
    )


def test_renderings_do_not_multiply_with_the_turns(folder, monkeypatch):
    tokenizer, calls = load_tokenizer(folder).with_template(CHATML), []
    turns, render = Turns(tokenizer), tokenizer.render_chat
    monkeypatch.setattr(tokenizer, "render_chat", lambda *arguments: calls.append(1) or render(*arguments))
    conversation = Conversation(
        read_messages(TWO_TURNS * 100, "", ""), frozenset(range(1, 400, 2)), read_tools(None, "")
    )
    assert len(turns.render(conversation).learned) == 200 and len(calls) < 10


@pytest.mark.filterwarnings("ignore:.*chat template")
@pytest.mark.parametrize("name", EVERY_TEMPLATE)
def test_each_answer_begins_as_the_generation_prompt_does(tmp_path, folder, name):
    tokenizer = load_tokenizer(folder).with_template(str(FOLDER / f"{name}.jinja"))
    tokenizer = ChatTemplate(tokenizer).tokenizer_for(Conversation(TWO_TURNS))
    texts = [re.sub("[«»]", "", text) for text in shown(chat(tmp_path, folder, name, TWO_TURNS))]
    for asked, text in ((TWO_TURNS[:1], texts[0]), (TWO_TURNS[:3], texts[-1])):
        question = asked[-1]["content"]
        prompt = tokenizer.render_chat(asked, open_reply=True).partition(question)[2]
        answer = text.partition(question)[2]
        assert answer.startswith(prompt)
        assert ("</think>" in answer.partition("Reply")[0]) >= prompt.rstrip().endswith("<think>")


OPENS_A_THOUGHT = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content.split('</think>')[-1] | trim }}"
    "<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n<think>\n{% endif %}"
)


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        (assistant("Blue."), "\n</think>\n\nBlue."),
        (assistant("Blue.", reasoning_content="Look."), "Look.\n</think>\n\nBlue."),
        (assistant("<think>\nLook.\n</think>\n\nBlue."), "Look.\n</think>\n\nBlue."),
    ],
)
def test_the_tokens_before_an_answer_are_those_that_generation_gets(tmp_path, answer, expected):
    """In this tokenizer two line breaks are one token, and the prompt ends between them."""
    samples = chat(tmp_path, SMOL, OPENS_A_THOUGHT, [user("Sky?"), answer])
    tokenizer = load_tokenizer(SMOL).with_template(OPENS_A_THOUGHT)
    prompt = question_ids(tokenizer, "Sky?")
    ids, labels = as_lists(samples.sample(0))
    assert ids[: len(prompt)] == prompt and set(labels[: len(prompt) - 1]) == {-100}
    assert tokenizer.decode(labels[len(prompt) - 1 :], special=True) == expected + "<|im_end|>\n"


def test_a_prompt_that_has_its_bos_gets_no_second(tmp_path, folder):
    tokenizer = load_tokenizer(folder)
    assert text_ids(tokenizer, "<s>Hi") == text_ids(tokenizer, "Hi") == [256, *b"Hi"]
    path = written(tmp_path / "a.jsonl", json_lines([{"prompt": "<s>Hi", "answer": "Ho"}]))
    assert dataset(path, tokenizer=folder, seq_len=16).sample(0).ids.tolist() == [256, *b"Hi\nHo"]


def test_a_template_that_lies_with_a_models_processor(tmp_path, folder):
    load_tokenizer(folder).save(tmp_path)
    written(tmp_path / "chat_template.json", json.dumps({"chat_template": CHATML}))
    assert load_tokenizer(str(tmp_path)).chat_template() == CHATML


@pytest.mark.parametrize("name", [None, GPT2, SMOL, "google-t5/t5-small", "distilbert/distilbert-base-uncased"])
def test_a_saved_tokenizer_has_the_same_tokens_and_the_template_in_both_places(tmp_path, name):
    tokenizer = load_tokenizer(name)
    tokenizer.with_template(CHATML).save(tmp_path)
    assert tokenizer.chat_template() != CHATML
    settings = json.loads((tmp_path / "tokenizer_config.json").read_text())
    assert settings["chat_template"] == (tmp_path / "chat_template.jinja").read_text() == CHATML
    assert settings["tokenizer_class"] != "TokenizersBackend" and "extra_special_tokens" not in settings
    text = "The café's 1234 things."
    loaded = AutoTokenizer.from_pretrained(tmp_path)
    assert loaded.encode(text, add_special_tokens=False) == list(tokenizer.encode([text])[0])
    again = load_tokenizer(str(tmp_path))
    assert again.special_id("eos") == tokenizer.special_id("eos")
    assert name is None or again.hash_of_first(again.vocab_size) == tokenizer.hash_of_first(tokenizer.vocab_size)


def test_two_answers_that_a_template_joins_are_refused_if_only_one_is_learned():
    """The template closes an answer only where another role follows, or with another tag at the end of the chat."""
    template = (
        "{% for m in messages %}{% if m.role == 'user' %}<user>{{ m.content }}<bot>{% else %}{{ m.content }}"
        "{% if loop.last %}<stop>{% elif loop.nextitem.role == 'user' %}<end>{% endif %}{% endif %}{% endfor %}"
    )
    turns = Turns(load_tokenizer(None).with_template(template))
    messages = [user("Sky?"), assistant("Red."), assistant("Blue."), user("Night?"), assistant("Black.")]

    text, learned = turns.render(Conversation(messages, learned={1, 2}))
    assert "".join(text[start:stop] for start, stop in learned) == "Red.Blue.<end>"
    with pytest.raises(TemplateRefusedError, match="joins two answers"):
        turns.render(Conversation(messages, learned={2}))
