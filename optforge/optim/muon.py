"""Muon (Jordan et al., 2024) for the hidden matrices, and AdamW for the other weights.

Muon replaces a matrix's momentum by the nearest orthogonal matrix, and steps along that. This needs the full matrix,
and takes fifteen matmuls. So the ranks take turns, and each matrix is orthogonalized on one rank only. With two ranks
that each hold half the rows of the matrices A and B:

    rank 0 has A[:n], B[:n]    all-to-all    rank 0 orthogonalizes A    all-to-all    rank 0 has A[:n], B[:n]
    rank 1 has A[n:], B[n:]    --------->    rank 1 orthogonalizes B    --------->    rank 1 has A[n:], B[n:]

Replicas share the work too, and broadcast their results to each other. torch's own Muon does all the work on every
rank, and only in bf16, whose rounding then differs with the sharding.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.optim.adamw import adamw
from torch.optim.optimizer import ParamsT

from optforge.errors import RecipeError
from optforge.recipe.options.option import Tolerance
from optforge.runtime import private
from optforge.runtime.devices import machine_of, runs_as_gpu
from optforge.runtime.trees import joined, local, split_like
from optforge.techniques.blocks import find_blocks, find_tower_blocks

_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_NEWTON_SCHULZ_ITERATIONS = 5
# The root mean square of a typical AdamW update (Liu et al., 2025). Muon's are scaled to it, so one rate serves both.
_ADAMW_RMS = 0.2
_HIDDEN_MATRIX_MARK = "is_hidden_matrix"


class Muon(torch.optim.Optimizer):
    """Muon for a model's hidden matrices, and AdamW for its other weights, under one learning rate.

    The hidden matrices are the two-dimensional weights of the repeated blocks, adapters included, but not embeddings.
    Their state takes 4 bytes for each element, where AdamW's takes 8. The update is that of one device under DDP and
    FSDP2. ZeRO and `cuda_graphs=step` are refused.

    Args:
        params: A model, whose trainable weights are then sorted into the two kinds. Or groups of weights, as for any
            torch optimizer, of which those with `orthogonalize=True` are Muon's and may hold only matrices.
        lr: The learning rate. Muon's updates are scaled to the size of AdamW's, so a rate that suits AdamW suits both.
        momentum: The decay rate of Muon's Nesterov momentum.
        betas: The decay rates of AdamW's two moments.
        eps: AdamW adds it to the root of its second moment before the division.
        weight_decay: The decoupled weight decay of all weights. Each step multiplies them by `1 - lr * weight_decay`.
        dtype: The dtype in which matrices are orthogonalized. By default it is bf16 on a GPU, fp16 on a GPU that has no
            bf16, such as a T4, and fp32 on a CPU.

    Raises:
        RecipeError: If there is no hidden matrix, or if a group with `orthogonalize=True` holds anything else.

    Example:
        >>> optimizer = optforge.Muon(model, lr=3e-4)
        >>> optimizer = optforge.Muon([{"params": matrices, "orthogonalize": True}, {"params": others}], lr=3e-4)
    """

    replicas: dist.ProcessGroup | None = None
    """The ranks that all hold the weights that are not sharded. A run sets it, so that they share the work."""
    tolerance = Tolerance(loss=1e-3, grad_norm=1e-2, update=5e-2, optimizer_state=2e-2)
    """What `verify` allows. Orthogonalizing magnifies rounding errors up to 500 times."""

    def __init__(
        self,
        params: nn.Module | ParamsT,
        lr: float = 1e-3,
        momentum: float = 0.95,
        betas: tuple[float, float] = (0.9, 0.95),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        dtype: torch.dtype | None = None,
    ) -> None:
        if isinstance(params, nn.Module):
            mark_hidden_matrices(params)
            trained = [weight for weight in params.parameters() if weight.requires_grad]
            params = by_hidden_matrices([{"params": trained}])
        defaults = {
            "lr": lr,
            "momentum": momentum,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "orthogonalize": False,
            # The default is stored as None, so that state which is loaded on another device gets that device's.
            "dtype": None if dtype is None else str(dtype).removeprefix("torch."),
        }
        super().__init__(params, defaults)

        matrices = [weight for group in self.param_groups if group["orthogonalize"] for weight in group["params"]]
        if not matrices or any(weight.ndim != 2 for weight in matrices):
            raise RecipeError(
                "Muon needs hidden matrices to train. Give it a model that has some, or a group of matrices alone "
                "with orthogonalize=True. Otherwise use optimizer=adamw."
            )

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates every weight that has a gradient. On several ranks, all of them have to call it.

        Args:
            closure: A function that computes the loss and the gradients, as for any torch optimizer.

        Returns:
            What `closure` returned, or None.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()

        for group in self.param_groups:
            weights = [weight for weight in group["params"] if weight.grad is not None]
            if not group["orthogonalize"]:
                self._step_adamw(weights, group)
                continue
            by_mesh: dict[DeviceMesh | None, list[Tensor]] = defaultdict(list)
            for weight in weights:
                by_mesh[getattr(weight, "device_mesh", None)].append(weight)
            for mesh, matrices in by_mesh.items():
                self._step_matrices(matrices, group, _MatrixRanks(mesh, self.replicas))
        return loss

    def _step_adamw(self, weights: list[Any], group: dict[str, Any]) -> None:
        states = [self.state[weight] for weight in weights]
        for weight, state in zip(weights, states, strict=True):
            if not state:
                state["exp_avg"] = torch.zeros_like(weight)
                state["exp_avg_sq"] = torch.zeros_like(weight)
                state["step"] = torch.zeros((), device="cpu")
        beta1, beta2 = group["betas"]
        adamw(
            params=[local(weight) for weight in weights],
            grads=[local(weight.grad) for weight in weights],
            exp_avgs=[local(state["exp_avg"]) for state in states],
            exp_avg_sqs=[local(state["exp_avg_sq"]) for state in states],
            max_exp_avg_sqs=[],
            state_steps=[local(state["step"]) for state in states],
            lr=group["lr"],
            beta1=beta1,
            beta2=beta2,
            eps=group["eps"],
            weight_decay=group["weight_decay"],
            amsgrad=False,
            maximize=False,
        )

    def _step_matrices(self, weights: list[Tensor], group: dict[str, Any], ranks: "_MatrixRanks") -> None:
        rate = float(group["lr"])
        decay = 1 - rate * group["weight_decay"]
        dtype = getattr(torch, group["dtype"]) if group["dtype"] else None
        # A turn takes as long as its largest matrix, so matrices of similar sizes go together.
        weights = sorted(weights, key=Tensor.numel)
        for start in range(0, len(weights), ranks.count):
            turn = weights[start : start + ranks.count]
            directions = [self._nesterov_direction(weight, group) for weight in turn]
            updates = ranks.orthogonalized(directions, [weight.shape for weight in turn], dtype)
            for weight, update in zip(turn, updates, strict=True):
                # An orthogonal matrix has a root mean square of 1 / sqrt(its longer side).
                scale = _ADAMW_RMS * max(weight.shape) ** 0.5
                own_rows = local(weight)
                private.decay_and_add_([own_rows], decay, [update.to(own_rows.device)], -rate * scale)

    def _nesterov_direction(self, weight: Any, group: dict[str, Any]) -> Tensor:
        """Advances the momentum, and returns this rank's rows of the matrix that is to be orthogonalized."""
        state = self.state[weight]
        if not state:
            state["momentum_buffer"] = torch.zeros_like(weight)
        gradient = local(weight.grad)
        momentum = local(state["momentum_buffer"])
        momentum.lerp_(gradient, 1 - group["momentum"])
        return gradient.lerp(momentum, group["momentum"])


