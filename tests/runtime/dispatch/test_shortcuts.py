"""A call that is nearly like the last one must not take its shortcut."""

import copy
import pickle
import random
import types

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import corelane as cl
import corelane.tile as T
from corelane.runtime.dispatch import arguments
from corelane.runtime.dispatch.shortcuts import MISSED
from corelane.runtime.driver.session import PROCESS
from examples.elementwise import multiply_add

OFFSET = 1


@cl.kernel(grid=(1, 1))
def explicit(x, out, factor=2):
    @cl.compute
    def scale():
        for i in range(x.shape[0]):
            out[i] = x[i] * factor + OFFSET


@T.jit
def eager(x, out, factor=2):
    n, step = T.dynamic("n, step")
    x: T.StridedTensor((n,), (step,), "float32")
    out: T.Tensor((n,), "float32")
    with T.Kernel(1):
        for i in T.serial(n):
            out[i] = x[i] * factor + OFFSET


@pytest.mark.parametrize("kernel", [explicit, eager], ids=["explicit", "eager"])
def test_each_change_between_calls_is_noticed(kernel, monkeypatch):
    rng, call = random.Random(0), {"size": 4, "step": 1, "factor": (), "named": False, "shift": 20, "offset": 1}
    choices = {"size": (4, 5), "step": (1, 2), "factor": ((), (3,)), "shift": (20, 1), "offset": (1, 7)}
    choices["named"] = (False, True)
    for _ in range(24):
        name = rng.choice(list(choices))
        call[name] = next(choice for choice in choices[name] if choice != call[name])
        size, step, factor, named, shift, offset = call.values()
        monkeypatch.setitem(globals(), "OFFSET", offset if (size, step, shift) == (4, 1, 20) else 1)
        for _ in range(35):  # enough for it to be learnt
            memory = torch.randint(9, (30,)).float()
            wanted = memory.tolist()
            for i in range(size):
                wanted[shift + i] = wanted[i * step] * (*factor, 2)[0] + OFFSET
            x, out = memory[: size * step : step], memory[shift : shift + size]
            kernel(x, out=out, **dict(zip(["factor"], factor, strict=False))) if named else kernel(x, out, *factor)
            assert memory.tolist() == wanted


def scaling():
    @T.prim_func
    def scale(x: T.Tensor((4,), "float32"), factor: T.float32, out: T.Tensor((4,), "float32")):
        with T.Kernel(1):
            for i in T.Parallel(4):
                out[i] = x[i] * factor

    return T.compile(scale, out_idx=[2])


def test_scalars_may_change_and_are_still_checked():
    kernel, x = scaling(), torch.arange(4.0)
    results = [kernel(x, factor) for factor in range(5)]
    assert all(torch.equal(result, x * factor) for factor, result in enumerate(results))
    for bad in ((x, "two"), (x, None), (x.double(), 2), (x,), (x, 2, x)):
        with pytest.raises(cl.ArgumentError):
            kernel(*bad)


def test_a_repeated_call_skips_the_launcher_unless_it_is_observed(monkeypatch):
    kernel, x, out, seen = explicit.using(), torch.ones(4), torch.zeros(4), []
    kernel(x, out, 1000)
    with monkeypatch.context() as patch:
        patch.delattr(arguments.Launcher, "run")
        kernel(x + 1, out, int("1000"))
    assert out.tolist() == [2001] * 4
    PROCESS.observers = [seen.append]
    kernel(x, out, 1000)
    assert len(seen) == 1 and out.tolist() == [1001] * 4


@pytest.mark.parametrize("kernel", [explicit, eager], ids=["explicit", "eager"])
def test_autograd_learns_of_a_write_to_what_it_saved(kernel):
    kernel, weight, out = kernel.using(), torch.ones(4, requires_grad=True), torch.zeros(4)
    for _ in range(2):  # the long way, and then the shortcut
        loss = (weight * out).sum()
        kernel(torch.ones(4), out)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_a_tensor_without_memory_is_refused():
    kernel, out, freed = explicit.using(), torch.zeros(4), torch.ones(4)
    kernel(freed, out)
    freed.untyped_storage().resize_(0)
    for x in (freed, FakeTensorMode().from_tensor(out), torch._efficientzerotensor(4)):
        with pytest.raises(cl.ArgumentError, match="`x`: it has no memory"):
            kernel(x, out)
    for transform, x in ((torch.vmap, torch.ones(2, 4)), (torch.func.functionalize, torch.ones(4))):
        with pytest.raises(cl.ArgumentError, match="has no memory"):
            transform(lambda x: kernel(x, out))(x)


