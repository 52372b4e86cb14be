"""The parts of a recipe that apply to a model which only runs forward."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from optforge.recipe.recipe import Recipe
from optforge.recipe.rules import check_hardware
from optforge.runtime.devices import machine_of
from optforge.runtime.private_inductor import cuda_graphs_skipped
from optforge.transforms.attention import set_attention
from optforge.transforms.blocks import find_blocks
from optforge.transforms.compile import compile_blocks
from optforge.transforms.cpu_decoding import stream_weights
from optforge.transforms.cpu_matmul import pack_weights
from optforge.transforms.fusion import fuse_model
from optforge.transforms.patches import Patches
from optforge.transforms.precision import set_precision


class Inference:
    def __init__(
        self, model: nn.Module, recipe: Recipe, device: torch.device, decoding_rows: int | None = None
    ) -> None:
        """With `decoding_rows`, weights on a CPU are laid out for decoding that many sequences."""
        check_hardware(recipe, machine_of(device))
        self.model, self.recipe, self.device = model.eval().requires_grad_(False), recipe, device
        self.captures = recipe.cuda_graphs.name == "step"
        # Inference mode is the faster, but Dynamo and a captured graph's buffers want ordinary tensors.
        eager = recipe.compile_mode.name == "none" and not self.captures
        self._no_autograd = torch.inference_mode if eager else torch.no_grad
        self._skipped_before = 0 if eager else cuda_graphs_skipped()
        self._patches = patches = Patches()
        with patches.undone_on_error():
            # Nothing is updated, so a mixed precision needs no fp32 masters and no cast at every call.
            name = recipe.precision.name
            self.dtypes = set_precision(model, f"{name}_true" if name in ("bf16", "fp16") else name, device, patches)
            for weight in model.parameters():
                weight.data = weight.data.to(self.dtypes.casts.get(id(weight), weight.dtype))
            model.to(device)
            set_attention(model, recipe.attention, patches)
            without_loss = replace(recipe, fusion=replace(recipe.fusion, vocab_loss=False))
            self.fusions = fuse_model(model, without_loss, self.dtypes, patches)
            if decoding_rows and recipe.fusion.cpu_matmul and device.type == "cpu":
                if decoding_rows == 1 and eager and stream_weights(model, patches):
                    self.fusions.note("streamed_weights")
                elif pack_weights(model, decoding_rows, patches):
                    self.fusions.note("packed_weights")
            self._compiled = compile_blocks(model, find_blocks(model), recipe.compile_mode, device, {}, patches)

    @contextmanager
    def running(self) -> Iterator[None]:
        with self._patches.in_scope(), self.dtypes.autocast(), self._no_autograd():
            yield

    def start_call(self) -> None:
        if self._compiled.inductor_cuda_graphs:
            torch.compiler.cudagraph_mark_step_begin()

    @property
    def applied(self) -> dict[str, Any]:
        facts = {"backend": "single", "ranks": 1, "device": self.device.type, "dtypes": self.dtypes.describe()}
        facts |= {"fusions": self.fusions.names} | self._compiled.describe()
        if self._compiled.inductor_cuda_graphs and cuda_graphs_skipped() > self._skipped_before:
            facts["inductor_cuda_graphs"] = False  # Inductor logs why
        return facts

    def __enter__(self) -> "Inference":
        return self

    def __exit__(self, *_: object) -> None:
        self._patches.close()
