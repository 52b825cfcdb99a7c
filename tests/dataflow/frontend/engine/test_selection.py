"""argmax, argmin, topk and concatenate, against NumPy and torch."""

import numpy as np
import pytest
import torch
from blockwise import blockwise

import corelane as cl


def with_ties(dtype, shape=(5, 37)):
    rng = np.random.default_rng(0)
    x = rng.integers(0, 6, shape).astype(dtype)
    if x.dtype.kind == "f":
        x[0], x[1, 3:9:2], x[2, 30], x[3] = -np.inf, np.nan, np.inf, np.nan
    elif x.dtype.kind == "i":
        x[0], x[1, 4] = np.iinfo(dtype).min, np.iinfo(dtype).max
    return x


@pytest.mark.parametrize(
    ("dtype", "name", "axis"),
    [("f4", "argmax", 1), ("f2", "argmin", 0), ("i8", "argmin", -1), ("?", "argmax", 0), ("u1", "argmax", None)],
)
def test_the_first_extreme(dtype, name, axis, target):
    x = with_ties(dtype)
    want = getattr(x, name)(axis, keepdims=True)
    got = blockwise(lambda a: getattr(a, name)(axis, True), x, shape=want.shape, dtype=np.int32, target=target)
    np.testing.assert_array_equal(got, want)


def test_an_index_of_the_whole_block_is_a_scalar(target):
    x = np.random.default_rng(0).standard_normal((3, 8), np.float32)

    def largest(a):
        at = a.argmax()
        return a[at // 8, at % 8]

    assert blockwise(largest, x, shape=(1,), target=target) == x.max()


@pytest.mark.parametrize(
    ("dtype", "k", "axis", "largest"),
    [("f4", 8, -1, True), ("f4", 37, 1, False), ("f2", 2, 0, False), ("i4", 3, 1, True), ("u1", 1, 0, False)],
)
def test_topk_is_the_start_of_a_stable_sort(dtype, k, axis, largest, target):
    x = with_ties(dtype)
    want = np.concatenate(
        [part.narrow(axis, 0, k) for part in torch.tensor(x).sort(stable=True, dim=axis, descending=largest)]
    )

    def both(a):
        return cl.concatenate([part.astype(cl.float64) for part in a.topk(k, axis, largest)])

    np.testing.assert_array_equal(blockwise(both, x, shape=want.shape, dtype=np.float64, target=target), want)


def test_concatenate_promotes_and_takes_any_block(target):
    x, y = np.arange(12, dtype=np.int8).reshape(3, 4), np.arange(6, dtype=np.float32).reshape(2, 3) / 4
    want = np.concatenate([x, y.T, x[:, :1] * 2], -1)
    got = blockwise(
        lambda a, b: cl.concatenate((a, b.T, a[:, :1] * 2), -1), x, y, shape=(3, 7), dtype="f", target=target
    )
    np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda a: a.argmax(2), "no axis 2"),
        (lambda a: a.topk(5)[0], "fewer than 5"),
        (lambda a: a.topk(0)[0], "positive integer"),
        (lambda a: cl.concatenate([]), "list of blocks"),
        (lambda a: cl.concatenate([a, 1]), "list of blocks"),
        (lambda a: cl.concatenate([a, a.T]), "differ along another axis"),
        (lambda a: cl.concatenate([a, a[0]]), "differ along another axis"),
    ],
)
def test_what_is_refused(function, message):
    with pytest.raises(cl.CompileError, match=message) as caught:
        blockwise(function, np.zeros((3, 4), np.float32))
    assert caught.value.span.file == __file__
