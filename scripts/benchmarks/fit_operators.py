"""scripts/fit_operators: fits the estimator's curves to public timings of single operators, and rewrites curves.json.

Each timing becomes a `Work` (its FLOPs, bytes and sizes). For each GPU and kind of operator, gradient descent finds the
`Curve` with the least mean error in the logarithm of the time. NCCL's rings and the roofline's two shares are fitted
too. No time of a full training step is used, so the published runs remain a fair test.
"""

import argparse
import csv
import json
import statistics
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch

import optforge.tracing
from benchmarks.race import markdown
from optforge.recipe.hardware import Hardware, hardware_table
from optforge.tracing.curves import Curve
from optforge.tracing.operator_costs import Work


class Timing(NamedTuple):
    """One measured operator. `gpu` is the source's name for the GPU, and a key of `GPUS`."""

    gpu: str
    work: Work
    ms: float


TABLE = hardware_table()
GPUS = {
    "H100-SXM-80GB": TABLE["h100"],
    "H200": TABLE["h200"],
    "H200 (inferred)": TABLE["h100"],  # These rows are bound by arithmetic, in which the two are the same.
    "A100-SXM-80GB": TABLE["a100"],
    "A100-PCIe-80GB": replace(TABLE["a100"], memory_gb_per_s=1935),
    "A100-PCIe-40GB": replace(TABLE["a100"], memory_gb_per_s=1555),
}
CREDIT = (
    "Fitted to timings from ai-dynamo/aiconfigurator (Apache-2.0), microsoft/vidur (MIT), sitar-lab/NeuSight (MIT) and "
    "NVIDIA/cudnn-frontend (MIT)."
)
_FEWEST_ROWS = 128  # A matmul with fewer rows is one of decoding.
_LONGEST_LAUNCH_MS = 0.003  # One source's times include the host's.
_LARGE_MS = 0.2


def _read(folder: Path, name: str) -> Iterator[dict]:
    with (folder / f"{name}.csv").open() as file:
        for row in csv.DictReader(file):
            yield {key: float(text) if text[0].isdigit() and key != "nccl" else text for key, text in row.items()}


def _matmuls(folder: Path) -> Iterator[Timing]:
    for name, unit, size in (
        ("gemm_aiconfigurator", "half", 2),
        ("gemm_fp16_vidur", "half", 2),
        ("gemm_fp32_neusight", "fp32", 4),
    ):
        for row in _read(folder, name):
            m = row["m"]
            n = row["n"]
            k = row["k"]
            count = row.get("batch", 1)
            if row.get("op") == "linear":
                m = m * count
                count = 1
            is_fp8 = row.get("dtype") == "fp8"
            own = "fp8" if is_fp8 else unit
            operand = 1 if is_fp8 else size
            if m * count >= _FEWEST_ROWS:
                nbytes = count * (operand * (m * k + k * n) + size * m * n)
                work = Work(f"matmul_{own}", own, 2 * count * m * n * k, nbytes, k, count * m * n)
                yield Timing(row["gpu"], work, row["latency_ms"])


def _attention(folder: Path) -> Iterator[Timing]:
    for row in _read(folder, "attention_fwd_aiconfigurator"):
        elements = row["batch"] * row["seq_len"] * row["q_heads"] * row["head_dim"]
        keys = row["seq_len"] / 2
        if "A100" in row["gpu"] and row["seq_len"] >= 64:  # Its H100 rows are of another kernel than torch's.
            nbytes = 4 * elements * (1 + row["kv_heads"] / row["q_heads"])
            yield Timing(
                row["gpu"],
                Work("attention_flash", "half", 4 * elements * keys, nbytes, keys, elements),
                row["latency_ms"],
            )
    for row in _read(folder, "attention_fwd_bwd_cudnn_frontend"):
        elements = row["batch"] * row["seq_len"] * row["heads"] * row["head_dim"]
        keys = row["seq_len"] / (2 if row["causal"] == "true" else 1)
        for suffix, factor, rate in (("", 4, row["fwd_tflops"]), ("_backward", 10, row["bwd_tflops"])):
            kind = f"attention_{row['kernel'].removeprefix('pytorch_')}{suffix}"
            flops = factor * elements * keys
            yield Timing(
                row["gpu"], Work(kind, "half", flops, 2 * factor * elements, keys, elements), flops / rate / 1e9
            )


def _others(folder: Path) -> Iterator[Timing]:
    for row in _read(folder, "conv_fp32_neusight"):
        pixels = row["batch"] * row["size"] ** 2
        depth = row["in_ch"] * row["kernel"] ** 2
        nbytes = 4 * (pixels * (row["in_ch"] + row["out_ch"]) + depth * row["out_ch"])
        results = pixels * row["out_ch"]
        yield Timing(
            row["gpu"],
            Work("convolution_tf32", "tf32", 2 * depth * results, nbytes, depth, results),
            row["latency_ms"],
        )
    for row in _read(folder, "vector_fp32_neusight"):
        elements = row["rows"] * row["cols"]
        kind = {"ln": "layer_norm", "softmax": "softmax"}.get(row["op"], "pointwise")
        tensors = 3 if row["op"] in ("add", "mul", "div", "pow") else 2
        if row["cols"] >= 128:
            yield Timing(row["gpu"], Work(kind, "fp32", 0, 4 * tensors * elements), row["latency_ms"])


