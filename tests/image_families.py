"""Tiny processors for the families that read images, with the chat templates that their models are published with.

The tokenizer is that of bytes, with each family's special tokens added at the ids that tests/families.py names.
"""

import copy
import functools
import importlib.util
import re
from pathlib import Path

import numpy as np
import tokenizers
import torch
import transformers
from PIL import Image
from torch.nn import functional as F
from transformers.models.llama4 import processing_llama4

from optforge.models.tokenizer import load_tokenizer
from tests import families
from tests.data_helpers import json_lines, written
from tests.families import IMAGE, IMAGE_END, IMAGE_START, PAD, VIDEO, VOCABULARY

IMAGE_FAMILIES = (*families.WITH_IMAGES, "qwen2_5_vl", "llava")
TRL_TEMPLATES = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")

# These write a chat in the form of Llama 4, but with no place for tools, and in that of LLaVA 1.5.
LLAMA4_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|header_start|>{{ m.role }}<|header_end|>\n\n"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ '<|image|>' if part.type == 'image' else part.text }}{% endfor %}{% endif %}<|eot|>{% endfor %}"
    "{% if add_generation_prompt %}<|header_start|>assistant<|header_end|>\n\n{% endif %}"
)
LLAVA_TEMPLATE = (
    "{% for m in messages %}{{ '' if m.role == 'system' else m.role | upper ~ ': ' }}"
    "{% for part in m.content | selectattr('type', 'equalto', 'image') %}<image>\n{% endfor %}"
    "{% for part in m.content | selectattr('type', 'equalto', 'text') %}{% if m.role == 'assistant' %}"
    "{% generation %}{{ part.text }} {% endgeneration %}{% else %}{{ part.text }} {% endif %}{% endfor %}{% endfor %}"
    "{% if add_generation_prompt %}ASSISTANT:{% endif %}"
)
_TEMPLATES = {
    "qwen2_5_vl": "qwen2_5_vl",
    "qwen3_vl": "qwen3_vl",
    "qwen3_5": "qwen3_5_nothink",
    "gemma3": "gemma3",
    "gemma4": "gemma4",
    "mistral3": "mistral_medium_3_5",
}


def build(name):
    """Returns the model of one of IMAGE_FAMILIES."""
    if name in families.FAMILIES:
        return families.build(name)
    text = families.tiny_config("llama").to_dict()
    if name == "llava":
        sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
        vision = {**sizes, "model_type": "clip_vision_model", "image_size": 16, "patch_size": 4}
        config = transformers.LlavaConfig(text_config=text, vision_config=vision, image_token_index=IMAGE)
    else:
        kept = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
        kept += ("num_key_value_heads", "max_position_embeddings", "bos_token_id", "eos_token_id", "pad_token_id")
        rotary = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [2, 3, 3]}
        vision = {"depth": 2, "hidden_size": 32, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": 64}
        config = transformers.Qwen2_5_VLConfig(
            text_config={key: text[key] for key in kept} | {"rope_parameters": rotary},
            vision_config=vision | {"patch_size": 4, "window_size": 16, "fullatt_block_indexes": [1]},
            image_token_id=IMAGE,
            video_token_id=VIDEO,
            vision_start_token_id=IMAGE_START,
            vision_end_token_id=IMAGE_END,
        )
    torch.manual_seed(0)
    return transformers.AutoModelForImageTextToText.from_config(config)


def template(name):
    """Returns the Jinja text of the family's chat template."""
    kind = _kind_of(name)
    if kind in _TEMPLATES:
        text = (TRL_TEMPLATES / f"{_TEMPLATES[kind]}.jinja").read_text()
        return re.sub(r"(?s)'You are Mistral.*?' -?%}", "'Be brief.' %}", text)  # Its own is past the tiny context.
    return {"llama4": processing_llama4.chat_template, "llava": LLAVA_TEMPLATE}[kind]


@functools.cache
def processor(name):
    """Returns the family's processor, under which an image has from 1 to about 30 tokens."""
    kind = _kind_of(name)
    made = _qwen(kind) if kind.startswith("qwen") else _PROCESSORS[kind]()
    made.chat_template = template(name)
    return made


def publish(folder, name):
    """Saves the family's model and its processor in `folder`."""
    build(name).save_pretrained(folder)
    processor(name).save_pretrained(folder)
    return folder


def picture(seed, size=(24, 16)):
    """Returns an RGB image of noise, with this width and height."""
    width, height = size
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8))


