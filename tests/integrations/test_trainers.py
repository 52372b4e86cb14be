"""The trainers of transformers, TRL and Lightning give the weights that they give with no recipe."""

import copy
import os
from contextlib import nullcontext
from unittest import mock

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
from optforge.runtime.world import World
from scripts.benchmarks.by_hand import Collectives
from tests.helpers import OnRanks, adamw, recipe_of, shared_folder, small_gpt, token_batches, token_loss
from tests.parallel.parallel_models import decoder

# Lightning gives advice on the tests' own trainers, with a recipe as without one.
USUAL_WARNINGS = ["/lightning/", "TRL checkpoints activations by default", "On a CPU, precision=fp8"]
two = OnRanks(2, usual_warnings=USUAL_WARNINGS)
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


def stored_in(folder, rows):
    World(torch.device("cpu")).on_first(lambda: rows.save_to_disk(folder))
    return datasets.load_from_disk(folder)


def hf_trainer(kind, folder, *overrides, lora=False, on_disk=False, **changes):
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
    if on_disk:  # the ranks share precomputed log-probabilities through a file beside the data
        data = {name: stored_in(folder / name, rows) for name, rows in data.items()}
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
            # With no recipe, the Trainer of transformers 5.17 cannot resume on CPU ranks, whose device is "cpu:0".
            plain_cpu = mock.patch.object(transformers.TrainingArguments, "device", torch.device("cpu"))
            with nullcontext() if overrides else plain_cpu:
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


@two.case(["sft", "dpo"], [False, True], thorough=lambda kind, lora: (kind, lora) != ("dpo", True))
def a_model_that_runs_before_the_training_is_sharded_first(kind, lora):
    options = {"lora": lora, "max_steps": 2, "save_steps": 1, "eval_strategy": "no"}
    if kind == "dpo":
        options["precompute_ref_log_probs"] = True
    with shared_folder() as folder:
        ours = hf_trainer(kind, folder / "ours", "sharding=full", on_disk=True, **options)
        first_loss = ours.evaluate()["eval_loss"]
        assert all(hasattr(weight, "device_mesh") for weight in ours.model.parameters())
        trained = saved_by(ours, folder / "ours")

        later = hf_trainer(kind, folder / "later", "sharding=full", on_disk=True, **options)
        later.evaluate()
        close(saved_by(later, folder / "later", folder / "ours/checkpoint-1"), trained)

        # With no recipe, a trainer that has evaluated no longer averages its gradients, so these are two trainers.
        evaluating = hf_trainer(kind, folder / "evaluating", on_disk=True, **options)
        assert first_loss == pytest.approx(evaluating.evaluate()["eval_loss"], rel=1e-4)
        training = hf_trainer(kind, folder / "training", on_disk=True, **options)
        close(trained, saved_by(training, folder / "training"))


def test_an_optimizer_setting_that_comes_too_late_is_refused(tmp_path):
    trainer = hf_trainer("sft", tmp_path, "quantization=int8", lora=True)
    trainer.evaluate()
    trainer.args.learning_rate = 0.5
    with pytest.raises(RecipeError, match="learning_rate has changed"):
        trainer.train()


def test_a_frozen_model_is_evaluated_under_the_recipe(tmp_path):
    expected = hf_trainer("plain", tmp_path).evaluate()["eval_loss"]
    trainer = hf_trainer("plain", tmp_path, "quantization=int8")
    trainer.model.requires_grad_(False)
    for _ in range(2):
        assert trainer.evaluate()["eval_loss"] == pytest.approx(expected, rel=0.01)
    assert not trainer.model.model.layers[0].mlp.up_proj.weight.is_floating_point()


@two.case(["full", "zero2", "zero3"], thorough=lambda sharding: sharding != "full")
def a_trainer_saves_and_resumes_sharded_8_bit_state(sharding):
    def trainer_in(folder):
        trainer = hf_trainer("plain", folder, f"sharding={sharding}", eval_strategy="no")
        trainer.optimizer = optforge.AdamW8bit(trainer.model.parameters(), lr=0.01)
        return trainer

    with shared_folder() as folder:
        expected = saved_by(trainer_in(folder / "first"), folder / "first")
        checkpoint = folder / "first/checkpoint-2"
        assert_has_whole_8_bit_state(torch.load(checkpoint / "optimizer.pt"), decoder("llama"))
        close(saved_by(trainer_in(folder / "second"), folder / "second", checkpoint), expected)


