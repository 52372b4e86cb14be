"""The trainers of transformers, TRL and Lightning give the weights that they give with no recipe."""

import copy
import os

import datasets
import lightning
import peft
import pytest
import tokenizers
import torch
import transformers
import trl
from safetensors.torch import load_file

import optforge
from optforge import RecipeError
from optforge.integrations import lightning_strategy, with_recipe
from tests.helpers import OnRanks, adamw, recipe_of, shared_folder, small_gpt, token_batches, token_loss
from tests.parallel.sharing_models import decoder

two = OnRanks(2)
pytestmark = pytest.mark.filterwarnings("ignore")
close = lambda ours, theirs: torch.testing.assert_close(dict(ours), dict(theirs), atol=1e-5, rtol=0)  # noqa: E731


def tokenizer():
    words = tokenizers.models.WordLevel({f"w{n}": n for n in range(67)}, "w3")
    plain = tokenizers.Tokenizer(words)
    plain.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=plain, pad_token="w0", bos_token="w1", eos_token="w2")


def records(kind):
    def text(number, start):
        return "".join(f"w{(number * 7 + start * n) % 60 + 4} " for n in range(2 + (number + start) % 7))

    rows = [{"prompt": text(n, 1), "chosen": text(n, 2), "rejected": text(n, 3)} for n in range(24)]
    if kind == "sft":
        rows = [{"prompt": row["prompt"], "completion": row["chosen"]} for row in rows]
    return datasets.Dataset.from_list([dict(tokenizer()(row["chosen"])) for row in rows] if kind == "plain" else rows)


def hf_trainer(kind, folder, *overrides, lora=False, **changes):
    torch.manual_seed(0)
    model, extras = decoder("llama"), {}
    classes = {"plain": (transformers.Trainer, transformers.TrainingArguments)}
    trainer, config = (classes | {"sft": (trl.SFTTrainer, trl.SFTConfig), "dpo": (trl.DPOTrainer, trl.DPOConfig)})[kind]
    settings = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "max_steps": 4, "use_cpu": True}
    settings |= {"learning_rate": 0.01, "adam_epsilon": 1e-3, "max_grad_norm": 0.5, "bf16": False, "report_to": "none"}
    settings |= {"logging_steps": 1, "eval_strategy": "steps", "eval_steps": 2, "save_steps": 2, "disable_tqdm": True}
    if kind == "plain":
        extras["data_collator"] = transformers.DataCollatorForLanguageModeling(tokenizer(), mlm=False)
    if kind == "dpo" and not lora:
        extras["ref_model"] = copy.deepcopy(model)
    if lora:
        extras["peft_config"] = peft.LoraConfig(r=4, target_modules="all-linear")
    trainer = with_recipe(trainer, recipe_of(*overrides)) if overrides else trainer
    data = {"train_dataset": records(kind), "eval_dataset": records(kind).select(range(6))}
    return trainer(
        model, args=config(str(folder), **settings | changes), processing_class=tokenizer(), **data, **extras
    )


def saved_by(trainer, folder, resume=None):
    trainer.train(resume_from_checkpoint=resume and str(resume))
    trainer.save_model(str(folder))
    trainer.accelerator.wait_for_everyone()
    return load_file(next(folder.glob("*model.safetensors")))


def logged(trainer, key):
    return [row[key] for row in trainer.state.log_history if key in row]


def trains_as_with_no_recipe(kind, recipe, **options):
    with shared_folder() as folder:
        plain, ours = (
            hf_trainer(kind, folder / name, *each, **options) for name, each in (("a", ()), ("b", recipe.split()))
        )
        expected = saved_by(plain, folder / "plain")
        close(saved_by(ours, folder / "ours"), expected)
        for key in ("loss", "grad_norm", "eval_loss", "learning_rate"):
            assert logged(ours, key) == pytest.approx(logged(plain, key), rel=1e-3) and logged(ours, key)
        assert ours.run.steps == 4 and "unpad" in ours.run.applied["fusions"], ours.run.applied.get("ran_padded")
        assert ours.evaluate()["eval_loss"] == pytest.approx(plain.evaluate()["eval_loss"], rel=1e-4)
        for source, overrides in (("a", recipe.split()), ("b", ())):  # each continues the other's checkpoint
            later = hf_trainer(kind, folder / f"after_{source}", *overrides, **options)
            close(saved_by(later, folder / f"resumed_{source}", folder / source / "checkpoint-2"), expected)
    return ours


@pytest.mark.parametrize("kind", ["plain", "sft", "dpo"])
def test_a_transformers_trainer(kind):
    trains_as_with_no_recipe(
        kind, "checkpointing=half", **({"optim": "sgd", "max_grad_norm": 0} if kind == "sft" else {})
    )


@two.case(["plain", "sft", "dpo"], ["ddp", "full", "zero2", "zero3"], thorough=lambda *case: case != ("dpo", "full"))
def a_transformers_trainer(kind, sharding):
    trainer = trains_as_with_no_recipe(kind, f"sharding={sharding}", load_best_model_at_end=True)
    if kind == "dpo" and sharding in ("full", "zero3"):
        assert all(hasattr(weight, "device_mesh") for weight in trainer.ref_model.parameters())


