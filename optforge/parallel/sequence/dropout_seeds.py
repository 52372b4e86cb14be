"""Seeds dropout on model-parallel ranks. This is the job of Megatron's RNG tracker.

An activation that is replicated needs the same mask on every rank, or the replicas drift apart. An activation that is
sharded needs another mask on each rank, or all shards would drop the same entries. So all model-parallel ranks start a
forward pass from one seed, and the generators are seeded again wherever the placement changes:

    replicated -> sharded    seed = next_seed(), and then reseed(seed + 1 + rank)
    sharded -> replicated    reseed(seed)

Each new seed follows from the state of the CPU's generator. Activation checkpointing restores that state, so a
recomputed block draws the masks that it drew before, with no tracker whose state would have to be saved.
"""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from optforge.tracing.weightless import lacks_values

_RATE_SUFFIXES = ("dropout", "pdrop", "drop_prob", "drop_rate", "layerdrop")


def dropout_rates(model: nn.Module) -> list[tuple[nn.Module, str]]:
    """Returns the module and the attribute's name for each dropout rate in `model` that is above zero."""
    rates = []
    for module in model.modules():
        for name, value in vars(module).items():
            if _names_a_rate(module, name) and isinstance(value, float) and value > 0:
                rates.append((module, name))
    return rates


def has_dropout(module: nn.Module) -> bool:
    """Returns whether `module`, or a module inside it, has a dropout rate above zero."""
    return bool(dropout_rates(module))


def next_seed() -> int:
    """Returns a hash of the CPU generator's state. It draws nothing, so the user's draws stay those of a plain loop."""
    return zlib.crc32(torch.get_rng_state().numpy())  # type: ignore[arg-type]


def reseed(seed: int, device: torch.device) -> None:
    """Seeds the CPU's generator, and the GPU's too if `device` is one."""
    for generator in _generators(device):
        generator.manual_seed(seed)


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seeds the generators for the body of the `with` statement, and gives them their former states afterwards."""
    saved = [(generator, generator.get_state()) for generator in _generators(device)]
    reseed(seed, device)
    try:
        yield
    finally:
        for generator, state in saved:
            generator.set_state(state)


class TensorParallelSeeds:
    """Gives each tensor rank a seed of its own from a column-wise layer up to the row-wise layer that follows it.

    It is used only without sequence parallelism. With that, the ranks have their own seeds for the whole block.
    """

    def __init__(self, tensor_rank: int) -> None:
        self._tensor_rank = tensor_rank
        self._common_seed: int | None = None  # This is the seed to go back to, while the ranks have their own.

    @torch.compiler.disable
    def diverge(self, activation: Tensor) -> None:
        """Switches to this rank's own seed. Of several calls, as by q_proj and k_proj, only the first counts."""
        if self._common_seed is None and not lacks_values(activation):
            self._common_seed = next_seed()
            reseed(self._common_seed + 1 + self._tensor_rank, activation.device)

    @torch.compiler.disable
    def converge(self, activation: Tensor) -> None:
        """Switches back to a seed that all tensor ranks have in common."""
        if self._common_seed is not None:
            reseed(self._common_seed, activation.device)
        self._common_seed = None

    def reset(self) -> None:
        """Forgets a `diverge` whose `converge` never came, because an exception or a recomputation ended early."""
        self._common_seed = None


def _names_a_rate(module: nn.Module, name: str) -> bool:
    if name == "p":
        return "Drop" in type(module).__name__
    return name.endswith(_RATE_SUFFIXES) or "dropout_p" in name


def _generators(device: torch.device) -> list[torch.Generator]:
    generators = [torch.default_generator]
    if device.type == "cuda":
        generators.append(torch.cuda.default_generators[torch.cuda.current_device()])
    return generators
