"""Times the kinds of GPU operator that public timings lack, forward and backward, at seeded random sizes."""

import contextlib
import functools
import random
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from optforge.cost.operators import Op
from optforge.runtime import private

Case = Callable[[], Tensor | None]
_REPEATS = 4
_MOST_ELEMENTS = 2**28


class _Timer(private.TorchDispatchMode):
    """Runs each new operator a few more times, on its real arguments."""

    def __init__(self) -> None:
        super().__init__()
        self.found: dict[tuple[Op, bool], tuple[float, int]] = {}
        self.ballast = torch.ones(2**26, device="cuda")

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        torch.cuda.reset_peak_memory_stats()
        result = operator(*args, **kwargs)
        key = Op.of(operator, args, kwargs, result), torch.backends.cuda.matmul.allow_tf32
        if not operator.is_view and key not in self.found:
            scratch = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
            marks = [torch.cuda.Event(enable_timing=True) for _ in range(_REPEATS + 1)]
            for _ in range(3):  # keeps the GPU busy until all is queued, so that no launch is timed
                self.ballast.neg_()
            marks[0].record()
            for mark in marks[1:]:
                operator(*args, **kwargs)
                mark.record()
            marks[-1].synchronize()
            self.found[key] = (
                statistics.median(a.elapsed_time(b) for a, b in zip(marks, marks[1:], strict=False)),
                scratch,
            )
        return result


def _new(*shape: int, dtype: torch.dtype) -> Tensor:
    return torch.randn(shape, dtype=dtype, device="cuda").requires_grad_()


def _size(draw: random.Random, low: int, high: int, multiple: int = 1) -> int:
    return multiple * max(1, round(low * (high / low) ** draw.random() / multiple))


