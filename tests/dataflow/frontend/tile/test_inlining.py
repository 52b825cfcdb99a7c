"""Tile programs that call kernels and operations, on whole tensors and on windows of them, and loops of such calls."""

import numpy as np
import pytest
from chain_steps import MODELS, fresh, move, shift

import corelane as cl
import corelane.tile as T
from corelane import ops
from corelane.dataflow import ir
from corelane.dataflow.ir import walk

OFFSET = 1.0


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


@T.jit
def scaled(x, factor: T.float32):
    m, n = T.dynamic("m, n")
    x: T.Tensor((m, n))
    out = T.empty((m, n))
    with T.Kernel(T.ceildiv(n, 8), T.ceildiv(m, 4)) as (bx, by):
        tile = T.alloc_shared((4, 8), "float32")
        T.copy(x[by * 4, bx * 8], tile)
        for i, j in T.Parallel(4, 8):
            tile[i, j] = tile[i, j] * factor + OFFSET
        T.copy(tile, out[by * 4, bx * 8])
    return out


@T.jit
def count_into(out):
    """Its one tile overhangs on every side."""
    m, n = T.const("m, n")
    out: T.Tensor((m, n))
    with T.Kernel(1):
        tile, total = T.alloc_shared((m + 2, n + 2), "float32"), T.alloc_fragment(m + 2, "float32")
        T.copy(out[-1 + T.int64(0), -1 + T.int64(0)], tile)
        T.reduce_sum(tile, total)
        for i, j in T.Parallel(m + 2, n + 2):
            tile[i, j] = total[i]
        T.copy(tile, out[-1 + T.int64(0), -1 + T.int64(0)])


def composed(body, *shapes, **settings):
    """A function of up to three tensors as a tile program."""
    shapes = (*shapes, (1,), (1,))

    @T.prim_func
    def program(a: T.Tensor(shapes[0]), b: T.Tensor(shapes[1]), c: T.Tensor(shapes[2])):
        return body(a, b, c)

    return T.compile(program, **{"target": "interpreter"} | settings)


