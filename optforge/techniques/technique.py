"""What a technique is, and the model that the techniques work on.

A technique is one function, `apply(target)`, that changes a model in place. order.py lists them in the order in which
they run. They all get the same `Transformed`, which holds the model and the recipe, and in which each technique leaves
its results for the later ones and for the run.

Every technique imports this file, so this file imports none of them. Where a result is an object of a technique's own
class, a small protocol here names the class and lists what the others may use of it.
"""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import torch
from torch import nn

from optforge.kernels.checked import failed_kernels
from optforge.kernels.quantize import QuantizedLayout
from optforge.kernels.vocab_parallel_loss import LossShards
from optforge.recipe.recipe import Recipe
from optforge.techniques.patches import Forward, Patches
from optforge.tracing.layers import Skeleton
from optforge.tracing.traced_step import TracedStep

if TYPE_CHECKING:
    from torchao.float8 import Float8LinearConfig, LinearMMConfig


@dataclass(frozen=True)
class Dtypes:
    """The dtypes that the recipe's precision asks for. Every back end follows them, so a precision means one thing.

    Attributes:
        device: The device on which the model computes.
        storage: The dtype of the trained weights, and of the sums of their gradients.
        compute: The dtype of the matmuls.
        model_needs_autocast: False if every weight and buffer has the compute dtype already.
        casts: The new dtype of each weight that needs one, by the weight's id. A weight is cast only when it is placed
            on its device, so a recipe that is refused leaves the model as it was.
        gathered: The dtype of the gathered weights that the forward pass sees, if it differs from that of the shards.
    """

    device: torch.device
    storage: torch.dtype
    compute: torch.dtype
    model_needs_autocast: bool
    casts: dict[int, torch.dtype]
    gathered: torch.dtype | None = None

    def autocast(self, *, for_loss: bool = False) -> AbstractContextManager[Any]:
        """Returns the context in which the model runs, or with `for_loss` the one in which its loss does.

        A model that is all in half precision runs without autocast. Its loss still needs autocast, to get fp32.
        """
        if self.compute == torch.float32:
            return nullcontext()
        enabled = for_loss or self.model_needs_autocast
        # The cache would keep a cast of every weight alive, and would go stale inside a CUDA graph.
        return torch.autocast(self.device.type, self.compute, enabled, cache_enabled=False)

    def describe(self) -> dict[str, str]:
        """Returns the entry "dtypes" of `run.applied`."""
        dtypes = {"weights": self.storage, "compute": self.compute, "gradient_sums": self.storage}
        if self.gathered is not None:
            dtypes["gathered"] = self.gathered
        return {key: str(dtype).removeprefix("torch.") for key, dtype in dtypes.items()}


@dataclass
class Compiled:
    """What torch.compile has really compiled. It is filled in as the blocks first run.

    Attributes:
        inductor_cuda_graphs: Whether Inductor was asked to make CUDA graphs of its own.
        graphs: How many graphs Inductor has compiled, recompilations included.
        blocks: The blocks that have run compiled code.
        graph_breaks: For each class of block with a graph break, what became of it and why.
    """

    inductor_cuda_graphs: bool = False
    graphs: int = 0
    blocks: set[nn.Module] = field(default_factory=set)
    graph_breaks: dict[str, str] = field(default_factory=dict)


@dataclass
class Float8Layers:
    """The linear layers that precision=fp8 has changed, and torchao's settings for them.

    Attributes:
        config: How torchao casts and scales the operands.
        matmul_config: How torchao multiplies them.
        layers: The layers that multiply in float8, by name.
        in_bf16: The names of the blocks' layers that do not suit float8.
        gathered: How many of the weights FSDP2 gathers in float8.
    """

    config: "Float8LinearConfig"
    matmul_config: "LinearMMConfig"
    layers: dict[str, nn.Linear] = field(default_factory=dict)
    in_bf16: list[str] = field(default_factory=list)
    gathered: int = 0

    def describe(self) -> dict[str, Any]:
        """Returns the entry "float8" of `run.applied`."""
        return {
            "emulated": self.config.emulate,
            "layers": len(self.layers),
            "gathered_in_float8": self.gathered,
            "layers_in_bf16": list(self.in_bf16),
        }


class WeightShard(Protocol):
    """The part of a weight that this rank holds under tensor parallelism. It is parallel/tensor's `ShardSpec`."""

    def local_shape(self, shape: torch.Size, /) -> torch.Size:
        """Returns the shape of this rank's part of a full weight of `shape`."""


class UnpaddingStatus(Protocol):
    """What unpadding knows of the running micro-batch. It is unpad/unpadding.py's `Unpadding`."""

    @property
    def ran_padded(self) -> str | None:
        """Why a micro-batch last ran with its padding, if one has."""

    def most_labels(self, rows: int, /) -> int | None:
        """Returns how many of `rows` rows of logits have a label at most, if the host knows."""


class DeferredHead(Protocol):
    """A vocabulary head that can put off computing its logits. It is fusions/vocab_loss.py's `VocabularyLoss`."""

    def deferring(self) -> AbstractContextManager[None]:
        """Returns a context in which the head gives lazy logits."""


class BlockCheckpoint(Protocol):
    """How one block is checkpointed. It is checkpointing/recompute.py's `Checkpointed`."""

    @property
    def plain(self) -> Forward:
        """The block's forward method without the checkpoint."""

    @property
    def selective(self) -> bool:
        """Whether the results of matmuls and attention are kept, and only the rest is recomputed."""

    @property
    def captured(self) -> bool:
        """Whether the step is captured in a CUDA graph, for which the random results are kept."""

    @property
    def offloads(self) -> bool:
        """Whether the block's inputs wait in host memory."""

    def around(self, inner: Forward, /) -> Forward:
        """Returns a forward method that runs `inner` under this checkpoint."""


