"""Explicit kernels whose cores exchange blocks, each in a style of its own."""

import corelane as cl


def _multiply_and_write(left, top, done, out, my_blocks, steps):
    @cl.compute
    def multiply():
        for _ in my_blocks:
            acc = cl.zeros(done.shape)
            for _ in range(steps):
                with left.wait() as p, top.wait() as q:
                    acc += p @ q
            with done.reserve() as result:
                result.store(acc)

    @cl.datamovement
    def write():
        for i, j in my_blocks:
            with done.wait() as result:
                cl.copy(result, out.block(i, j)).wait()


def _rings(a, b, out, bm, bn, bk):
    shapes = ((bm, bk), a.dtype, 2, "left"), ((bk, bn), b.dtype, 2, "top"), ((bm, bn), out.dtype, 1, "done")
    return [cl.CircularBuffer(*rest, name=name) for *rest, name in shapes]


@cl.kernel(grid=(2, 3))
def summa(a, b, out, bm=64, bn=64, bk=32):
    """The cores of a row, and of a column, take turns to load a block and broadcast it through a pipe."""
    (rows, columns), (row, column), steps = cl.grid_shape(), cl.core(), cl.cdiv(a.shape[1], bk)
    (left, top, done), across, down = _rings(a, b, out, bm, bn, bk), cl.Pipe(), cl.Pipe()
    my_blocks = cl.distribute(out, (bm, bn))

    def broadcast(block, slot, pipe, root, mine, count, place):
        if mine == root:
            cl.copy(block, slot).wait()
            pipe.send(slot, to=place(slice(0, root))).wait()
            pipe.send(slot, to=place(slice(root + 1, count))).wait()
        else:
            pipe.receive(slot, sender=place(root)).wait()

    @cl.datamovement
    def read():
        for i, j in my_blocks:
            for k in range(steps):
                with left.reserve() as p, top.reserve() as q:
                    broadcast(a.block(i, k), p, across, k % columns, column, columns, lambda at: (row, at))
                    broadcast(b.block(k, j), q, down, k % rows, row, rows, lambda at: (at, column))

    _multiply_and_write(left, top, done, out, my_blocks, steps)


@cl.kernel(grid=(2, 3))
def systolic(a, b, out, bm=64, bn=64, bk=32):
    """Blocks enter at the grid's edges. Each core keeps a copy in a scratch block, and passes it to its neighbour."""
    (rows, columns), (row, column), steps = cl.grid_shape(), cl.core(), cl.cdiv(a.shape[1], bk)
    (left, top, done), east, south = _rings(a, b, out, bm, bn, bk), cl.Pipe(), cl.Pipe()
    my_blocks = cl.distribute(out, (bm, bn))

    def flow(ring, source, pipe, at, count, place):
        held = cl.empty(ring.shape, ring.dtype)
        for i, j in my_blocks:
            for k in range(steps):
                if at == 0:
                    cl.copy(source(i, j, k), held).wait()
                else:
                    pipe.receive(held, sender=place(at - 1)).wait()
                with ring.reserve() as slot:
                    cl.copy(held, slot).wait()
                if at < count - 1:
                    pipe.send(held, to=place(at + 1)).wait()

    @cl.datamovement
    def eastwards():
        flow(left, lambda i, j, k: a.block(i, k), east, column, columns, lambda at: (row, at))

    @cl.datamovement
    def southwards():
        flow(top, lambda i, j, k: b.block(k, j), south, row, rows, lambda at: (at, column))

    _multiply_and_write(left, top, done, out, my_blocks, steps)


