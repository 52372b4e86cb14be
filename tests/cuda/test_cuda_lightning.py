"""What Lightning puts on the GPU under a recipe, and what it copies back."""

import os
from unittest import mock

import pytest
import torch

from optforge.integrations import lightning_strategy
from optforge.runtime.trees import local, tensors_in
from optforge.runtime.world import World, close_process_group
from tests.helpers import adamw, recipe_of
from tests.parallel.parallel_models import decoder
from tests.simulated_gpu import observing

lightning = pytest.importorskip("lightning")  # a GPU machine may lack it
torchmetrics = pytest.importorskip("torchmetrics")
pytestmark = [pytest.mark.cuda, pytest.mark.filterwarnings("ignore")]


@pytest.fixture(autouse=True)
def _leave_nothing_behind():
    """The strategy writes to the environment, and needs a process group."""
    with mock.patch.dict(os.environ):
        yield
    close_process_group()


def batch_copies(calls, direction):
    """The copies of tensors of token ids, masks or labels."""
    copies = [call for call in calls if any(event.startswith(f"copy {direction}") for event in call.events)]
    sources = [tensors_in(call.args)[-1] for call in copies if tensors_in(call.args)]
    return [tensor for tensor in sources if tensor.dtype == torch.int64 and tensor.ndim == 2]


class LanguageModule(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.llama = decoder("llama")
        self.mean_loss = torchmetrics.MeanMetric()
        self.devices = set()
        self.losses = []

    def on_train_batch_start(self, batch, index):
        self.devices |= {self.device, self.mean_loss.device, batch["attention_mask"].device}

    def training_step(self, batch, index):
        loss = self.llama(**batch).loss
        self.mean_loss.update(loss.detach())
        self.losses.append(loss.item())
        return loss

    def configure_optimizers(self):
        return adamw(self.parameters())


class WithShorterRows(LanguageModule):
    """It changes the batch on the GPU, so the batch on the host no longer tells its padding."""

    def on_after_batch_transfer(self, batch, dataloader_idx):
        batch["attention_mask"][:, 3:] = 0
        batch["labels"][:, 3:] = -100
        return batch


def fitted(module, *overrides):
    ids = torch.randint(4, 60, (4, 8), generator=torch.Generator().manual_seed(0))
    mask = (torch.arange(8) < torch.tensor([[8], [4], [5], [7]])).long()
    labels = ids.masked_fill(mask == 0, -100)
    rows = [{"input_ids": ids[row], "attention_mask": mask[row], "labels": labels[row]} for row in range(4)]
    loader = torch.utils.data.DataLoader(rows, 2)
    strategy = lightning_strategy(recipe_of(*overrides)) if overrides else "auto"
    World(torch.device("cuda", 0))  # opens the process group on the loopback interface
    lightning.Trainer(strategy=strategy, accelerator="cuda", devices=1, max_steps=2, barebones=True).fit(module, loader)
    return strategy


def test_an_offloaded_lightning_module_is_told_its_device():
    module = LanguageModule()
    fitted(module, "sharding=offload")
    assert module.devices == {torch.device("cuda", 0)}
    assert all(local(weight).is_cpu for weight in module.parameters())


@pytest.mark.simulated_only
def test_lightnings_batch_is_copied_once():
    module = LanguageModule()
    with observing() as calls:
        strategy = fitted(module, "precision=fp32")
    assert "unpad" in strategy.run.applied["fusions"], strategy.run.applied
    assert batch_copies(calls, "d2h") == []
    assert len(batch_copies(calls, "h2d")) == 2 * 3

    plain = WithShorterRows()
    fitted(plain)
    ours = WithShorterRows()
    fitted(ours, "precision=fp32")
    assert ours.losses == pytest.approx(plain.losses, rel=1e-4)
