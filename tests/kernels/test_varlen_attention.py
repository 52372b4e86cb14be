"""Varlen attention equals attention under the dense mask, with windows, image spans, softcaps and sinks."""

import pytest
import torch

from optforge.kernels import tiled_attention
from optforge.kernels.varlen_attention import VarlenMask, varlen_attention, varlen_mask
from optforge.tracing.parity import output_and_gradients

OFFSETS = [0, 23, 23, 26, 60]
# The second group has a gap, and the third has the same number in two records.
GROUPS = [-1] * 2 + [0] * 9 + [-1] * 3 + [1, 1, -1, 1] + [-1] * 3 + [2] * 5 + [-1] * 20 + [3] * 12 + [-1] * 2
VARIANTS = {
    "causal": {},
    "window": {"window": 5},
    "softcap": {"softcap": 1.5},
    "sinks": {"has_sinks": True},
    "window and sinks": {"window": 5, "has_sinks": True},
    "window and softcap": {"window": 5, "softcap": 1.5},
    "smaller values": {"value_size": 8},
    "larger values": {"value_size": 24, "window": 9},
    "groups": {"has_groups": True},
    "groups past the window": {"has_groups": True, "window": 4},
    "groups within the window": {"has_groups": True, "window": 4, "limits_groups": True, "softcap": 2.0},
}


def dense_attention(query, key, value, window, groups, limits_groups, softcap, sinks):
    token = torch.arange(OFFSETS[-1])
    record = torch.bucketize(token, torch.tensor(OFFSETS), right=True)
    back = token[:, None] - token
    in_window = back < (window or len(token))
    allowed = (back >= 0) & in_window
    if groups is not None:
        allowed |= (groups[:, None] == groups) & (groups >= 0) & (in_window | (not limits_groups))
    allowed &= record[:, None] == record

    scores = query @ key.repeat_interleave(2, 1).mT * 0.3
    if softcap:
        scores = softcap * (scores / softcap).tanh()
    scores = scores.masked_fill(~allowed, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.view(1, -1, 1, 1).expand(1, -1, len(token), 1)], -1)
    return (scores.softmax(-1)[..., : len(token)] @ value.repeat_interleave(2, 1)).transpose(1, 2)


def both_results(
    device="cpu",
    dtype=torch.float32,
    dropout=0.0,
    attend=varlen_attention,
    window=None,
    has_groups=False,
    limits_groups=False,
    softcap=None,
    has_sinks=False,
    value_size=16,
):
    """The output and the gradients of varlen attention, and those of the dense reference."""
    torch.manual_seed(0)
    shapes = [(1, 4, 60, 16), (1, 2, 60, 16), (1, 2, 60, value_size), *([(4,)] if has_sinks else [])]
    plain = [torch.randn(shape).to(dtype).float().requires_grad_() for shape in shapes]
    ours = [tensor.detach().to(device, dtype).requires_grad_() for tensor in plain]
    groups = torch.tensor(GROUPS) if has_groups else None

    expected = dense_attention(*plain[:3], window, groups, limits_groups, softcap, plain[3] if has_sinks else None)
    records = varlen_mask(torch.tensor(OFFSETS, device=device), 34)
    mask = VarlenMask(records, window, None, groups.to(device) if has_groups else None, limits_groups)
    found = attend(*ours[:3], mask, dropout, 0.3, softcap, ours[3] if has_sinks else None)
    return output_and_gradients(found, ours), output_and_gradients(expected, plain)


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    monkeypatch.setattr(tiled_attention, "_CPU_TILE", 7)
    monkeypatch.setattr(tiled_attention, "_GPU_TILES", (16,))


@pytest.mark.parametrize("dropout", [0.0, 1e-12], ids=["kernel", "reference"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_it_equals_attention_under_the_dense_mask(variant, dropout):
    torch.testing.assert_close(*both_results(dropout=dropout, **VARIANTS[variant]), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("variant", ["window and sinks", "groups within the window"])
def test_under_autocast(variant):
    with torch.autocast("cpu", torch.bfloat16):
        found, _ = both_results(**VARIANTS[variant])
    _, expected = both_results(**VARIANTS[variant])
    assert (found - expected).norm() < 0.03 * expected.norm()
