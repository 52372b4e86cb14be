"""Fine-tunes on a file of records in this process, with optforge or with TRL's SFTTrainer, for a race.

Both get the same tokens and labels, from optforge's reader. The speed counts real tokens, which leave out the padding.
"""

import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

import optforge
from optforge.data.samples import Samples, Subset
from optforge.data.splits import build_data
from optforge.data.tokens.packing import PackedRows
from optforge.integrations import with_recipe
from optforge.interface import IGNORE
from optforge.methods.sft import Supervised
from optforge.models.build import build_model
from optforge.models.bundle import ModelBundle
from optforge.models.partial import add_lora
from optforge.recipe.data import DataSettings
from optforge.recipe.settings import ModelSettings
from optforge.runtime.devices import synchronize
from optforge.runtime.memory import peak_rss_bytes

_RATE = 1e-4
UNTIMED = 2
LORA = {"r": 16, "lora_alpha": 32}


class Meter:
    """The first update warms up, the second has its memory measured, and the others are timed."""

    def __init__(self, device: str) -> None:
        self.device = torch.device(device)
        self.seconds: list[float] = []
        self.tokens: list[int] = []
        self.losses: list[float] = []

    @contextmanager
    def update(self) -> Iterator[None]:
        self.tokens.append(0)
        with ExitStack() as stack:
            if len(self.tokens) == UNTIMED:
                self.memory = stack.enter_context(optforge.track_memory(self.device))
            started = time.perf_counter()
            yield
            synchronize(self.device)
            self.seconds.append(time.perf_counter() - started)

    def figures(self, check: list[float], fewest_timed: int) -> dict[str, Any]:
        if len(self.seconds) < UNTIMED + fewest_timed:
            raise SystemExit(f"These records fill only {len(self.seconds)} updates. Set RECORDS to longer ones.")
        speed = sum(self.tokens[UNTIMED:]) / sum(self.seconds[UNTIMED:])
        memory = {"peak_bytes": self.memory.peak_bytes, "rss_bytes": peak_rss_bytes()}
        return {"tokens_per_s": speed, "warmup_s": self.seconds[0], "check": check} | memory


def first_records(work: Any, bundle: ModelBundle) -> Samples:
    settings = DataSettings("text", path=work.records, val_fraction=0)
    records = build_data(settings, bundle.interface, work.length, 0, Supervised()).train
    return Subset(records, range(work.batch * (work.steps + UNTIMED)))


def _rows_an_update(work: Any, records: Samples) -> int:
    return max(1, round(records.real_tokens(range(len(records))).mean() * work.batch / work.length))


def with_optforge(work: Any, packs: bool, overrides: list[str]) -> dict[str, Any]:
    """Returns optforge's figures, on padded batches or on rows that it `packs`."""
    bundle = build_model(ModelSettings("hf", work.model), half=bool(work.half))
    samples = first_records(work, bundle)
    size = work.batch
    meter = Meter(work.device)
    if packs:
        size = _rows_an_update(work, samples)
        samples = PackedRows(samples, bundle.interface, work.length)
    torch.manual_seed(0)
    model = add_lora(bundle.model, LORA, "causal") if work.lora else bundle.model
    optimizer = torch.optim.AdamW([w for w in model.parameters() if w.requires_grad], _RATE, weight_decay=0)
    recipe = optforge.load_recipe(f"precision={work.precision}", "clip_norm=1", *overrides)
    learned = 0
    with optforge.apply_recipe(model, optimizer, recipe, loss_fn=bundle.loss_fn, device=work.device) as run:
        for start in range(0, len(samples), size):
            indices = range(start, min(start + size, len(samples)))
            with meter.update():
                inputs, target = samples.batch(indices)
                meter.losses.append(run.step(inputs, target).loss.item())
            meter.tokens[-1] = int(samples.real_tokens(indices).sum())
            learned = learned + int((target != IGNORE).sum())
    return meter.figures([learned] if packs else meter.losses, work.steps)


def with_trl(
    work: Any, fastest: bool, packs: bool = False, pads: bool = False, recipe: Any = None, checkpoints: bool = True
) -> dict[str, Any]:
    """Returns the figures of TRL's trainer, with its defaults or with its `fastest` settings.

    At its fastest it takes one row at a time: a record, which then needs no padding, or a packed row, whose whole
    square it masks. With `pads` it takes a padded batch at once, which pays where a call of the model has a fixed cost.
    """
    import datasets
    import transformers
    import trl

    bundle = build_model(ModelSettings("hf", work.model), half=True)
    records = first_records(work, bundle)
    # TRL gets the adapters that optforge chooses for this model.
    adapters = add_lora(bundle.model, LORA, "causal").peft_config["default"] if work.lora else None
    del bundle
    rows = [(row.ids.tolist(), row.labels.tolist()) for row in map(records.sample, range(len(records)))]
    columns = {"input_ids": [[*ids, max(0, labels[-1])] for ids, labels in rows]}
    columns["labels"] = [[IGNORE, *labels] for _, labels in rows]
    settings: dict[str, Any] = {"per_device_train_batch_size": work.batch, "bf16": bool(work.half)}
    if not checkpoints:
        settings["gradient_checkpointing"] = False
    if fastest:
        rows_an_update = _rows_an_update(work, records) if packs else work.batch
        settings |= {"packing": packs, "gradient_checkpointing": False, "loss_type": "chunked_nll"}
        if not pads:
            settings |= {"per_device_train_batch_size": 1, "gradient_accumulation_steps": rows_an_update}
        settings["model_init_kwargs"] = {"dtype": work.half if work.half and work.lora else torch.float32}
    meter = Meter(work.device)
    update = ExitStack()
    learned = []

    class Timing(transformers.TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            update.enter_context(meter.update())

        def on_step_end(self, *_: Any, **__: Any) -> None:
            update.close()

    class Counting(trl.SFTTrainer):
        def training_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
            mask = inputs.get("attention_mask")
            meter.tokens[-1] += inputs["input_ids"].numel() if mask is None else int(mask.sum())
            learned.append(int((inputs["labels"][:, 1:] != IGNORE).sum()))
            loss = super().training_step(model, inputs, *args, **kwargs)
            meter.losses.append(loss.item())
            return loss

    with tempfile.TemporaryDirectory() as folder:
        same = {"learning_rate": _RATE, "lr_scheduler_type": "constant", "train_sampling_strategy": "sequential"}
        same |= {"num_train_epochs": 1, "max_length": work.length, "use_cpu": work.device == "cpu"}
        config = trl.SFTConfig(folder, **settings, **same, save_strategy="no", report_to="none", disable_tqdm=True)
        data = datasets.Dataset.from_dict(columns)
        trainer = with_recipe(Counting, recipe) if recipe else Counting
        trainer(work.model, config, train_dataset=data, peft_config=adapters, callbacks=[Timing()]).train()
    return meter.figures([sum(learned)] if fastest else meter.losses, work.steps)


def fine_tune(work: Any, name: str, overrides: list[str]) -> dict[str, Any]:
    """Returns the figures of the contender of this name in fine_tuning.py."""
    packs = name.endswith("packed")
    if name.startswith("SFTTrainer"):
        recipe = optforge.load_recipe(f"precision={work.precision}", *overrides) if "recipe" in name else None
        return with_trl(work, False, recipe=recipe, checkpoints=name == "SFTTrainer")
    if name.startswith("TRL"):
        return with_trl(work, fastest=name != "TRL", packs=packs, pads=name.endswith("padded batches"))
    return with_optforge(work, packs, overrides)
