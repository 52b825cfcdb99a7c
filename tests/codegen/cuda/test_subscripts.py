"""Buffers that stay in registers although maps pick their rows, slice them, stride through them or reshape them."""

import itertools
import random

import numpy as np
import pytest
from gpu import cases

from corelane.codegen.cuda import layouts, subscripts
from corelane.compat import tilelang
from corelane.compat.tilelang import language as T

rng = np.random.default_rng(0)


def in_registers(gpu):
    return next(line for line in gpu.notes.splitlines() if line.startswith("in registers"))


def elements(axis, bases, thread):
    digits = np.unravel_index(thread, bases[::-1])[::-1]
    return {int(np.dot(digits, axis.strides)) + offset for offset in axis.offsets}


def test_a_subscript_is_accepted_only_if_each_thread_holds_what_it_names():
    draw, accepted = random.Random(0), 0
    for _ in range(400):
        threads, size = draw.choice([32, 128, 256, 384]), draw.choice([32, 64, 96, 128, 256])
        blocked = layouts.blocked(
            (16, size), threads, draw.choice([1, 2, 4, 8]), spans=(16, draw.choice([1, 32, size]))
        )
        whole = draw.choice([*layouts.accumulator(size, size, threads, 16, draw.random() < 0.5), blocked[1]])
        inner, weight = draw.choice([2, 4, 8, 16, 24, 32]), draw.choice([1, 1, 2])
        shape, bases = (draw.choice([1, 2, size // (inner * weight) or 1]), inner), layouts.radices(threads)
        subscript = subscripts.Subscript({0: inner * weight, 1: weight}, draw.choice([0, 0, 1, 8, 32]))
        layout = tuple(axis for _, axis in subscripts.implied(subscript, whole, shape))
        if all(subscripts.is_partition(axis, bases) for axis in layout) and subscripts.reaches(
            subscript, whole, layout
        ):
            accepted += 1
            for thread in draw.sample(range(threads), 8):
                mine = itertools.product(*(elements(axis, bases, thread) for axis in layout))
                named = {(i * inner + j) * weight + subscript.offset for i, j in mine}
                assert named <= elements(whole, bases, thread)
    assert 50 < accepted < 350


@pytest.mark.parametrize(
    ("rows", "width", "dtype"), cases([(4, 512, "f2")], (3, 200, "f4"), (8, 64, "i2"), (2, 4096, "i1"))
)
def test_rows_that_are_mixed_stay_in_registers(gpu, rows, width, dtype):
    kind = np.dtype(dtype).name

    @tilelang.jit
    def mixed(weights, x):
        weights: T.Tensor((rows, rows), kind)
        x: T.Tensor((rows, width), kind)
        out = T.empty((rows + 1, width), kind)
        with T.Kernel(1):
            held, total = T.alloc_fragment((rows, width), kind), T.alloc_fragment(width, kind)
            for i, j in T.Parallel(rows, width):
                held[i, j] = x[i, j] + 1
            T.clear(total)
            for n in T.serial(rows):
                scale = weights[n, 0]
                for j in T.Parallel(width):
                    total[j] += scale * held[n, j]
            for j in T.Parallel(width):
                held[1, j] = total[j]
            for i, j in T.Parallel(rows, width):
                out[i, j] = held[i, j] - held[0, j]
            T.copy(total, out[rows, 0])
        return out

    weights, x = rng.integers(-2, 3, (rows, rows)).astype(dtype), rng.integers(-3, 3, (rows, width)).astype(dtype)
    held = x + 1
    held[1] = weights[:, 0] @ held
    np.testing.assert_array_equal(mixed(weights, x), np.vstack([held - held[0], held[1]]))
    assert "`held`" in in_registers(gpu) or width == 64


VIEWS = {  # the result's columns, and the two of the product that each is made from
    "halves": (64, lambda j: j, lambda j: j + 64),
    "pairs": (64, lambda j: 2 * j, lambda j: 2 * j + 1),
    "quarters": (32, lambda j: j + 96, lambda j: j + 32),
    "crossing": (32, lambda j: j + 3, lambda j: 4 * j),
}


@pytest.mark.parametrize("rows", cases([128], 16, 64, 256))
@pytest.mark.parametrize("view", VIEWS)
def test_gated_columns_of_a_product(gpu, view, rows):
    width, gate, up = VIEWS[view]

    @tilelang.jit
    def gated(a, b):
        a: T.Tensor((rows, 64), "float16")
        b: T.Tensor((64, 128), "float16")
        out = T.empty((rows, width), "float32")
        with T.Kernel(1):
            p, q = T.alloc_shared((rows, 32), "float16"), T.alloc_shared((32, 128), "float16")
            total = T.alloc_fragment((rows, 128), "float32")
            T.clear(total)
            for k in T.serial(2):
                T.copy(a[0, k * 32], p)
                T.copy(b[k * 32, 0], q)
                T.gemm(p, q, total)
            for i, j in T.Parallel(rows, width):
                out[i, j] = T.max(total[i, gate(j)], 0) * total[i, up(j)]
        return out

    a, b = rng.integers(-2, 3, (rows, 64)).astype("f2"), rng.integers(-2, 3, (64, 128)).astype("f2")
    total, j = a.astype("f4") @ b, np.arange(width)
    np.testing.assert_array_equal(gated(a, b), total[:, gate(j)].clip(0) * total[:, up(j)])
    assert "`total`" in in_registers(gpu)
    if rows >= 128 and gpu.hopper:  # else warps may share out the columns
        assert ("from a copy" in gpu.notes) == (view == "crossing")


@pytest.mark.parametrize(("rows", "heads"), cases([(128, 32)], (64, 8), (32, 16), (128, 64)))
def test_a_product_is_reshaped_and_summed_in_its_registers(gpu, rows, heads):
    groups = 128 // heads

    @tilelang.jit
    def scores(a, b, weights):
        a: T.Tensor((rows, 64), "float16")
        b: T.Tensor((128, 64), "float16")
        weights: T.Tensor((groups, heads), "float32")
        out = T.empty((groups, rows), "float32")
        with T.Kernel(1):
            p, q = T.alloc_shared((rows, 64), "float16"), T.alloc_shared((128, 64), "float16")
            flat, sums = T.alloc_fragment((rows, 128), "float32"), T.alloc_fragment((rows, groups), "float32")
            split = T.reshape(flat, (rows, groups, heads))
            T.copy(a, p)
            T.copy(b, q)
            T.gemm(p, q, flat, transpose_B=True, clear_accum=True)
            for i, g, h in T.Parallel(rows, groups, heads):
                split[i, g, h] = T.max(split[i, g, h], 0) * weights[g, h]
            T.reduce_sum(split, sums, dim=-1)
            for g, i in T.Parallel(groups, rows):
                out[g, i] = sums[i, g]
        return out

    a, b = rng.integers(-2, 3, (rows, 64)).astype("f2"), rng.integers(-2, 3, (128, 64)).astype("f2")
    weights = rng.integers(-2, 3, (groups, heads)).astype("f4")
    want = ((a.astype("f4") @ b.T).clip(0).reshape(rows, groups, heads) * weights).sum(-1)
    np.testing.assert_array_equal(scores(a, b, weights), want.T)
    assert "`flat`" in in_registers(gpu)


@pytest.mark.parametrize("seed", cases(range(3), *range(3, 40)))
def test_random_slices_are_read_and_written(gpu, seed):
    draw = random.Random(seed)
    shape, kind = (draw.choice([2, 4, 6, 32, 64]), draw.choice([16, 96, 128, 512])), draw.choice(["float16", "int32"])
    sizes = [draw.choice([1, size // 2, size // 2, size]) for size in shape]

    def drawn():
        steps = [draw.randint(1, 2) if 2 * n <= size else 1 for n, size in zip(sizes, shape, strict=True)]
        spare = [size - step * (n - 1) - 1 for size, step, n in zip(shape, steps, sizes, strict=True)]
        return *steps, *(draw.choice([0, most, draw.randint(0, most)]) for most in spare)

    (a, b, c, d), (e, f, g, h) = drawn(), drawn()

    @tilelang.jit
    def moved(x):
        x: T.Tensor(shape, kind)
        out = T.empty(shape, kind)
        with T.Kernel(1):
            held, part = T.alloc_fragment(shape, kind), T.alloc_fragment(sizes, kind)
            for i, j in T.Parallel(*shape):
                held[i, j] = x[i, j] * 2
            for i, j in T.Parallel(*sizes):
                part[i, j] = held[a * i + c, b * j + d] + 1
            for i, j in T.Parallel(*sizes):
                held[e * i + g, f * j + h] -= part[i, j]
            T.copy(held, out)
        return out

    want, (i, j) = 2 * (x := rng.integers(-99, 99, shape).astype(kind)), np.indices(sizes)
    want[e * i + g, f * j + h] -= want[a * i + c, b * j + d] + 1
    np.testing.assert_array_equal(moved(x), want)


@pytest.mark.parametrize(("rows", "transposed"), cases([(32, True)], (16, False), (128, True)))
def test_a_tf32_operand_comes_from_registers(gpu, rows, transposed):
    shape = (24, 64) if transposed else (64, 24)

    @tilelang.jit
    def doubled(a, b):
        a: T.Tensor((rows, 64), "float16")
        b: T.Tensor(shape, T.tfloat32)
        out = T.empty((rows, 24), "float32")
        with T.Kernel(1):
            left, right = T.alloc_fragment((rows, 64), T.tfloat32), T.alloc_shared(shape, T.tfloat32)
            total = T.alloc_fragment((rows, 24), "float32")
            for i, j in T.Parallel(rows, 64):
                left[i, j] = 2 * a[i, j]
            T.copy(b, right)
            T.gemm(left, right, total, transpose_B=transposed, clear_accum=True)
            T.copy(total, out)
        return out

    a, b = rng.integers(-9, 9, (rows, 64)).astype("f2"), rng.integers(-9, 9, shape).astype("f4")
    np.testing.assert_array_equal(doubled(a, b), 2 * a @ (b.T if transposed else b))
    assert "`left`" in in_registers(gpu) and (b"ldmatrix" in gpu.last.files["ptx"]) == transposed
