"""Blocks beside scalars of other types, and values beyond a type's range, against Python's own numbers."""

import math
import operator

import ml_dtypes
import numpy as np
import pytest
from blockwise import blockwise, poisoned

import corelane as cl

E4M3 = ml_dtypes.float8_e4m3fn
COMPARISONS = [operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne]
EXACT = [  # ours, and Python's
    (cl.minimum, min),
    (cl.maximum, max),
    (lambda a, n: cl.where(a > 1, a, n), lambda a, n: a if a > 1 else n),
    (operator.floordiv, lambda a, n: a // n if n else 0),
    (operator.mod, lambda a, n: a % n if n else 0),
    (lambda a, n: n // a, lambda a, n: n // a if a else 0),
    (operator.rshift, lambda a, n: a >> (n if 0 <= n < 64 else 64)),
    (lambda a, n: n >> a, lambda a, n: n >> (a if 0 <= a < 64 else 64)),
]
SCALARS = [-(2**63) + 1, -(2**32), -(2**31) - 1, -129, -1, 0, 1, 255, 256, 2**31, 2**32, 2**32 + 1, 2**63 - 1]


def edges(dtype):
    limits = np.iinfo(dtype)
    return np.array([limits.min, limits.min + 1, 0, 1, 2, 7, limits.max - 1, limits.max], dtype)


def beside_each(functions, block, scalars, **settings):
    """`function(block, scalar)` for every scalar, which is read at run time, as Python's integers."""
    out = poisoned((len(scalars), len(functions), len(block)), np.int64)

    @cl.kernel(grid=(1, 1), **settings)
    def beside(block, scalars, out):
        ours, theirs = (cl.CircularBuffer(x.shape, x.dtype) for x in (block, scalars))
        results = cl.CircularBuffer(block.shape, out.dtype)

        @cl.datamovement
        def move():
            with ours.reserve() as a, theirs.reserve() as b:
                cl.copy(block, a).wait()
                cl.copy(scalars, b).wait()
            for n in range(scalars.shape[0]):
                for row in range(len(functions)):
                    with results.wait() as result:
                        cl.copy(result, out[n, row]).wait()

        @cl.compute
        def compute():
            with ours.wait() as a, theirs.wait() as b:
                for n in range(scalars.shape[0]):
                    for function in functions:
                        with results.reserve() as result:
                            result.store(function(a, b[n]))

    beside(block, scalars, out)
    return out.tolist()


def in_python(functions, block, scalars):
    return [[[int(f(a, n)) for a in block.tolist()] for f in functions] for n in scalars.tolist()]


@pytest.mark.parametrize(
    ("block", "scalar"),
    [("int8", "int64"), ("int32", "int64"), ("uint32", "int64"), ("uint64", "int64"), ("int32", "uint64")],
)
def test_comparisons_with_any_scalar_are_exact(block, scalar, target):
    functions = [*COMPARISONS, *(lambda a, n, f=f: f(n, a) for f in COMPARISONS[:2])]
    x, scalars = edges(block), np.array(SCALARS).astype(scalar)
    assert beside_each(functions, x, scalars, target=target) == in_python(functions, x, scalars)


@pytest.mark.parametrize(
    ("block", "scalar"), [("uint8", "int64"), ("int32", "int64"), ("uint32", "int32"), ("int32", "uint32")]
)
def test_choices_quotients_and_shifts_with_a_wider_scalar_are_exact(block, scalar, target):
    """A narrow block widens for any scalar. Another takes those that it can hold."""
    ours, theirs = zip(*EXACT, strict=True)
    x, scalars, limits = edges(block), np.array(SCALARS).astype(scalar), np.iinfo(block)
    scalars = scalars[[limits.bits < 32 or limits.min <= n <= limits.max for n in scalars.tolist()]]
    want = np.array(in_python(theirs, x, scalars)).astype(np.int64 if limits.bits < 32 else block)  # -2**31 // -1 wraps
    assert beside_each(ours, x, scalars, target=target) == want.tolist()


@pytest.mark.parametrize(("row", "n"), [(0, 2**40), (1, -(2**40)), (6, 2**40), (6, -1)])
def test_a_scalar_that_cannot_be_the_result_may_be_of_any_size(row, n, target):
    (ours, theirs), x, scalars = EXACT[row], edges("uint32"), np.array([n])
    assert beside_each([ours], x, scalars, target=target) == in_python([theirs], x, scalars)


@pytest.mark.parametrize(("row", "n"), [(0, -1), (1, 2**32), (2, -1), (3, 2**32), (4, -10), (5, 2**32), (7, 2**32)])
def test_a_scalar_that_the_block_cannot_hold_is_an_error(row, n, target):
    with pytest.raises(cl.DeviceError, match=r"\.py:\d+: .*uint32, cannot hold this int64"):
        beside_each([EXACT[row][0]], edges("uint32"), np.array([n]), target=target)


def test_a_scalar_that_no_type_shares_with_the_block_is_checked(target):
    x = edges(np.uint64)
    assert blockwise(operator.mod, x, n=10, target=target).tolist() == [a % 10 for a in x.tolist()]
    with pytest.raises(cl.DeviceError, match=r"\.py:\d+: .*cannot hold this"):
        blockwise(operator.mod, x, n=-10, target=target)


def test_a_hash_still_wraps_after_a_remainder_by_a_wider_scalar(target):
    x = edges(np.uint32)
    got = blockwise(lambda x, n: cl.maximum(x % n, n - 999) * 2654435761 >> 16, x, n=1001, target=target)
    assert got.tolist() == (np.maximum(x % 1001, 2) * np.uint32(2654435761) >> 16).tolist()


def test_a_narrow_float_block_widens_for_an_integer(target):
    got = blockwise(lambda x, n: cl.where(x > 0, x, n), np.float16([1, -1]), n=70001, dtype=np.float32, target=target)
    assert got.tolist() == [1, 70001]


def test_all_that_makes_a_float8_e4m3fn_saturates(target):
    @cl.kernel(grid=(1, 1), target=target)
    def saturate(x, small, out, passed: cl.float8_e4m3fn):
        padded = cl.CircularBuffer((2,), E4M3)

        @cl.datamovement
        def move():
            with padded.reserve() as slot:
                cl.copy(small.at(1), slot, pad=-math.inf).wait()

        @cl.compute
        def compute():
            with padded.wait() as slot:
                out[0] = slot[1]
            for i in cl.parallel(5):
                out[1 + i] = x[i]
            big, product, total = cl.full((16, 32), 1e9, E4M3), cl.empty((16, 16), E4M3), cl.empty((16,), E4M3)
            out[6], out[7], out[8], out[9] = big[0, 0], passed, small.get(9, pad=470), int(x[0])
            out[10] = cl.matmul(big, big.T, out=product)[0, 0]
            out[11] = cl.reduce("add", -big, 1, out=total)[0]
            cl.atomic("add", small, 0, 400)

    x, small, out = np.float32([470, -1e30, math.inf, math.nan, 450]), np.array([400, 1], E4M3), np.zeros(12, E4M3)
    saturate(x, small, out, -1000.0)
    want = [-448, 448, -448, 448, math.nan, 448, 448, -448, 448, 448, 448, -448, 448]
    np.testing.assert_array_equal(np.append(out, small[:1]).astype(float), want)


def test_a_loop_ends_where_its_index_would_wrap(target):
    @cl.kernel(grid=(1, 1), target=target)
    def count(out, stop: cl.int64):
        @cl.compute
        def compute():
            for j in cl.parallel(2):
                for _ in range(stop - 7, stop, 5):
                    out[j] += 1
            for _ in range(-stop + 7, -stop, -5):
                out[2] += 1

    count(out := np.zeros(3, np.int64), 2**63 - 1)
    assert out.tolist() == [2, 2, 2]


def negative_zero_from_a_loop(x, n):
    zero = 0.0
    for _ in range(n):
        zero = -0.0
    return x / zero


def atomic_extremes(x, n):
    block = x.astype(x.dtype)
    cl.atomic("min", block, 0, n << 32)
    cl.atomic("max", block, 1, -1)
    return block


@pytest.mark.parametrize(
    ("function", "x", "want"),
    [
        (lambda x, n: x + cl.maximum(1.0, math.nan), np.float32([1, 2]), [math.nan] * 2),
        (lambda x, n: cl.math.copysign(x, 0.0) - cl.math.copysign(x, -0.0), np.float32([1, 2]), [2, 4]),
        (negative_zero_from_a_loop, np.float32([1, 2]), [-math.inf] * 2),
        (lambda x, n: cl.math.softsign(x), np.int8([-128, 127]), [-128 / 129, 127 / 128]),
        (lambda x, n: cl.math.softplus(x, 2), np.int8([100, 64]), [100, 64]),
        (lambda x, n: cl.math.hardsigmoid(x), np.float32([-3 + 3 * 2**-20, 3]), [2**-21, 1]),
        (lambda x, n: cl.cdiv(x, 3), np.int32([-(2**31), 2**31 - 1]), [-715827882, 715827883]),
        (lambda x, n: cl.full((2,), 2**63), np.int8([0, 0]), [2**63] * 2),
        (lambda x, n: x << (n << 32), np.int32([1, 3]), [0, 0]),
        (atomic_extremes, np.uint32([5, 5]), [5, 5]),
    ],
)
def test_values_at_the_ends_of_their_types(function, x, want):
    for target in ("interpreter", "host"):
        np.testing.assert_allclose(blockwise(function, x, n=1, dtype=np.float64, target=target), want, rtol=1e-7)
