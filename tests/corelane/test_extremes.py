"""Both languages at the edges: nothing, one element, NaN and infinity, shared memory, and more than 2**31 elements."""

import numpy as np
import pytest
from blockwise import blockwise

import corelane as cl
import corelane.tile as T

HUGE = 2**31 + 4099


def explicit_difference(shape, dtype, target, dynamic=False, block=(4, 8)):
    """`out = a - b`, from the block row `top` and the block column `left` on."""
    matrix = cl.Tensor(("m", "n") if dynamic else shape)

    @cl.kernel(grid=(2, 2), target=target)
    def difference(a: matrix, b: matrix, out: matrix, top: cl.int64, left: cl.int64):
        xs, ys, results = (cl.CircularBuffer(block, dtype) for _ in range(3))
        blocks = cl.distribute((out.shape[0] - top * block[0], out.shape[1] - left * block[1]), block)

        @cl.datamovement
        def move():
            for i, j in blocks:
                with xs.reserve() as x, ys.reserve() as y:
                    cl.copy(a.block(top + i, left + j), x).wait()
                    cl.copy(b.block(top + i, left + j), y).wait()
                with results.wait() as result:
                    cl.copy(result, out.block(top + i, left + j)).wait()

        @cl.compute
        def subtract():
            for _ in blocks:
                with xs.wait() as x, ys.wait() as y, results.reserve() as result:
                    result.store(x - y)

    return difference


def tile_difference(shape, dtype, target, dynamic=False, block=(4, 8)):
    """The same, with one operand copied as a tile and the other read by element."""
    (m, n), (bm, bn) = T.dynamic("m, n") if dynamic else shape, block

    @T.prim_func
    def difference(
        a: T.Tensor((m, n), dtype),
        b: T.Tensor((m, n), dtype),
        out: T.Tensor((m, n), dtype),
        top: T.int32,
        left: T.int32,
    ):
        with T.Kernel(T.ceildiv(n, bn) - left, T.ceildiv(m, bm) - top) as (bx, by):
            tile = T.alloc_fragment(block, dtype)
            T.copy(a[(top + by) * bm, (left + bx) * bn], tile)
            for i, j in T.Parallel(bm, bn):
                tile[i, j] -= b[(top + by) * bm + i, (left + bx) * bn + j]
            T.copy(tile, out[(top + by) * bm, (left + bx) * bn])

    return T.compile(difference, target=target, mapping={"grid": (1, 2)})


both_languages = pytest.mark.parametrize("difference", [explicit_difference, tile_difference])


def fenced(shape):
    """A matrix of NaN, and all the memory around it."""
    memory = np.full(np.prod(shape) + 200, np.nan, np.float32)
    return memory[100:-100].reshape(shape), memory


@both_languages
@pytest.mark.parametrize("dynamic", [False, True])
def test_empty_tensors_and_single_elements(difference, dynamic, target):
    shapes = [(0, 5), (5, 0), (1, 1), *[(0, 0), (1, 9), (9, 1)] * dynamic]
    kernel = None
    for shape in shapes:
        kernel = kernel if dynamic and kernel else difference(shape, "float32", target, dynamic)
        a, b = np.random.default_rng(0).random((2, *shape), np.float32)
        out, memory = fenced(shape)
        kernel(a, b, out, 0, 0)
        np.testing.assert_array_equal(out, a - b)
        assert np.isnan(memory).sum() == 200


def test_a_product_over_nothing_is_zero(target):
    @T.jit(target=target, mapping={"grid": (1, 2)})
    def matmul(a, b):
        m, n, k = T.dynamic("m, n, k")
        a: T.Tensor((m, k), T.float32)
        b: T.Tensor((k, n), T.float32)
        out = T.empty((m, n), T.float32)
        with T.Kernel(T.ceildiv(n, 16), T.ceildiv(m, 16)) as (bx, by):
            left, top = T.alloc_shared((16, 16), T.float32), T.alloc_shared((16, 16), T.float32)
            acc = T.alloc_fragment((16, 16), T.float32)
            T.clear(acc)
            for step in T.Pipelined(T.ceildiv(k, 16), num_stages=2):
                T.copy(a[by * 16, step * 16], left)
                T.copy(b[step * 16, bx * 16], top)
                T.gemm(left, top, acc)
            T.copy(acc, out[by * 16, bx * 16])
        return out

    for m, k, n in [(20, 20, 20), (20, 0, 20), (0, 20, 20), (20, 20, 0), (1, 1, 1)]:
        result = matmul(np.ones((m, k), np.float32), np.ones((k, n), np.float32))
        np.testing.assert_array_equal(result, np.full((m, n), k, np.float32), strict=True)


SPECIAL = np.array([np.nan, np.inf, -np.inf, 0.0, -0.0, 1.0, -3e38, 1e-45], np.float32)


