"""The private torch APIs around Inductor's CUDA graphs. tests/test_decoding_on_gpu.py has a test for each."""

from torch import Tensor


def mark_static_address(tensor: Tensor) -> None:
    """Inductor makes no CUDA graph of code that changes an input in place, unless that input never moves."""
    from torch._dynamo import decorators

    decorators.mark_static_address(tensor, guard=False)


def cuda_graphs_skipped() -> int:
    """How often in this process Inductor was asked for a CUDA graph and went on without one."""
    from torch._dynamo.utils import counters

    return counters["inductor"]["cudagraph_skips"]
