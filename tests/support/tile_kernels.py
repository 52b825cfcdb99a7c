"""Tile IR built by hand, and the plain serial interpretation that derived programs are compared with."""

import linecache
from itertools import count

import numpy as np

from corelane.dataflow import ir
from corelane.dataflow.checker.proof import check
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import walk
from corelane.dataflow.ir.dtypes import float32, int32
from corelane.dataflow.ir.tile import Pipelined, TileKernel, TileLaunch
from corelane.dataflow.machine.mesh import generic_mesh
from corelane.dataflow.passes.lists import LEGALISE
from corelane.dataflow.passes.manager import MeshContext, run_passes
from corelane.polyhedral import derive
from corelane.runtime.driver.pipeline import Compiled, Invocation, Settings
from corelane.runtime.targets.interpreter import interpret, record

bx, by, bz = BLOCKS = ir.Var("bx"), ir.Var("by"), ir.Var("bz")
_numbers = count()


def var(name):
    return ir.Var(f"{name}{next(_numbers)}")


def tensor(name, *shape, dtype=float32):
    strides, step = [], ex.ONE
    for size in reversed(shape):
        strides.insert(0, step)
        step = ex.mul(step, 64 if isinstance(size, ir.Var) else size)  # only the interpreter runs these
    return ir.Tensor(name, dtype, tuple(map(ex.index, shape)), tuple(strides))


def buffer(name, *shape, dtype=float32):
    return ir.Buffer(name, dtype, shape)


def _box(memory, origin, local):
    rank = len(origin)
    return ir.Region(memory, tuple(map(ex.index, origin)), local.shape, tuple(range(rank - len(local.shape), rank)))


def load(source, origin, into):
    return ir.Copy(_box(source, origin, into), ex.whole(into))


def store(source, target, origin):
    return ir.Copy(ex.whole(source), _box(target, origin, source))


def at(memory, *indices):
    return ex.load(memory, tuple(map(ex.index, indices)))


def put(memory, indices, value):
    return ir.Store(memory, tuple(map(ex.index, indices)), value, isinstance(memory, ir.Tensor))


def parallel(shape, body):
    indices = tuple(var("i") for _ in shape)
    return ir.Map(indices, tuple(shape), tuple(body(*indices)))


def fill(target, value):
    return parallel(target.shape, lambda *i: [put(target, i, value(*i))])


def clear(target):
    return fill(target, lambda *_: ex.const(0, target.dtype))


def loop(start, stop, body, stages=0, step=1):
    k = var("k")
    return Pipelined(k, ex.index(start), ex.index(stop), ex.index(step), tuple(body(k)), stages=stages)


def matmul(dst, a, b, accumulate=True, transposed=False):
    right = ir.Region(b, (ex.ZERO, ex.ZERO), b.shape[::-1], (1, 0)) if transposed else ex.whole(b)
    return ir.Matmul(ex.whole(dst), ex.whole(a), right, accumulate)


def kernel(tensors, extents, body, scalars=()):
    launch = TileLaunch(BLOCKS[: len(extents)], tuple(map(ex.index, extents)), tuple(body))
    return TileKernel("tiled", tuple(tensors), tuple(scalars), (launch,))


def plus(a, b):
    return ex.op("add", a, b)


def scalars_in(*sizes):
    return tuple(dict.fromkeys(size for size in sizes if isinstance(size, ir.Var)))


def gemm(m, n, k, bm=4, bn=4, bk=4, stages=2, flat=False):
    """With `flat`, the grid has one axis, which the kernel takes apart."""
    a, b, c = tensor("A", m, k), tensor("B", k, n), tensor("C", m, n)
    left, right, acc = buffer("left", bm, bk), buffer("right", bk, bn), buffer("acc", bm, bn)
    rows, columns = ex.cdiv(m, bm), ex.cdiv(n, bn)
    i, j = (ex.floordiv(bx, columns), ex.mod(bx, columns)) if flat else (by, bx)
    i, j = ex.mul(i, bm), ex.mul(j, bn)

    def step(s):
        return [load(a, (i, ex.mul(s, bk)), left), load(b, (ex.mul(s, bk), j), right), matmul(acc, left, right)]

    body = [clear(acc), loop(0, ex.cdiv(k, bk), step, stages), store(acc, c, (i, j))]
    return kernel((a, b, c), [ex.mul(rows, columns)] if flat else [columns, rows], body, scalars_in(m, n, k))


