"""Explicit kernels that do what some of mapping_kernels.py do, with all their traffic written out."""

import corelane as cl
import corelane.tile as T


@cl.kernel(grid=(8, 8))
def decode(q, k, v, out, chunk):
    """Each core attends to every n-th chunk of the keys. Results merge up a binary tree."""
    (rows, columns), (row, column) = cl.grid_shape(), cl.core()
    cores, me, (heads, dim) = rows * columns, row * columns + column, q.shape
    chunks, levels, scale = k.shape[0] // chunk, (cores - 1).bit_length(), dim**-0.5
    queries, done = cl.CircularBuffer(q.shape, q.dtype, depth=1), cl.CircularBuffer(q.shape, out.dtype, depth=1)
    keys, values = cl.CircularBuffer((chunk, dim), k.dtype), cl.CircularBuffer((chunk, dim), v.dtype)
    shapes = (heads, 1), (heads, 1), (heads, dim)
    leaving, arriving = ([cl.CircularBuffer(shape, cl.float32, depth=1) for shape in shapes] for _ in range(2))
    pipe = cl.Pipe()

    def is_parent(level):
        return me % (2 << level) == 0 and me + (1 << level) < cores

    @cl.datamovement
    def read():
        with queries.reserve() as block:
            cl.shared_load(q.block(0, 0), block, across="all")
        for step in range(me, chunks, cores):
            with keys.reserve() as key, values.reserve() as value:
                both = cl.Transfers()
                both.add(cl.copy(k.block(step, 0), key))
                both.add(cl.copy(v.block(step, 0), value))
                both.wait()
        for level in range(levels):
            if is_parent(level):
                child, parts = me + (1 << level), cl.Transfers()
                with arriving[0].reserve() as a, arriving[1].reserve() as b, arriving[2].reserve() as c:
                    for slot in (a, b, c):
                        parts.add(pipe.receive(slot, sender=(child // columns, child % columns)))
                    parts.wait()

    @cl.compute
    def attend():
        peak, total, acc = cl.full((heads, 1), -1e30), cl.zeros((heads, 1)), cl.zeros((heads, dim))
        with queries.wait() as query:
            for _ in range(me, chunks, cores):
                with keys.wait() as key, values.wait() as value:
                    scores = query @ key.T
                    higher = cl.maximum(peak, scores.max(1, keepdims=True))
                    weights, fade = cl.math.exp((scores - higher) * scale), cl.math.exp((peak - higher) * scale)
                    total = total * fade + weights.sum(1, keepdims=True)
                    acc = acc * fade
                    acc += weights.astype(v.dtype) @ value
                    peak = higher
        for level in range(levels):
            if is_parent(level):
                with arriving[0].wait() as their_peak, arriving[1].wait() as their_total, arriving[2].wait() as theirs:
                    higher = cl.maximum(peak, their_peak)
                    own, other = cl.math.exp((peak - higher) * scale), cl.math.exp((their_peak - higher) * scale)
                    total, acc, peak = total * own + their_total * other, acc * own + theirs * other, higher
        if me == 0:
            with done.reserve() as result:
                result.store(acc / total)
        else:
            for ring, part in zip(leaving, (peak, total, acc), strict=True):
                with ring.reserve() as slot:
                    slot.store(part)

    @cl.datamovement
    def write():
        if me == 0:
            with done.wait() as result:
                cl.copy(result, out.block(0, 0)).wait()
        else:
            parent, parts = me & (me - 1), cl.Transfers()
            with leaving[0].wait() as a, leaving[1].wait() as b, leaving[2].wait() as c:
                for slot in (a, b, c):
                    parts.add(pipe.send(slot, to=(parent // columns, parent % columns)))
                parts.wait()


@cl.kernel(grid=(9, 8))
def convolution(x, w, out):
    """Each core has a band of rows, and swaps the outer ones with its neighbours. The weights are multicast once.

    Rows are read from an even pixel, as Blackhole prefers.
    """
    (rows, columns), (row, column) = cl.grid_shape(), cl.core()
    cores, me, (height, width, channels), filters = rows * columns, row * columns + column, x.shape, w.shape[-1]
    band = height // cores
    assert band * cores == height
    pixels = cl.CircularBuffer((width, channels), x.dtype, depth=3)
    weights = cl.CircularBuffer(w.shape, w.dtype, depth=1)
    done = cl.CircularBuffer((width, filters), out.dtype)
    pipe = cl.Pipe()

    @cl.datamovement
    def read():
        frame, edges = cl.empty((band + 2, width + 3, channels), x.dtype), cl.Transfers()
        cl.copy(x.at(me * band, -2, 0), frame[1:-1]).wait()
        for other, own, halo, outside in ((me - 1, 1, 0, -1), (me + 1, band, band + 1, height)):
            if 0 <= other < cores:
                edges.add(pipe.send(frame[own], to=(other // columns, other % columns)))
                edges.add(pipe.receive(frame[halo], sender=(other // columns, other % columns)))
            else:
                edges.add(cl.copy(x.at(outside, -2, 0), frame[halo : halo + 1]))
        edges.wait()
        for line in range(band):
            for down in range(3):
                for across in range(3):
                    with pixels.reserve() as tile:
                        cl.copy(frame[line + down, across + 1 : across + 1 + width], tile).wait()

    @cl.compute
    def multiply():
        with weights.wait() as taps:
            for _ in range(band):
                acc = cl.zeros((width, filters))
                for down in range(3):
                    for across in range(3):
                        with pixels.wait() as tile:
                            acc += tile @ taps[down, across]
                with done.reserve() as result:
                    result.store(cl.math.relu(acc))

    @cl.datamovement
    def write():
        with weights.reserve() as taps:
            cl.shared_load(w.block(0, 0, 0, 0), taps, across="all")
        for line in range(band):
            with done.wait() as result:
                cl.copy(result, out[me * band + line].block(0, 0)).wait()


LINE, EVERYWHERE = cl.placement.mesh_as_line(0), cl.placement.replicated()


def sharded_decode(heads, dim, length, chunk):
    """Each core attends to the keys in its own shard. All of them then agree on the maximum, and add up their sums."""
    rows, cache = T.MeshTensor((heads, dim), EVERYWHERE, T.bfloat16), T.MeshTensor((length, dim), LINE, T.bfloat16)

    @T.prim_func
    def attend(q: rows, k: cache, v: cache, out: rows):
        with T.Kernel():
            queries, weights = (T.alloc_shared((heads, size), T.bfloat16) for size in (dim, chunk))
            keys, values = (T.alloc_shared((chunk, dim), T.bfloat16) for _ in range(2))
            scores, acc = (T.alloc_shared((heads, size), T.float32) for size in (chunk, dim))
            peak, fade, total = (T.alloc_shared(heads, T.float32) for _ in range(3))

            @T.macro
            def rescale():
                for i in T.Parallel(heads):
                    fade[i] = T.exp((fade[i] - peak[i]) * dim**-0.5)
                    total[i] *= fade[i]
                for i, j in T.Parallel(heads, dim):
                    acc[i, j] *= fade[i]

            T.copy(q, queries)
            T.clear(acc)
            T.clear(total)
            T.fill(peak, -1e30)
            for step in T.Pipelined(k.local_shape[0] // chunk, num_stages=2):
                T.copy(k[step * chunk, 0], keys)
                T.copy(v[step * chunk, 0], values)
                T.gemm(queries, keys, scores, transpose_B=True, clear_accum=True)
                T.copy(peak, fade)
                T.reduce_max(scores, peak, clear=False)
                rescale()
                for i, j in T.Parallel(heads, chunk):
                    scores[i, j] = T.exp((scores[i, j] - peak[i]) * dim**-0.5)
                T.reduce_sum(scores, total, clear=False)
                T.copy(scores, weights)
                T.gemm(weights, values, acc)
            T.copy(peak, fade)
            T.comm.all_reduce(fade, peak, "max", "all")
            rescale()
            T.comm.all_reduce(total, total, "sum", "all")
            T.comm.all_reduce(acc, acc, "sum", "all")
            for i, j in T.Parallel(heads, dim):
                acc[i, j] /= total[i]
            T.copy(acc, out)

    return attend


@cl.kernel(grid=(4, 4), mesh="sunmmio")
def sharded_convolution(
    x: cl.Tensor(placement=LINE), w: cl.Tensor(placement=EVERYWHERE), out: cl.Tensor(placement=LINE)
):
    """A core loads its shard once, swaps the outer rows with its neighbours, and cuts the taps from that."""
    (row, column), (band, width, channels), filters = cl.core(), x.shape, w.shape[-1]
    me, pipe = row * 4 + column, cl.Pipe()
    pixels, weights = (
        cl.CircularBuffer((width, channels), x.dtype, depth=8),
        cl.CircularBuffer(w.shape, w.dtype, depth=1),
    )
    done = cl.CircularBuffer((width, filters), out.dtype)

    @cl.datamovement
    def read():
        frame, edges = cl.empty((band + 2, width + 2, channels), x.dtype), cl.Transfers()
        cl.copy(x.at(-1, -1, 0), frame).wait()
        for other, own, halo in ((me - 1, 1, 0), (me + 1, band, band + 1)):
            if 0 <= other < 16:
                edges.add(pipe.send(frame[own], to=(other // 4, other % 4)))
                edges.add(pipe.receive(frame[halo], sender=(other // 4, other % 4)))
        edges.wait()
        for line in range(band):
            for tap in range(9):
                with pixels.reserve() as tile:
                    cl.copy(frame[line + tap // 3, tap % 3 : tap % 3 + width], tile).wait()

    @cl.compute
    def multiply():
        with weights.wait() as taps:
            for _ in range(band):
                acc = cl.zeros((width, filters))
                for tap in range(9):
                    with pixels.wait() as tile:
                        acc += tile @ taps[tap // 3, tap % 3]
                with done.reserve() as result:
                    result.store(cl.math.relu(acc))

    @cl.datamovement
    def write():
        with weights.reserve() as taps:
            cl.copy(w.block(0, 0, 0, 0), taps).wait()
        for line in range(band):
            with done.wait() as result:
                cl.copy(result, out[line].block(0, 0)).wait()
