"""The C++ kernels for attention and GELU give what torch's give."""

import gc

import pytest
import torch

from optforge.kernels.cpu.training import ATTENTION, OPERATORS
from optforge.runtime import private
from optforge.techniques.cpu import matmul
from optforge.techniques.fusions import switches as fusion
from tests.helpers import Training, small_gpt, token_batches

pytestmark = pytest.mark.skipif(
    torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"), reason="the kernels are for x86"
)


def same_as_torch(name, *args, **kwargs):
    expected = getattr(torch.ops.aten, name)(*args, **kwargs)
    # Inductor counts on the strides.
    torch.testing.assert_close(
        OPERATORS[name](*args, **kwargs), expected, atol=3e-5, rtol=1e-5, check_stride=True, equal_nan=True
    )
    return expected


def test_gelu():
    x = torch.cat([torch.linspace(-30, 30, 4090), torch.tensor([0, 1e-30, 1e9, -1e9, torch.nan, -torch.inf])])
    same_as_torch("gelu", x, approximate="tanh")
    same_as_torch("gelu_backward", torch.randn_like(x), x, approximate="tanh")


@pytest.mark.parametrize("tokens_first", [False, True])
@pytest.mark.parametrize(
    ("length", "size", "key_heads", "scale"),
    [(192, 64, 4, None), (193, 64, 2, None), (251, 128, 2, 0.2), (240, 256, 1, None)],
)
def test_attention(length, size, key_heads, scale, tokens_first):
    torch.manual_seed(0)
    query, key, value, d_out = (
        torch.randn(2, length, heads, size).transpose(1, 2) for heads in (4, *[key_heads] * 2, 4)
    )
    operands = [tensor if tokens_first else tensor.contiguous() for tensor in (query, key, value)]
    results = same_as_torch(ATTENTION, *operands, 0.0, True, scale=scale)
    same_as_torch(f"{ATTENTION}_backward", d_out, *operands, *results, 0.0, True, scale=scale)


def test_other_calls_are_left_to_torch():
    x, attention, gelu = torch.randn(1, 2, 256, 64), OPERATORS[ATTENTION], OPERATORS["gelu"]
    assert attention(x, x, x, 0.0, True) is not None
    assert attention(x, x, x) is None
    assert attention(x, x, x, 0.0, True, attn_mask=torch.zeros(256, 256)) is None
    assert attention(x, x[:, :, :192], x[:, :, :192], 0.0, True) is None
    for other in (x.double(), x[..., :32], x[:, :, :64], torch.randn(1, 2, 64, 256).mT):
        assert attention(other, other, other, 0.0, True) is None
    assert gelu(x) is None
    for other in (x.double(), x.mT, torch.randn(17)):
        assert gelu(other, approximate="tanh") is None


def replaced_operators():
    return {name for name in OPERATORS if name in matmul._libraries}


@pytest.mark.parametrize("closes", [True, False])
def test_a_run_gives_torchs_operators_back_while_another_stays_open(monkeypatch, closes):
    monkeypatch.setattr(private, "cpu_has_native", lambda dtype: False)  # so that the open run replaces operators too
    gc.collect()
    with Training().start("precision=bf16"):
        before = replaced_operators()
        monkeypatch.setattr(fusion, "_LARGE_MODEL", 1)
        run = Training().start()
        assert replaced_operators() == set(OPERATORS)
        if closes:
            run.close()
            assert replaced_operators() == before
        del run
        gc.collect()
    assert "gelu" not in replaced_operators()


def long_training():
    return Training(
        model=lambda: small_gpt(context=192, layers=2, width=64, heads=1), batches=lambda: token_batches(3, 2, 192)
    )


@pytest.mark.parametrize("checkpointing", ["none", "selective"])
def test_a_large_model_trains_the_same(monkeypatch, checkpointing):
    monkeypatch.setattr(fusion, "_LARGE_MODEL", 1)
    used = set()
    for name, kernel in OPERATORS.items():

        def recording(*args, name=name, kernel=kernel, **kwargs):
            result = kernel(*args, **kwargs)
            used.update([] if result is None else [name])
            return result

        monkeypatch.setitem(OPERATORS, name, recording)
    assert "cpu_kernels" in long_training().check(f"checkpointing={checkpointing}").applied["fusions"]
    assert used == set(OPERATORS)


@pytest.mark.parametrize(
    "override", ["precision=bf16", pytest.param("compile_mode=default", marks=pytest.mark.thorough)]
)
def test_with_other_options(monkeypatch, override):
    training = long_training()
    without = training.under(override)
    assert "cpu_kernels" not in without.applied["fusions"]
    monkeypatch.setattr(fusion, "_LARGE_MODEL", 1)
    assert training.under(override).update_error(without, training.start_weights()) < 0.01
