"""Faults that the fuzzer found, each as the smallest program that shows it."""

import gc
import mmap
import subprocess
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest

import corelane as cl
import corelane.tile as T
from corelane.runtime.driver.session import PROCESS


def test_a_mover_may_reuse_a_name_for_another_ring_in_a_loop(target):
    @cl.kernel(grid=(1, 1), target=target)
    def scaled(x, out):
        first, rest, results = (cl.CircularBuffer(4, x.dtype) for _ in range(3))

        @cl.datamovement
        def move():
            with first.reserve() as slot:
                cl.copy(x.block(0), slot).wait()
            for i in range(3):
                with rest.reserve() as slot:
                    cl.copy(x.block(i), slot).wait()
                with results.wait() as slot:
                    cl.copy(slot, out.block(i)).wait()

        @cl.compute
        def scale():
            with first.wait() as factor:
                for _ in range(3):
                    with rest.wait() as block, results.reserve() as result:
                        result.store(block * factor)

    x, out = np.arange(12, dtype=np.float32), np.full(12, np.nan, np.float32)
    scaled(x, out)
    np.testing.assert_array_equal(out, x * np.tile(x[:4], 3))


def test_pads_that_round_to_one_float_stay_apart(target):
    @cl.kernel(grid=(1, 1), target=target)
    def padded(x, out):
        ring = cl.CircularBuffer(4, x.dtype)

        @cl.datamovement
        def read():
            for step in (0, 1):
                with ring.reserve() as slot:
                    cl.copy(x.block(0), slot, pad=2**60 + step).wait()

        @cl.datamovement
        def write():
            for i in range(2):
                with ring.wait() as slot:
                    cl.copy(slot, out.block(i)).wait()

    out = np.zeros(8, np.int64)
    padded(np.arange(3), out)
    assert out.tolist() == [0, 1, 2, 2**60, 0, 1, 2, 2**60 + 1]


def test_optimising_a_module_leaks_nothing():
    statm = Path("/proc/self/statm")
    if not statm.exists():
        pytest.skip("this system does not say how much memory is in use")
    # A fresh process has no freed memory for a leak to hide in.
    program = f"""
from corelane.codegen.llvm import builder as llvm
from corelane.codegen.host.cpu import find_cpu
machine = find_cpu().machine()
for iterations in (20, 200):
    for _ in range(iterations):
        llvm.optimised("define void @f() {{ ret void }}", machine, level=1).close()
    print(open({str(statm)!r}).read().split()[1])
"""
    before, after = map(int, subprocess.check_output([sys.executable, "-c", program]).split())
    assert (after - before) * mmap.PAGESIZE < 200 * 16_000


@pytest.mark.parametrize("language", ["explicit", "tile", "tile sizes"])
def test_variants_that_are_dropped_are_freed(language, monkeypatch):
    @cl.kernel(grid=(1, 1), target="interpreter")
    def explicit(out, value):
        @cl.compute
        def put():
            out[0] = value

    @T.jit(target="interpreter", mapping="serial", check=False)
    def tile(out, value):
        n = T.const("n")
        out: T.Tensor((n,), T.int32)
        with T.Kernel(1):
            out[0] = value

    alive = weakref.WeakSet()
    monkeypatch.setattr("corelane.runtime.dispatch.variants.MOST_COMPILED", 4)
    monkeypatch.setattr(PROCESS, "observers", [lambda launch: alive.add(launch.compiled)])
    for iteration in range(1, 13):
        size, value = (iteration, 5) if language == "tile sizes" else (1, iteration)
        out = np.zeros(size, np.int32)
        (explicit if language == "explicit" else tile)(out, value)
        assert out[0] == value
    gc.collect()
    assert 0 < len(alive) <= 4
