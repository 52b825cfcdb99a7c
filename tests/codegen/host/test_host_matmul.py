import itertools
import random
from dataclasses import replace
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
from blockwise import blockwise, poisoned

import corelane as cl
from corelane.codegen.host.cpu import find_cpu
from corelane.codegen.host.tiling import tiling
from examples.matmul import matmul
from examples.matmul_semaphores import matmul as matmul_by_semaphores


def operand(rng, shape, dtype, layout):
    values = np.random.default_rng(rng.randrange(1000)).integers(-4, 5, (shape[0], 2 * shape[1])).astype(dtype)
    dense = np.ascontiguousarray(values[:, ::2])
    return {"rows": dense, "columns": np.asfortranarray(dense), "strided": values[:, ::2], "reversed": dense[::-1]}[
        layout
    ]


@pytest.mark.parametrize("seed", range(16))
def test_any_shape_layout_and_type(seed):
    """Small integers make every order of summation exact."""
    rng = random.Random(seed)
    dtype = rng.choice([np.float32, np.float32, np.float64, np.float16, ml_dtypes.bfloat16, np.int8])
    m, n, k = (rng.randrange(1, 150) for _ in range(3))
    blocks = [rng.choice([1, 5, 16, 32, 37, 64]) for _ in range(3)]
    a, b = (
        operand(rng, shape, dtype, rng.choice(["rows", "columns", "strided", "reversed"])) for shape in ((m, k), (k, n))
    )
    out = poisoned((n, m), np.float32).T if seed % 4 == 0 else poisoned((m, n), np.float32)
    kernel = matmul_by_semaphores if seed % 3 == 0 else matmul
    kernel.using(grid=(rng.randrange(1, 4), rng.randrange(1, 4)), check=False)(a, b, out, *blocks)
    np.testing.assert_array_equal(out, a.astype(np.float64) @ b.astype(np.float64))


def test_bits_do_not_depend_on_threads():
    rng = np.random.default_rng(0)
    a, b = rng.standard_normal((2, 500, 500), np.float32)
    results = []
    for threads in (1, 2, 5):
        results.append(poisoned(a.shape, a.dtype))
        matmul.using(threads=threads)(a, b, results[-1], 64, 64, 32)
    np.testing.assert_allclose(results[0], a @ b, atol=1e-3)
    assert all(np.array_equal(results[0], other) for other in results[1:])


def test_packed_blocks_are_not_reused_after_the_tensor_changes():
    a, b, out = np.ones((64, 64), np.float32), np.ones((64, 64), np.float32), poisoned((64, 64), np.float32)
    matmul(a, b, out, 32, 32, 32)
    b *= 3
    matmul(a, b, out, 32, 32, 32)
    assert (out == 192).all()


@pytest.mark.parametrize("function", [lambda a, b: a.T @ b, lambda a, b: a @ b.T, lambda a, b: (a + b) @ (a @ b).T + a])
def test_transposed_and_computed_operands(function, target):
    a, b = np.random.default_rng(0).integers(-3, 4, (2, 40, 40)).astype(np.float32)
    np.testing.assert_array_equal(blockwise(function, a, b, target=target), function(a, b))


def test_batches_broadcast(target):
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-3, 4, shape).astype(np.int8) for shape in ((2, 1, 5, 7), (3, 7, 4)))
    got = blockwise(lambda a, b: a @ b, a, b, shape=(2, 3, 5, 4), dtype=np.int32, target=target)
    np.testing.assert_array_equal(got, a.astype(np.int32) @ b)


def test_narrow_floats_accumulate_in_float32(target):
    a = np.ones((4, 1001), ml_dtypes.bfloat16)  # a bfloat16 sum would stop at 256
    got = blockwise(lambda a: a @ a.T, a, shape=(4, 4), dtype=np.float32, target=target)
    assert (got == 1001).all()


def test_a_16_by_16_grid_runs_on_two_threads():
    a, b = np.random.default_rng(0).integers(-3, 4, (2, 130, 130)).astype(np.float32)
    out = poisoned(a.shape, a.dtype)
    matmul_by_semaphores.using(grid=(16, 16), threads=2, check=False)(a, b, out, 8, 8, 16)
    np.testing.assert_array_equal(out, a @ b)


def test_out_may_not_alias_an_operand():
    def clobber(a):
        block = a * 1
        return cl.matmul(block, a, out=block)

    with pytest.raises(cl.CompileError, match="shares memory"):
        blockwise(clobber, np.ones((4, 4), np.float32))


@pytest.mark.parametrize(("rows", "depth", "dtype"), [(1, 64, np.float32), (4, 75, np.float16), (3, 40, np.int8)])
def test_few_rows_times_a_transposed_operand(rows, depth, dtype):
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-4, 5, (count, depth)).astype(dtype) for count in (rows, 11))
    got = blockwise(lambda a, b: a @ b.T + a @ b.T, a, b, shape=(rows, 11), dtype=np.float32)
    np.testing.assert_array_equal(got, 2 * a.astype(np.float32) @ b.T)


@pytest.mark.parametrize(("vector_bytes", "registers"), [(16, 16), (16, 32), (32, 16), (64, 32)])
def test_every_processor_has_a_tiling_for_every_shape(vector_bytes, registers):
    cpu = replace(find_cpu(), vector_bytes=vector_bytes, registers=registers)
    for m, n, dtype in itertools.product((1, 2, 3, 50), (1, 17, 500), (cl.float32, cl.float64, cl.int32)):
        dst, a, b = (SimpleNamespace(shape=shape, dtype=dtype) for shape in ((m, n), (m, 8), (8, n)))
        tile = tiling(SimpleNamespace(dst=dst, a=a, b=b), cpu)
        assert 0 < tile.rows * tile.width // tile.lanes < registers


@pytest.mark.skipif(not find_cpu().is_x86, reason="the levels are x86's")
def test_one_long_row_with_sixteen_registers():
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-4, 5, shape).astype(np.float32) for shape in ((1, 9), (9, 130)))
    np.testing.assert_array_equal(blockwise(lambda a, b: a @ b, a, b, shape=(1, 130), cpu="sse2"), a @ b)
