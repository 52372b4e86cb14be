"""Chats with images give the tokens and the pixels of the model's own processor, however they are stored."""

import base64
import dataclasses
import functools
import http.server
import io
import json
import os
import re
import shutil
import threading
import zipfile
from unittest import mock

import datasets
import pandas as pd
import pytest
import torch
from PIL import Image

from optforge import RecipeError
from optforge.data.splits import build_data
from optforge.interface import Interface
from optforge.methods.sft import Supervised
from optforge.models.processor import HubProcessor
from optforge.models.tokenizer import load_tokenizer
from optforge.recipe.data import DataSettings
from tests import image_families
from tests.data_helpers import as_lists, everything, json_lines, shown, written
from tests.families import IMAGE
from tests.helpers import ROOT
from tests.image_families import as_processed, chats, chats_file, picture

FAMILIES = ("gemma3", "gemma4", "qwen3_vl", "qwen2_5_vl", "qwen3_5", "mistral3", "llama4", "llava")
CAT = picture(1)
DOG = picture(2, (16, 32))


def text(words):
    return {"type": "text", "text": words}


def image(picture):
    return {"type": "image", "image": picture}


def message(role, *parts):
    return {"role": role, "content": list(parts)}


def asking(*parts, **fields):
    return {"messages": [message("user", *parts), {"role": "assistant", "content": "A cat."}], **fields}


def sharegpt(question, **fields):
    return {"conversations": [{"from": "human", "value": question}, {"from": "gpt", "value": "A cat."}], **fields}


def png(picture):
    stream = io.BytesIO()
    picture.save(stream, "PNG")
    return stream.getvalue()


WHAT = text("What?")
BASE64 = base64.b64encode(png(CAT)).decode()
URI = f"data:image/png;base64,{BASE64}"
ABOUT_THE_CAT = [message("user", image(CAT), WHAT), message("assistant", text("A cat."))]
TWO_TURNS = [
    message("user", text("Look "), image(CAT), text(" here.")),
    message("assistant", text("A cat.")),
    message("user", text("And?"), image(DOG)),
    message("assistant", text("A cat.")),
]


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    """Gives a function that builds the training set of a file, for a family's processor."""
    root = tmp_path_factory.mktemp("processors")

    @functools.cache
    def interface_of(family):
        folder = str(root / family)
        image_families.processor(family).save_pretrained(folder)
        processor = HubProcessor(folder, None, IMAGE)
        return Interface("causal", tokenizer=lambda: load_tokenizer(folder), processor=processor)

    def read(path, family="qwen3_vl", seq_len=None, method=None, **settings):
        settings = DataSettings(**{"kind": "text", "path": str(path), "val_fraction": 0, **settings})
        return build_data(settings, interface_of(family), seq_len, 0, method or Supervised()).train

    return read


@pytest.fixture
def stored(tmp_path):
    """Gives a function that writes records beside cat.png and dog.png."""
    written(tmp_path / "cat.png", png(CAT))
    written(tmp_path / "dog.png", png(DOG))
    return lambda *records: written(tmp_path / "chats.jsonl", json_lines(records))


def assert_as_processed(samples, index, family, chat):
    expected = as_processed(family, chat)
    inputs, labels = samples.batch([index])
    inputs = inputs if isinstance(inputs, dict) else {"input_ids": inputs}
    length = expected["input_ids"].shape[1] - 1
    assert len(samples.sample(index).ids) == length
    assert labels[:, :length].tolist() == expected.pop("labels")[:, 1:].tolist()
    if "pixel_values" in expected:
        assert set(inputs) == set(expected)
    for name, given in inputs.items():
        if expected[name].shape == (1, length + 1):
            assert given[:, :length].tolist() == expected[name][:, :-1].tolist(), name
        else:
            assert torch.equal(given, expected[name]), name


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_gets_what_its_processor_gives_with_only_the_answers_learned(tmp_path, read, family):
    given = chats() + ([] if family == "qwen3_5" else [TWO_TURNS])
    samples = read(chats_file(tmp_path / "chats.jsonl", given=given), family)
    for index, chat in enumerate(given):
        assert_as_processed(samples, index, family, chat)

    inputs, _ = samples.batch(range(4))
    for name, expected in image_families.batch(family).items():
        if "pixel" in name or "image" in name:
            assert torch.equal(inputs[name], expected), name


