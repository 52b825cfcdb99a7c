"""A kernel goes behind torch's back, so it must notice a storage that has changed and a tracer that is recording."""

import os
import re
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

import corelane as cl
import corelane.tile as T
from corelane import ops
from corelane.pytorch import custom_op
from corelane.runtime.dispatch.shortcuts import MISSED
from corelane.runtime.memory.allocation import torch_allocator
from corelane.runtime.memory.tensors import TensorLayout

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")


@pytest.fixture(params=["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def device(request):
    torch.compiler.reset()
    return request.param


@cl.kernel(grid=(1, 1))
def double(x, out):
    @cl.compute
    def write():
        for i in cl.parallel(x.shape[0]):
            out[i] = x[i] * 2


@cl.kernel(grid=(1, 1))
def scale(x, out, factor: cl.float32 = 2.0):
    @cl.compute
    def write():
        for i in cl.parallel(x.shape[0]):
            out[i] = x[i] * factor


@T.jit
def doubled(x):
    step = T.dynamic("step")
    x: T.StridedTensor((8,), (step,), "float32")
    out = T.empty((8,), "float32")
    with T.Kernel(1):
        for i in T.Parallel(8):
            out[i] = x[i] * 2
    return out


@T.jit
def doubled_through_a_view(x):
    x: T.Tensor((8,), "float32")
    out, square = T.empty((8,), "float32"), T.view(x, (2, 4))
    with T.Kernel(1):
        for i, j in T.Parallel(2, 4):
            out[i * 4 + j] = square[i, j] * 2
    return out


def returning(kernel):
    def call(x):
        kernel(x, out := torch.full(x.shape, torch.nan, device=x.device))
        return out

    return call


def refused(words):
    return pytest.raises(cl.ArgumentError, match=f"(?s)^{__file__}.*{words}")


CALLS = {
    "explicit": lambda: returning(double.using()),
    "with a scalar": lambda: returning(scale.using()),
    "tile": doubled.using,
}


@pytest.mark.parametrize("make", CALLS.values(), ids=CALLS)
@pytest.mark.parametrize("part", [slice(8), slice(8, 16), slice(1, 17, 2)], ids=["start", "offset", "strided"])
def test_a_storage_is_checked_on_each_way_to_a_launch(make, part, device):
    end = range(24)[part][-1] * 4 + 4
    for earlier in ([], [part, *[slice(0, 24, 3)] * 3], [part] * 5):  # a first call, the table, and a shortcut
        for length in (0, end - 1):
            call, memory = make(), torch.arange(24.0, device=device)
            for each in earlier:
                assert torch.equal(call(memory[each]), memory[each] * 2)
            x, wanted = memory[part], memory[part] * 2
            memory.untyped_storage().resize_(end)
            if earlier == [part] * 5:
                assert torch.equal(call(x), wanted)
            memory.untyped_storage().resize_(length)
            with refused(f"`x`.* end at byte {end} of a storage of {length}"):
                call(x)
            memory.untyped_storage().resize_(96)
            memory.fill_(4)
            assert call(x).tolist() == [8] * 8


def test_a_short_storage_is_refused_at_an_address_that_has_just_served(device):
    kernel, x, out = double.using(), torch.ones(8, device=device), torch.zeros(8, device=device)
    kernel(x, out)
    assert kernel._shortcut.attempt((x, out), {}) is not MISSED
    half = out.new_empty(0).set_(out.zero_().untyped_storage()[:16])
    short = torch._C._dynamo.guards._reinterpret_tensor(half, (8,), (1,), 0)  # which checks no bounds
    assert short.data_ptr() == out.data_ptr()
    with refused("`out`"):
        kernel(x, short)
    assert not out.any()


def test_a_swapped_storage_is_used_if_it_holds_the_tensor(device):
    call, x, short = returning(double.using()), torch.ones(8, device=device), torch.ones(8, device=device)
    short.untyped_storage().resize_(4)
    for _ in range(3):
        x.data = torch.randn(16, device=device)[8:]
        assert torch.equal(call(x), x * 2)
    x.data = short
    with refused("freed or shrunk"):
        call(x)


@pytest.mark.parametrize(
    ("call", "shape", "strides"),
    [
        (doubled_through_a_view, (8,), (1,)),
        (ops.gelu, (4, 8), (1, 4)),
        (lambda x: ops.softmax(x, 0), (4, 8), (8, 1)),
        (lambda x: cl.Shards(x, T.placement.full_shard(0, 1), (2, 2)), (4, 8), (8, 1)),
    ],
    ids=["view", "gelu", "softmax", "shards"],
)
def test_a_storage_is_checked_before_torch_views_or_copies_it(call, shape, strides, device):
    x = torch.ones(64, device=device).as_strided(shape, strides, 16)
    call(x)
    x.untyped_storage().resize_(0)
    with refused("freed or shrunk"):
        call(x)


def test_a_placed_kernel_checks_storages_and_counts_its_writes():
    @T.prim_func
    def twice(x: T.Tensor((8, 8), "float32"), out: T.Tensor((8, 8), "float32")):
        with T.Kernel(2, 2) as (column, row):
            for i, j in T.Parallel(4, 4):
                out[row * 4 + i, column * 4 + j] = x[row * 4 + i, column * 4 + j] * 2

    for placement in (T.placement.full_shard(0, 1), T.placement.replicated()):  # `out` is viewed, and then copied
        kernel = T.compile(twice, target="sunmmio", placements={"x": placement, "out": placement})
        x, out = torch.randn(2, 8, 8)
        version = out._version
        with torch.inference_mode():
            kernel(x, out)
        assert torch.equal(out, x * 2) and out._version > version
        out.untyped_storage().resize_(8 * 8 * 4)
        with refused("freed or shrunk"):
            kernel(x, out)


@pytest.mark.parametrize("earlier", [1, 4], ids=["recorded", "replayed"])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
def test_the_back_end_hands_torch_no_freed_storage_either(earlier, mode, device):
    compiled, memory = torch.compile(lambda x: F.gelu(x), backend="corelane"), torch.randn(64, device=device)
    x = memory[32:].requires_grad_()
    with mode():
        for _ in range(earlier):
            torch.testing.assert_close(result := compiled(x), F.gelu(x))
        memory.untyped_storage().resize_(16)
        with refused("freed or shrunk"):
            compiled(x)
    if result.requires_grad and device == "cpu":  # a GPU's backward pass has a thread of its own, and no user's line
        with refused("freed or shrunk"):
            result.sum().backward()


class Model(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def in_fake_mode(model, x):
    with FakeTensorMode(allow_non_fake_inputs=True):
        model(x)
    return model


TRACERS = {
    "make_fx": lambda model, x: make_fx(model)(x),
    "pre-dispatch": lambda model, x: make_fx(model, pre_dispatch=True)(x),
    "symbolic": lambda model, x: make_fx(model, tracing_mode="symbolic", _allow_non_fake_inputs=True)(x),
    "jit": lambda model, x: torch.jit.trace(model, x),
    "export": lambda model, x: torch.export.export(model, (x,), strict=False).module(),
    "fake": in_fake_mode,
}
operator = custom_op("storage::double", double, lambda x: torch.empty_like(x))


@pytest.mark.parametrize("trace", TRACERS.values(), ids=TRACERS)
def test_a_tracer_records_an_operator_and_is_refused_a_direct_call(trace, device):
    x, other, out = torch.randn(3, 8, device=device)
    torch.testing.assert_close(trace(Model(operator), x)(other), other * 2)
    explicit, tile, gelu = double.using(), doubled.using(), lambda x: ops.gelu(x)
    for call in (lambda x: explicit(x, out), lambda x: tile(x), gelu, lambda x: x + tile(other)):
        for _ in range(2):  # before the call has been seen, and once it has a shortcut
            with refused("custom_op"):
                trace(Model(call), x)
            for _ in range(3):
                call(x)


def test_a_proxy_is_no_tensor():
    for call in (lambda x: doubled(x), lambda x: double(x, x), lambda x: ops.gelu(x)):
        with refused("custom_op"):
            torch.fx.symbolic_trace(call)


def test_a_mode_that_records_nothing_lets_a_kernel_run(device):
    call, x = returning(double.using()), torch.randn(8, device=device)
    for mode in (nullcontext(), FlopCounterMode(display=False), torch.device(device), torch.inference_mode()):
        with mode:
            assert all(torch.equal(call(x), x * 2) for _ in range(3))


def test_an_operator_under_transforms_is_right_or_refused(device):
    x = torch.randn(8, 3, device=device)
    assert torch.equal(torch.vmap(operator, in_dims=1, out_dims=1)(x.T.contiguous().T), x * 2)
    with refused("empty batch"):
        torch.vmap(operator)(x[:0])
    with refused("no forward-mode derivative"):
        torch.func.jvp(operator, (x[:, 0],), (x[:, 1],))


def test_an_operator_may_not_write_to_an_input_in_inference_mode_either(device):
    def backwards(x):
        double(torch.ones_like(x), x)
        return x + 1

    writer = custom_op(f"storage::writer_{device}", backwards, lambda x: torch.empty_like(x))
    with torch.inference_mode():
        assert operator(torch.ones(8, device=device)).tolist() == [2] * 8
        for _ in range(2):
            with refused("writes to an input"):
                writer(torch.ones(8, device=device))


@pytest.mark.skipif(not os.path.isdir("/sys/kernel/mm/transparent_hugepage"), reason="the system has no huge pages")
def test_a_large_result_asks_for_huge_pages():
    result = torch_allocator(TensorLayout(cl.float32, (9 << 20,), (1,), "cpu", True))()
    middle = result.data_ptr() + result.nbytes // 2
    mappings = re.findall(r"^(\w+)-(\w+) .*?^VmFlags:(.*?)$", Path("/proc/self/smaps").read_text(), re.M | re.S)
    assert [" hg" in flags for start, end, flags in mappings if int(start, 16) <= middle < int(end, 16)] == [True]
