"""Small kernels built straight in the IR, for testing what stands behind the front ends."""

import math

from corelane.dataflow import ir
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import walk
from corelane.dataflow.ir.dtypes import float32

ROW, COLUMN = ir.CoreIndex(0), ir.CoreIndex(1)


def tensor(name, shape, dtype=float32, **flags):
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    return ir.Tensor(name, dtype, tuple(map(ex.index, shape)), tuple(map(ex.index, strides)), **flags)


def box(memory, origin, shape):
    return ir.Region(memory, tuple(map(ex.index, origin)), tuple(shape), tuple(range(len(shape))))


def cores(row, column, rows=1, columns=1):
    return ir.Cores(*map(ex.index, (row, column, rows, columns)))


def loop(var, count, *body):
    return ir.For(var, ex.ZERO, ex.index(count), ex.ONE, body)


def fill(memory, value):
    indices = tuple(ir.Var(f"{memory.name}_{axis}") for axis in range(len(memory.shape)))
    return ir.Map(indices, memory.shape, (ir.Store(memory, indices, ex.const(value, memory.dtype)),))


def kernel(tensors, *bodies, grid=(1, 1), scalars=()):
    """One launch, whose first program computes. Its rings, semaphores and pipes are those that the bodies use."""
    programs = tuple(
        ir.Program(f"program{n}", "datamovement" if n else "compute", tuple(body)) for n, body in enumerate(bodies)
    )
    everything = tuple(program.body for program in programs)
    rings = dict.fromkeys([slot.ring for slot in walk.find(everything, ir.Slot)] + walk.find(everything, ir.Ring))
    semaphores, pipes = (tuple(walk.find(everything, kind)) for kind in (ir.Semaphore, ir.Pipe))
    launch = ir.Launch(grid, programs, tuple(rings), semaphores, pipes)
    return ir.Kernel("handmade", tuple(tensors), tuple(scalars), (launch,))


def multicast_matmul(m, n, k, block, grid, by="channels"):
    """Each row of cores shares blocks of `a`, and each column blocks of `b`, by channels or by semaphores."""
    a, b, out = tensor("a", (m, k)), tensor("b", (k, n)), tensor("out", (m, n))
    shape = block, block
    left, top, done = (ir.Ring(name, float32, shape, 2) for name in ("left", "top", "done"))

    def rounds(name, body):
        i, j = ir.Var(f"{name}_i"), ir.Var(f"{name}_j")
        row, column = (ex.mul(ex.add(ex.mul(v, g), c), block) for v, g, c in zip((i, j), grid, (ROW, COLUMN)))  # noqa: B905
        return [loop(i, -(-m // (block * grid[0])), loop(j, -(-n // (block * grid[1])), *body(row, column)))]

    def steps(name, body):
        step = ir.Var(f"{name}_k")
        return loop(step, -(-k // block), *body(ex.mul(step, block)))

    def share(source, ring, axis):
        slot, size = ir.Slot(f"{ring.name}_in", ring), grid[axis]
        line = (lambda at, n: cores(ROW, at, 1, n)) if axis else (lambda at, n: cores(at, COLUMN, n, 1))
        whole = ex.whole(slot)
        if by == "channels":
            return [ir.Reserve(slot), ir.SharedLoad(source, whole, line(0, size)), ir.Push(ring)]
        ready, sent = ir.Semaphore(f"{ring.name}_ready"), ir.Semaphore(f"{ring.name}_sent")
        send = (
            ir.Copy(source, whole),
            ir.SemaphoreWait(ready, "eq", ex.index(size - 1)),
            ir.Signal(ready, "set", ex.ZERO),
            ir.Copy(whole, whole, cores=line(1, size - 1)),
            ir.Signal(sent, "set", ex.ONE, line(1, size - 1)),
        )
        receive = (
            ir.Signal(ready, "add", ex.ONE, line(0, 1)),
            ir.SemaphoreWait(sent, "eq", ex.ONE),
            ir.Signal(sent, "set", ex.ZERO),
        )
        return [ir.Reserve(slot), ir.If(ex.eq(ir.CoreIndex(axis), 0), send, receive), ir.Push(ring)]

    def read(row, column):
        def both(at):
            return share(box(a, (row, at), shape), left, 1) + share(box(b, (at, column), shape), top, 0)

        return [steps("read", both)]

    def multiply(row, column):
        p, q, result = ir.Slot("p", left), ir.Slot("q", top), ir.Slot("result", done)
        product = ir.Matmul(ex.whole(result), ex.whole(p), ex.whole(q), accumulate=True)
        inner = steps("multiply", lambda _: [ir.Wait(p), ir.Wait(q), product, ir.Pop(left), ir.Pop(top)])
        return [ir.Reserve(result), fill(result, 0), inner, ir.Push(done)]

    def write(row, column):
        slot = ir.Slot("finished", done)
        return [ir.Wait(slot), ir.Copy(ex.whole(slot), box(out, (row, column), shape)), ir.Pop(done)]

    bodies = (rounds(f.__name__, f) for f in (multiply, read, write))
    return kernel((a, b, out), *bodies, grid=grid)