@two.case(["sft", "dpo"], thorough=lambda _: True)
def a_transformers_trainer_with_lora(kind):
    trains_as_with_no_recipe(kind, "sharding=full", lora=True, load_best_model_at_end=True)


def test_the_recipes_precision_and_clipping_take_effect(tmp_path):
    expected = saved_by(hf_trainer("plain", tmp_path, optim="sgd", max_grad_norm=0.1), tmp_path)
    close(saved_by(hf_trainer("plain", tmp_path, "clip_norm=0.1", optim="sgd", max_grad_norm=1), tmp_path), expected)
    trainer, seen = hf_trainer("sft", tmp_path, "precision=bf16", "quantization=nf4", lora=True), set()
    layer = trainer.model.base_model.model.model.layers[0].mlp
    layer.register_forward_hook(lambda _, __, output: seen.add(output.dtype))
    assert all("lora" in key for key in saved_by(trainer, tmp_path / "adapter"))
    assert seen == {torch.bfloat16} and trainer.run.applied["layers_quantized"] == 14


@pytest.mark.parametrize(
    ("override", "settings", "message"),
    [
        ("precision=fp32", {"bf16": True}, "Use bf16=False or precision=bf16"),
        ("clip_norm=2", {}, "max_grad_norm=0.5 is not clip_norm=2"),
        ("checkpointing=none", {"gradient_checkpointing": True}, "Use checkpointing=full"),
        ("precision=fp32", {"torch_compile": True}, "use compile_mode=default"),
        ("micro_batch=2", {}, "gradient_accumulation_steps"),
        ("pipeline=1f1b", {}, "rules out a pipeline"),
    ],
)
def test_a_setting_that_contradicts_the_recipe_is_refused(tmp_path, monkeypatch, override, settings, message):
    monkeypatch.setattr(os, "environ", dict(os.environ))  # TrainingArguments writes to it
    with pytest.raises(RecipeError, match=message):
        hf_trainer("plain", tmp_path, override, **settings)


def test_a_plain_trainer_on_an_applied_model_is_named(tmp_path):
    trainer = hf_trainer("plain", tmp_path)
    with (
        optforge.apply_recipe(trainer.model, adamw, recipe_of("clip_norm=1")),
        pytest.warns(match="optforge.integrations"),
    ):
        trainer.train()


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.gpt, self.rates = small_gpt(), []

    def training_step(self, batch, index):
        self.log("loss", loss := token_loss(self.gpt(batch[0]), batch[1]))
        return loss

    def validation_step(self, batch, index):
        self.log("val_loss", token_loss(self.gpt(batch[0]), batch[1]), sync_dist=True)

    def on_before_optimizer_step(self, optimizer):
        self.rates.append(optimizer.param_groups[0]["lr"])

    def configure_optimizers(self):
        optimizer = adamw(self.parameters())
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


def fit(folder, strategy, devices=1, resume=None, **changes):
    rows = torch.utils.data.TensorDataset(*token_batches(1, size=20)[0])
    loader, module = torch.utils.data.DataLoader(rows, 2), Module()
    saving = lightning.pytorch.callbacks.ModelCheckpoint(folder, "{epoch}", save_top_k=-1)
    settings = {"accumulate_grad_batches": 3, "gradient_clip_val": 0.5, "max_epochs": 2, "accelerator": "cpu"}
    settings |= {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "callbacks": [saving]}
    trainer = lightning.Trainer(strategy=strategy, devices=devices, **settings | changes)
    trainer.fit(module, loader, loader, ckpt_path=resume)
    first = trainer.validate(module, loader, ckpt_path=folder / "epoch=0.ckpt", verbose=False) if not resume else None
    return torch.load(folder / "epoch=1.ckpt")["state_dict"], module.rates, first and first[0]["val_loss"]


def fits_as_with_no_recipe(recipe, devices):
    plain, ours = (lambda: "ddp" if devices > 1 else "auto"), lambda: lightning_strategy(recipe_of(recipe))
    with shared_folder() as folder:
        expected, found = fit(folder / "a", plain(), devices), fit(folder / "b", ours(), devices)
        close(found[0], expected[0])
        assert found[1] == expected[1] and found[2] == pytest.approx(expected[2])
        for source, strategy in (("a", ours), ("b", plain)):
            close(
                fit(folder / f"after_{source}", strategy(), devices, folder / source / "epoch=0.ckpt")[0], expected[0]
            )


@two.case(["ddp", "full", "zero3"], thorough=lambda sharding: sharding != "full")
def lightning_on_ranks(sharding):
    fits_as_with_no_recipe(f"sharding={sharding}", 2)


one = OnRanks(1)  # since a strategy opens a process group


@one.case()
def lightning_alone():
    fits_as_with_no_recipe("checkpointing=full", 1)


@one.case()
def lightnings_own_settings_cannot_contradict():
    cases = {"precision=bf16-mixed is not": {"precision": "bf16-mixed"}, "gradient_clip_val=0.5 is not": {}}
    cases["gradient_clip_algorithm"] = {"gradient_clip_algorithm": "value"}
    for message, settings in cases.items():
        with shared_folder() as folder, pytest.raises(RecipeError, match=message):
            fit(folder, lightning_strategy(recipe_of("clip_norm=1")), **settings)


test_on_one_rank, test_on_two_ranks = one.as_test(), two.as_test()