CASES = {
    "rows": (lambda a, b, c: ops.softmax(ops.gelu(ops.layer_norm(a, b, b))), (2, 3, 20), (20,)),
    "columns": (lambda a, b, c: ops.gelu(ops.softmax(a, 0)), (5, 7)),
    "linear": (lambda a, b, c: ops.linear(a, b[1], c, residual=c), (2, 3, 20), (2, 6, 20), (6,)),
    "turned": (lambda a, b, c: ops.linear(a, b.swapaxes(0, 1)), (3, 20), (20, 6)),
    "batched": (lambda a, b, c: ops.matmul(a, b), (2, 1, 3, 5), (4, 5, 6)),
    "vectors": (lambda a, b, c: ops.matmul(ops.matmul(a, b), c), (5,), (2, 5, 6), (6,)),
    "strided": (lambda a, b, c: ops.rms_norm(a[1:, ::2]), (4, 14)),
    "attention": (
        lambda a, b, c: ops.gelu(ops.attention(a, b[:, :, :5], b[:, :, 2:], causal=True)),
        (1, 4, 3, 8),
        (1, 2, 7, 8),
    ),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow
def test_operations_give_what_they_do_outside(name):
    body, *shapes = CASES[name]
    tensors = [normal(*shape) for shape in (*shapes, (1,), (1,))][:3]
    np.testing.assert_allclose(composed(body, *shapes)(*tensors), body(*tensors), atol=1e-5)


def test_sizes_and_scalars_stay_dynamic(monkeypatch):
    @T.jit(target="interpreter")
    def twice(x, w, count: T.int32):
        x: T.Tensor((T.dynamic("batch"), T.dynamic("rows"), 12))
        w: T.Tensor((12, 12))
        return scaled(ops.linear(x, w)[0, :count], count * 2)

    for shape, count in ((2, 5, 12), 3), ((1, 9, 12), 9), ((3, 2, 12), 0):
        x, w = normal(*shape), normal(12, 12)
        np.testing.assert_allclose(twice(x, w, count), (x @ w.T)[0, :count] * 2 * count + 1, atol=1e-4)
    assert len(twice._variants.compiled) == 1
    monkeypatch.setitem(globals(), "OFFSET", 5.0)  # which only the callee reads
    np.testing.assert_allclose(twice(x, w, 1), (x @ w.T)[0, :1] * 2 + 5, atol=1e-4)


@pytest.mark.parametrize(
    "window",
    [
        lambda a, shaped: a[1, 1:3, 2:5],
        lambda a, shaped: a[:, 2, ::2],
        lambda a, shaped: a.swapaxes(0, 2)[3],
        lambda a, shaped: shaped(a[1, 2], (2, 3)),
        lambda a, shaped: shaped(a[1:], (4, 12))[1:, 3:],
    ],
)
def test_nothing_beyond_a_window_is_read_or_written(window):
    got, want = normal(3, 4, 6), normal(3, 4, 6)
    composed(lambda a, b, c: count_into(window(a, T.reshape)), got.shape)(got, normal(1), normal(1))
    part = window(want, np.reshape)
    part[...] = part.sum(1, keepdims=True)
    np.testing.assert_allclose(got, want, atol=1e-5)


@pytest.mark.filterwarnings("ignore:.*written only in part")
def test_a_plain_function_indexes_a_slice_as_a_tensor():
    def bordered(given, out):
        with T.Kernel(2) as block:
            row, tile = out[block], T.alloc_shared(4, "float32")
            T.copy(given[block, 0], tile)
            for j in T.Parallel(4):
                row[j] = tile[j] + given[block + 1, j]

    def body(a, b, c):
        for layer in range(2):
            T.alloc_global(4, "float32")
            bordered(a[layer, 1:3, 2:5], b[layer, :, 1:])

    a, b = normal(2, 4, 6), np.full((2, 2, 6), np.nan, np.float32)
    (kernel := composed(body, a.shape, b.shape))(a, b, normal(1))
    padded = np.pad(a[:, 1:3, 2:5], ((0, 0), (0, 1), (0, 1)))
    assert np.array_equal(b[..., 1:5], padded[:, :2] + padded[:, 1:]) and np.isnan(b[..., ::5]).all()
    assert [parameter.name for parameter in kernel.prim_func.parameters] == ["a", "b", "c"]


def test_a_result_is_kept_in_the_shape_that_suits_its_tiles():
    def body(q, k, w):
        return ops.linear(T.reshape(ops.attention(q, k, k), (1, 64)), w)

    def by_element(launches):
        return [each for each in walk.find(launches, (ir.Load, ir.Store)) if isinstance(each.memory, ir.Tensor)]

    assert not by_element(composed(body, (1, 4, 1, 16), (1, 4, 9, 16), (8, 64)).prim_func.kernel.launches)
    # Grouped heads make tiles that suit no shape of the product's, so the launch that moves less gives way.
    attention, product = composed(body, (1, 4, 1, 16), (1, 2, 9, 16), (8192, 64)).prim_func.kernel.launches
    assert by_element(attention) and not by_element(product)


def in_a_block(a, b, c):
    with T.Kernel(1):
        ops.gelu(a)


@pytest.mark.parametrize(
    ("body", "error", "message"),
    [
        (in_a_block, cl.CompileError, "cannot be called inside"),
        (lambda a, b, c: scaled(b, 1), cl.ArgumentError, "`x` must have 2 dimensions"),
        (lambda a, b, c: ops.linear(a, a[:, :2]), cl.ArgumentError, "rows of 6 by columns of 2"),
        (lambda a, b, c: ops.rms_norm(a, b), cl.ArgumentError, r"`weight` must have shape \(6\), not \(1\)"),
        (lambda a, b, c: ops.linear(a, np.ones((2, 6), np.float32)), cl.ArgumentError, "tensor of the calling program"),
        (lambda a, b, c: ops.gelu(a).swapaxes(0, 1), cl.CompileError, "cannot return a slice or transpose"),
        (lambda a, b, c: T.reshape(ops.gelu(a), (5, 5)), cl.CompileError, "cannot reshape"),
        (lambda a, b, c: T.view(ops.gelu(a), dtype="int32"), cl.CompileError, "not otherwise viewed"),
    ],
)
def test_a_bad_call_is_an_error_at_its_line(body, error, message):
    with pytest.raises(error, match=message) as caught:
        composed(body, (4, 6))
    assert "test_inlining.py" in str(caught.value)


def looped(offsets, keeps=False):
    def body(a, b, c):
        h = fresh(a)
        move(a, h, (4, 4))
        first = h
        for offset in offsets:
            g = fresh(a)
            shift(h, a, g, (4, 4), (offset, 0))
            first = g if offset == offsets[0] else first
            h = fresh(a)
            move(g, h, (2, 8))
        shift(h, first if keeps else a, b, (4, 4), (0, 0))

    return body


@pytest.mark.parametrize(
    ("offsets", "keeps", "counts"),
    [
        ((1, 2, 3, 4), False, [4]),
        ((0, 1, 2, 3), False, [3]),  # adding nothing is another expression
        ((1, 2, 4, 8), False, []),
        ((1, 2), False, []),
        ((1, 2, 3, 4), True, [3]),  # the first iteration's tensor lives on
    ],
)
def test_only_what_repeats_is_rolled_into_a_loop(offsets, keeps, counts):
    body, a = looped(offsets, keeps), np.arange(96, dtype=np.float32).reshape(12, 8) % 16
    got, want = np.empty((2, *a.shape), np.float32)
    type(body)(body.__code__, globals() | MODELS, closure=body.__closure__)(a, want, None)
    kernel = composed(body, a.shape, a.shape, mapping="serial")
    kernel(a, got, normal(1))
    assert [repeat.count for repeat in kernel.prim_func.kernel.repeats] == counts and np.array_equal(got, want)