@dataclass
class Transformed:
    """A model that the techniques are changing, and what each of them leaves for the later ones and for the run."""

    # What the caller gives.

    model: nn.Module
    optimizer: torch.optim.Optimizer | None
    """None if the model only runs forward."""
    recipe: Recipe
    device: torch.device
    """Where the model will compute. Its weights may still be elsewhere, or on the meta device."""
    blocks: list[nn.Module]
    """The repeated blocks, which are the units that are checkpointed, compiled and sharded."""
    decoding_rows: int | None = None
    """For generation: how many sequences are decoded at once. A CPU lays its weights out for that number."""

    # What any technique adds to.

    patches: Patches = field(default_factory=Patches)
    """Every change that was made to the model. Closing it takes them all back."""
    fusions: list[str] = field(default_factory=list)
    """The names of the fusions that are in use."""
    not_fused: dict[str, str] = field(default_factory=dict)
    """For each fusion that is switched on and has left a layer alone, the first reason why."""

    # What tensor and context parallelism set, before the first technique runs.

    shard_specs: Mapping[str, WeightShard] = field(default_factory=dict)
    """The shard spec of each weight that tensor parallelism shards, by the weight's name."""
    vocab_parallel_head: tuple[nn.Linear, LossShards] | None = None
    """The vocabulary head and how its loss is spread over the model-parallel ranks, if that loss can be chunked."""

    # What one technique sets, in the order in which they run.

    unpadding: UnpaddingStatus | None = None
    """Set by unpad/unpadding.py for every model that is trained, even if `fusion.unpad` is off."""
    quantized: dict[str, QuantizedLayout] = field(default_factory=dict)
    """Set by quantization/quantized_linear.py: the layout of each quantized weight, by the weight's name."""
    not_quantized: dict[str, int] = field(default_factory=dict)
    """Set with `quantized`: how many parameters each other kind of matrix has, the largest kind first."""
    float8: Float8Layers | None = None
    """Set by precision/float8.py under precision=fp8."""
    dtypes: Dtypes = field(init=False)
    """Set by precision/casting.py, always. The techniques before it cannot read it."""
    skeleton: Skeleton = field(init=False)
    """Set by splitting.py, only under a pipeline: a copy of the model without weights."""
    vocabulary_loss: DeferredHead | None = None
    """Set by fusions/switches.py if the cross-entropy of the vocabulary head can be chunked."""
    checkpointed: dict[nn.Module, BlockCheckpoint] = field(default_factory=dict)
    """Set by checkpointing/recompute.py for each block that is recomputed."""
    compiled: Compiled = field(default_factory=Compiled)
    """Filled in by compile/compiler.py as the blocks first run."""

    def note_fusion(self, name: str) -> None:
        """Records that the fusion `name` is in use."""
        if name not in self.fusions:
            self.fusions.append(name)

    def note_not_fused(self, name: str, reason: str) -> None:
        """Records why the fusion `name` has left a layer alone. Only its first reason is kept."""
        self.not_fused.setdefault(name, reason)

    def local_shape(self, name: str) -> torch.Size:
        """Returns the shape with which this rank will compute, for a weight that is still at its full size."""
        full_shape = self.model.get_parameter(name.lstrip(".")).shape
        if name in self.shard_specs:
            return self.shard_specs[name].local_shape(full_shape)
        return full_shape

    def describe(self) -> dict[str, Any]:
        """Returns the techniques' part of `run.applied`. What is compiled and fused is known once the model has run."""
        applied: dict[str, Any] = {}

        not_fused = dict(self.not_fused)
        for kernel, failure in failed_kernels(self.device).items():
            not_fused[kernel] = f"the kernel {failure}"
        if not_fused:
            applied["not_fused"] = not_fused
        if self.unpadding is not None and self.unpadding.ran_padded:
            applied["ran_padded"] = self.unpadding.ran_padded
        if self.quantized:
            applied["quantization"] = self.recipe.quantization.name
            applied["layers_quantized"] = len(self.quantized)
            applied["not_quantized"] = dict(self.not_quantized)
        if self.float8 is not None:
            applied["float8"] = self.float8.describe()

        return applied | {
            "device": self.device.type,
            "dtypes": self.dtypes.describe(),
            "fusions": list(self.fusions),
            "compile_mode": self.recipe.compile_mode.name,
            "blocks_compiled": len(self.compiled.blocks),
            "compiled_graphs": self.compiled.graphs,
            "graph_breaks": dict(self.compiled.graph_breaks),
            "inductor_cuda_graphs": self.compiled.inductor_cuda_graphs,
        }


class Technique(NamedTuple):
    """One entry of order.py.

    Attributes:
        group: Its key in a recipe. The `Option` under that key has its refusals, its options for a plan and its
            tolerance.
        apply: Changes the model, or does nothing if the recipe does not ask for it. It makes every change through
            `target.patches`, so that the change can be taken back.
        cost: An estimate traces `apply`, so most techniques need none. `cost(traced, option, on_gpu)` returns the
            traced step with whatever a trace cannot show. `option` is the recipe's value under `group`.
    """

    group: str
    apply: Callable[[Transformed], None]
    cost: Callable[[TracedStep, Any, bool], TracedStep] | None = None
