"""Private torch APIs of CUDA's allocator. tests/test_graphs.py has a test for each."""

from typing import Any

import torch


def stop_allocating_from(pool: Any, device: torch.device) -> None:
    torch._C._cuda_endAllocateToPool(torch.cuda.current_device() if device.index is None else device.index, pool)
