"""The shape that every technique has."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn

from optforge.kernels.checked import failed_kernels
from optforge.recipe.recipe import Recipe
from optforge.techniques.patches import Patches
from optforge.tracing.layers import Skeleton
from optforge.tracing.traced_step import TracedStep


@dataclass(frozen=True)
class Dtypes:
    """The back ends follow it, so a precision means the same on all."""

    device: torch.device
    storage: torch.dtype
    compute: torch.dtype
    model_needs_autocast: bool
    casts: dict[int, torch.dtype]  # by the id of each weight; made as it is placed, once nothing can be refused
    gathered: torch.dtype | None = None  # of the copies that the passes see, if that is not the dtype of the shards

    def autocast(self, *, for_loss: bool = False) -> AbstractContextManager[Any]:
        """A model that is all half runs without, but its loss still gets fp32 from autocast."""
        if self.compute == torch.float32:
            return nullcontext()
        enabled = for_loss or self.model_needs_autocast
        # The cache would keep a cast of every weight alive, and would go stale inside a CUDA graph.
        return torch.autocast(self.device.type, self.compute, enabled, cache_enabled=False)

    def describe(self) -> dict[str, str]:
        names = {"weights": self.storage, "compute": self.compute, "gradient_sums": self.storage}
        names |= {"gathered": self.gathered} if self.gathered else {}
        return {key: str(dtype).removeprefix("torch.") for key, dtype in names.items()}


@dataclass
class Compiled:
    """Filled in as the blocks first run."""

    inductor_cuda_graphs: bool = False
    graphs: int = 0
    blocks: set[nn.Module] = field(default_factory=set)
    graph_breaks: dict[str, str] = field(default_factory=dict)


@dataclass
class Transformed:
    """Owns a model while the techniques change it, and what each leaves for the later ones and for the run."""

    model: nn.Module
    optimizer: torch.optim.Optimizer | None  # None if the model only runs forward
    recipe: Recipe
    device: torch.device
    blocks: list[nn.Module]
    decoding_rows: int | None = None  # the sequences for which weights on a CPU are laid out
    patches: Patches = field(default_factory=Patches)
    dtypes: Dtypes = field(init=False)
    skeleton: Skeleton = field(init=False)  # under a pipeline
    fusions: list[str] = field(default_factory=list)
    not_fused: dict[str, str] = field(default_factory=dict)  # why a fusion that is switched on has left a layer alone
    vocabulary_loss: Any = None
    unpadding: Any = None
    float8: Any = None
    cuts: dict[str, Any] = field(
        default_factory=dict
    )  # the `ShardSpec` of each weight that tensor ranks share, by its name
    vocab_parallel_head: Any = None  # with its `LossShards`, if ranks share each sample
    quantized: dict[str, Any] = field(default_factory=dict)  # the `QuantizedLayout` of each such weight, by its name
    checkpointed: dict[nn.Module, Any] = field(default_factory=dict)
    compiled: Compiled = field(default_factory=Compiled)

    def note_fusion(self, name: str) -> None:
        if name not in self.fusions:
            self.fusions.append(name)

    def note_not_fused(self, name: str, reason: str) -> None:
        self.not_fused.setdefault(name, reason)

    def own_shape(self, name: str) -> torch.Size:
        """Of a weight that is not yet placed, as this rank will compute with it."""
        shape = self.model.get_parameter(name.lstrip(".")).shape
        return self.cuts[name].own_shape(shape) if name in self.cuts else shape

    def describe(self) -> dict[str, Any]:
        """What is compiled and fused is known only once the model has run."""
        ran_padded = self.unpadding and self.unpadding.ran_padded
        quantization = {"quantization": self.recipe.quantization.name, "layers_quantized": len(self.quantized)}
        failures = {name: f"the kernel {failure}" for name, failure in failed_kernels(self.device).items()}
        not_fused = self.not_fused | failures
        return {
            **({"not_fused": not_fused} if not_fused else {}),
            **({"ran_padded": ran_padded} if ran_padded else {}),
            **(quantization if self.quantized else {}),
            **({"float8": self.float8.describe()} if self.float8 else {}),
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
    group: str  # its key in a recipe, whose `Option` has its refusals, its options for a plan and its tolerance
    apply: Callable[[Transformed], None]  # through `patches`, so that it can be taken back
    # An estimate traces `apply`. This adds what no trace shows, from the option and whether the device is a GPU.
    cost: Callable[[TracedStep, Any, bool], TracedStep] | None = None
