"""Private torch APIs of process groups. tests/test_ranks.py has a test for each."""

from datetime import timedelta
from typing import Any

import torch
from torch.distributed import distributed_c10d


def abort_all_groups() -> None:
    """Unlike destroying them, this waits for no other rank."""
    distributed_c10d._abort_process_group()


def timeout_of(group: Any, device: torch.device) -> timedelta:
    return group._get_backend(device).options._timeout


def set_timeout(group: Any, timeout: timedelta) -> None:
    public = getattr(distributed_c10d, "set_timeout", None)  # from torch 2.14
    (public or distributed_c10d._set_pg_timeout)(timeout, group)
