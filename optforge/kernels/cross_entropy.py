"""Each row's cross-entropy, with its gradient written over the logits, as one kernel. It is Liger's.

Liger's own wrapper counts the labels on the host, which waits for the GPU, so its Triton kernel is launched from here.
That kernel reads the label's logit unchecked: the caller makes sure that every label is inside the row.
"""

from typing import Any

import torch
from torch import Tensor

from optforge.kernels.checked import Kernel, Variant

_LOGITS_AT_ONCE = 4096
_LOGITS_A_WARP = 256  # With more, some variants spill registers.
_NO_LABEL = -1  # This is passed as Liger's `ignore_index`. No row has it.


def cross_entropy_(logits: Tensor, labels: Tensor, softcap: float | None, with_gradient: bool) -> Tensor:
    """Returns each row's loss, in fp32.

    Args:
        logits: They are (rows, vocabulary).
        labels: Each row's label, which has to be inside the vocabulary.
        softcap: If it is given, the loss is that of `softcap * tanh(logits / softcap)`.
        with_gradient: Whether to overwrite `logits` with the gradient of each row's loss.
    """
    losses = torch.empty(len(logits), dtype=torch.float32, device=logits.device)
    CROSS_ENTROPY(logits, labels.contiguous(), losses, softcap, with_gradient)
    return losses


def _reference(logits: Tensor, labels: Tensor, losses: Tensor, softcap: float | None, with_gradient: bool) -> None:
    wide = logits.to(torch.float32, copy=not with_gradient)
    slope = None
    if softcap is not None:
        wide.div_(softcap).tanh_()
        slope = wide.square().neg_().add_(1) if with_gradient else None
        wide.mul_(softcap)
    log_probabilities = torch.log_softmax(wide, -1, out=wide)
    chosen = log_probabilities.gather(1, labels[:, None])
    torch.neg(chosen[:, 0], out=losses)
    if not with_gradient:
        return
    gradient = log_probabilities.exp_().scatter_add_(1, labels[:, None], torch.full_like(chosen, -1))
    if slope is not None:
        gradient *= slope
    logits.copy_(gradient)


def _on_gpu(logits: Tensor, labels: Tensor, losses: Tensor, softcap: float | None, with_gradient: bool) -> None:
    import triton
    from liger_kernel.ops.cross_entropy import liger_cross_entropy_kernel

    rows, vocabulary = logits.shape
    block = min(_LOGITS_AT_ONCE, triton.next_power_of_2(vocabulary))
    liger_cross_entropy_kernel[(rows,)](
        X_ptr=logits,
        X_stride=logits.stride(0),
        Y_ptr=labels,
        Y_stride=1,
        loss_ptr=losses,
        loss_stride=1,
        n_cols=vocabulary,
        ignore_index=_NO_LABEL,
        reduction="sum",
        softcap=softcap,
        HAS_SOFTCAPPING=softcap is not None,
        HAS_GRADIENTS=with_gradient,
        BLOCK_SIZE=block,
        num_warps=max(1, block // _LOGITS_A_WARP),
        **_UNUSED_FEATURES,
    )


_UNUSED_FEATURES = {
    "HAS_WEIGHT": False,
    "weight_ptr": None,
    "weight_sum": 0.0,
    "n_non_ignore": 1,
    "sum_non_ignore_weight": 1,
    "label_smoothing": 0.0,
    "RETURN_Z_LOSS": False,
    "z_loss_ptr": None,
    "lse_square_scale": 0.0,
    "RETURN_TOKEN_ACCURACY": False,
    "token_accuracy_ptr": None,
    "token_accuracy_stride": 0,
    "RETURN_PREDICTED_TOKENS": False,
    "predicted_tokens_ptr": None,
    "predicted_tokens_stride": 0,
}


def _variant(logits: Tensor, labels: Tensor, losses: Tensor, softcap: float | None, with_gradient: bool) -> Variant:
    return logits.shape[1], logits.dtype, softcap is not None, with_gradient


def _example(vocabulary: int, dtype: torch.dtype, has_cap: bool, with_gradient: bool) -> Any:
    logits = (3 * torch.randn(2, vocabulary)).to(dtype)
    labels = torch.tensor([0, vocabulary - 1])
    losses = torch.zeros(2)
    softcap = 5.0 if has_cap else None
    return logits, labels, losses, softcap, with_gradient


CROSS_ENTROPY = Kernel(
    "cross_entropy",
    fast=_on_gpu,
    reference=_reference,
    variant=_variant,
    example=_example,
    writes=("logits", "losses"),
)
