"""The records of the sweep, and the plain loop that optforge's jobs are held to.

The loop uses nothing of optforge. It runs each record alone, so no padding, packing or mask can change its result.
"""

import inspect
import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

STEPS = 2
LEARNING_RATE = 0.1
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}~{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
# They have 23 to 59 tokens, so each is longer than a window, and a batch of them is almost half padding.
RECORDS = (
    {"prompt": "2+2", "answer": "4"},
    {"prompt": "Name a gas.", "answer": "Neon is one, and so is argon."},
    {"prompt": "Hi!", "answer": "Hello."},
    {"prompt": "Spell 6.", "answer": "s-i-x"},
)


def write_records(file: Path) -> None:
    """Writes RECORDS as JSON lines."""
    file.write_text("".join(json.dumps(record) + "\n" for record in RECORDS))


def answer_logits(model: Any, record: dict[str, str]) -> tuple[Tensor, Tensor]:
    """Returns the logits that predict a record's answer, and the answer's tokens. A token is a byte."""
    prompt = list(f"user: {record['prompt']}~assistant: ".encode())
    answer = list(f"{record['answer']}~".encode())
    ids = torch.tensor([prompt + answer[:-1]])
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "use_cache": False}
    base = model.get_base_model() if hasattr(model, "peft_config") else model
    if "mm_token_type_ids" in inspect.signature(base.forward).parameters:
        inputs["mm_token_type_ids"] = torch.zeros_like(ids)
    if base.config.model_type == "paligemma":  # Without this, its tokens see the later ones, and so the answer.
        inputs["token_type_ids"] = torch.ones_like(ids)
    return model(**inputs).logits[0, len(prompt) - 1 :], torch.tensor(answer)


def train_plainly(model: Any) -> None:
    """Takes STEPS steps of SGD with no clipping, each on the mean loss of all the answers' tokens."""
    model.train()
    optimizer = torch.optim.SGD([weight for weight in model.parameters() if weight.requires_grad], LEARNING_RATE)
    tokens = sum(len(record["answer"]) + 1 for record in RECORDS)
    for _ in range(STEPS):
        for record in RECORDS:
            logits, answer = answer_logits(model, record)
            loss = F.cross_entropy(logits, answer, reduction="sum") / tokens
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