@pytest.mark.parametrize("family", ["gemma3", "llava", "llama4", "mistral3", "qwen3_vl"])
def test_reading_computes_the_pixels_once_for_each_size(tmp_path, read, family):
    given = [[message("user", text("?" * n), image(picture(n, (40, 24)))), ABOUT_THE_CAT[1]] for n in range(1, 4)]
    image_processor = type(image_families.processor(family).image_processor)
    preprocess = image_processor.preprocess
    with mock.patch.object(image_processor, "preprocess", autospec=True, side_effect=preprocess) as counted:
        samples = read(chats_file(tmp_path / "chats.jsonl", given=given), family)
    assert counted.call_count == 1
    for index, chat in enumerate(given):
        assert_as_processed(samples, index, family, chat)


def test_an_answer_with_a_sample_of_its_own_has_only_the_images_before_it(tmp_path, read):
    samples = read(chats_file(tmp_path / "chats.jsonl", given=[TWO_TURNS]), "qwen3_5")
    assert_as_processed(samples, 0, "qwen3_5", TWO_TURNS[:2])
    assert [len(samples.sample(index).images.files) for index in range(len(samples))] == [1, 2]
    assert shown(samples)[1].count("«") == 1


FORMS = {
    "openai": asking({"type": "image_url", "image_url": {"url": URI, "detail": "high"}}, WHAT),
    "openai, a path": asking({"type": "image_url", "image_url": "cat.png"}, WHAT),
    "responses": asking({"type": "input_image", "image_url": URI}, WHAT),
    "transformers": asking({"type": "image", "url": "cat.png"}, WHAT),
    "base64": asking({"type": "image", "base64": BASE64.rstrip("=")}, WHAT),
    "qwen": asking({"image": "./cat.png"}, {"text": "What?"}),
    "anthropic": asking({"type": "image", "source": {"type": "base64", "data": BASE64}}, WHAT),
    "bedrock": asking({"image": {"format": "png", "source": {"bytes": BASE64}}}, {"text": "What?"}),
    "vertex": asking({"inlineData": {"mimeType": "image/png", "data": BASE64}}, {"text": "What?"}),
    "trl": asking({"type": "image", "text": None}, WHAT, images=["cat.png"]),
    "llama-factory": sharegpt("<image>What?", images=["cat.png"]),
    "llava": sharegpt("<image>\nWhat?", image="cat.png", id=7),
    "no placeholder": sharegpt("What?", image_path=".\\cat.png"),
    "image folder": {"file_name": "cat.png", "question": "What?", "answer": "A cat."},
    "alpaca": {"instruction": "<image>What?", "input": "", "output": "A cat.", "images": '["cat.png"]'},
    "ollama": {"messages": [{"role": "user", "content": "What?", "images": [BASE64]}, ABOUT_THE_CAT[1]]},
}


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_sample(read, stored, form):
    assert_as_processed(read(stored(FORMS[form])), 0, "qwen3_vl", ABOUT_THE_CAT)


def test_images_fill_their_places_in_order_or_by_their_index(read, stored):
    chat = [message("user", text("Is "), image(DOG), text(" like "), image(CAT)), ABOUT_THE_CAT[1]]
    by_index = [text("Is "), {"type": "image", "index": 1}, text(" like "), {"type": "image", "index": 0}]
    records = [
        sharegpt("Is <image> like <image>", images=["dog.png", "cat.png"]),
        asking(*by_index, images=["cat.png", "dog.png"]),
    ]
    samples = read(stored(*records))
    for index in range(2):
        assert_as_processed(samples, index, "qwen3_vl", chat)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("kind", ["parquet", "saved", "csv", "zip", "folder"])