def chats(counts=(2, 0, 1, 1)):
    """Returns a chat in the form of transformers for each number of images. The images differ in size."""
    sizes = [(24, 16), (16, 32), (16, 16), (32, 24), (8, 16)]
    made = []
    shown = 0
    for number, count in enumerate(counts):
        parts = []
        for _ in range(count):
            parts.append({"type": "image", "image": picture(shown, sizes[shown % len(sizes)])})
            shown += 1
        question = {"role": "user", "content": [*parts, {"type": "text", "text": f"What is {number}?"}]}
        answer = {"role": "assistant", "content": [{"type": "text", "text": "Noise" + "!" * (3 * number + 1)}]}
        made.append([question, answer])
    return made


def batch(name, counts=(2, 0, 1, 1)):
    """Returns `chats` as the processor batches them, with `labels` on each sample's last few tokens."""
    options = {"padding": True, "padding_side": "right"}
    inputs = processor(name).apply_chat_template(
        chats(counts), tokenize=True, return_dict=True, return_tensors="pt", processor_kwargs=options
    )
    labels = torch.full_like(inputs["input_ids"], -100)
    for row, length in enumerate(inputs["attention_mask"].sum(1).tolist()):
        answer = slice(length - 5 - 2 * row, length)
        labels[row, answer] = inputs["input_ids"][row, answer]
    return dict(inputs.to(torch.float32)) | {"labels": labels}  # Llama 4's processor gives bf16.


def as_processed(name, chat):
    """Returns what the processor gives for one chat, with `labels` on each answer and what closes it.

    An answer's tokens are found without optforge: they are those by which the chat up to that answer is longer than
    the generation prompt before it.
    """
    made = processor(name)

    def process(messages, **options):
        return made.apply_chat_template(messages, tokenize=True, return_dict=True, return_tensors="pt", **options)

    inputs = dict(process(chat).to(torch.float32))
    is_llava = name == "llava"  # Its prompt lacks the space before an answer, and its template writes no end token.
    if is_llava:
        inputs["input_ids"] = F.pad(inputs["input_ids"], (0, 1), value=made.tokenizer.eos_token_id)
        inputs["attention_mask"] = F.pad(inputs["attention_mask"], (0, 1), value=1)
    ids = inputs["input_ids"]
    labels = torch.full_like(ids, -100)
    for index, message in enumerate(chat):
        if message["role"] == "assistant":
            start = process(chat[:index], add_generation_prompt=True)["input_ids"].shape[1] + is_llava
            stop = None if message is chat[-1] else process(chat[: index + 1])["input_ids"].shape[1]
            labels[0, start:stop] = ids[0, start:stop]
    return inputs | {"labels": labels}


def chats_file(file, counts=(2, 0, 1, 1), given=None):
    """Writes `chats`, or the `given` ones, as JSON lines, with the images as PNG files beside it."""
    records = []
    for number, chat in enumerate(copy.deepcopy(given) or chats(counts)):
        images = [part for message in chat for part in message["content"] if part["type"] == "image"]
        for index, part in enumerate(images):
            part["path"] = f"pictures/{number}-{index}.png"
            (file.parent / "pictures").mkdir(parents=True, exist_ok=True)
            part.pop("image").save(file.parent / part["path"])
        records.append({"messages": chat})
    return written(file, json_lines(records))


def _kind_of(name):
    return name.partition("-")[0].removesuffix("_moe")


def _tokenizer(by_id, others, adds_bos=False, **named):
    """`by_id` has the tokens whose ids the model's config names, and `others` those that may have any id."""
    core = tokenizers.Tokenizer.from_str(load_tokenizer(None)._core.to_str())
    by_id = {PAD: "<pad>", **dict(enumerate(others, PAD + 1)), **by_id}
    core.add_special_tokens([by_id.get(token, f"<unused{token}>") for token in range(PAD, VOCABULARY)])
    if adds_bos:
        bos = named["bos_token"]
        special = [(bos, core.token_to_id(bos))]
        core.post_processor = tokenizers.processors.TemplateProcessing(f"{bos} $A", special_tokens=special)
    usual = {role: named.pop(role) for role in ("bos_token", "eos_token") if role in named}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", extra_special_tokens=named, **usual
    )