def fit(rows: list[Timing], start: Curve, free: tuple[str, ...]) -> tuple[Curve, float]:
    """Returns the curve with the least mean error in the logarithm, and that error. Only `free` fields change."""
    groups: list[tuple[Hardware, Work, torch.Tensor]] = []
    for gpu in {row.gpu for row in rows}:
        own = [row for row in rows if row.gpu == gpu]
        own = own[:: len(own) // 3000 + 1]
        # One `Work` holds a tensor in each numeric field, so that the curve is evaluated for all timings at once.
        kind, unit, *_ = own[0].work
        columns = torch.tensor([row.work[2:] for row in own], dtype=torch.float64).T
        groups.append((GPUS[gpu], Work(kind, unit, *columns), torch.tensor([row.ms for row in own])))
    logs = torch.tensor([getattr(start, name) for name in free], dtype=torch.float64).log().requires_grad_()
    optimizer = torch.optim.Adam([logs], 0.1)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 400)
    for _ in range(schedule.T_max):
        curve = start._replace(**dict(zip(free, logs.exp(), strict=True)))
        error = torch.cat([(curve.total_ms(work, gpu) / ms).log().abs() for gpu, work, ms in groups]).mean()
        optimizer.zero_grad()
        error.backward()
        optimizer.step()
        schedule.step()
    return start._replace(**dict(zip(free, logs.exp().tolist(), strict=True))), error.item()


def _rings(folder: Path) -> dict[str, dict[str, float]]:
    """Fits a start-up time, a time for each hop and a rate to NCCL's timings, by least relative squares."""
    rings = {}
    for gpu in ("A100-SXM-80GB", "H100-SXM-80GB"):
        terms = []
        for row in _read(folder, "nccl_aiconfigurator"):
            if row["gpu"] == gpu and row["op"] != "alltoall" and not 2**16 < row["bytes"] < 2**24:
                rounds = 2 if row["op"] == "all_reduce" else 1
                ranks = row["n_gpus"]
                ideal = rounds * row["bytes"] * (ranks - 1) / ranks / (1e6 * GPUS[gpu].link_gb_per_s)
                terms.append([term / row["latency_ms"] for term in (1, rounds * (ranks - 1), ideal)])
        start, hop, slowdown = (
            torch.linalg.lstsq(torch.tensor(terms), torch.ones(len(terms), 1)).solution[:, 0].tolist()
        )
        rings[GPUS[gpu].name] = {"start_ms": start, "hop_ms": hop, "share": 1 / slowdown}
    return rings


def _roofline(rows: list[Timing]) -> dict[str, float]:
    """Returns the mean share of the peak FLOP/s, and of the peak bandwidth, that large operators reach."""
    shares = defaultdict(list)
    for gpu, work, ms in rows:
        compute, memory = Curve(1, 1).parts_ms(work, GPUS[gpu])
        if ms > _LARGE_MS and work.kind in ("matmul_half", "matmul_fp32", "pointwise", "layer_norm", "softmax"):
            shares["compute" if compute > memory else "memory"].append(max(compute, memory) / ms)
    return {name: statistics.mean(values) for name, values in shares.items()}


def main() -> None:
    parser = argparse.ArgumentParser("fit_operators", description=__doc__)
    parser.add_argument("timings", type=Path, help="the folder of operator timings")
    folder = parser.parse_args().timings
    rows = [*_matmuls(folder), *_attention(folder), *_others(folder)]
    by_curve = defaultdict(list)
    for row in rows:
        by_curve[GPUS[row.gpu].name, row.work.kind].append(row)
    curves: dict[str, dict[str, Curve]] = defaultdict(dict)
    table = [("GPU", "kind", "timings", "mean error")]
    for (gpu, kind), own in sorted(by_curve.items()):
        start = Curve(0.7, 0.8, 0.003, 30, 1e5, 2)
        free = Curve._fields
        if not own[0].work.is_arithmetic:
            start = Curve(1, 0.8, 0.003)
            free = ("memory", "launch_ms")
        elif len(own) < 100:  # These few are all large, so the curve takes its shape from the A100's.
            start = curves["a100"]["attention_flash"]
            free = ("compute",)
        curve, error = fit(own, start, free)
        curves[gpu][kind] = curve._replace(launch_ms=min(curve.launch_ms, _LONGEST_LAUNCH_MS))
        table.append((gpu, kind, f"{len(own):,}", f"{error:.1%}"))
    # There are no timings of the A100's backward pass, so it takes the H100's ratio of backward to forward.
    forward = curves["a100"]["attention_flash"]
    ratio = curves["h100"]["attention_flash_backward"].compute / curves["h100"]["attention_flash"].compute
    for kind in ("attention_flash", "attention_cudnn"):  # Before Hopper the two kernels are alike.
        curves["a100"] |= {kind: forward, f"{kind}_backward": forward._replace(compute=forward.compute * ratio)}
    curves["h200"] = curves["h100"] | curves["h200"]
    gpus = {gpu: {kind: curve._asdict() for kind, curve in own.items()} for gpu, own in curves.items()}
    fitted = {"credit": CREDIT, "gpus": gpus, "rings": _rings(folder), "roofline": _roofline(rows)}
    rounded = json.loads(json.dumps(fitted), parse_float=lambda text: float(f"{float(text):.4g}"))
    (Path(optforge.tracing.__file__).parent / "curves.json").write_text(json.dumps(rounded, indent=1) + "\n")
    print(markdown(table))


if __name__ == "__main__":
    main()