def test_every_kind_of_file_gives_the_same_sample(tmp_path, read, stored, kind, streaming):
    columns = {"question": ["What?"], "answer": ["A cat."]}
    table = datasets.Dataset.from_dict(columns | {"images": [[CAT]]})
    path = tmp_path / f"data.{kind}"
    if kind == "parquet":
        table.to_parquet(path)
    elif kind == "saved":
        table.save_to_disk(path)
    elif kind == "csv":
        pd.DataFrame(columns | {"images": [["cat.png"]]}).to_csv(path, index=False)
    else:
        written(tmp_path / "data.folder" / "chats.jsonl", json_lines([sharegpt("What?", image="pictures/a.png")]))
        written(tmp_path / "data.folder" / "pictures" / "a.png", png(CAT))
        with zipfile.ZipFile(tmp_path / "data.zip", "w") as archive:
            for name in ("chats.jsonl", "pictures/a.png"):
                archive.write(tmp_path / "data.folder" / name, name)
    assert_as_processed(read(path, streaming=streaming), 0, "qwen3_vl", ABOUT_THE_CAT)


def test_the_settings_name_the_field_and_the_folder_and_shrink_large_images(tmp_path, read):
    written(tmp_path / "elsewhere" / "big.png", png(CAT.resize((96, 64))))
    file = written(tmp_path / "chats.jsonl", json_lines([sharegpt("What?", scan="big.png")]))
    samples = read(file, image_field="scan", image_folder=str(tmp_path / "elsewhere"), max_image_pixels=24 * 16)
    shrunk = CAT.resize((96, 64)).resize((24, 16))
    assert_as_processed(samples, 0, "qwen3_vl", [message("user", image(shrunk), WHAT), ABOUT_THE_CAT[1]])


def test_a_path_finds_its_file_however_its_accents_are_stored(tmp_path, read, stored):
    written(tmp_path / "caf\u00e9.png", png(CAT))
    assert_as_processed(read(stored(sharegpt("What?", image="cafe\u0301.png"))), 0, "qwen3_vl", ABOUT_THE_CAT)


def test_the_records_in_the_docs_are_read(tmp_path, read):
    written(tmp_path / "pictures" / "1.jpg", png(CAT))
    records = re.findall(r"```json\n(.*?)```", (ROOT / "docs/images.md").read_text(), re.DOTALL)
    first, second = shown(read(written(tmp_path / "birds.jsonl", "".join(records))))
    assert first == second and "(x6)<|vision_end|>What is this?" in first


def test_a_photo_is_turned_upright_and_made_rgb(tmp_path, read, stored):
    exif = Image.Exif()
    exif[0x0112] = 6  # The camera was held on its side.
    CAT.convert("L").rotate(90, expand=True).save(tmp_path / "photo.png", exif=exif)
    chat = [message("user", image(CAT.convert("L").convert("RGB")), WHAT), ABOUT_THE_CAT[1]]
    assert_as_processed(read(stored(sharegpt("What?", image="photo.png"))), 0, "qwen3_vl", chat)


def test_the_cache_follows_the_image_files(tmp_path, read, stored):
    file = stored(sharegpt("What?", image="cat.png"))
    first = read(file)
    assert read(file)._folder == first._folder

    shutil.copytree(tmp_path, tmp_path / "copy")
    written(tmp_path / "cat.png", png(DOG))
    with pytest.raises(RecipeError, match=r"chats\.jsonl, line 1: its images now give"):
        everything(first)
    changed = read(file)
    assert_as_processed(changed, 0, "qwen3_vl", [message("user", image(DOG), WHAT), ABOUT_THE_CAT[1]])

    # A checkpoint knows its data by this hash, wherever the files lie.
    assert read(tmp_path / "copy" / "chats.jsonl").facts.content == first.facts.content
    written(tmp_path / "cat.png", png(picture(3)))
    assert read(file).facts.content != first.facts.content
    os.remove(tmp_path / "cat.png")
    with pytest.raises(RecipeError, match=r"line 1: the image 'cat\.png' does not exist"):
        read(file)


