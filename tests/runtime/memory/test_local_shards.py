"""Tensors that are sharded in the cores' local memory, on every target, against NumPy."""

from dataclasses import replace

import gpu
import numpy as np
import pytest
from wormhole_harness import BF16, HAS_LIBTTSIM, TARGET, needs_libttsim, normal, quiet

import corelane as cl
import corelane.tile as T
from corelane.dataflow.machine.mesh import find_mesh

GRID = (1, 2)
HEIGHT, WIDTH = (cl.placement.mesh_as_line(axis, local=True) for axis in (0, 1))
BLOCK, EVERYWHERE = cl.placement.full_shard(0, 1, local=True), cl.placement.replicated(local=True)
pytestmark = quiet


@pytest.fixture(params=["host", "interpreter", *["cuda"] * gpu.PRESENT, pytest.param(TARGET, marks=pytest.mark.slow)])
def anywhere(request):
    """Without a GPU, what the interpreter runs is built for one too."""
    if request.param != "interpreter":
        yield request.param
        return
    with gpu.also_built():
        yield request.param


def resident(tensor, placement, target, grid=GRID):
    return cl.to_device(cl.Shards(tensor, placement, grid), None if target == "cuda" else target)


def small(*shape, dtype=np.float32, seed=0):
    """Integers that every type holds, and whose products it sums exactly."""
    return np.random.default_rng([seed, *shape]).integers(-3, 4, shape).astype(dtype)


def nans(*shape, dtype=np.float32):
    return np.full(shape, np.nan, dtype)


@cl.kernel(grid=GRID)
def arithmetic(x: cl.Tensor(placement=HEIGHT), w: cl.Tensor(placement=EVERYWHERE), y: cl.Tensor(placement=HEIGHT)):
    @cl.compute
    def compute():
        cl.matmul(x, w.T, out=y)
        for _ in range(2):
            cl.matmul(x[:, :32], w[:, :32].T, out=y, accumulate=True)
        y[:, 0] = x.sum(1)
        y[0, 1] = y[0, 1] + x[1, 2]