@cl.kernel(grid=(2, 2))
def split_sum(a, b, out, bm=64, bn=64, bk=32):
    """A row of cores shares out the inner dimension of one block. The partial sums go left by remote copies."""
    (rows, parts), (row, part) = cl.grid_shape(), cl.core()
    steps, across = cl.cdiv(a.shape[1], bk * parts), cl.cdiv(out.shape[1], bn)
    rounds = cl.cdiv(cl.cdiv(out.shape[0], bm) * across, rows)
    left, top, done = _rings(a, b, out, bm, bn, bk)
    going, coming = (cl.CircularBuffer((bm, bn), cl.float32, 1, name=name) for name in ("going", "coming"))
    room, arrived = cl.Semaphore(), cl.Semaphore()

    @cl.datamovement
    def read():
        for t in range(rounds):
            i, j = divmod(t * rows + row, across)
            for k in range(part * steps, (part + 1) * steps):
                with left.reserve() as p, top.reserve() as q:
                    cl.copy(a.block(i, k), p).wait()
                    cl.copy(b.block(k, j), q).wait()

    @cl.compute
    def multiply():
        for _ in range(rounds):
            acc = cl.zeros((bm, bn))
            for _ in range(steps):
                with left.wait() as p, top.wait() as q:
                    acc += p @ q
            with coming.wait() as theirs:
                if part < parts - 1:
                    acc += theirs
            if part == 0:
                with done.reserve() as result:
                    result.store(acc)
            else:
                with going.reserve() as mine:
                    mine.store(acc)

    @cl.datamovement
    def combine():
        for t in range(rounds):
            with coming.reserve() as slot:
                if part < parts - 1:
                    room.increment(to=(row, part + 1))
                    arrived.wait_at_least(t + 1)
                else:
                    slot[0, 0] = 0  # the last core's slot only names a place on its neighbour
            if part == 0:
                with done.wait() as result:
                    cl.copy(result, out.block(*divmod(t * rows + row, across))).wait()
            else:
                with going.wait() as mine:
                    room.wait_at_least(t + 1)
                    cl.copy(mine, slot, to=(row, part - 1)).wait()
                    arrived.increment(to=(row, part - 1))


@cl.kernel(grid=(2, 3))
def layers(x, weights, out, bm=64):
    """Each core of a row is one layer, `relu(x @ w)`. Activations go to the next core through a pipe."""
    (rows, count), (row, layer), width = cl.grid_shape(), cl.core(), x.shape[1]
    turns, pipe = cl.cdiv(x.shape[0], bm * rows), cl.Pipe()
    matrix = cl.CircularBuffer((width, width), weights.dtype, 1)
    coming, going = cl.CircularBuffer((bm, width), x.dtype), cl.CircularBuffer((bm, width), x.dtype)

    @cl.datamovement
    def receive():
        with matrix.reserve() as w:
            cl.copy(weights[layer], w).wait()
        for t in range(turns):
            with coming.reserve() as slot:
                if layer == 0:
                    cl.copy(x.block(t * rows + row, 0), slot).wait()
                else:
                    pipe.receive(slot, sender=(row, layer - 1)).wait()

    @cl.compute
    def apply():
        with matrix.wait() as w:
            for _ in range(turns):
                with coming.wait() as block, going.reserve() as result:
                    result.store(cl.math.relu(block @ w))

    @cl.datamovement
    def send():
        for t in range(turns):
            with going.wait() as block:
                if layer == count - 1:
                    cl.copy(block, out.block(t * rows + row, 0)).wait()
                else:
                    pipe.send(block, to=(row, layer + 1)).wait()


@cl.kernel(grid=(1, 3))
def smooth(x, out, sweeps):
    """Each core keeps a band of rows, and swaps halo rows round a ring. A sweep averages the rows above and below."""
    (_, count), (_, me) = cl.grid_shape(), cl.core()
    height, width = x.shape[0] // count, x.shape[1]
    bands, halos = cl.CircularBuffer((height, width), x.dtype, 1), cl.CircularBuffer((height + 2, width), x.dtype, 1)
    up, down, before, after = cl.Pipe(), cl.Pipe(), (0, (me - 1) % count), (0, (me + 1) % count)

    @cl.datamovement
    def exchange():
        with halos.reserve() as frame:
            cl.copy(x.block(me, 0), frame[1:-1]).wait()
            swap(frame, frame[1], frame[height])
        for _ in range(sweeps - 1):
            with bands.wait() as band, halos.reserve() as frame:
                cl.copy(band, frame[1:-1]).wait()
                swap(frame, band[0], band[height - 1])
        with bands.wait() as band:
            cl.copy(band, out.block(me, 0)).wait()

    def swap(frame, first, last):
        moves = cl.Transfers()
        moves.add(up.send(first, to=before))
        moves.add(down.send(last, to=after))
        moves.add(down.receive(frame[0], sender=before))
        moves.add(up.receive(frame[height + 1], sender=after))
        moves.wait()

    @cl.compute
    def sweep():
        for _ in range(sweeps):
            with halos.wait() as frame, bands.reserve() as band:
                band.store((frame[:-2] + frame[2:]) / 2)