@both_languages
def test_every_pair_of_special_values(difference, target):
    a, b = (each.copy() for each in np.meshgrid(SPECIAL, SPECIAL))
    out = np.full_like(a, 7)
    difference(a.shape, "float32", target)(a, b, out, 0, 0)
    with np.errstate(all="ignore"):
        expected = a - b
    np.testing.assert_array_equal(out, expected)
    np.testing.assert_array_equal(np.signbit(out)[expected == 0], np.signbit(expected)[expected == 0])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x @ x.T,
        lambda x: x.T @ x,
        lambda x: x.max(axis=1, keepdims=True) + x.min(axis=0),
        lambda x: x.sum(axis=1, keepdims=True) + x.cumsum(axis=0),
    ],
)
def test_special_values_reach_just_the_results_that_use_them(function, target):
    x = np.random.default_rng(0).integers(-3, 4, (19, 19)).astype(np.float32)
    x[2, 18], x[5, 0], x[18, 7], x[18, 9] = np.nan, np.inf, -np.inf, np.inf
    with np.errstate(all="ignore"):
        expected = function(x)
    assert np.isfinite(expected).any() and np.isnan(expected).any() and np.isinf(expected).any()
    np.testing.assert_array_equal(blockwise(function, x, target=target), expected)


@both_languages
def test_arguments_that_are_one_tensor(difference, target):
    kernel = difference((9, 20), "float32", target)
    for first, second, written in ["aba", "abb", "aab", "aaa"]:
        arrays = dict(zip("ab", np.random.default_rng(0).random((2, 9, 20), np.float32), strict=True))
        expected = arrays[first] - arrays[second]
        kernel(arrays[first], arrays[second], arrays[written], 0, 0)
        np.testing.assert_array_equal(arrays[written], expected)


def test_interleaved_arguments_do_not_disturb_each_other(target):
    memory = np.random.default_rng(0).random((9, 20, 3), np.float32)
    a, b, _ = memory.copy().transpose(2, 0, 1)
    explicit_difference((9, 20), "float32", target)(*memory.transpose(2, 0, 1), 0, 0)
    np.testing.assert_array_equal(memory, np.stack([a, b, a - b], -1))


def test_arguments_that_overlap_out_of_step_are_a_race(target):
    memory = np.ones((10, 20), np.float32)
    with pytest.raises(cl.RaceError):
        explicit_difference((9, 20), "float32", target)(memory[:-1], memory[:-1], memory[1:], 0, 0)
    assert (memory == 1).all()


def untouched_zeros(shape):
    """Its pages cost nothing until they are used, and these tests use only the last few."""
    try:
        return np.zeros(shape, np.int8)
    except MemoryError:
        pytest.skip("this machine cannot map a few gigabytes")


@both_languages
@pytest.mark.filterwarnings("ignore:.*is written only in part")
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("shape", [(1, HUGE), (2**16 + 5, 2**15 + 3), (HUGE, 1)], ids=["row", "square", "column"])
def test_the_far_corner_of_a_huge_matrix(difference, dynamic, shape, target):
    (a, b, out), rng = (untouched_zeros(shape) for _ in range(3)), np.random.default_rng(0)
    top, left = (max(size // step - 2, 0) for size, step in zip(shape, (4, 8), strict=True))
    corner, around = np.s_[4 * top :, 8 * left :], np.s_[-40:, -40:]
    a[around], b[around] = rng.integers(1, 50, (2, *a[around].shape))
    difference(shape, "int8", target, dynamic)(a, b, out, top, left)
    np.testing.assert_array_equal(out[corner], a[corner] - b[corner])
    assert np.count_nonzero(out[around]) == np.count_nonzero(out[corner]) and not out[:40, :40].any()


@pytest.mark.parametrize("dynamic", [False, True])
def test_elements_of_a_huge_vector(dynamic, target):
    n, first = T.dynamic("n") if dynamic else HUGE, HUGE // 64 - 70  # the blocks lie on both sides of 2**31

    @T.prim_func
    def tiled(x: T.Tensor((n,), T.int8), total: T.Tensor((1,), T.int32)):
        with T.Kernel(T.ceildiv(n, 64) - first) as block:
            for i in T.Parallel(64):
                x[(first + block) * 64 + i] += 1
                T.atomic_add(total[0], T.cast(x[(first + block) * 64 + i], T.int32))

    @cl.kernel(grid=(1, 1), target=target)
    def explicit(x: cl.Tensor(("n",) if dynamic else None)):
        @cl.compute
        def step():
            for at in range(2**31 - 2, x.shape[0] + 5, 1025):
                x[at] = x[at - 1] + 10

    x, total = untouched_zeros(HUGE), np.zeros(1, np.int32)
    expected = np.zeros(HUGE - first * 64, np.int8) + 1
    T.compile(tiled, target=target, mapping={"grid": (1, 2)})(x, total)
    assert total[0] == len(expected)
    explicit(x)
    expected[2**31 - 2 - first * 64 :: 1025] = 11
    np.testing.assert_array_equal(x[first * 64 :], expected)
    assert not x[:8192].any()