def test_a_token_that_is_split_at_an_answer_keeps_the_image_tokens_marked(read, stored):
    """The prompt ends in a line break, and the answer begins with one. This tokenizer has one token for both."""
    template = image_families.template("gemma3").replace(" | trim", "")
    record = {"messages": json.loads(json.dumps(TWO_TURNS, default=lambda _: "cat.png"))}
    record["messages"][1]["content"] = "\nA cat."
    samples = read(stored(record), "gemma3", template=template)
    inputs, _ = everything(samples)
    assert samples.sample(0).images.added and "model\n«\nA cat." in shown(samples)[0]
    assert torch.equal(inputs["token_type_ids"].bool(), inputs["input_ids"] == IMAGE)


def test_what_a_template_lacks_is_written_into_a_message_with_images(read, stored):
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "look", "arguments": {}}}]}
    screenshot = message("tool", {"type": "image", "path": "dog.png"})
    record = asking({"type": "image", "path": "cat.png"}, WHAT, system="Be brief.")
    record["messages"][1:1] = [call, screenshot]
    no_system = image_families.LLAMA4_TEMPLATE.replace("in messages", "in messages if m.role in ('user', 'assistant')")
    with pytest.warns(UserWarning, match="has no place for system prompts"):
        (sample,) = shown(read(stored(record), "llama4", template=no_system))
    assert "user<|header_end|>\n\nBe brief.\n\n<|image_start|>" in sample
    assert "<tool_response>\n<|image_start|>" in sample and sample.count("«") == 2


def test_inspecting_counts_an_images_tokens_and_names_its_file(read, stored):
    (sample,) = shown(read(stored(FORMS["llava"])))
    assert "<|vision_start|><|image_pad|>(x6)<|vision_end|>What?" in sample
    assert sample.endswith("«A cat.<|im_end|>\n»\n[the image cat.png, 24 x 16 pixels]")


BAD_RECORDS = {
    r"the image 'bird\.png' does not exist \(looked in .*data\.image_folder": sharegpt("What?", image="bird.png"),
    r"the image cut\.png cannot be read: .*truncated": sharegpt("What?", image="cut.png"),
    r"the image chats\.jsonl cannot be read: it is not in a format": sharegpt("What?", image="chats.jsonl"),
    "more than 8 bits": sharegpt("What?", image="deep.png"),
    "the model's processor refuses it: .*aspect ratio": sharegpt("What?", image="thin.png"),
    "an embedded image cannot be read": sharegpt("What?", image=URI[:200]),
    r"placeholders for 2 image\(s\), and 'images' holds 1": sharegpt("<image><image>", images=["cat.png"]),
    r"placeholders for 1 image\(s\), and 'images' holds 2": sharegpt("<image>", images=["cat.png", "dog.png"]),
    r"placeholders for 1 image\(s\), and 'image' holds 0": sharegpt("<image>What?", image=None),
    "it has no field 'images'": asking({"type": "image"}, WHAT),
    r"it has 1 image\(s\), and 2 of the model's placeholder": sharegpt("<|image_pad|>", image="cat.png"),
    "its text has the model's token for an image": sharegpt("<|image_pad|>What?"),
    "role 'assistant' has an image": {"messages": [message("user", WHAT), message("assistant", image("cat.png"))]},
    "'input_audio'. That is audio": asking({"type": "input_audio", "input_audio": {"data": "AAAA"}}),
    "That is audio, which is not read": asking({"inlineData": {"mimeType": "audio/wav", "data": "AAAA"}}),
    "'video'. That is video": asking({"type": "video", "video": "a.mp4"}),
    "'audios' holds audio": sharegpt("<audio>What?", audios=["a.wav"]),
    "'videos' holds video": sharegpt("<video>What?", videos=["a.mp4"]),
    "'image_2' holds images, .* only from one field": sharegpt("What?", image="cat.png", image_2="dog.png"),
}


