"""A model for model=custom that goes wrong on request."""

import os
import signal
import time
from pathlib import Path

import torch
from torch import nn

left_behind = []


def settings(*overrides):
    model = ("model=custom", "model._target_=tests.faulty.Model", "model.head=causal")
    return (*model, "steps=4", "seq_len=16", "batch_size=4", "eval_batches=0", *overrides)


class Model(nn.Sequential):
    """The fault comes in the last rank's `at`th forward pass; with `once`, a file's path, only the first time."""

    def __init__(self, fault="none", at=1, once=None, token=None):
        super().__init__(nn.Embedding(256, 8), nn.Dropout(0.1), nn.Linear(8, 256))
        assert not left_behind, "an earlier job ran in this process"
        self.fault, self.at, self.once, self.token, self.calls = fault, at, once, token, 0

    def forward(self, ids):
        self.calls += type(self[0].weight).__name__ not in ("FakeTensor", "Tensor")  # tracing is no forward pass
        is_last = int(os.environ.get("RANK", 0)) == int(os.environ.get("WORLD_SIZE", 1)) - 1
        if self.fault == "diverge" and self.calls >= self.at:
            return super().forward(ids) * float("nan")
        if is_last and self.calls == self.at and not (self.once and Path(self.once).exists()):
            if self.once:
                Path(self.once).touch()
            self.go_wrong()
        return super().forward(ids)

    def go_wrong(self):
        if self.fault == "raise":
            raise KeyError(f"planted {self.token}")
        if self.fault == "leak":
            left_behind.append(torch.ones(2**20))
        elif self.fault == "oom":
            torch.empty(2**50, dtype=torch.uint8)
        elif self.fault == "hang":
            time.sleep(600)
        elif self.fault.startswith("SIG"):
            os.kill(os.getpid(), getattr(signal, self.fault))
