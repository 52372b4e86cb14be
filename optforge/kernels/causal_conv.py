"""The short causal convolution of linear attention, state space and LFM2 layers, on rows that hold several records.

Each channel has a filter of its own, which reaches a few tokens back. To keep it from reaching into the record before,
the records are moved apart by that many zeros (record_gaps.py). One ordinary convolution runs, and the tokens are
picked out again.
"""

from torch import Tensor
from torch.nn import functional as F

from optforge.kernels.record_gaps import RecordGaps


def causal_conv(
    inputs: Tensor, weight: Tensor, bias: Tensor | None, seq_idx: Tensor, records: int, dilation: int = 1
) -> Tensor:
    """Convolves each record by itself, and returns the shape of `inputs`.

    Args:
        inputs: A tensor of (batch, length, channels).
        weight: A tensor of (channels, width), whose last column is for the token itself.
        bias: A tensor of (channels,), or None.
        seq_idx: The number of each token's record, as (batch, length). It counts from 0 through all the rows.
        records: A number that is larger than any in `seq_idx`.
        dilation: The distance between the tokens that a filter reads.
    """
    channels, width = weight.shape
    reach = (width - 1) * dilation
    gaps = RecordGaps(seq_idx, records, gap=reach)
    # As an image of height 1 the row keeps its channels last in memory. conv1d would transpose it there and back.
    image = gaps.spread(inputs)[:, None].permute(0, 3, 1, 2)
    convolved = F.conv2d(image, weight[:, None, None], bias, dilation=(1, dilation), groups=channels)
    return gaps.without_gaps(convolved.permute(0, 2, 3, 1).squeeze(1), cut=reach)


def plain_causal_conv(
    inputs: Tensor, weight: Tensor, bias: Tensor | None, seq_idx: Tensor, dilation: int = 1
) -> Tensor:
    """Computes the same as `causal_conv`, as a sum of shifted copies of the inputs."""
    length = inputs.shape[1]
    output = inputs * weight[:, -1]
    for step in range(1, weight.shape[1]):
        distance = step * dilation
        earlier = F.pad(inputs, (0, 0, distance, 0))[:, :length]
        is_in_record = F.pad(seq_idx, (distance, 0), value=-1)[:, :length] == seq_idx
        output = output + earlier * is_in_record[..., None] * weight[:, -1 - step]
    return output if bias is None else output + bias
