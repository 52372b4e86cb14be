"""The parts of a recipe that apply to a model which only runs forward."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from optforge.recipe.layout import Layout
from optforge.recipe.recipe import Recipe, check_hardware
from optforge.runtime.devices import machine_of
from optforge.runtime.private import cuda_graphs_skipped
from optforge.techniques.blocks import find_blocks
from optforge.techniques.order import TECHNIQUES
from optforge.techniques.technique import Transformed


class Inference:
    def __init__(
        self, model: nn.Module, recipe: Recipe, device: torch.device, decoding_rows: int | None = None
    ) -> None:
        """With `decoding_rows`, weights on a CPU are laid out for decoding that many sequences."""
        check_hardware(recipe, machine_of(device))
        self.model, self.recipe, self.device = model.eval().requires_grad_(False), recipe, device
        self.captures = recipe.cuda_graphs.is_on
        # Inference mode is the faster, but Dynamo and a captured graph's buffers want ordinary tensors.
        eager = not (recipe.compile_mode.is_on or self.captures)
        self._no_autograd = torch.inference_mode if eager else torch.no_grad
        self._skipped_before = 0 if eager else cuda_graphs_skipped()
        self.target = Transformed(model, None, recipe, device, find_blocks(model), decoding_rows)
        with self.target.patches.undone_on_error():
            for technique in TECHNIQUES:
                technique.apply(self.target)
        self.dtypes = self.target.dtypes

    @contextmanager
    def running(self) -> Iterator[None]:
        with self.target.patches.in_scope(), self.dtypes.autocast(), self._no_autograd():
            yield

    def start_call(self) -> None:
        if self.target.compiled.inductor_cuda_graphs:
            torch.compiler.cudagraph_mark_step_begin()

    @property
    def applied(self) -> dict[str, Any]:
        facts = {"backend": "single", "ranks": 1, "layout": Layout()._asdict(), **self.target.describe()}
        if self.target.compiled.inductor_cuda_graphs and cuda_graphs_skipped() > self._skipped_before:
            facts["inductor_cuda_graphs"] = False  # Inductor logs why
        return facts

    def __enter__(self) -> "Inference":
        return self

    def __exit__(self, *_: object) -> None:
        self.target.patches.close()