@pytest.mark.parametrize("kernel", [explicit, eager], ids=["explicit", "eager"])
def test_a_model_that_holds_a_kernel_can_be_copied_and_pickled(kernel):
    model, x = torch.nn.Module(), torch.ones(4)
    model.kernels = [kernel, kernel.using(threads=1), kernel.using(threads=1).using(target="tpu")]
    kernel(x, torch.zeros(4))
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        other.kernels[1](x, out := torch.zeros(4))
        assert other.kernels[0] is kernel and out.tolist() == [3] * 4
        with pytest.raises(cl.ArgumentError, match="unknown target"):
            other.kernels[2](x, out)


def test_a_stride_that_is_never_used_need_not_agree_with_one_that_is():
    @T.jit
    def spread(one, out):
        m, n, step = T.dynamic("m, n, step")
        one: T.StridedTensor((m,), (step,), "float32")
        out: T.StridedTensor((n,), (step,), "float32")
        with T.Kernel(1):
            for i in T.serial(n):
                out[i] = one[0]

    spread(torch.ones(1), (memory := torch.zeros(6))[::2])
    assert memory.tolist() == [1, 0] * 3


@pytest.mark.parametrize("make", [lambda name: type(name, (), {}), types.ModuleType], ids=["class", "module"])
def test_a_class_or_a_module_that_is_passed_may_change(make):
    @cl.kernel(grid=(1, 1))
    def fill(out, config):
        @cl.compute
        def write():
            out[0] = config.value

    @T.jit
    def fill_eagerly(out, config):
        out: T.Tensor((1,), "float32")
        with T.Kernel(1):
            out[0] = config.value

    config = make("config")
    for config.value in (2, 2, 3):
        for kernel in (fill, fill_eagerly):
            kernel(out := torch.zeros(1), config)
            assert out.item() == config.value


def test_a_tensor_that_is_passed_twice_takes_the_shortcut_too():
    kernel, (a, b, c, out) = multiply_add.using(), torch.randint(9, (4, 8, 8)).float()
    kernel(a, a, c, out)
    assert kernel._shortcut.attempt((b, b, c, out), {}) is not MISSED and torch.equal(out, b * b + c)
    for other in (a, a.T):
        kernel(b, other, c, out.fill_(torch.nan))
        assert torch.equal(out, b * other + c)


@cl.kernel(grid=(1, 1))
def shifted(x, out, amount: cl.float32, pushes: cl.int32):
    ring = cl.CircularBuffer((1,), cl.int32, depth=2)

    @cl.compute
    def shift():
        for _ in range(pushes):  # a third would wait for ever
            with ring.reserve() as slot:
                slot.store(0)
        for i in range(x.shape[0]):
            out[i] = x[i] + amount


@pytest.mark.parametrize("library", [torch.tensor, np.array], ids=["torch", "numpy"])
def test_shapes_in_turn_and_new_scalars_skip_the_launcher_but_not_the_checker(library, monkeypatch):
    kernel, calls = shifted.using(), [(library([1.0] * n), library([0.0] * n)) for n in (2, 3, 4)]
    for x, out in calls * 8:
        kernel(x, out, 0.0, 1)
    monkeypatch.delattr(arguments.Launcher, "run")
    for amount, (x, out) in enumerate(calls * 2):
        kernel(x, out, amount, amount % 3)
        assert out.tolist() == [1 + amount] * len(out)
    with pytest.raises(cl.DeadlockError):
        kernel(x, out, 100.0, 3)
    with pytest.raises(cl.ArgumentError, match="`pushes` must be a number that fits int32"):
        kernel(x, out, 100.0, 1 << 31)
    assert out.tolist() == [6] * 4


def test_each_change_to_an_array_is_noticed():
    kernel, memory = explicit.using(), np.arange(16, dtype=np.float32)
    for _ in range(3):
        kernel(memory[:4], out := np.zeros(4, np.float32))
    for x in (memory[:8:2], memory[3::-1], memory[:4].astype(np.int32), torch.arange(4.0) + 5):
        kernel(x, out)
        assert out.tolist() == [2 * value + 1 for value in x.tolist()]
    kernel(memory[:4], memory[1:5])
    assert memory[:5].tolist() == [0, 1, 3, 7, 15]
    out.flags.writeable = False
    with pytest.raises(cl.ArgumentError, match="read-only"):
        kernel(memory[:4], out)
