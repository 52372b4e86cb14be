"""What the trainers of transformers and TRL put on the GPU under a recipe, and what they copy back."""

import functools
import os
from unittest import mock

import accelerate
import pytest

from optforge.integrations import with_recipe
from optforge.integrations.trainer_adapter import TrainerAdapter
from optforge.runtime.launcher import launch
from optforge.runtime.trees import local, tensors_in
from tests.cuda.test_cuda_lightning import batch_copies
from tests.helpers import recipe_of, shared_folder
from tests.parallel.parallel_models import decoder
from tests.simulated_gpu import observing

trl = pytest.importorskip("trl")  # a GPU machine may lack it

from tests.integrations.test_trainers import close, hf_trainer, records, saved_by, tokenizer  # noqa: E402

pytestmark = [pytest.mark.cuda, pytest.mark.filterwarnings("ignore")]
gpu_trainer = functools.partial(hf_trainer, use_cpu=False, max_steps=2, eval_strategy="no", save_steps=1)


@pytest.fixture(autouse=True)
def _leave_nothing_behind():
    """The trainers write to the environment."""
    with mock.patch.dict(os.environ):
        yield


def test_a_model_reaches_the_gpu_only_as_it_is_quantized():
    with shared_folder() as folder:
        decoder("llama").save_pretrained(folder / "base")
        args = trl.SFTConfig(str(folder), bf16=False, report_to="none")
        by_name = with_recipe(trl.SFTTrainer, recipe_of("quantization=nf4"))(
            str(folder / "base"), args, train_dataset=records("sft"), processing_class=tokenizer()
        )
        assert all(weight.is_cpu for weight in by_name.model.parameters())

        trainer = gpu_trainer("sft", folder, "quantization=nf4", lora=True)
        assert all(weight.is_cpu for weight in trainer.model.parameters())
        trainer.evaluate()
        assert all(weight.is_cuda for weight in trainer.model.parameters())
        assert trainer.run.applied["layers_quantized"] == 14
        trainer.train()
        assert trainer.run.steps == 2


def _trains_and_resumes_in_shards():
    accelerate.PartialState()  # opens the process group, as the trainer would
    with shared_folder() as folder:
        trainer = gpu_trainer("dpo", folder, "sharding=full", gradient_accumulation_steps=1)
        assert all(weight.is_cpu for weight in trainer.model.parameters())
        for weight in trainer.ref_model.parameters():
            assert weight.is_cuda and local(weight).numel() < weight.numel()
        expected = saved_by(trainer, folder / "first")

        later = gpu_trainer("dpo", folder / "later", "sharding=full", gradient_accumulation_steps=1)
        with mock.patch.object(
            TrainerAdapter, "load_state_dict", autospec=True, side_effect=TrainerAdapter.load_state_dict
        ) as load:
            close(saved_by(later, folder / "second", folder / "checkpoint-1"), expected)
        stored = tensors_in(load.call_args.args[1])
        assert stored and all(tensor.is_cpu for tensor in stored)


def test_no_gpu_gets_a_whole_model_or_a_whole_optimizer_state(two_gpus):
    launch(2, _trains_and_resumes_in_shards)


@pytest.mark.simulated_only
def test_a_trainers_batch_is_copied_once():
    for streams in (False, True):
        with shared_folder() as folder:
            trainer = gpu_trainer("plain", folder, "precision=fp32", save_strategy="no", gradient_accumulation_steps=1)
            if streams:
                trainer.train_dataset = trainer.train_dataset.to_iterable_dataset()
            with observing() as calls:
                trainer.train()
        assert "unpad" in trainer.run.applied["fusions"]
        assert batch_copies(calls, "d2h") == []
        assert len(batch_copies(calls, "h2d")) == 2 * 3  # ids, mask and labels, for each step
