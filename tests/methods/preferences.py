"""Preference data, a tiny model, and the jobs that train the one on the other."""

import torch

from optforge.techniques.huggingface import without_peft_wrappers
from tests import families
from tests.data_helpers import json_lines, written
from tests.helpers import final_weights, good_job

STEPS = 3
RATE = 0.05
QUESTIONS = ["What is the colour of the sky?", "Two and two?", "Name a fruit, please.", "Say something kind to me."]
GOOD = ["Blue.", "It is four.", "An apple, or a pear.", "You are doing well."]
BAD = ["It has none at all.", "It is five.", "Oak.", "No."]


def said(role, text):
    return [{"role": role, "content": text}]


PAIRS = [
    {"prompt": said("user", question), "chosen": said("assistant", good), "rejected": said("assistant", bad)}
    for question, good, bad in zip(QUESTIONS, GOOD, BAD, strict=True)
]
JUDGED = [
    {"prompt": pair["prompt"], "completion": pair["chosen" if is_good else "rejected"], "label": is_good}
    for pair, is_good in zip(PAIRS, [True, False, True, True], strict=True)
]


def publish(folder, family="llama"):
    """Saves a model and both data files in `folder`."""
    families.publish(folder / "model", family)
    written(folder / "pairs.jsonl", json_lines(PAIRS))
    written(folder / "judged.jsonl", json_lines(JUDGED))
    return folder


def arguments(published, method):
    """Each step takes all the records, so their order does not matter. The optimizer is plain SGD."""
    data = published / ("judged.jsonl" if method == "kto" else "pairs.jsonl")
    return (
        *("model=hf", f"model.name={published / 'model'}", f"method={method}"),
        *("data=text", f"data.path={data}", "data.val_fraction=0", f"batch_size={len(PAIRS)}", f"steps={STEPS}"),
        *("optimizer=sgd", f"optimizer.lr={RATE}", "optimizer.momentum=0", "optimizer.weight_decay=0"),
        *("schedule=constant", "schedule.warmup=0", "clip_norm=null"),
    )


def train(folder, published, method, *overrides):
    return good_job(folder, *arguments(published, method), *overrides)


def assert_same_training(results, losses, weights, tolerance=1e-4):
    """`weights` may have more names than the checkpoint, which leaves out the frozen ones."""
    torch.testing.assert_close(torch.tensor(results["metrics"]["losses"]), torch.tensor(losses), rtol=tolerance, atol=0)
    expected = {without_peft_wrappers(name): value for name, value in weights.items()}
    found = {without_peft_wrappers(name): value for name, value in final_weights(results).items()}
    assert found
    torch.testing.assert_close(found, {name: expected[name] for name in found}, atol=tolerance / 10, rtol=0)
