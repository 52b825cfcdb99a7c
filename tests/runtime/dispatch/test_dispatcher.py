"""Every kind of kernel binds, keys and lowers its calls alike."""

import numpy as np
import pytest
import torch

import corelane as cl
import corelane.tile as T
from corelane.inspection import checking


@cl.kernel(grid=(1, 1))
def explicit(out, value: cl.float32):
    @cl.compute
    def write():
        out[0] = value


@T.jit
def eager(out: T.Tensor((1,), "float32"), value: T.float32):
    with T.Kernel(1):
        out[0] = value


@T.prim_func
def program(out: T.Tensor((1,), "float32"), value: T.float32):
    with T.Kernel(1):
        out[0] = value


each_kind = pytest.mark.parametrize("kernel", [explicit, eager, T.compile(program)], ids=["explicit", "eager", "lazy"])


@each_kind
def test_lowering_a_call_launches_nothing_and_needs_no_exception(kernel, monkeypatch):
    monkeypatch.delattr(checking, "_intercept")
    kernel(out := torch.zeros(1), 1)
    version = out._version
    launch = kernel.lower(out, value=2)
    assert list(launch.scalars) == [2] and list(launch.addresses) == [out.data_ptr()]
    assert cl.check(kernel, out, 3).status == cl.view(kernel, out, 3).verdict.status == "proved"
    assert out.item() == 1 and out._version == version


def test_the_tuner_lowers_its_candidates(monkeypatch):
    monkeypatch.delattr(checking, "_intercept")
    tuned = cl.autotune(configs={"grid": [(1, 1)]}, warmup=0, rep=0)(explicit)
    tuned(out := np.zeros(1, np.float32), value=4)
    assert out[0] == 4


@each_kind
def test_a_call_that_does_not_bind_is_refused_after_one_that_did(kernel):
    out = np.zeros(1, np.float32)
    kernel(out, 1)
    kernel(out, value=2)
    for args, kwargs in (((), {}), ((3, 3), {}), ((3,), {"value": 3}), ((3,), {"other": 3}), ((None,), {})):
        for call in (kernel, kernel.lower):
            with pytest.raises(cl.Error) as caught:
                call(out, *args, **kwargs)
            assert caught.value.span.file == __file__
    assert out[0] == 2


@pytest.mark.parametrize("make", [lambda: np.ones(1, np.float32), lambda: torch.ones(1)], ids=["numpy", "torch"])
def test_a_scalar_that_sizes_a_result_is_part_of_the_key(make):
    @T.jit
    def repeat(x: T.Tensor((1,), "float32"), count: T.int32):
        out = T.empty((count,), "float32")
        with T.Kernel(1):
            for i in T.serial(count):
                out[i] = x[0]
        return out

    for kernel in (repeat, repeat.compile(make(), 1)):
        for count in (2, 3, 2, 2, 2, 0, 1, np.int64(4), np.int64(5)):
            assert kernel(make(), count).tolist() == [1] * count
        with pytest.raises(cl.ArgumentError, match="is a size"):
            kernel(make(), 2.0)
