"""The kernels of `corelane selftest`, from the simplest on. Each case gives its result beside NumPy's."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import ml_dtypes
import numpy as np

import corelane
import corelane.tile

cl: Any = corelane  # a kernel's values exist only while it is traced
T: Any = corelane.tile
Array: TypeAlias = np.ndarray[Any, Any]
Outcome: TypeAlias = tuple[Array, Array]
Grid: TypeAlias = tuple[int, int]
_BFLOAT16 = ml_dtypes.bfloat16


class Case(NamedTuple):
    run: Callable[[Grid], Outcome]  # it is given the size of the whole machine
    tolerance: float  # of the largest error, as a share of the largest value


CASES: dict[str, Case] = {}


def _case(name: str, tolerance: float = 0) -> Callable[[Callable[[Grid], Outcome]], None]:
    return lambda run: CASES.update({name: Case(run, tolerance)})


def _normal(*shape: int, dtype: Any = np.float32, seed: int = 0) -> Array:
    return np.random.default_rng(seed).standard_normal(shape, np.float32).astype(dtype)


def _unwritten(*shape: int) -> Array:
    return np.full(shape, np.nan, np.float32)


def _computed(function: Callable[..., Any], shape: tuple[int, ...], a: Array, b: Array | None = None) -> Array:
    """A function of one or two blocks, on one core."""

    def blockwise(out: Any, x: Any, y: Any) -> None:
        inputs = [(tensor, cl.CircularBuffer(tensor.shape, tensor.dtype)) for tensor in (x, y) if tensor is not None]
        results = cl.CircularBuffer(out.shape, out.dtype)

        def move() -> None:
            for tensor, ring in inputs:
                with ring.reserve() as slot:
                    cl.copy(tensor, slot).wait()
            with results.wait() as result:
                cl.copy(result, out).wait()

        def compute() -> None:
            with results.reserve() as result:
                result.store(function(*[ring.wait() for _, ring in inputs]))
            for _, ring in inputs:
                ring.pop()

        cl.datamovement(move)
        cl.compute(compute)

    cl.kernel(grid=(1, 1))(blockwise)(found := _unwritten(*shape), a, b)
    return found


def _moved(declare: Callable[[Any, Any], Callable[[], None]], grid: Grid, out: Array, x: Array) -> Array:
    """One data-movement program on each core."""

    def moving(out: Any, x: Any) -> None:
        cl.datamovement(declare(out, x))

    cl.kernel(grid=grid)(moving)(out, x)
    return out


@_case("copy a tile")
def _copy(machine: Grid) -> Outcome:
    def declare(out: Any, x: Any) -> Callable[[], None]:
        def move() -> None:
            block = cl.empty((32, 32))
            cl.copy(x, block).wait()
            cl.copy(block, out).wait()

        return move

    return _moved(declare, (1, 1), _unwritten(32, 32), x := _normal(32, 32)), x


@_case("copy across tiles and past an edge")
def _ragged_copy(machine: Grid) -> Outcome:
    def declare(out: Any, x: Any) -> Callable[[], None]:
        def move() -> None:
            block = cl.empty((20, 40))
            cl.copy(x.at(25, 13), block).wait()
            cl.copy(block, out).wait()

        return move

    return _moved(declare, (1, 1), _unwritten(20, 40), x := _normal(40, 50)), np.pad(x, (0, 5))[25:, 13:53]


@_case("every core writes its own word")
def _roll_call(machine: Grid) -> Outcome:
    def declare(out: Any, x: Any) -> Callable[[], None]:
        def move() -> None:
            out[cl.core()] = x[cl.core()]

        return move

    return _moved(declare, machine, _unwritten(*machine), x := _normal(*machine)), x


@_case("add", 1e-6)
def _add(machine: Grid) -> Outcome:
    a, b = _normal(32, 64), _normal(32, 64, dtype=_BFLOAT16, seed=1)
    return _computed(lambda x, y: x + y, a.shape, a, b), a + b.astype(np.float32)


@_case("integers")
def _integers(machine: Grid) -> Outcome:
    a = np.arange(1024, dtype=np.int32).reshape(32, 32) * 77 - 5000
    return _computed(lambda x: (x >> 3) ^ (x & 255), a.shape, a), (a >> 3) ^ (a & 255)


@_case("exp and tanh", 1e-5)
def _functions(machine: Grid) -> Outcome:
    a = _normal(32, 32)
    return _computed(lambda x: cl.math.exp(x) + cl.math.tanh(x), a.shape, a), np.exp(a) + np.tanh(a)


@_case("round to float8")
def _float8(machine: Grid) -> Outcome:
    a = _normal(32, 32)
    return _computed(lambda x: x.astype(cl.float8_e4m3fn), a.shape, a), a.astype(ml_dtypes.float8_e4m3fn)


@_case("reduce and broadcast", 1e-5)
def _reductions(machine: Grid) -> Outcome:
    def centred(x: Any) -> Any:
        return x - x.max(1, keepdims=True) + x.sum(0, keepdims=True)

    return _computed(centred, (32, 32), a := _normal(32, 32)), centred(a)


@_case("transpose")
def _transpose(machine: Grid) -> Outcome:
    return _computed(lambda x: x.T, (64, 32), a := _normal(32, 64, dtype=_BFLOAT16)), a.T


@_case("multiply matrices", 5e-3)
def _matmul(machine: Grid) -> Outcome:
    a, b = _normal(32, 64, dtype=_BFLOAT16), _normal(64, 64, dtype=_BFLOAT16, seed=1)
    return _computed(lambda x, y: x @ y, (32, 64), a, b), a.astype(float) @ b.astype(float)


@_case("semaphores pass a turn along")
def _semaphores(machine: Grid) -> Outcome:
    def declare(out: Any, x: Any) -> Callable[[], None]:
        turn = cl.Semaphore()

        def move() -> None:
            column = cl.core()[1]
            if column > 0:
                turn.wait(1)
            out[column] = out[column - 1] + x[column]
            if column < 3:
                turn.increment(to=(0, column + 1))

        return move

    return _moved(declare, (1, 4), _unwritten(4), x := np.array([1, 20, 300, 4000], np.float32)), np.cumsum(x)


@_case("a pipe swaps two tiles")
def _pipe(machine: Grid) -> Outcome:
    def declare(out: Any, x: Any) -> Callable[[], None]:
        pipe = cl.Pipe()

        def move() -> None:
            row, ours, theirs = cl.core()[0], cl.empty((32, 32)), cl.empty((32, 32))
            cl.copy(x[row], ours).wait()
            sending = pipe.send(ours, (1 - row, 0))
            pipe.receive(theirs, (1 - row, 0)).wait()
            sending.wait()
            cl.copy(theirs, out[row]).wait()

        return move

    return _moved(declare, (2, 1), _unwritten(2, 32, 32), x := _normal(2, 32, 32)), x[::-1]


def _multicast(grid: Grid) -> Outcome:
    """The first core of each row sends a tile along it."""

    def declare(out: Any, x: Any) -> Callable[[], None]:
        ring, ready, arrived = cl.CircularBuffer((32, 32), x.dtype), cl.Semaphore(), cl.Semaphore()

        def move() -> None:
            row, column = cl.core()
            with ring.reserve() as slot:
                if column == 0:
                    cl.copy(x[row], slot).wait()
                    ready.wait(grid[1] - 1)
                    cl.copy(slot, slot, to=(row, range(1, grid[1]))).wait()
                    arrived.set(1, to=(row, range(1, grid[1])))
                else:
                    ready.increment(to=(row, 0))
                    arrived.wait(1)
            with ring.wait() as tile:
                cl.copy(tile, out[row, column]).wait()

        return move

    x = _normal(grid[0], 32, 32)
    return _moved(declare, grid, _unwritten(*grid, 32, 32), x), np.repeat(x[:, None], grid[1], 1)


_case("multicast along one row")(lambda machine: _multicast((1, 3)))
_case("multicast along every row")(_multicast)


@_case("gather rows, and add them atomically")
def _gather(machine: Grid) -> Outcome:
    def summed(x: Any, table: Any, out: Any) -> None:
        x: T.Tensor((6, 32), T.float32)  # type: ignore[no-redef, valid-type]
        table: T.Tensor((4, 2), T.int32)  # type: ignore[no-redef, valid-type]
        out: T.Tensor((2, 32), T.float32)  # type: ignore[no-redef, valid-type]
        with T.Kernel(4) as block:
            for i, j in T.Parallel(2, 32):
                T.atomic_add(out[i, j], x[table[block, i], j])

    x, table = np.round(8 * _normal(6, 32)), np.array([[5, 0], [2, 2], [1, 4], [5, 3]], np.int32)
    T.jit(summed)(x, table, found := np.zeros((2, 32), np.float32))
    return found, x[table].sum(0)


@_case("a tile program with row and column multicasts", 5e-3)
def _tile_gemm(machine: Grid) -> Outcome:
    def gemm(a: Any, b: Any, out: Any) -> None:
        a: T.Tensor((90, 64), T.bfloat16)  # type: ignore[no-redef, valid-type]
        b: T.Tensor((64, 90), T.bfloat16)  # type: ignore[no-redef, valid-type]
        out: T.Tensor((90, 90), T.float32)  # type: ignore[no-redef, valid-type]
        with T.Kernel(3, 3) as (bx, by):
            left, top = T.alloc_shared((32, 32), T.bfloat16), T.alloc_shared((32, 32), T.bfloat16)
            total = T.alloc_fragment((32, 32), T.float32)
            T.clear(total)
            for step in T.Pipelined(2, num_stages=2):
                T.copy(a[by * 32, step * 32], left)
                T.copy(b[step * 32, bx * 32], top)
                T.gemm(left, top, total)
            T.copy(total, out[by * 32, bx * 32])

    a, b = _normal(90, 64, dtype=_BFLOAT16), _normal(64, 90, dtype=_BFLOAT16, seed=1)
    T.jit(gemm, mapping={"rows": [1], "columns": [0], "share": True})(a, b, found := _unwritten(90, 90))
    return found, a.astype(float) @ b.astype(float)