def attention(batch, heads, length, dim=4, bm=4, bn=4, group=1, causal=False, window=None):
    """The loads and loops of flash attention, without its softmax."""
    q, o = (tensor(name, batch, heads, length, dim) for name in "QO")
    k, v = (tensor(name, batch, heads // group, length, dim) for name in "KV")
    queries, keys, values = buffer("queries", bm, dim), buffer("keys", bn, dim), buffer("values", bn, dim)
    scores, acc = buffer("scores", bm, bn), buffer("acc", bm, dim)
    stop = ex.cdiv(length, bn)
    stop = ex.minimum(stop, ex.cdiv(ex.mul(ex.add(bx, 1), bm), bn)) if causal else stop
    start = 0 if window is None else ex.maximum(ex.floordiv(ex.sub(ex.mul(bx, bm), window), bn), 0)

    def step(s):
        place = (bz, ex.floordiv(by, group), ex.mul(s, bn), 0)
        product = matmul(scores, queries, keys, accumulate=False, transposed=True)
        return [load(k, place, keys), product, load(v, place, values), matmul(acc, scores, values)]

    own = (bz, by, ex.mul(bx, bm), 0)
    body = [load(q, own, queries), clear(acc), loop(start, stop, step, 2), store(acc, o, own)]
    return kernel((q, k, v, o), [ex.cdiv(length, bm), heads, batch], body, scalars_in(batch, length))


def elementwise(m, n, bm=4, bn=4):
    a, b, c = (tensor(name, m, n) for name in "ABC")

    def element(i, j):
        place = ex.add(ex.mul(by, bm), i), ex.add(ex.mul(bx, bn), j)
        return [put(c, place, plus(at(a, *place), at(b, *place)))]

    return kernel((a, b, c), [ex.cdiv(n, bn), ex.cdiv(m, bm)], [parallel((bm, bn), element)], scalars_in(m, n))


def convolution(height, width, filters, bm=4, bn=4):
    """A bank of 3 x 3 filters, written element by element."""
    image, weights, out = tensor("X", height, width), tensor("W", filters, 3, 3), tensor("Y", filters, height, width)
    acc = buffer("acc", bm, bn)
    top, left = ex.mul(by, bm), ex.mul(bx, bn)

    def tap(r, s):
        def value(i, j):
            pixel = at(image, ex.sub(ex.add(ex.add(top, i), r), 1), ex.sub(ex.add(ex.add(left, j), s), 1))
            return plus(at(acc, i, j), ex.op("mul", pixel, at(weights, bz, r, s)))

        return [fill(acc, value)]

    taps = loop(0, 3, lambda r: [loop(0, 3, lambda s: tap(r, s))])
    taps = walk.rewrite(
        taps, lambda s: ir.For(s.var, s.start, s.stop, s.step, s.body) if type(s) is Pipelined else None
    )
    body = [clear(acc), taps, store(acc, out, (bz, top, left))]
    return kernel((image, weights, out), [ex.cdiv(width, bn), ex.cdiv(height, bm), filters], body)


def stencil(height, width, tile=(4, 4), before=(1, 1), after=(1, 1)):
    """The sum of a window's corners and its centre."""
    x, out = tensor("x", height, width), tensor("out", height, width)
    reach = [a + b for a, b in zip(before, after, strict=True)]
    window, result = buffer("window", tile[0] + reach[0], tile[1] + reach[1]), buffer("result", *tile)
    top, left = ex.mul(by, tile[0]), ex.mul(bx, tile[1])

    def value(i, j):
        total = at(window, ex.add(i, before[0]), ex.add(j, before[1]))
        for down, across in ((0, 0), (0, reach[1]), (reach[0], 0), reach):
            total = plus(total, at(window, ex.add(i, down), ex.add(j, across)))
        return total

    origin = ex.sub(top, before[0]), ex.sub(left, before[1])
    body = [load(x, origin, window), fill(result, value), store(result, out, (top, left))]
    return kernel((x, out), [ex.cdiv(width, tile[1]), ex.cdiv(height, tile[0])], body, scalars_in(height, width))


def cannon(steps, sign=1, rows=None, side=4):
    size, height = side * steps, side * (rows or steps)
    a, b, c = tensor("A", height, size), tensor("B", size, size), tensor("C", height, size)
    left, right, acc = (buffer(name, side, side) for name in ("left", "right", "acc"))
    i, j = ex.mul(by, side), ex.mul(bx, side)

    def step(s):
        k = ex.mul(ex.mod(ex.add(ex.mul(ex.add(bx, by), sign), s), steps), side)
        return [load(a, (i, k), left), load(b, (k, j), right), matmul(acc, left, right)]

    return kernel((a, b, c), [steps, rows or steps], [clear(acc), loop(0, steps, step, 2), store(acc, c, (i, j))])


def taps(height, width, filters=4, flat=False):
    """A convolution as a product for each tap, each with a load of its own. A block is part of one row."""
    x, w, out = tensor("x", height, width, 4), tensor("w", 3, 3, 4, filters), tensor("out", height, width, filters)
    pixels, weights, acc = buffer("pixels", 8, 4), buffer("weights", 4, 4), buffer("acc", 8, 4)
    left, first = ex.mul(bx, 8), ex.mul(bz, 4)

    def tap(r, s):
        corner = ex.add(by, ex.sub(r, 1)), ex.add(left, ex.sub(s, 1)), 0
        return [load(x, corner, pixels), load(w, (r, s, 0, first), weights), matmul(acc, pixels, weights)]

    nested = loop(0, 3, lambda r: [loop(0, 3, lambda s: tap(r, s))])
    steps = loop(0, 9, lambda t: tap(ex.floordiv(t, 3), ex.mod(t, 3))) if flat else nested
    body = [clear(acc), steps, store(acc, out, (by, left, first))]
    return kernel((x, w, out), [ex.cdiv(width, 8), height, filters // 4], body)


def arrays_for(tiled, scalars=None, seed=0):
    """Small whole numbers, so that sums are exact in any order."""
    rng = np.random.default_rng(seed)
    values = {ir.Var(name): ex.index(value) for name, value in (scalars or {}).items()}
    shapes = [[ex.constant(walk.substitute(size, values)) for size in t.shape] for t in tiled.tensors]
    low = [0 if t.dtype is int32 else -3 for t in tiled.tensors]
    return [
        rng.integers(least, 4, s).astype(t.dtype.numpy) for t, s, least in zip(tiled.tensors, shapes, low, strict=True)
    ]


def run_serially(tiled, arrays, scalars=None):
    """One program on one core runs the blocks in turn, and every statement where it stands."""
    launches = []
    for launch in tiled.launches:
        resets = [ir.Assign(v, ex.const(0, v.dtype)) for v in dict.fromkeys(walk.assigned(launch.body))]
        body = (*resets, *launch.body)
        for index, extent in zip(launch.blocks, launch.extents, strict=True):
            body = (ir.For(index, ex.ZERO, extent, ex.ONE, body),)
        launches.append(ir.Launch((1, 1), (ir.Program("serial", "compute", body),)))
    interpret(ir.Kernel(tiled.name, tiled.tensors, tiled.scalars, tuple(launches)), arrays, scalars)


def run_derived(derivation, arrays, scalars, target):
    compiled = Compiled(derivation.kernel, Settings(target, check=False), derivation.mesh)
    values = [scalars[each.name] for each in derivation.kernel.scalars]
    compiled.launch(Invocation([array.ctypes.data for array in arrays], values, arrays, frozenset(), compiled))


def loaded(source, name):
    """The kernel that a printed module defines."""
    file, namespace = f"<derived {next(_numbers)}>", {"__name__": "derived"}
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    exec(compile(source, file, "exec"), namespace)
    return namespace[name]


def verified(tiled, mesh=None, mapping=None, scalars=None, *, regular=True, arrays=None, reprint=True):
    """Derive a kernel, and require the serial results. If it is `regular`, also a proof and the predicted traffic."""
    mesh = mesh or generic_mesh((4, 4))
    derivation = derive(tiled, mesh, mapping)
    derived = run_passes(derivation.kernel, LEGALISE, MeshContext(derivation.mesh))
    expected = arrays or arrays_for(tiled, scalars)
    found, printed = ([array.copy() for array in expected] for _ in range(2))
    run_serially(tiled, expected, scalars)
    trace = record(derived, found, scalars)
    for got, want in zip(found, expected, strict=True):
        np.testing.assert_array_equal(got, want)
    verdict = check(derived, scalars or {})
    assert verdict.status == "proved" if regular else verdict.status != "faulty", verdict
    if regular:
        assert derivation.traffic(scalars) == tuple(trace.traffic())
    if reprint:
        loaded(derivation.source, tiled.name).using(target="interpreter", mesh=derivation.mesh, check=False)(*printed)
        for got, want in zip(printed, expected, strict=True):
            np.testing.assert_array_equal(got, want)
    return derivation
