"""Printed kernels compile again, and give the same bits."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tile_kernels as tk
from handmade import multicast_matmul
from random_kernels import random_case

from corelane.dataflow import ir
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir.dtypes import bool_, float16, float32, float64, int8, int32, uint8
from corelane.dataflow.ir.python_source import python_source
from corelane.runtime.targets.interpreter import interpret

EXAMPLES = Path(__file__).parents[3] / "examples"


def assert_same_when_printed(kernel, arrays, scalars=None):
    again = [array.copy() for array in arrays]
    interpret(kernel, arrays, scalars)
    tk.loaded(python_source(kernel), kernel.name).using(target="interpreter")(*again, *(scalars or {}).values())
    for got, want in zip(again, arrays, strict=True):
        np.testing.assert_array_equal(got.view(np.uint8), want.view(np.uint8))


def one_core(tensors, body, scalars=()):
    return ir.Kernel("made", tensors, scalars, (ir.Launch((1, 1), (ir.Program("work", "compute", tuple(body)),)),))


@pytest.mark.parametrize("by", ["channels", "semaphores"])
def test_channels_and_semaphores(by):
    kernel = multicast_matmul(8, 8, 8, 4, (2, 2), by)
    assert_same_when_printed(kernel, tk.arrays_for(kernel))


@pytest.mark.parametrize("dtype", [float16, float32, float64, int8, uint8, int32])
def test_constants_keep_their_types(dtype):
    x, out = tk.tensor("x", 4, dtype=dtype), tk.tensor("out", 6, 4, dtype=float64)
    a, b, held = ex.const(100.1, dtype), ex.const(-7.3, dtype), ir.Var("lambda", dtype)

    def element(i):
        values = [
            ex.op("mul", a, b),
            ex.op("mul", held, held),
            ex.op("sub", a, ex.op("sub", tk.at(x, i), b)),
            ex.op("mul", ex.where(ex.lt(i, 2), a, b), tk.at(x, i)),
            ex.op("neg", ex.op("floordiv", ex.op("neg", tk.at(x, i)), b)),
            ex.op("xor", ex.op("lt", tk.at(x, i), a), ex.op("not", ex.cast(ex.load(x, [ex.sub(i, 1)], a), bool_))),
        ]
        return [tk.put(out, (n, i), ex.cast(value, float64)) for n, value in enumerate(values)]

    kernel = one_core((x, out), [ir.Assign(held, a), tk.parallel([4], element)])
    assert_same_when_printed(kernel, tk.arrays_for(kernel))


def test_regions_guards_and_reductions_to_one_element():
    x, out = tk.tensor("x", 3, 4), tk.tensor("range", 3)
    n, tile, sums = ir.Var("n"), tk.buffer("tile", 3, 4), tk.buffer("sums", 3)
    row = ir.Region(tile, (n, ex.ONE), (3,), (1,))
    body = [
        tk.fill(tile, lambda i, j: tk.at(x, i, j)),
        tk.clear(sums),
        ir.Scan("add", row, row, 0, reverse=True),
        ir.Reduce("max", ir.Region(sums, (n,), (), ()), row, 0),
        ir.Store(sums, (ex.add(n, 2),), ex.const(9, float32), guarded=True),
        ir.Check(ex.lt(n, 3), "assert", "{{n}} is {}", (n,)),
        tk.parallel([3], lambda i: [tk.put(out, [i], ir.Load(sums, (ex.add(i, 1),), ex.const(-np.inf, float32)))]),
    ]
    kernel = one_core((x, out), body, (n,))
    assert_same_when_printed(kernel, tk.arrays_for(kernel), {"n": 1})


@pytest.mark.parametrize("seed", range(8))
def test_random_explicit_kernels(seed):
    case = random_case(seed)
    *inputs, n, m = case.arguments()
    arrays = [np.ascontiguousarray(x) for x in (*inputs, np.zeros_like(inputs[0]))]
    kernel = case.kernel(target="interpreter").lower(*arrays, n, m).compiled.kernel
    with np.errstate(all="ignore"):
        assert_same_when_printed(kernel, arrays, {"n": n, "m": m})


def test_build_writes_a_program_that_runs_and_its_account(tmp_path):
    def corelane(*arguments):
        return subprocess.check_output([sys.executable, "-m", "corelane", *map(str, arguments)], text=True)

    corelane("build", "--target", "interpreter", "-o", tmp_path, EXAMPLES / "tile_gemm.py")
    assert "cl.shared_load(a.block(" in (tmp_path / "gemm.py").read_text()
    assert "The best candidates" in (tmp_path / "gemm.mapping.txt").read_text()
    assert "proved" in corelane("check", tmp_path / "gemm.py")
