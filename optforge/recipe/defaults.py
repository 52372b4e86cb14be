"""What a job chooses for a pretrained model, where its user has not. docs/fine-tuning.md gives the reasons.

`steps`, `seq_len` and `eval_batches` stay `auto` here, since they follow from data that has not been read yet.
"""

import math
from collections.abc import Collection, Mapping
from typing import Any

from optforge.recipe.given import is_given

AUTO = "auto"
# What `auto` stands for where there is no file to follow, as with data=synthetic.
WITHOUT_A_FILE = {"steps": 50, "seq_len": 128, "eval_batches": 4}
PEFT_ALPHA = 8  # PEFT's own default, at any rank
PEFT_RANK = 8

_RATES = {"hf": 5e-5, "gpt2": 1e-4}
_LORA_RATE = 5e-4
_ALPHA_OVER_RANK = 2
_WARMUP = 0.05
_CLIP_NORM = 1.0
_USUAL_EPOCHS = 3
_MOST_EPOCHS = 10
_FEWEST_STEPS = 40
_ENOUGH_STEPS = 500


def is_pretrained(config: Mapping[str, Any]) -> bool:
    """Whether the config's model starts from published weights."""
    model = config.get("model")
    return isinstance(model, Mapping) and model.get("kind") in _RATES and model.get("pretrained") is not False


def with_defaults(config: Mapping[str, Any], given: Collection[str]) -> dict[str, Any]:
    """Returns a copy of the config with its learning rate, warm-up, LoRA alpha and clipping filled in.

    `given` has the keys that the user has set.
    """
    config = {key: dict(value) if isinstance(value, Mapping) else value for key, value in config.items()}
    model = config.get("model")
    optimizer = config.get("optimizer")
    schedule = config.get("schedule")
    if not (isinstance(model, dict) and isinstance(optimizer, dict) and isinstance(schedule, dict)):
        return config  # `parse` refuses a group that is no mapping, and names it.
    pretrained = is_pretrained(config)

    if model.get("lr") == AUTO and model.get("kind") in _RATES:
        model["lr"] = _default_rate(model, config.get("method"))
    if optimizer.get("lr") == AUTO:
        optimizer["lr"] = model.get("lr")
    if schedule.get("warmup") == AUTO:
        schedule["warmup"] = _WARMUP if pretrained else 0
    if pretrained:
        model["lora"] = _with_alpha(model.get("lora"))
    if pretrained and config.get("clip_norm") is None and not is_given("clip_norm", given):
        config["clip_norm"] = _CLIP_NORM
    return config


def steps_for(samples: int, batch_size: int) -> int:
    """Returns the value of `steps=auto`, which is usually three epochs.

    A small set gets up to ten, so that the model learns from it, and a large one as few as one.
    """
    steps_an_epoch = samples / batch_size
    usual = min(_USUAL_EPOCHS * steps_an_epoch, _ENOUGH_STEPS)
    for_a_small_set = min(_MOST_EPOCHS * steps_an_epoch, _FEWEST_STEPS)
    return math.ceil(max(steps_an_epoch, usual, for_a_small_set))


def _default_rate(model: Mapping[str, Any], method: Any) -> Any:
    """A method's YAML file may have rates of its own, as that of DPO has far lower ones."""
    of_method = method if isinstance(method, Mapping) else {}
    if model.get("lora") is None:
        return of_method.get("full_lr") or _RATES[model["kind"]]
    return of_method.get("lora_lr") or _LORA_RATE


def _with_alpha(lora: Any) -> Any:
    """Gives LoRA an alpha of twice its rank, unless the user has set one.

    rsLoRA scales by the root of the rank, so that one alpha suits every rank. It therefore keeps PEFT's alpha.
    """
    settings = {"r": lora} if type(lora) is int and lora > 0 else lora
    if not isinstance(settings, Mapping) or "lora_alpha" in settings or settings.get("use_rslora"):
        return lora
    rank = settings.get("r", PEFT_RANK)
    if type(rank) is not int:
        return lora
    return {**settings, "lora_alpha": _ALPHA_OVER_RANK * rank}