@pytest.mark.parametrize("problem", BAD_RECORDS, ids=range(len(BAD_RECORDS)))
def test_a_bad_record_is_named(tmp_path, read, stored, problem):
    written(tmp_path / "cut.png", png(CAT)[:400])
    Image.new("I;16", (16, 16), 4000).save(tmp_path / "deep.png")
    Image.new("RGB", (1, 300)).save(tmp_path / "thin.png")
    with pytest.raises(RecipeError, match=rf"chats\.jsonl, line 2: .*{problem}"):
        read(stored(FORMS["llava"], BAD_RECORDS[problem]))


@pytest.fixture
def served(tmp_path, stored):
    """Gives the URL of cat.png on a server of this test's own, and the list of the requests that it has had."""
    requests = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            requests.append(self.path)

    with http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/cat.png", requests
        server.shutdown()


@pytest.mark.parametrize("streaming", [False, True])
def test_no_url_is_fetched(tmp_path, read, stored, served, streaming):
    url, requests = served
    table = datasets.Dataset.from_dict({"question": ["What?"], "answer": ["A cat."], "image": [url]})
    with pytest.MonkeyPatch.context() as patch:  # Saving would embed the file.
        patch.setattr(datasets.Image, "embed_storage", lambda self, storage, *_, **__: storage)
        table.cast_column("image", datasets.Image()).save_to_disk(tmp_path / "saved")
    requests.clear()
    for path in (tmp_path / "saved", stored(asking({"type": "image_url", "image_url": {"url": url}}))):
        with pytest.raises(RecipeError, match=r"(row|line) 1: the image http.* is a URL, and nothing is fetched"):
            read(path, streaming=streaming)
    assert not requests


def test_a_placeholder_in_a_record_with_no_field_of_images_is_text(read, stored):
    with pytest.warns(UserWarning, match="line 1: A question has the placeholder <image> with no image"):
        assert "SVG's <image>?" in shown(read(stored(sharegpt("SVG's <image>?"))))[0]


def test_a_template_that_shows_no_image_is_refused(read, stored):
    with pytest.raises(RecipeError, match=r"line 1: the chat template shows 0 of its 1 image\(s\)"):
        read(stored(FORMS["llava"]), template=image_families.LLAMA4_TEMPLATE.replace("<|image|>", ""))


def test_a_record_is_cut_in_its_answer_but_never_inside_an_image(read, stored):
    short = sharegpt("What?", image="cat.png")
    whole = read(stored(short)).sample(0)
    seq_len = len(whole.ids) - 3
    file = stored(short, sharegpt("?" * (seq_len - 12) + "<image>", image="cat.png"))
    with pytest.warns(UserWarning) as caught:
        samples = read(file, seq_len=seq_len)
    assert any("line 2: seq_len" in str(each.message) and "end of an image" in str(each.message) for each in caught)
    assert len(samples) == 1 and as_lists(samples.sample(0)) == tuple(row[:seq_len] for row in as_lists(whole))
    assert everything(samples)[0]["mm_token_type_ids"].shape == (1, seq_len)

    with pytest.raises(RecipeError, match=r"seq_len=\d+ holds them all.*line 1: .*before the end of an image"):
        read(stored(short), seq_len=9)


@pytest.mark.parametrize("streaming", [False, True])
def test_packing_is_refused_for_images_and_not_for_text(read, stored, streaming):
    assert len(read(stored(sharegpt("What?")), pack=True, streaming=streaming, seq_len=64))
    with pytest.raises(RecipeError, match=r"line 1: the record has images.*Use data\.pack=false"):
        read(stored(FORMS["llava"]), pack=True, streaming=streaming, seq_len=64)


@pytest.mark.parametrize("form", ["openai", "trl", "no placeholder"])
def test_a_method_for_text_is_refused_with_advice_that_works(read, stored, form):
    @dataclasses.dataclass(frozen=True)
    class OfText(Supervised):
        takes_images = False

    file = stored(FORMS[form])
    with pytest.raises(RecipeError, match=r"line 1: .*learns only from text.*data\.ignore_fields=\[images\]"):
        read(file, method=OfText())
    without = read(file, method=OfText(), ignore_fields=("images",))
    assert_as_processed(without, 0, "qwen3_vl", [message("user", WHAT), ABOUT_THE_CAT[1]])
