"""One test for each private API, so that a new torch or DeepSpeed shows here what it broke."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from optforge.runtime import private, private_compiler
from optforge.runtime.world import close_process_group
from tests.helpers import Training, token_batches


def test_foreach_norms_and_scaling():
    tensors = [torch.full((4,), 3.0).bfloat16(), torch.ones(9).bfloat16()]
    private.scale_(tensors, torch.tensor(2.0))
    torch.testing.assert_close(private.norms(tensors), [torch.tensor(12.0), torch.tensor(6.0)])


def test_versions_views_and_sparse_values():
    tensor = torch.ones(2)
    before = private.version(tensor)
    assert private.version(tensor.add_(1)) > before
    assert private.is_view(tensor[:1]) and not private.is_view(tensor)
    sparse = tensor.to_sparse()
    private.sparse_values(sparse).mul_(2)
    assert sparse.to_dense().tolist() == [4, 4]


def test_hooks_are_seen():
    layer = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(layer.parameters())

    def seen():
        weight = layer.weight
        return [
            bool(private.gradient_hooks(weight)),
            private.has_post_accumulate_hooks(weight),
            private.has_forward_hooks(layer),
            private.has_step_hooks(optimizer),
        ]

    assert not any(seen())
    for register in (
        layer.weight.register_hook,
        layer.weight.register_post_accumulate_grad_hook,
        layer.register_forward_hook,
        optimizer.register_step_pre_hook,
    ):
        register(print)
    assert all(seen()) and not private.has_step_hooks(private.copy_without_hooks(optimizer))


def test_hooks_survive_a_swap():
    weight = nn.Parameter(torch.ones(1))
    weight.register_hook(lambda gradient: gradient * 3)
    torch.utils.swap_tensors(weight, nn.Parameter(torch.ones(1)))
    private.reattach_gradient_hooks(weight)
    weight.sum().backward()
    assert weight.grad == 3


def test_buffers_and_parameters():
    module = nn.Module()
    module.register_buffer("kept", torch.ones(1))
    module.register_buffer("derived", torch.ones(1), persistent=False)
    private.set_parameter(module, "weight", nn.Parameter(torch.ones(1)))
    assert private.stored_buffers(module) == [(module, "kept")] and list(module.parameters()) == [module.weight]


def test_reading_the_autograd_graph():
    weight = nn.Parameter(torch.ones(3, 4))
    assert private.cast_source(weight.bfloat16().t()) is weight and private.cast_source(weight * 2) is None
    assert [(name, found is weight) for name, found in private.parameter_uses(weight.exp().sum())] == [
        ("ExpBackward0", True)
    ]


def test_operator_schemas():
    first, second = torch.ones(1), torch.ones(1)
    assert private.named_arguments(torch.ops.aten.add.Tensor, (first, second), {})["other"] is second
    assert private.written_arguments(torch.ops.aten.add_.Tensor, (first, second), {})[0] is first
    assert not private.written_arguments(torch.ops.aten.add.Tensor, (first, second), {})


def test_fake_tensors_and_subclasses():
    class Refusing(torch.Tensor):
        @classmethod
        def __torch_function__(cls, *_):
            raise AssertionError

    with private.fake_tensor_mode():
        assert torch.ones(2**50).sum().shape == ()
    refusing = torch.ones(2).as_subclass(Refusing)
    with private.plain_tensor_functions():
        assert refusing.shape == (2,)


def test_a_fake_tensor_has_the_layout_of_its_meta_tensor_and_is_on_the_cpu():
    fake = private.fake_on_cpu(torch.empty_strided((2**20, 2**30), (1, 2**20), dtype=torch.bfloat16, device="meta"))
    with private.fake_tensor_mode():
        doubled = fake * 2
    assert (doubled.shape, doubled.stride()) == ((2**20, 2**30), (1, 2**20))
    assert (doubled.device.type, doubled.dtype) == ("cpu", torch.bfloat16)


def test_allocations_are_listed_with_their_addresses():
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        address = torch.empty(100).data_ptr()
    assert private.cpu_allocations(profile) == [(address, 400), (address, -400)]


def test_onednn():
    inputs, weight, bias = torch.randn(3, 8), torch.randn(5, 8), torch.randn(5)
    for stored in (weight, private.onednn_prepack(weight, 2)):
        torch.testing.assert_close(private.onednn_linear(inputs, stored, bias), F.linear(inputs, weight, bias))
    for dtype in (torch.bfloat16, torch.float16):
        if private.cpu_has_native(dtype):
            assert private.onednn_linear(inputs.to(dtype), weight.to(dtype)).dtype == dtype


def test_a_library_can_be_unregistered():
    library = torch.library.Library("optforge_test", "FRAGMENT")
    library.define("once() -> ()")
    private.unregister(library)
    assert not hasattr(torch.ops.optforge_test, "once")


def test_compiler_settings():
    from torch._dynamo import config

    with private_compiler.dynamo_settings(99):
        assert config.recompile_limit == 99
    assert config.recompile_limit < 99 and private_compiler.cpp_compiler_found()
    assert all(issubclass(error, Exception) for error in private_compiler.untraceable_errors())
    assert private_compiler.inductor_backend("max-autotune", print).config["max_autotune"]


def test_deepspeeds_partition_layout_and_shared_memory_switch():
    try:
        for sharding in ("zero2", "zero3"):
            with Training().start(f"sharding={sharding}", managed=True) as run:
                backend, whole = run.backend, run.state_dict()
                assert backend.deepspeed.comm.comm.cdb.shm_comm_op is None
                for weight, view in backend.views.items():
                    assert torch.equal(view, whole[backend.names[weight]].flatten())
    finally:
        close_process_group()


def test_the_extent_of_a_packed_weight():
    address, nbytes = private.onednn_extent(private.onednn_prepack(torch.ones(64, 64), 2))
    assert address > 0 and nbytes >= 4 * 64 * 64


def test_a_compiled_backward_pass_can_be_made_repeatable():
    def gradients_twice():
        torch.compiler.reset()
        weight, block = torch.ones(4, 4, requires_grad=True), torch.compile(lambda w: ((w @ w).sin() @ w).sum())
        block(weight).backward()  # compiles the backward pass, which may then overwrite what was saved
        loss = block(weight)
        return [torch.autograd.grad(loss, weight, retain_graph=True)[0] for _ in range(2)]

    with pytest.raises(RuntimeError, match="donated"):
        gradients_twice()
    with private_compiler.repeatable_compiled_backward():
        assert torch.equal(*gradients_twice())


def test_a_tensor_class_can_be_kept_from_the_compiler():
    def is_traced(kind):
        torch.compiler.reset()
        graphs = []
        compiled = torch.compile(lambda x: x + 1, backend=lambda graph, _: graphs.append(graph) or graph)
        compiled(torch.ones(2).as_subclass(kind))
        return bool(graphs)

    usual, kept = (type(name, (torch.Tensor,), {}) for name in ("Usual", "Kept"))
    private_compiler.never_trace(kept)
    assert is_traced(usual) and not is_traced(kept)


def test_a_dimension_can_be_dynamic_from_the_first_graph():
    torch.compiler.reset()
    graphs = []
    compiled = torch.compile(lambda x: x + x.shape[0], backend=lambda graph, _: graphs.append(graph) or graph)
    for size in (3, 5):
        tensor = torch.zeros(size)
        private_compiler.mark_dynamic(tensor, 0)
        assert compiled(tensor)[0] == size
    assert len(graphs) == 1


def test_the_spare_key_holds_for_one_thread():
    def is_on():
        key = getattr(torch._C.DispatchKey, private.SPARE_KEY)
        return torch._C._dispatch_tls_is_dispatch_key_included(
            key
        ) and not torch._C._dispatch_tls_is_dispatch_key_excluded(key)

    with ThreadPoolExecutor(1) as other, private.spare_dispatch_key(True):
        assert is_on() and not other.submit(is_on).result()
        with private.spare_dispatch_key(False):
            assert not is_on()
    assert not is_on()


def test_ddp_keeps_the_buckets_that_it_starts_with():
    try:
        with Training().start("sharding=ddp", managed=True) as run:
            assert not run.backend.replicas.ddp.reducer._rebuild_buckets()
            run.step(*token_batches()[0])
            assert not run.backend.replicas.ddp.reducer._rebuild_buckets()
    finally:
        close_process_group()


def test_autograd_nodes_are_numbered():
    weight, seen = nn.Parameter(torch.ones(1)), []
    number = private.next_node_number()
    result = weight.exp()
    result.grad_fn.register_prehook(lambda _: seen.append(private.running_node_number()))
    result.backward()
    assert seen == [number] and private.running_node_number() is None


def test_what_operators_return():
    aten = torch.ops.aten
    operators = aten.add.Tensor, aten.add_.Tensor, aten._foreach_add_.List, aten.max.dim
    assert [private.returns_its_arguments(each) for each in operators] == [False, True, True, False]
    assert [private.returns_anything(each) for each in operators] == [True, True, False, True]
    assert [private.returns_several(each) for each in operators] == [False, False, False, True]


def test_fake_tensors_refuse_what_needs_values():
    with private.fake_tensor_mode(), pytest.raises(private.value_dependent_errors()):
        torch.ones(2**20).nonzero()


def test_autocast_can_be_skipped():
    with torch.autocast("cpu"), private.without_cpu_autocast():
        assert (torch.ones(2, 2) @ torch.ones(2, 2)).dtype == torch.float32


def test_a_gradient_hook_can_be_spared_the_calls_with_none():
    class GivesNothing(torch.autograd.Function):
        forward = staticmethod(lambda _, weight: weight.clone())
        backward = staticmethod(lambda *_: None)

    weight, spared, seen = nn.Parameter(torch.ones(())), [], []
    weight.register_hook(spared.append)
    private.call_gradient_hooks_only_with_gradients(weight)
    weight.register_hook(seen.append)
    GivesNothing.apply(weight).backward()
    weight.backward()
    assert (spared, seen) == ([1], [None, 1])


def test_a_hook_knows_that_it_is_in_a_backward_pass():
    seen = [private.is_in_backward_pass()]
    weight = torch.ones(1, requires_grad=True)
    weight.register_hook(lambda _: seen.append(private.is_in_backward_pass()))
    weight.sum().backward()
    assert seen == [False, True]


def test_a_profile_gives_only_the_outermost_operators():
    weight = torch.ones(4, 4, requires_grad=True)
    with torch.autograd.profiler.profile(use_kineto=True) as profile, torch.profiler.record_function("FSDP::hook"):
        F.linear(weight, weight).relu()
    times_ms = private.cpu_operator_times_ms(profile)
    assert len(times_ms) == 2 and min(times_ms) > 0
