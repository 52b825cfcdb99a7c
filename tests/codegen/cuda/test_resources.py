"""The limits of a card, and the warnings of slow paths."""

import warnings
from unittest import mock

import numpy as np
import pytest
from blockwise import poisoned
from gpu import PRESENT, needs_gpu, on_gpu

import corelane as cl
from corelane import ops
from corelane.codegen.cuda.frame import sites
from corelane.ops import operands
from corelane.runtime.targets.cuda import building, devices, driver, reports
from examples.matmul import matmul


@pytest.mark.slow
def test_more_tensors_than_there_is_room_for_descriptors(gpu):
    @cl.kernel(grid=(1, 1))
    def total(x, out):
        rings = [cl.CircularBuffer((rows, 32), x.dtype, 1) for rows in range(1, 35)]  # a descriptor for each shape

        @cl.datamovement
        def move():
            for ring in rings:
                with ring.reserve() as slot:
                    cl.copy(x.block(0, 0), slot).wait()

        @cl.datamovement
        def write():
            for n, ring in enumerate(rings):
                with ring.wait() as slot:
                    cl.copy(slot[n], out[n]).wait()

    x, out = np.arange(34 * 32, dtype="f4").reshape(34, 32), poisoned((34, 32), "f4")
    total(x, out)
    np.testing.assert_array_equal(out, x)
    assert ("no room for another descriptor" in gpu.notes) == gpu.hopper


@pytest.mark.slow
@pytest.mark.skipif(PRESENT, reason="it compiles for another card")
@pytest.mark.parametrize("features", [0, 64, 128, 256])
def test_default_tiles_fit_a_card_with_little_shared_memory(features):
    small = devices.Properties("NVIDIA L40", (8, 9), 128, 99 << 10, 96 << 20)
    q, a, b = np.zeros((1, 1, 128, features), "f2"), np.zeros((2048, 64), "f2"), np.zeros((64, 2048), "f2")
    uncached = mock.patch.object(operands, "_tiling", operands._tiling.__wrapped__)
    with mock.patch.object(building, "_ABSENT", small), uncached, on_gpu() as builds:
        ops.attention(q, q, q, causal=True) if features else ops.matmul(a, b)
        assert "global memory" not in builds.notes and "mma.sync" in builds.notes


@needs_gpu
def test_a_workspace_outlasts_a_synchronisation():
    from ctypes import byref, c_uint64, c_void_p

    device, reserved = devices.device(0), c_uint64()
    with device.current():
        driver.call("cuMemFreeAsync", device.borrow(8 << 20, c_void_p()), None)
        device.synchronize()
        driver.call("cuMemPoolGetAttribute", device.pool, 5, byref(reserved))
    assert reserved.value >= 8 << 20


def test_slow_paths_are_told_once_with_their_lines(gpu, monkeypatch):
    monkeypatch.setattr(reports, "_warned", set())
    a, out = np.ones((1024, 1024), "f2"), np.ones((1024, 1024), "f2")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            matmul.using(grid=(4, 4))(a, a, out)
            job, slow = list(gpu.compiled.values())[-1], gpu.last.facts["launches"][0]["slow"]
            if not PRESENT:
                reports.warn_of_slow_paths(job.kernel, slow)
    texts = [str(each.message) for each in caught]
    assert len(texts) == len(set(texts)) == len(slow) and {each.category for each in caught} == {cl.KernelWarning}
    assert "its 16 cores leave most" in texts[0] and "Use a grid of about" in texts[0]
    product = next(s.span for _, _, s in sites(job.kernel) if "acc += p @ q" in s.span.excerpt())
    assert [each.lineno for each in caught if "`acc` is not in registers" in str(each.message)] == [product.line]


@pytest.mark.slow
def test_a_fast_kernel_draws_no_warning(gpu):
    a, b, out = np.ones((1024, 64), "f2"), np.ones((64, 2048), "f2"), np.ones((1024, 2048), "f2")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        matmul.using(grid=(8, 16))(a, b, out, 128, 128, 32)
    assert gpu.last.facts["launches"][0]["slow"] == []
