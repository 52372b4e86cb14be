"""A tiny Llama with its tokenizer, saved as published models are, and records to fine-tune it on."""

import json

import torch
import transformers

from optforge.models.tokenizer import load_tokenizer
from tests.data_helpers import json_lines, written

TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}~{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
SIZES = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}


def publish(folder, kind="llama", **changes):
    torch.manual_seed(0)
    settings = {"vocab_size": 256, "max_position_embeddings": 512, "bos_token_id": None, "eos_token_id": 126}
    config = transformers.AutoConfig.for_model(kind, **{**SIZES, **settings, **changes})
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    load_tokenizer(None).with_template(TEMPLATE).save(folder)
    return folder


def edit_json(file, **changes):
    content = json.loads(file.read_text()) | changes
    file.write_text(json.dumps({key: value for key, value in content.items() if value is not ...}))


def sums(file, count=40, longest=30):
    records = [{"prompt": f"{n} + {n}?", "answer": str(2 * n) + "!" * (n * longest // count)} for n in range(count)]
    return written(file, json_lines(records))


def fine_tune(base, data):
    return "model=hf", f"model.name={base}", "data=text", f"data.path={data}"
