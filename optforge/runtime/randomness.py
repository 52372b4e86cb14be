"""The global random generators of Python, NumPy and torch, as plain data."""

import random
from typing import Any

import numpy as np
import torch


def random_state(device: torch.device) -> dict[str, Any]:
    """Returns the state of every global generator that a training on `device` may draw from. Checkpoints store it."""
    # NumPy's array of keys becomes a list, because `torch.load(weights_only=True)` refuses an array.
    algorithm, keys, *position = np.random.get_state()
    state = {
        "python": random.getstate(),
        "numpy": (algorithm, np.asarray(keys).tolist(), *position),
        "cpu": torch.get_rng_state(),
    }
    if device.type == "cuda":
        state["cuda"] = torch.cuda.get_rng_state(device)
    return state


def set_random_state(state: dict[str, Any], device: torch.device) -> None:
    """Restores what `random_state` returned. A state that was taken on a CPU leaves a GPU's generator as it is."""
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["cpu"])
    if device.type == "cuda" and "cuda" in state:
        torch.cuda.set_rng_state(state["cuda"], device)
