"""A simulated NVIDIA GPU, on which the CUDA paths run on a machine that has none.

The trick: a CUDA build of torch holds all of its CUDA *host* code, and reaches the hardware only through the CUDA
runtime, the driver and cuBLAS. `stub.cpp` is loaded in their place. Its "device memory" is ordinary host memory, and it
logs launches, copies and waits where the real libraries would perform them. So tensors are plain `cuda:0` tensors, and
autocast, the choice of kernels, the checks of arguments, the caching allocator and graph capture are torch's own.

No kernel runs, so the values have to come from elsewhere. After an operator's CUDA code has "launched", the CPU
computes the same operator on the same memory (`operators.py`). Triton's interpreter does that for Triton kernels
(`triton_kernels.py`), and gloo for NCCL (`collectives.py`). optforge itself is not patched.

    from tests.simulated_gpu import install, observing
    install("h100")  # before torch is imported
    import torch
    with observing() as calls:
        torch.ones(4, device="cuda").sum().item()
    print([(call.op, call.events) for call in calls])

It cannot show speed, a real kernel's rounding or faults, races between streams, or anything of cuDNN and NCCL. A result
from it is never a result from a GPU. CONTRIBUTING.md says how the tests use it.
"""

from tests.simulated_gpu.gpus import GPUS
from tests.simulated_gpu.installation import install, installed_gpu
from tests.simulated_gpu.log import Call, observing
from tests.simulated_gpu.stub import CannotSimulateError
from tests.simulated_gpu.values import with_values, without_values

__all__ = [
    "GPUS",
    "Call",
    "CannotSimulateError",
    "install",
    "installed_gpu",
    "observing",
    "with_values",
    "without_values",
]