def assert_has_whole_8_bit_state(stored, model):
    moments = [state["moments"] for state in stored["state"].values()]
    assert [each.shape for each in moments] == [weight.shape for weight in model.parameters()]
    assert {each.dtype for each in moments} == {torch.int16}


@pytest.mark.parametrize("setting", ["use_vllm", "sync_ref_model"])
@pytest.mark.parametrize(
    ("override", "cause"),
    [("sharding=full", "only a shard"), ("sharding=zero3", "only a shard"), ("quantization=nf4", "packed bytes")],
)
def test_grpo_is_refused_before_it_copies_shards_or_packed_bytes(tmp_path, setting, override, cause):
    args = trl.GRPOConfig(str(tmp_path), use_cpu=True, bf16=False, report_to="none", **{setting: True})
    grpo = with_recipe(trl.GRPOTrainer, recipe_of(override))
    with pytest.raises(RecipeError, match=f"{setting} copies .* {cause}. Use .* or {setting}=False"):
        grpo(decoder("llama"), lambda **_: [], args, train_dataset=records("sft"), processing_class=tokenizer())


def test_a_subclass_keeps_its_own_part_of_resuming(tmp_path):
    class Resuming(transformers.Trainer):
        def _load_optimizer_and_scheduler(self, checkpoint):
            super()._load_optimizer_and_scheduler(checkpoint)
            self.resumed_at = self.lr_scheduler.last_epoch

    first = hf_trainer("plain", tmp_path, max_steps=2, eval_strategy="no")
    first.train()
    data = {"train_dataset": first.train_dataset, "data_collator": first.data_collator}
    later = with_recipe(Resuming, recipe_of("precision=fp32"))(decoder("llama"), first.args, **data)
    later.train(resume_from_checkpoint=True)
    assert later.resumed_at == 2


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
    def __init__(self, make_optimizer=adamw, **sizes):
        super().__init__()
        torch.manual_seed(0)
        self.gpt = small_gpt(**sizes)
        self.make_optimizer = make_optimizer
        self.rates = []

    def training_step(self, batch, index):
        self.log("loss", loss := token_loss(self.gpt(batch[0]), batch[1]))
        return loss

    def validation_step(self, batch, index):
        self.log("val_loss", token_loss(self.gpt(batch[0]), batch[1]), sync_dist=True)

    def on_before_optimizer_step(self, optimizer):
        self.rates.append(optimizer.param_groups[0]["lr"])

    def configure_optimizers(self):
        optimizer = self.make_optimizer(self.parameters())
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


def fit(folder, strategy, devices=1, resume=None, module=None, **changes):
    rows = torch.utils.data.TensorDataset(*token_batches(1, size=20)[0])
    loader = torch.utils.data.DataLoader(rows, 2)
    module = module or Module()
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


@two.case(["full", "zero2"], thorough=lambda sharding: sharding != "full")
def lightning_saves_and_resumes_sharded_8_bit_state(sharding):
    def weights_after(folder, resume=None):
        strategy = lightning_strategy(recipe_of(f"sharding={sharding}"))
        return fit(folder, strategy, 2, resume, Module(optforge.AdamW8bit))[0]

    with shared_folder() as folder:
        expected = weights_after(folder / "first")
        checkpoint = folder / "first/epoch=0.ckpt"
        assert_has_whole_8_bit_state(torch.load(checkpoint)["optimizer_states"][0], Module())
        close(weights_after(folder / "second", checkpoint), expected)


@two.case()
def lightning_gathers_in_float8():
    gathered = {}
    for precision in ("bf16", "fp8"):
        strategy = lightning_strategy(recipe_of("sharding=full", f"precision={precision}"))
        settings = {"accelerator": "cpu", "devices": 2, "max_steps": 2, "barebones": True}
        loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(*token_batches(1)[0]), 2)
        with Collectives() as sent:
            lightning.Trainer(strategy=strategy, **settings).fit(Module(width=32, layers=2), loader)
        gathered[precision] = sent.bytes["gather"]
    assert strategy.run.applied["float8"]["gathered_in_float8"] == 8
    assert gathered["fp8"] < 0.7 * gathered["bf16"]


one = OnRanks(1, usual_warnings=USUAL_WARNINGS)  # since a strategy opens a process group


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
