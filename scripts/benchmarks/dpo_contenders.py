"""Trains DPO with LoRA on a file of pairs in this process, with optforge or with TRL's DPOTrainer, for a race.

Both get the same tokens and the same first adapters, and pass over the pairs once. So both run the reference, which is
the model with its adapters off, for every pair, and their losses have to agree.
"""

import tempfile
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch

import optforge
from benchmarks.sft_contenders import LORA, UNTIMED, Meter
from optforge.data.samples import Samples, Subset
from optforge.data.splits import build_data
from optforge.interface import IGNORE
from optforge.methods.answers.batches import sides_of_pair
from optforge.methods.dpo import Dpo
from optforge.models.build import build_model
from optforge.models.bundle import ModelBundle
from optforge.recipe.data import DataSettings
from optforge.recipe.settings import ModelSettings
from optforge.training.token_split import SplitByTokens, tokens_that_fit

_RATE = 1e-5


def _model_and_pairs(work: Any) -> tuple[ModelBundle, Samples]:
    torch.manual_seed(0)
    bundle = build_model(ModelSettings("hf", work.model, lora=LORA), half=bool(work.half))
    settings = DataSettings("text", path=work.records, val_fraction=0)
    pairs = build_data(settings, bundle.interface, work.length, 0, Dpo()).train
    needed = work.batch * (work.steps + UNTIMED)
    if len(pairs) < needed:
        raise SystemExit(f"The race needs {needed} pairs. Set PAIRS to a longer file.")
    return bundle, Subset(pairs, range(needed))


def _figures(meter: Meter, work: Any, pairs: Samples) -> dict[str, Any]:
    """Both sides train on the same pairs, so the ratio of their real tokens a second is that of their pairs."""
    meter.tokens = pairs.real_tokens(range(len(pairs))).reshape(-1, work.batch).sum(1).tolist()
    pairs_per_s = work.batch * work.steps / sum(meter.seconds[UNTIMED:])
    return meter.figures(meter.losses, work.steps) | {"pairs_per_s": pairs_per_s}


def with_optforge(work: Any, overrides: list[str]) -> dict[str, Any]:
    """Returns optforge's figures. It splits each batch by tokens, as the command line does."""
    bundle, pairs = _model_and_pairs(work)
    model = bundle.model
    optimizer = torch.optim.AdamW([w for w in model.parameters() if w.requires_grad], _RATE, weight_decay=0)
    recipe = optforge.load_recipe(f"precision={work.precision}", "clip_norm=1", *overrides)
    split_fn = SplitByTokens(tokens_that_fit(model, recipe, gpu_bytes=None, ranks=1))
    loss_fn = Dpo().make_loss(bundle, {})
    meter = Meter(work.device)
    with optforge.apply_recipe(model, optimizer, recipe, loss_fn=loss_fn, split_fn=split_fn, device="cpu") as run:
        for start in range(0, len(pairs), work.batch):
            with meter.update():
                meter.losses.append(run.step(*pairs.batch(range(start, start + work.batch))).loss.item())
    return _figures(meter, work, pairs)


def with_trl(work: Any, pads: bool) -> dict[str, Any]:
    """Returns TRL's figures, without checkpointing. It takes one pair at a time, or with `pads` the whole batch."""
    import datasets
    import transformers
    import trl

    bundle, pairs = _model_and_pairs(work)
    records = []
    for pair in map(pairs.sample, range(len(pairs))):
        (ids, chosen), (_, rejected) = sides_of_pair(pair)
        prompt = ids[: np.argmax(chosen != IGNORE) + 1]
        answers = {"chosen_ids": chosen[chosen != IGNORE], "rejected_ids": rejected[rejected != IGNORE]}
        records.append({"prompt_ids": prompt, **answers})
    meter = Meter(work.device)
    update = ExitStack()

    class Timing(transformers.TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            update.enter_context(meter.update())
            meter.losses.append(0.0)

        def on_step_end(self, *_: Any, **__: Any) -> None:
            update.close()

    class OnTokens(trl.DPOTrainer):
        def _prepare_dataset(self, dataset: Any, *_: Any) -> Any:
            return dataset

        def training_step(self, *args: Any, **kwargs: Any) -> Any:
            loss = super().training_step(*args, **kwargs)
            meter.losses[-1] += loss.item()
            return loss

    at_once = work.batch if pads else 1
    settings = {"per_device_train_batch_size": at_once, "gradient_accumulation_steps": work.batch // at_once}
    settings |= {"gradient_checkpointing": False, "bf16": bool(work.half), "max_length": None, "use_cpu": True}
    settings |= {"learning_rate": _RATE, "lr_scheduler_type": "constant", "train_sampling_strategy": "sequential"}
    with tempfile.TemporaryDirectory() as folder:
        quiet = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True}
        config = trl.DPOConfig(folder, num_train_epochs=1, **settings, **quiet)
        data = datasets.Dataset.from_list(records)
        tokenizer = transformers.AutoTokenizer.from_pretrained(work.model)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.convert_ids_to_tokens(0)
        OnTokens(
            bundle.model, args=config, train_dataset=data, processing_class=tokenizer, callbacks=[Timing()]
        ).train()
    return _figures(meter, work, pairs)


def train_dpo(work: Any, name: str, overrides: list[str]) -> dict[str, Any]:
    """Returns the figures of the contender of this name in method_races.py."""
    if name.startswith("TRL"):
        return with_trl(work, pads=name.endswith("padded batches"))
    return with_optforge(work, overrides)
