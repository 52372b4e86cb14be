"""Muon (Jordan et al., 2024) for the hidden matrices, and AdamW for the other weights.

A matrix's momentum is orthogonalized whole. The ranks take turns: each gets all rows of one matrix, and sends the
result back. torch's own Muon does all of that on every rank, and only in bf16, whose rounding then differs with the
sharding.

Orthogonalizing is fifteen matmuls for each matrix, and needs few digits. So by default it runs in the dtype of the
device's tensor cores: see `default_dtype`.
"""

from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim.adamw import adamw

from optforge.errors import RecipeError
from optforge.recipe.options.option import Tolerance
from optforge.runtime import private
from optforge.runtime.devices import machine_of, runs_as_gpu
from optforge.runtime.trees import joined, local, split_like
from optforge.techniques.blocks import find_blocks

_NEWTON_SCHULZ, _ITERATIONS = (3.4445, -4.7750, 2.0315), 5
_ADAMW_RMS = 0.2  # of a typical AdamW update (Liu et al., 2025), so that one learning rate serves both
_MARK = "is_hidden_matrix"


class Muon(torch.optim.Optimizer):
    """`params` is a model, or groups of which those with `orthogonalize=True` are Muon's.

    `dtype` is the one in which matrices are orthogonalized. Without it, that is bf16 on a GPU, fp16 on a GPU that has
    no bf16, such as a T4, and fp32 on a CPU.
    """

    replicas: Any = None  # the process group whose ranks all hold the weights that are not sharded
    tolerance = Tolerance(1e-3, 1e-2, 5e-2, 2e-2)  # orthogonalizing magnifies rounding up to 500 times

    def __init__(
        self,
        params: nn.Module | Iterable[Any],
        lr: float = 1e-3,
        momentum: float = 0.95,
        betas: tuple[float, float] = (0.9, 0.95),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        dtype: torch.dtype | None = None,
    ) -> None:
        if isinstance(params, nn.Module):
            mark_hidden_matrices(params)
            params = by_hidden_matrices(
                [{"params": [weight for weight in params.parameters() if weight.requires_grad]}]
            )
        settings = {"lr": lr, "momentum": momentum, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        # The default is stored as None, so that state which is loaded on another device gets that device's.
        dtype_name = None if dtype is None else str(dtype).removeprefix("torch.")
        super().__init__(params, settings | {"orthogonalize": False, "dtype": dtype_name})
        matrices = [weight for group in self.param_groups if group["orthogonalize"] for weight in group["params"]]
        if not matrices or any(weight.ndim != 2 for weight in matrices):
            raise RecipeError(
                "Muon needs hidden matrices to train. Give it a model that has some, or a group of matrices alone "
                "with orthogonalize=True. Otherwise use optimizer=adamw."
            )

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        loss = torch.enable_grad()(closure)() if closure else None
        for group in self.param_groups:
            weights = [weight for weight in group["params"] if weight.grad is not None]
            if not group["orthogonalize"]:
                self._step_adamw(weights, group)
                continue
            for mesh in dict.fromkeys(getattr(weight, "device_mesh", None) for weight in weights):
                alike = [weight for weight in weights if getattr(weight, "device_mesh", None) == mesh]
                self._step_matrices(sorted(alike, key=Tensor.numel), group, _Ranks(mesh, self.replicas))
        return loss

    def _step_adamw(self, weights: list[Any], group: dict[str, Any]) -> None:
        for weight in weights:
            if not self.state[weight]:
                moments = {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")}
                self.state[weight].update(moments, step=torch.zeros((), device="cpu"))
        firsts, seconds, steps = (
            [local(self.state[w][key]) for w in weights] for key in ("exp_avg", "exp_avg_sq", "step")
        )
        settings: dict[str, Any] = {key: group[key] for key in ("lr", "eps", "weight_decay")} | {
            "amsgrad": False,
            "maximize": False,
        }
        settings["beta1"], settings["beta2"] = group["betas"]
        adamw([*map(local, weights)], [local(w.grad) for w in weights], firsts, seconds, [], steps, **settings)

    def _step_matrices(self, weights: list[Tensor], group: dict[str, Any], ranks: "_Ranks") -> None:
        rate = float(group["lr"])
        for start in range(0, len(weights), ranks.count):
            turn = weights[start : start + ranks.count]
            directions = [self._look_ahead(weight, group) for weight in turn]
            dtype = getattr(torch, group["dtype"]) if group["dtype"] else None
            results = ranks.orthogonalized(directions, [weight.shape for weight in turn], dtype)
            for weight, result in zip(turn, results, strict=True):
                size, rows = _ADAMW_RMS * max(weight.shape) ** 0.5, local(weight)
                private.decay_and_add_([rows], 1 - rate * group["weight_decay"], [result.to(rows.device)], -rate * size)

    def _look_ahead(self, weight: Any, group: dict[str, Any]) -> Tensor:
        """Nesterov's momentum."""
        if not self.state[weight]:
            self.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
        gradient, momentum = local(weight.grad), local(self.state[weight]["momentum_buffer"])
        momentum.lerp_(gradient, 1 - group["momentum"])
        return gradient.lerp(momentum, group["momentum"])


def default_dtype(matrix: Tensor) -> torch.dtype:
    """The dtype in which to orthogonalize on the device of `matrix`.

    Most CPUs have no half-precision matmul. A traced step is costed alike in either half precision.
    """
    if not runs_as_gpu(matrix):
        return torch.float32
    if matrix.is_cuda and not machine_of(matrix.device).from_ampere:
        return torch.float16
    return torch.bfloat16


def orthogonalize(matrix: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """By Newton-Schulz iterations in `dtype`. The result has the dtype of `matrix`."""
    is_tall = matrix.shape[0] > matrix.shape[1]
    wide = matrix.t() if is_tall else matrix
    norm = torch.linalg.vector_norm(wide, dtype=torch.promote_types(matrix.dtype, torch.float32))
    wide = (wide / norm.clamp(min=1e-7)).to(dtype or matrix.dtype)
    linear, cubic, quintic = _NEWTON_SCHULZ
    for _ in range(_ITERATIONS):
        gram = wide @ wide.t()
        wide = torch.addmm(wide, torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic), wide, beta=linear)
    return (wide.t() if is_tall else wide).to(matrix.dtype)


class _Ranks:
    """Those that hold some matrices: cut by rows over `shards`, and all of that again on each of `replicas`."""

    def __init__(self, mesh: Any, replicas: Any) -> None:
        self.device = mesh and mesh.device_type  # an offloaded shard is on the host
        self.shards = mesh and mesh.get_group(mesh.ndim - 1)
        self.replicas = replicas if mesh is None else mesh.get_group(0) if mesh.ndim > 1 else None
        self.width = self.shards.size() if self.shards else 1
        self.count = self.width * (self.replicas.size() if self.replicas else 1)

    def orthogonalized(self, parts: list[Tensor], shapes: list[torch.Size], dtype: torch.dtype | None) -> list[Tensor]:
        """This rank's rows of up to `count` matrices."""
        parts = [part.to(self.device or part.device) for part in parts]
        dtype = dtype or default_dtype(parts[0])
        # Small gradients would be zero in fp16, which takes a matrix only once it has been divided by its norm.
        sent_dtype = torch.float32 if dtype == torch.float16 else dtype
        parts = [part.to(sent_dtype) for part in parts]
        own = self.width * self.replicas.rank() if self.replicas else 0
        if parts[own:]:
            parts[own : own + self.width] = self._in_replica(parts[own : own + self.width], shapes[own:], dtype)
        for replica, start in enumerate(range(0, len(parts), self.width) if self.replicas else ()):
            theirs = parts[start : start + self.width]
            dist.broadcast(flat := joined(theirs), group=self.replicas, group_src=replica)
            parts[start : start + self.width] = split_like(flat, theirs)
        return parts

    def _in_replica(self, parts: list[Tensor], shapes: list[torch.Size], dtype: torch.dtype) -> list[Tensor]:
        if self.width == 1:
            return [orthogonalize(parts[0], dtype)]
        rank = self.shards.rank()
        rows, columns = shapes[rank] if rank < len(parts) else (0, 0)
        each = -(-rows // self.width)
        held = [columns * max(0, min(each, rows - holder * each)) for holder in range(self.width)]
        given = [part.numel() for part in parts] + [0] * (self.width - len(parts))
        flat = joined(parts)
        whole = flat.new_empty(rows * columns)
        dist.all_to_all_single(whole, flat, held, given, group=self.shards)
        whole = orthogonalize(whole.view(rows, columns), dtype).flatten() if rows else whole
        dist.all_to_all_single(flat, whole, given, held, group=self.shards)
        return split_like(flat, parts)


def mark_hidden_matrices(model: nn.Module) -> None:
    """Those of the repeated blocks, but for embeddings. An optimizer gets only the weights, so they carry the mark."""
    tables = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
    for block in find_blocks(model):
        for weight in block.parameters():
            vars(weight)[_MARK] = weight.ndim == 2 and weight not in tables


def by_hidden_matrices(groups: list[dict[str, Any]]) -> list[dict[str, Any]]:
    parts = [
        group | {"params": [w for w in group["params"] if vars(w).get(_MARK, False) == hidden], "orthogonalize": hidden}
        for group in groups
        for hidden in (True, False)
    ]
    return [group for group in parts if group["params"]]
