"""Lets a layer that runs a kernel of its own follow autocast, which knows only torch's operators."""

import torch


def matmul_dtype(device_type: str, without_autocast: torch.dtype) -> torch.dtype:
    """Returns the dtype in which `F.linear` would now multiply on this kind of device."""
    if torch.is_autocast_enabled(device_type):
        return torch.get_autocast_dtype(device_type)
    return without_autocast