def _qwen(kind):
    by_id = {
        IMAGE: "<|image_pad|>",
        IMAGE_START: "<|vision_start|>",
        IMAGE_END: "<|vision_end|>",
        VIDEO: "<|video_pad|>",
    }
    tokenizer = _tokenizer(by_id, ["<|im_start|>", "<|im_end|>"], eos_token="<|im_end|>")
    sizes = {"patch_size": 4, "size": {"shortest_edge": 64, "longest_edge": 1024}}
    images = transformers.Qwen2VLImageProcessor(**sizes)
    if kind == "qwen2_5_vl":
        return transformers.Qwen2_5_VLProcessor(images, tokenizer, transformers.Qwen2VLVideoProcessor(**sizes))
    return transformers.Qwen3VLProcessor(images, tokenizer, transformers.Qwen3VLVideoProcessor(**sizes))


def _gemma3():
    named = {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"}
    by_id = dict(zip((IMAGE, IMAGE_START, IMAGE_END), named.values(), strict=True))
    # Gemma has one token for several line breaks, so the text around an image changes its tokens.
    others = ["<bos>", "<eos>", "<start_of_turn>", "<end_of_turn>", "\n\n", "\n\n\n"]
    tokenizer = _tokenizer(by_id, others, adds_bos=True, bos_token="<bos>", eos_token="<eos>", **named)
    images = transformers.Gemma3ImageProcessor(size={"height": 16, "width": 16})
    return transformers.Gemma3Processor(images, tokenizer, image_seq_length=4)


def _gemma4():
    named = {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>", "video_token": "<|video|>"}
    named |= {"audio_token": "<|audio|>", "boa_token": "<|audio>", "eoa_token": "<audio|>"}
    by_id = dict(enumerate(named.values(), IMAGE))
    others = ["<bos>", "<eos>", "<|turn>", "<turn|>", "<|channel>", "<channel|>"]
    tokenizer = _tokenizer(by_id, others, bos_token="<bos>", eos_token="<eos>", **named)
    sizes = {"patch_size": 4, "pooling_kernel_size": 2, "max_soft_tokens": 70}  # It accepts no smaller budget.
    images = transformers.Gemma4ImageProcessor(**sizes)
    videos = transformers.Gemma4VideoProcessor(**sizes)
    return transformers.Gemma4Processor(transformers.Gemma4AudioFeatureExtractor(), images, tokenizer, videos)


def _mistral3():
    by_id = {IMAGE: "[IMG]", IMAGE_START: "[IMG_BREAK]", IMAGE_END: "[IMG_END]"}
    others = ["<s>", "</s>", "[INST]", "[/INST]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]"]
    tokenizer = _tokenizer(by_id, others, adds_bos=True, bos_token="<s>", eos_token="</s>")
    images = transformers.PixtralImageProcessor(size={"longest_edge": 32}, patch_size=4)
    return transformers.PixtralProcessor(images, tokenizer, patch_size=4, spatial_merge_size=2)


def _llama4():
    by_id = {IMAGE: "<|patch|>", IMAGE_START: "<|image_start|>", IMAGE_END: "<|image_end|>"}
    others = ["<|begin_of_text|>", "<|header_start|>", "<|header_end|>", "<|eot|>", "<|image|>"]
    others += ["<|tile_x_separator|>", "<|tile_y_separator|>"]
    tokenizer = _tokenizer(by_id, others, adds_bos=True, bos_token="<|begin_of_text|>", eos_token="<|eot|>")
    images = transformers.Llama4ImageProcessor(size={"height": 16, "width": 16}, max_patches=4)
    return transformers.Llama4Processor(images, tokenizer, patch_size=4)


def _llava():
    tokenizer = _tokenizer({IMAGE: "<image>"}, ["<s>", "</s>"], adds_bos=True, bos_token="<s>", eos_token="</s>")
    images = transformers.CLIPImageProcessor(size={"shortest_edge": 16}, crop_size={"height": 16, "width": 16})
    return transformers.LlavaProcessor(
        images, tokenizer, patch_size=4, vision_feature_select_strategy="default", num_additional_image_tokens=1
    )


_PROCESSORS = {"gemma3": _gemma3, "gemma4": _gemma4, "mistral3": _mistral3, "llama4": _llama4, "llava": _llava}