def _rowwise(draw: random.Random, dtype: torch.dtype) -> Iterator[Case]:
    width = _size(draw, 128, 16384, 64)
    batch, rows = _size(draw, 2, 64), _size(draw, 64, 4096, 8)
    if batch * rows * width > _MOST_ELEMENTS:
        return
    x, y, scale = _new(batch, rows, width, dtype=dtype), _new(batch, rows, width, dtype=dtype), _new(width, dtype=dtype)
    other = torch.float16 if dtype == torch.float32 else torch.float32
    ids = torch.randint(width, (batch * rows,), device="cuda")
    yield from (
        functools.partial(each, x) for each in (F.gelu, F.silu, F.relu, torch.tanh, torch.square, torch.zeros_like)
    )
    yield from (lambda: x * y + x * 0.5, lambda: x * scale, lambda: torch.addcmul(scale, scale, x), lambda: x.to(other))
    yield from (lambda: x + y.to(other), lambda: x * x.mean(-1, keepdim=True), lambda: x.norm(dim=1, keepdim=True))
    yield from (
        lambda: x.transpose(0, 1).contiguous(),
        lambda: x.transpose(1, 2).contiguous(),
        lambda: x[:, 1:].clone(),
    )
    yield from (lambda: torch.cat([-x[..., : width // 2], x[..., width // 2 :]], -1), lambda: F.dropout(x, 0.1))
    yield from (lambda: F.layer_norm(x, (width,), scale, scale), lambda: F.rms_norm(x, (width,), scale))
    yield from (lambda: x.softmax(-1), lambda: F.cross_entropy(x.flatten(0, 1), ids), lambda: x.masked_fill(y > 0, 0))
    yield lambda: F.embedding(ids, _new(width, width, dtype=dtype))
    vocabulary = _size(draw, 20_000, 260_000)
    yield lambda: _new(max(1, x.numel() // vocabulary), vocabulary, dtype=dtype).log_softmax(-1)


def _matmuls(draw: random.Random, dtype: torch.dtype) -> Iterator[Case]:
    rows, inner, columns = _size(draw, 256, 32768, 8), _size(draw, 128, 8192, 64), _size(draw, 128, 16384, 64)
    if rows * inner * columns < 2**36 * (1 if dtype == torch.float32 else 8):
        for size in (columns, columns + 1):
            yield lambda n=size: F.linear(_new(rows, inner, dtype=dtype), _new(n, inner, dtype=dtype))
    count, length, head = _size(draw, 8, 256), _size(draw, 64, 2048, 8), draw.choice([32, 64, 128])
    if count * length**2 <= _MOST_ELEMENTS:
        yield lambda: _new(count, length, head, dtype=dtype) @ _new(count, length, head, dtype=dtype).mT


def _attention(draw: random.Random, dtype: torch.dtype) -> Iterator[Case]:
    length, head = _size(draw, 64, 8192), draw.choice([32, 64, 64, 96, 128, 128, 256])
    length = length if length < 1024 else length // 256 * 256
    batch, heads = max(1, _size(draw, 2048, 32768) // length), max(1, _size(draw, 512, 4096) // head)
    options = {"is_causal": draw.random() < 0.5, "dropout_p": draw.choice([0.0, 0.0, 0.1])}
    kernels = [SDPBackend.EFFICIENT_ATTENTION]
    if dtype != torch.float32:  # cuDNN takes a second to plan each shape
        kernels += [SDPBackend.FLASH_ATTENTION, *[SDPBackend.CUDNN_ATTENTION] * (head <= 128 and draw.random() < 0.4)]

    def attend(kernel: SDPBackend) -> Tensor:
        parts = [_new(batch, length, heads, head, dtype=dtype).transpose(1, 2) for _ in range(3)]
        with sdpa_kernel(kernel):
            return F.scaled_dot_product_attention(*parts, **options)

    yield from (functools.partial(attend, kernel) for kernel in kernels)


def _images(draw: random.Random, dtype: torch.dtype) -> Iterator[Case]:
    side = draw.choice([7, 14, 28, 56, 112])
    batch, channels = _size(draw, 8, 256), _size(draw, 2000 // side, 24000 // side, 32)
    if batch * channels * side**2 > _MOST_ELEMENTS // 2:
        return
    layout = draw.choice([torch.contiguous_format, torch.channels_last])
    x, scale = _new(batch, channels, side, side, dtype=dtype), _new(channels, dtype=dtype)
    x = x.detach().contiguous(memory_format=layout).requires_grad_()
    dense, depthwise = draw.choice([1, 2, 3]), draw.choice([3, 5, 7])
    yield lambda: F.conv2d(x, _new(channels, channels, dense, dense, dtype=dtype), scale, 2 - dense % 2, dense // 3)
    yield lambda: F.conv2d(
        x, _new(channels, 1, depthwise, depthwise, dtype=dtype), scale, 1, depthwise // 2, 1, channels
    )
    yield from (lambda: F.batch_norm(x, None, None, scale, scale, True), lambda: F.group_norm(x, 32, scale, scale))
    yield lambda: F.max_pool2d(x, 2)


def _optimizers(draw: random.Random, dtype: torch.dtype) -> Iterator[Case]:
    width = _size(draw, 128, 2048, 64)
    weights = [
        _new(*shape, dtype=dtype) for _ in range(draw.randint(4, 24)) for shape in ((2 * width, width), (width,))
    ]
    for weight in weights:
        weight.grad = torch.randn_like(weight)
    yield from (torch.optim.AdamW(weights, **{path: True}).step for path in ("foreach", "fused"))
    yield lambda: torch.nn.utils.clip_grad_norm_(weights, 1.0).detach()


def measure(seconds: float) -> dict[tuple[Op, bool], tuple[float, int]]:
    """For each operator, and whether TF32 was on: its milliseconds, and the bytes that it took only while it ran."""
    draw, timer, deadline = random.Random(0), _Timer(), time.monotonic() + seconds
    while time.monotonic() < deadline:
        for dtype in (torch.float16, torch.float32):
            torch.backends.cuda.matmul.allow_tf32 = dtype == torch.float32 and draw.random() < 0.4
            for cases in (_rowwise, _matmuls, _matmuls, _attention, _attention, _images, _images, _optimizers):
                for case in cases(draw, dtype):
                    with contextlib.suppress(torch.OutOfMemoryError), timer:
                        output = case()
                        if output is not None and output.requires_grad:
                            output.backward(torch.randn_like(output))
    return timer.found
