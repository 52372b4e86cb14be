"""Linear attention, state space and convolution layers keep records apart on a GPU, and never make the host wait."""

import functools
from unittest import mock

import pytest
import torch
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

from optforge.runtime.trees import map_tensors
from optforge.techniques.mixers import told_kernels
from optforge.techniques.mixers.stand_ins import _python_function
from tests.helpers import never_waiting
from tests.techniques.test_mixers import only_if_thorough, runs_in_one_row, training
from tests.techniques.test_unpad_families import packed_batch, padded_batch

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize("name", ["qwen3_5", "jamba", *only_if_thorough("lfm2", "falcon_h1", "mamba")])
def test_a_steady_step_trains_the_same_and_never_waits(name):
    padded = training(name, device="cuda")
    assert runs_in_one_row(padded.check("checkpointing=full", atol=1e-4))
    with padded.start("precision=bf16", "checkpointing=full") as run:
        run.step(*padded_batch(0))
        run.step(*padded_batch(1))
        batch = map_tensors(torch.Tensor.pin_memory, padded_batch(2, lengths=(9, 21, 3, 14)))
        with never_waiting():
            result = run.step(*batch)
        assert result.loss.isfinite()


@pytest.mark.parametrize("name", ["qwen3_5", *only_if_thorough("lfm2", "mamba2")])
def test_one_graph_serves_packed_rows_with_other_records(name):
    def batch(step):
        inputs, labels = packed_batch(step)
        if step == 3:  # The first record is cut in two.
            inputs["position_ids"][0, 10:27] -= 10
        return inputs, labels

    packed = training(name, batch, steps=4, device="cuda")
    captured = packed.under("cuda_graphs=step")
    captured.assert_equals(packed.under(), 1e-4)
    assert captured.applied["replays"] == 2


def test_an_installed_package_runs_the_delta_rule_and_is_given_no_cu_seqlens(monkeypatch):
    """The family's plain function takes the package's place."""
    plain = _python_function(torch_chunk_gated_delta_rule)
    package = mock.Mock(wraps=plain)
    monkeypatch.setattr(told_kernels, "is_installed", lambda name: name == "fla")
    stand_in = functools.partial(told_kernels.stand_in_for(package, plain), use_qk_l2norm_in_kernel=True)

    query, key, value = torch.randn(3, 1, 12, 2, 4, device="cuda")
    decay, beta = torch.rand(2, 1, 12, 2, device="cuda")
    operands = (query, key, value, -0.01 * decay, beta)
    together, _ = stand_in(*operands, cu_seqlens=torch.tensor([0, 5, 12], dtype=torch.int32, device="cuda"))
    assert "cu_seqlens" not in package.call_args.kwargs
    alone, _ = plain(*(tensor[:, 5:] for tensor in operands), use_qk_l2norm_in_kernel=True)
    torch.testing.assert_close(together[:, 5:], alone)
