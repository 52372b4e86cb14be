"""The update on a GPU: the wait for an overflow, the factor that an optimizer applies itself, and Muon's dtype."""

import functools

import pytest
import torch
from torch import nn

from optforge import Muon
from optforge.recipe.options.option import Machine
from optforge.tracing.as_cuda import as_on
from tests.cuda.test_cuda_unpad import name_of, waits
from tests.helpers import Training, adamw, sgd, token_batches, token_loss
from tests.simulated_gpu import observing
from tests.techniques.test_unpad import Operators

pytestmark = pytest.mark.cuda


@pytest.mark.simulated_only
@pytest.mark.gpus("t4", "h100")
@pytest.mark.parametrize(("optimizer", "cuda_graphs"), [(adamw, "none"), (sgd, "none"), (adamw, "step")])
def test_fp16_waits_once_a_step_and_skips_an_overflow(optimizer, cuda_graphs):
    factor = torch.ones((), device="cuda")
    training = Training(
        loss_fn=lambda logits, target: token_loss(logits * factor, target),
        optimizer=optimizer,
        scheduler=functools.partial(torch.optim.lr_scheduler.ExponentialLR, gamma=0.5),
        device="cuda",
    )
    batch = token_batches(steps=1, size=4)[0]
    with training.start("precision=fp16", "clip_norm=1", f"cuda_graphs={cuda_graphs}") as run:
        while run.steps - run.applied["skipped_steps"] < 5:
            run.step(*batch)
        for overflows in (False, True):
            factor.fill_(1e9 if overflows else 1)
            rate = run.optimizer.param_groups[0]["lr"]
            scale = run.applied["loss_scale"]
            with observing() as calls:
                result = run.step(*batch)
            assert len(waits(calls)) == 1 and result.skipped is overflows
            assert run.optimizer.param_groups[0]["lr"] == (rate if overflows else rate / 2)
            assert run.applied["loss_scale"] == (scale / 2 if overflows else scale)


class DividingSgd(torch.optim.Optimizer):
    takes_grad_scale = True

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})
        self.scales = []

    @torch.no_grad()
    def step(self, closure=None):
        scale = getattr(self, "grad_scale", None)
        self.scales.append(scale)
        for group in self.param_groups:
            for weight in group["params"]:
                weight.sub_(weight.grad if scale is None else weight.grad / scale, alpha=group["lr"])


@pytest.mark.simulated_only
def test_an_optimizer_that_takes_grad_scale_spares_the_gradients_a_pass():
    training = Training(optimizer=DividingSgd, device="cuda")
    training.check(clip=0.1, atol=1e-4)
    with training.start("clip_norm=0.1") as run, observing() as calls:
        run.step(*token_batches()[0])
        assert run.optimizer.scales[-1] > 1 and not hasattr(run.optimizer, "grad_scale")
    assert "_foreach_mul_" not in map(name_of, calls)


def stepped_matrix(device, gradient_size=1.0, state=None, **options):
    """The change that a step of Muon makes, and the optimizer."""
    weight = nn.Parameter(torch.zeros(24, 40, device=device))
    weight.grad = gradient_size * torch.randn(24, 40, generator=torch.Generator().manual_seed(0)).to(device)
    optimizer = Muon([{"params": [weight], "orthogonalize": True}], **options)
    if state:
        optimizer.load_state_dict(state)
    optimizer.step()
    return weight.detach().cpu(), optimizer


def matmul_dtypes(**options):
    with observing() as calls:
        stepped_matrix("cuda", **options)
    return {call.args[0].dtype for call in calls if name_of(call) in ("mm", "addmm")}


@pytest.mark.simulated_only
@pytest.mark.gpus("t4", "h100")
def test_muon_orthogonalizes_on_the_tensor_cores_unless_it_is_given_a_dtype():
    half = torch.bfloat16 if torch.cuda.get_device_capability() >= (8, 0) else torch.float16
    assert matmul_dtypes() == {half}
    assert matmul_dtypes(dtype=torch.float32) == {torch.float32}
    assert matmul_dtypes(state=stepped_matrix("cpu")[1].state_dict()) == {half}
    # This is also what the state of a release whose default was fp32 holds.
    assert matmul_dtypes(state=stepped_matrix("cpu", dtype=torch.float32)[1].state_dict()) == {torch.float32}


@pytest.mark.gpus("t4", "h100")
@pytest.mark.parametrize("gradient_size", [1e-7, 1e6])
def test_muons_default_is_close_to_fp32_for_gradients_outside_the_range_of_fp16(gradient_size):
    exact = stepped_matrix("cpu", gradient_size)[0]
    assert torch.equal(exact, stepped_matrix("cpu", gradient_size, dtype=torch.float32)[0])
    assert (stepped_matrix("cuda", gradient_size)[0] - exact).norm() < 0.05 * exact.norm()


def test_an_estimate_traces_muon_in_the_dtype_of_the_device():
    def traced_dtypes(machine):
        with as_on(machine), Operators() as seen:
            stepped_matrix("cpu")
        return {op.outputs[0].dtype for op in seen.ops if op.base in ("mm", "addmm")}

    assert traced_dtypes(Machine(True, (9, 0))) == {torch.bfloat16}
    assert traced_dtypes(Machine(False)) == {torch.float32}