def default_dtype(matrix: Tensor) -> torch.dtype:
    """Returns the dtype in which to orthogonalize on the device of `matrix`.

    Orthogonalizing needs few digits, so it runs on a GPU's tensor cores. Most CPUs have no half-precision matmul.
    """
    if not runs_as_gpu(matrix):
        return torch.float32
    if matrix.is_cuda and not machine_of(matrix.device).from_ampere:
        return torch.float16
    return torch.bfloat16  # An estimate's trace gets this too, since both half dtypes cost the same.


def orthogonalize(matrix: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Returns `matrix` with all its singular values moved close to 1, by Newton-Schulz iterations in `dtype`.

    Each iteration is `X = a X + (b G + c G G) X` with `G = X X'`. The result has the dtype of `matrix`.
    """
    # G is smaller if X is wide.
    is_tall = matrix.shape[0] > matrix.shape[1]
    x = matrix.t() if is_tall else matrix
    # The iteration converges for singular values of at most 1, and none is larger than the norm.
    norm = torch.linalg.vector_norm(x, dtype=torch.promote_types(matrix.dtype, torch.float32))
    x = (x / norm.clamp(min=1e-7)).to(dtype or matrix.dtype)
    a, b, c = _NEWTON_SCHULZ_COEFFICIENTS
    for _ in range(_NEWTON_SCHULZ_ITERATIONS):
        gram = x @ x.t()
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    if is_tall:
        x = x.t()
    return x.to(matrix.dtype)


class _MatrixRanks:
    """The ranks that hold some matrices. The rows are sharded over `shards`, and each of `replicas` has all that again.

    In one turn each of these `count` ranks orthogonalizes one matrix. Replica r takes the matrices from
    `r * shard_count` on, and its shard s takes the s-th of those.

    Args:
        mesh: The matrices' device mesh, or None if they are not sharded.
        replicas: The ranks that all hold matrices that are not sharded.
    """

    def __init__(self, mesh: DeviceMesh | None, replicas: dist.ProcessGroup | None) -> None:
        self.device_type: str | None = None
        self.shards: dist.ProcessGroup | None = None
        self.replicas = replicas
        if mesh is not None:
            self.device_type = mesh.device_type
            self.shards = mesh.get_group(mesh.ndim - 1)
            self.replicas = mesh.get_group(0) if mesh.ndim > 1 else None
        self.shard_count = 1 if self.shards is None else self.shards.size()
        replica_count = 1 if self.replicas is None else self.replicas.size()
        self.count = self.shard_count * replica_count

    def orthogonalized(self, parts: list[Tensor], shapes: list[torch.Size], dtype: torch.dtype | None) -> list[Tensor]:
        """Takes this rank's rows of up to `count` matrices of the full `shapes`, and returns them orthogonalized."""
        if self.device_type is not None:
            parts = [part.to(self.device_type) for part in parts]  # An offloaded shard is on the host.
        dtype = dtype or default_dtype(parts[0])
        # Small gradients would be zero in fp16, which takes a matrix only once it has been divided by its norm.
        sent_dtype = torch.float32 if dtype == torch.float16 else dtype
        parts = [part.to(sent_dtype) for part in parts]

        own = self._matrices_of(0 if self.replicas is None else self.replicas.rank())
        if parts[own]:  # The last turn may have too few matrices to reach this replica.
            parts[own] = self._orthogonalized_in_replica(parts[own], shapes[own], dtype)
        if self.replicas is None:
            return parts

        for replica in range(math.ceil(len(parts) / self.shard_count)):
            theirs = self._matrices_of(replica)
            flat = joined(parts[theirs])
            dist.broadcast(flat, group=self.replicas, group_src=replica)
            parts[theirs] = split_like(flat, parts[theirs])
        return parts

    def _matrices_of(self, replica: int) -> slice:
        return slice(replica * self.shard_count, (replica + 1) * self.shard_count)

    def _orthogonalized_in_replica(
        self, parts: list[Tensor], shapes: list[torch.Size], dtype: torch.dtype
    ) -> list[Tensor]:
        """Sends all rows of the i-th matrix to shard i, which orthogonalizes it and sends the rows back."""
        if self.shards is None or self.shard_count == 1:
            return [orthogonalize(parts[0], dtype)]

        # FSDP2 gives every rank the same number of rows, except that the last ranks may have fewer, or none.
        rank = self.shards.rank()
        rows, columns = shapes[rank] if rank < len(parts) else (0, 0)
        rows_of_a_shard = math.ceil(rows / self.shard_count)
        received_sizes = []
        sent_sizes = []
        for other in range(self.shard_count):
            others_rows = max(0, min(rows_of_a_shard, rows - other * rows_of_a_shard))
            received_sizes.append(others_rows * columns)
            sent_sizes.append(parts[other].numel() if other < len(parts) else 0)

        flat = joined(parts)
        full = flat.new_empty(rows * columns)
        dist.all_to_all_single(full, flat, received_sizes, sent_sizes, group=self.shards)
        if rows:
            full = orthogonalize(full.view(rows, columns), dtype).flatten()
        dist.all_to_all_single(flat, full, sent_sizes, received_sizes, group=self.shards)
        return split_like(flat, parts)


def mark_hidden_matrices(model: nn.Module) -> None:
    """Marks the two-dimensional weights of the model's repeated blocks, except embeddings.

    The mark is on the weights themselves, since a function that makes an optimizer gets only those.
    """
    embeddings = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
    for block in [*find_blocks(model), *find_tower_blocks(model)]:
        for weight in block.parameters():
            vars(weight)[_HIDDEN_MATRIX_MARK] = weight.ndim == 2 and weight not in embeddings


def by_hidden_matrices(groups: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Splits each group of weights in two: those that `mark_hidden_matrices` has marked, and the others."""
    result = []
    for group in groups:
        for is_hidden in (True, False):
            weights = [each for each in group["params"] if vars(each).get(_HIDDEN_MATRIX_MARK, False) == is_hidden]
            if weights:
                result.append(group | {"params": weights, "orthogonalize": is_hidden})
    return result
