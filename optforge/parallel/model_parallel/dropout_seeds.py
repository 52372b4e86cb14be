"""Ranks that share a sample draw the same dropout for values that all hold, and their own for their own parts.

Each new seed follows from the generator's state, so a recomputed block draws what it drew before.
"""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

_RATE_NAMES = ("dropout", "pdrop", "drop_prob", "drop_rate", "layerdrop")


def dropout_rates(model: nn.Module) -> list[tuple[nn.Module, str]]:
    """The owner and the name of each rate above zero."""
    return [
        (module, name)
        for module in model.modules()
        for name, value in vars(module).items()
        if name.endswith(_RATE_NAMES) or "dropout_p" in name or (name == "p" and "Drop" in type(module).__name__)
        if isinstance(value, float) and value > 0
    ]


def has_dropout(module: nn.Module) -> bool:
    return bool(dropout_rates(module))


def next_seed() -> int:
    """It draws nothing, so the user's own draws stay those of a plain loop."""
    return zlib.crc32(torch.get_rng_state().numpy())  # type: ignore[arg-type]


def reseed(seed: int, device: torch.device) -> None:
    for generator in _generators(device):
        generator.manual_seed(seed)


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    states = [(generator, generator.get_state()) for generator in _generators(device)]
    reseed(seed, device)
    try:
        yield
    finally:
        for generator, state in states:
            generator.set_state(state)


def _generators(device: torch.device) -> list[torch.Generator]:
    on_gpu = [torch.cuda.default_generators[torch.cuda.current_device()]] if device.type == "cuda" else []
    return [torch.default_generator, *on_gpu]
