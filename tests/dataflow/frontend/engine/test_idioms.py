"""Habits from NumPy and Python. Most tests run one function both as a kernel and as it stands."""

import collections
import math
import warnings

import numpy as np
import pytest
from blockwise import blockwise

import corelane as cl

X = np.random.default_rng(0).standard_normal((4, 8))
TAPS = np.array([[0.1, 0.2], [0.3, 0.7]])
LEVELS = np.linspace(-1, 1, 7)
Pair = collections.namedtuple("Pair", "last before")


def taylor(x, n):
    term, total, weight = x * 0 + 1, x * 0, 0.1
    for k in range(1, n):
        term = term * x * (1 / k)
        total = total + term * weight * (0.1 if k % 2 else 0.3) * math.sqrt(k) * float(k) ** 0.3
        weight = weight * 0.7
    return total


def array_tables(x, n):
    total = x * LEVELS[n]
    for i in range(2):
        for j in range(2):
            total += TAPS[i, j] * x[i, j]
    return total


def doubling_scans(x, n):
    y, step = x + 0, 1
    while step < 8:
        y[:, step:] += y[:, :-step]
        step *= 2
    for level in range(2):
        y[2**level :] += y[: -(2**level)]
    return y


def named_state(x, n):
    state = Pair(x * 1, x * 0)
    for _ in range(n):
        state = Pair(state.last + state.before, state.last)
    return state.before


def shapes_as_sequences(x, n):
    return x.reshape(2, -1, 4).transpose((2, 0, 1)).reshape((-1, 8))


def iterators_read_first(x, n):
    y = x + 0
    for i, value in zip((1, 0), (y[0, 0], y[0, 1]), strict=True):
        y[0, i] = value
    for i, value in enumerate((y[1, 1], y[1, 0])):
        y[1, i] = value
    for value in reversed((y[2, 0], y[2, 1])):
        y[2, 0] += value
    return y


def accumulators_in_a_list(x, n):
    sums = [x * 0 for _ in range(2)]
    for i in range(n):
        for j in (0, 1):
            sums[j] += x * (i + j)
    return sums[0] * sums[1]


def a_changing_array(x, n):
    total, weights = x * 0, np.ones(2)
    for _ in range(3):
        weights *= 2
        total += x * weights[0]
    return total


def a_draw_each_iteration(x, n):
    total, generator = x * 0, np.random.default_rng(0)
    for _ in range(3):
        total += x * generator.random()
    return total


def asks_for_its_type(x, n):
    truths = [x.dtype == np.float64, x.dtype == "float64", x.dtype != np.float32, x.dtype in (np.dtype("f8"),)]
    return x * sum(truths)


@pytest.mark.parametrize(
    "function",
    [
        a_draw_each_iteration,
        asks_for_its_type,
        accumulators_in_a_list,
        a_changing_array,
        taylor,
        array_tables,
        doubling_scans,
        named_state,
        shapes_as_sequences,
        iterators_read_first,
    ],
)
def test_same_as_numpy_in_float64(function):
    np.testing.assert_allclose(blockwise(function, X, n=5, target="interpreter"), function(X, 5), rtol=1e-13)


def test_a_float_of_integers_is_float32_unless_an_argument_is_float64():
    def noting(x, n):
        assert (cl.iota(8) / n).dtype is x.dtype and (1 / n).dtype is x.dtype
        return x / n

    for x in (X, X.astype(np.float32)):
        np.testing.assert_array_equal(blockwise(noting, x, n=4, target="interpreter"), x / 4)


def rounded_quotients(x, n):
    for i, value in enumerate((n, -n)):
        x[i, 0], x[i, 1], x[i, 2], x[i, 3] = (
            math.ceil(value / 2),
            math.floor(value / 2),
            int(value / 2),
            int(value / -3),
        )
    return x


def test_a_rounded_quotient_of_integers_is_exact():
    x, n = np.zeros((2, 4), np.int64), 2**26 + 3
    np.testing.assert_array_equal(blockwise(rounded_quotients, x, n=n, target="interpreter"), rounded_quotients(x, n))


def test_the_ceiling_of_the_least_narrow_integer():
    assert blockwise(lambda x: cl.cdiv(x, 3), np.array([-128, 127], np.int8), target="interpreter").tolist() == [
        -42,
        43,
    ]


def fnv(data):
    state = 2166136261
    for i in (0, 1, 2):
        state = ((state ^ data[i]) * 16777619) & 0xFFFFFFFF
    return state


def test_a_narrow_scalar_widens_for_a_large_literal():
    data = np.array([200, 3, 77], np.uint8)
    assert blockwise(fnv, data, shape=(1,), dtype=np.int64, target="interpreter")[0] == fnv(data.tolist())


@pytest.mark.parametrize(
    "function",
    [
        lambda x, n: x == n,
        lambda x, n: x < -n,
        lambda x, n: x % n,
        lambda x, n: cl.minimum(x, n),
        lambda x, n: cl.where(x > 9, x, n),
        lambda x, n: x if n < 0 else n,
    ],
)
def test_a_narrow_block_does_not_cut_a_scalar_down(function):
    x = np.array([3, 200], np.uint8)
    narrow, wide = (blockwise(function, y, n=259, dtype=int, target="interpreter") for y in (x, x.astype(int)))
    np.testing.assert_array_equal(narrow, wide)


def changed_afterwards(x, n):
    a, b = x + 1, x + 2
    chosen = a if n > 2 else b
    a += 1
    return chosen


def changed_in_a_later_iteration(x, n):
    scratch, best, total = x * 0, x * 0, x * 0
    for i in range(n):
        scratch[...] = x * i
        total += best
        if i == 1:
            best = scratch
    return total


def made_again_each_iteration(x, n):
    best, total = x * 0, x * 0
    for i in range(n):
        fresh = x * i
        fresh += 1
        total += best
        if i == 1:
            best = fresh
    return total


def written_back(x, n):
    start = y = x + 0
    for _ in range(3):
        y = y * 2
    start[...] = y
    return y + start


@pytest.mark.parametrize(
    "function", [changed_afterwards, changed_in_a_later_iteration, made_again_each_iteration, written_back]
)
def test_a_copy_draws_a_warning_just_where_it_differs_from_an_alias(function):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = blockwise(function, X, n=4, target="interpreter")
    assert any("holds a copy" in str(each.message) for each in caught) != np.allclose(result, function(X, 4))


def test_an_index_stays_inside_a_slice_of_a_tensor():
    @cl.kernel(grid=(1, 1), target="interpreter", check=False)
    def kernel(t, at: cl.int32):
        @cl.compute
        def compute():
            t[2:4][at] = 1

    t = np.zeros(8)
    kernel(t, 1)
    assert t.nonzero()[0].tolist() == [3]
    with pytest.raises(cl.BoundsError, match="index 2 leaves a slice of 2 of `t`"):
        kernel(t, 2)


def test_a_change_to_a_large_table_compiles_again():
    table, out = np.zeros(5000), np.ones(1)

    @cl.kernel(grid=(1, 1), target="interpreter")
    def kernel(out):
        @cl.compute
        def compute():
            out[0] = table[4500]

    for value in (2, 3):
        table[4500] = value
        kernel(out)
        assert out[0] == value