@pytest.mark.parametrize("sizes", [(64, 32, 32), pytest.param((75, 70, 40), marks=needs_libttsim)])
def test_arithmetic_in_place(anywhere, sizes):
    m, k, n = sizes
    x, w = small(m, k, dtype=BF16), small(n, k, dtype=BF16)
    y = resident(nans(m, n), HEIGHT, anywhere)
    arithmetic.using(target=anywhere)(resident(x, HEIGHT, anywhere), resident(w, EVERYWHERE, anywhere), y)
    x, w = x.astype(float), w.astype(float)
    want = x @ w.T + 2 * x[:, :32] @ w[:, :32].T
    want[:, 0] = x.sum(1)
    for first in (0, -(-m // 2)):
        want[first, 1] += x[first + 1, 2]
    np.testing.assert_array_equal(np.asarray(y), want)


@cl.kernel(grid=GRID)
def rotate(x, mine: cl.Tensor(placement=WIDTH), theirs: cl.Tensor(placement=WIDTH), out):
    """DRAM to a shard, which is doubled there, sent to the next core's, and copied back to DRAM."""
    loaded, arrived = cl.CircularBuffer(1, cl.int32, depth=1), cl.Semaphore()
    column = cl.core()[1]

    @cl.datamovement
    def move():
        with loaded.reserve() as token:
            token[0] = 0
            cl.copy(x.at(0, mine.start[1]), mine).wait()
        with loaded.reserve() as token:  # the compute program's pop says that it has finished
            token[0] = 0
            cl.copy(mine, theirs.on((0, 1 - column))).wait()
            arrived.increment(1, to=(0, 1 - column))
            arrived.wait(1)
            cl.copy(theirs, out.at(0, column * theirs.shape[1])).wait()

    @cl.compute
    def double():
        with loaded.wait():
            mine.store(mine * 2)
        with loaded.wait():
            pass


@pytest.mark.parametrize("shape", [(32, 64), (1, 96), pytest.param((45, 70), marks=needs_libttsim)])
def test_copies_between_shards_and_main_memory(anywhere, shape):
    x, out = small(*shape), nans(*shape)
    mine, theirs = (resident(nans(*shape), WIDTH, anywhere) for _ in range(2))
    assert cl.check(rotate, x, mine, theirs, out).status == "proved"
    rotate.using(target=anywhere)(x, mine, theirs, out)
    np.testing.assert_array_equal(mine.gather(), 2 * x)
    np.testing.assert_array_equal(out, np.roll(2 * x, shape[1] // 2, 1))
    np.testing.assert_array_equal(theirs[0, 1], 2 * x[:, : shape[1] // 2])


@pytest.mark.parametrize("seed", range(6 if HAS_LIBTTSIM else 1))
def test_windows_of_other_shards_with_whole_tensors_passed(anywhere, seed):
    @cl.kernel(grid=(2, 2))
    def windows(x: cl.Tensor(placement=BLOCK), out, top: cl.int64, left: cl.int64, shape):
        @cl.datamovement
        def move():
            (row, column), block = cl.core(), cl.empty(shape, x.dtype)
            cl.copy(x.on((column, 1 - row)).at(top, left), block, pad=7).wait()
            cl.copy(block, out[row, column]).wait()

    rng = np.random.default_rng(seed)
    sizes, shape = rng.integers(2, 100 if seed else 40, 2), tuple(rng.choice([3, 32, 40] if seed else [3], 2).tolist())
    (top, left), x, out = (
        rng.choice([0, 0, 5, 32], 2).tolist(),
        small(*sizes, dtype=BF16),
        nans(2, 2, *shape, dtype=BF16),
    )
    windows.using(target=anywhere)(x, out, top, left, shape)
    (height, width), padded = -(-sizes // 2), np.pad(x, [(0, size % 2) for size in sizes])
    for row, column in np.ndindex(2, 2):
        shard = np.pad(padded[column * height :, (1 - row) * width :][:height, :width], (0, 99), constant_values=7)
        np.testing.assert_array_equal(out[row, column], shard[top:, left:][: shape[0], : shape[1]])


def test_one_shard_as_operand_and_result(anywhere):
    @cl.kernel(grid=GRID)
    def square(x: cl.Tensor(placement=HEIGHT), y: cl.Tensor(placement=HEIGHT)):
        @cl.compute
        def compute():
            y.store(x + 1)
            y.store(x @ x)

    side = 96 if HAS_LIBTTSIM else 32
    values = small(2 * side, side)
    x = resident(values, HEIGHT, anywhere)
    square.using(target=anywhere)(x, x)
    halves = values.reshape(2, side, side) + 1
    np.testing.assert_array_equal(x.gather(), (halves @ halves).reshape(-1, side))


def test_packed_shards_are_read_and_written(anywhere):
    @cl.kernel(grid=GRID)
    def double(x: cl.Tensor(placement=WIDTH), y: cl.Tensor(placement=WIDTH)):
        @cl.compute
        def compute():
            y.store(x * 2)

    if anywhere == TARGET and not HAS_LIBTTSIM:
        pytest.skip("too slow on wolfpine")
    x = cl.Packed(small(32, 64), cl.bfloat8_b)
    y = resident(cl.Packed(np.ones((32, 64), np.float32), cl.bfloat8_b), WIDTH, anywhere)
    double.using(target=anywhere)(resident(x, WIDTH, anywhere), y)
    np.testing.assert_array_equal(y.gather().unpack(), 2 * x.unpack())
    y[...] = x
    np.testing.assert_array_equal(np.asarray(y), x.unpack())


def test_tile_programs(anywhere):
    @T.prim_func
    def scale(X: T.MeshTensor((32, 64), WIDTH, GRID), Y: T.MeshTensor((32, 64), WIDTH, GRID)):
        with T.Kernel():
            for i, j in T.Parallel(32, 32):
                Y[i, j] = X[i, j] * 2

    @T.prim_func
    def matmul(A: T.Tensor((32, 64)), B: T.Tensor((64, 64)), C: T.Tensor((32, 64))):
        with T.Kernel(2) as j:
            acc = T.alloc_shared((32, 32), "float32")
            T.clear(acc)
            for k in T.serial(2):
                T.gemm(A[:, k * 32 : k * 32 + 32], B[k * 32 : k * 32 + 32, j * 32 : j * 32 + 32], acc)
            T.copy(acc, C[0, j * 32])

    settings = {"target": anywhere, "mesh": replace(find_mesh(TARGET), grid=GRID)}
    x, w = small(32, 64), small(64, 64)
    with cl.device_traffic() as traffic:
        doubled = T.compile(scale, out_idx=1, **settings)(resident(x, WIDTH, anywhere))
        product = T.compile(matmul, out_idx=2, placements=dict.fromkeys("ABC", WIDTH), **settings)
        y = product(doubled, resident(w, WIDTH, anywhere))
    assert (traffic.dram_read, traffic.dram_written, traffic.from_device) == (0, 0, 0)
    np.testing.assert_array_equal(np.asarray(y), 2 * x @ w)


@cl.kernel(grid=GRID)
def misuse(x: cl.Tensor(placement=WIDTH), at: cl.int64, what):
    pipe = cl.Pipe()

    @cl.compute
    def compute():
        if what == "race":
            x.store(1)
        elif what == "overhang":
            x[:, :8].store(x[:, at : at + 32] @ cl.zeros((32, 8)))
        elif what == "another's":
            x[0, 0] = x.on((0, 0))[1, 1]

    @cl.datamovement
    def move():
        if what == "pipe":
            pipe.send(x, (0, 0)).wait()
        elif what in ("race", "off the grid"):
            cl.copy(x.on((0, at)), cl.empty(x.shape, x.dtype)).wait()


@pytest.mark.parametrize(
    ("what", "at", "kind", "words"),
    [
        ("race", 1, cl.RaceError, "`x`"),
        ("overhang", 1, cl.BoundsError, "`x`"),
        ("another's", 0, cl.CompileError, "the compute program reaches only its own shard of `x`"),
        ("pipe", 0, cl.CompileError, "a pipe does not reach into the shard of `x`"),
        ("off the grid", 2, cl.BoundsError, r"core \(0, 2\) is not in the 1 x 2 grid"),
    ],
)
def test_misuse_is_reported_at_its_line(what, at, kind, words, target):
    with pytest.raises(kind, match=words) as caught:
        misuse.using(target=target)(small(32, 64), at, what)
    assert __file__ in str(caught.value)


def test_only_a_local_shard_can_be_reached_from_another_core():
    @cl.kernel(grid=GRID)
    def reach(x: cl.Tensor(placement=cl.placement.mesh_as_line(1))):
        @cl.datamovement
        def move():
            cl.copy(x.on((0, 0)), cl.empty(x.shape, x.dtype)).wait()

    with pytest.raises(cl.CompileError, match="local=True"):
        reach(small(32, 64))
    with pytest.raises(cl.ArgumentError, match=r"must be \(32, 64\) as mesh_as_line\(1, local=True\)"):
        misuse(cl.Shards(small(32, 64), cl.placement.mesh_as_line(1), GRID), 0, None)


def test_shards_count_against_capacity_and_not_as_dram_traffic():
    on_chip = rotate.using(mesh=TARGET)
    x = normal(256, 512, dtype=BF16)
    study = cl.view(on_chip, x, x.copy(), x.copy(), x.copy())._study
    assert study.prediction.dram_bytes == (x.nbytes, x.nbytes)
    between = [m for m in study.prediction.stages[0].schedule.transfers.movements if m.targets == ((0, 1),)]
    assert sum(m.nbytes for m in between if m.sources == ((0, 0),)) == x.nbytes // 2
    assert {part.name: size for part, size in study.memory.parts.items()}["mine"] == x.nbytes // 2
    x = np.zeros((1024, 1024), BF16)
    with pytest.raises(cl.CapacityError, match=r"need 2,097,156 bytes of l1 memory on each core(.|\n)*mine: 1,048,576"):
        on_chip(x, x.copy(), x.copy(), x.copy())
