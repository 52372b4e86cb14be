"""The GPUs that can be simulated. A test holds their names, capabilities and memory to conf/hardware/."""

from dataclasses import dataclass

KIB = 2**10
MIB = 2**20


@dataclass(frozen=True)
class Gpu:
    device_name: str
    capability: tuple[int, int]
    memory_gib: float
    multiprocessors: int
    threads_per_multiprocessor: int
    shared_bytes_per_block: int  # the most that a kernel can opt in to
    l2_bytes: int


GPUS = {
    "t4": Gpu("Tesla T4", (7, 5), 14.6, 40, 1024, 64 * KIB, 4 * MIB),
    "a100": Gpu("NVIDIA A100-SXM4-80GB", (8, 0), 79.2, 108, 2048, 163 * KIB, 40 * MIB),
    "rtx4090": Gpu("NVIDIA GeForce RTX 4090", (8, 9), 23.5, 128, 1536, 99 * KIB, 72 * MIB),
    "h100": Gpu("NVIDIA H100 80GB HBM3", (9, 0), 79.2, 132, 2048, 227 * KIB, 50 * MIB),
}
