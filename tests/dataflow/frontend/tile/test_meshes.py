"""TileLang-Mesh's dialect: placements, collectives and scopes."""

import numpy as np
import pytest
import torch
from private_memories import GRIDS, foreign_accesses, proved, sunmmio

import corelane as cl
import corelane.tile as T
from corelane.dataflow import ir
from corelane.dataflow.ir import walk
from examples.sharded_attention import attention
from examples.sharded_softmax import tiled
from examples.summa import by_gathering, by_hand

P = T.placement
DIRECTIONS = {"h": (1,), "vertical": (0,), "all": (0, 1)}
COMBINERS = {
    **{"sum": np.add, "max": np.maximum, "min": np.minimum, "abssum": np.add, "absmax": np.maximum},
    **{"bitand": np.bitwise_and, "bitor": np.bitwise_or, "bitxor": np.bitwise_xor},
}


def random(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


@pytest.mark.parametrize("grid", GRIDS)
@pytest.mark.parametrize("name", ["summa", "softmax", "attention"])
def test_examples_match_torch_with_uneven_shards(name, grid):
    a, b, x, qkv = (torch.from_numpy(random(*shape)) for shape in ((37, 47), (47, 29), (13, 50), (3, 2, 53, 8)))
    program, inputs, expected = {
        "summa": lambda: (by_hand(37, 29, 47, 8, 8, 8), (a, b), a @ b),
        "softmax": lambda: (tiled(13, 50, 3), (x,), x.softmax(1)),
        "attention": lambda: (
            attention(2, 53, 8, 5, 5),
            tuple(qkv),
            torch.nn.functional.scaled_dot_product_attention(*qkv, is_causal=True),
        ),
    }[name]()
    out = torch.full_like(expected, torch.nan)
    with proved("host" if grid == (2, 3) else "interpreter") as launches:  # the examples run 4 x 4 on the host
        T.compile(program, target=sunmmio(grid))(*inputs, out)
    torch.testing.assert_close(out, expected, rtol=1e-4, atol=1e-4)
    foreign, total = foreign_accesses(launches[0])
    assert launches[0].compiled.kernel.launches[0].grid == grid and foreign == 0 < total


def on_each_core(work, x, shape, target="interpreter", count=1):
    """Run `work(n, own, result)` for each n on every core's block of x. A result starts as 7."""
    grid, dtype = x.shape[:2], x.dtype.name

    @T.prim_func
    def main(
        X: T.MeshTensor(x.shape, P.full_shard(0, 1), dtype),
        Y: T.MeshTensor((*grid, count, *shape), P.full_shard(0, 1), dtype),
    ):
        with T.Kernel(T.mesh_ncores()):
            own = T.alloc_shared(x.shape[2:], dtype)
            T.copy(X[0, 0], own)
            for n in tuple(range(count)):
                result = T.alloc_shared(shape, dtype)
                T.fill(result, 7)
                work(n, own, result)
                T.copy(result, Y[0, 0, n])

    with proved(target):
        return T.compile(main, out_idx=1, target=sunmmio(grid))(x)


@pytest.mark.parametrize("grid", [*GRIDS, (1, 2)])
def test_broadcast_and_put(grid):
    x, source = random(*grid, 2, 3), (grid[0] - 1, 1)
    calls = [
        *(lambda a, b, d=d: T.comm.broadcast(a, b, source, d) for d in DIRECTIONS),
        lambda a, b: T.comm.broadcast(a, b, T.comm.CoreId(source), size=4),
        lambda a, b: T.comm.put(a, b, source, (0, 0)),
        lambda a, b: T.comm.put(a[0], b[1], 1, 1),
    ]
    expected = np.full((*grid, len(calls), 2, 3), 7, np.float32)
    expected[source[0], :, 0] = expected[:, source[1], 1] = expected[:, :, 2] = expected[0, 0, 4] = x[source]
    expected[:, :, 3] = np.where(np.arange(6).reshape(2, 3) < 4, x[source], 7)
    expected[0, 1, 5, 1] = x[0, 1, 0]
    np.testing.assert_array_equal(on_each_core(lambda n, a, b: calls[n](a, b), x, (2, 3), count=len(calls)), expected)


@pytest.mark.parametrize("axis", [None, 0, -1])
@pytest.mark.parametrize("direction", DIRECTIONS)
def test_all_gather(direction, axis):
    x = random(2, 3, 2, 4)

    def gathered(row, column):
        members = {"h": x[row], "vertical": x[:, column], "all": x.reshape(6, 2, 4)}[direction]
        return members if axis is None else np.concatenate(members, axis)

    found = on_each_core(lambda _, a, b: T.comm.all_gather(a, b, direction, axis=axis), x, gathered(0, 0).shape)
    for core in np.ndindex(2, 3):
        np.testing.assert_array_equal(found[core][0], gathered(*core))


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_all_reduce_with_every_operator(direction):
    x, names = (100 * random(2, 3, 2, 4)).astype(np.int32), list(COMBINERS)
    found = on_each_core(lambda n, a, b: T.comm.all_reduce(a, b, names[n], direction), x, (2, 4), count=len(names))
    for n, name in enumerate(names):
        total = COMBINERS[name].reduce(abs(x) if "abs" in name else x, DIRECTIONS[direction], keepdims=True)
        np.testing.assert_array_equal(found[:, :, n], np.broadcast_to(total, x.shape), err_msg=name)


@pytest.mark.parametrize(("shape", "dim"), [((2, 4), -1), ((2,), -1), ((1, 4), 0)])
def test_all_reduce_onto_old_values_and_along_a_dimension(shape, dim):
    x = random(4, 4, 2, 4)
    found = on_each_core(lambda _, a, b: T.comm.all_reduce(a, b, "sum", "a", dim, clear=False), x, shape)
    total = x.sum((0, 1)) if shape == (2, 4) else x.sum((0, 1)).sum(dim).reshape(shape)
    np.testing.assert_allclose(found[0, 0, 0], 7 + total, rtol=1e-5)
    assert (found == found[0, 0]).all()


@pytest.mark.parametrize("group", [None, [(0, 0), (1, 2), (0, 1)]])
def test_a_barrier_orders_its_cores(group, capsys):
    def work(n, a, b):
        if T.comm.current_core() == 5:
            T.print(msg="before")
        T.comm.barrier(group)
        T.comm.fence()
        if T.comm.current_core() == 0:
            T.print(msg="after")

    on_each_core(work, random(2, 3, 2), (2,))
    assert capsys.readouterr().out.split() == ["before", "after"]


def split(x, axis, parts):
    size = -(-x.shape[axis] // parts)
    return np.split(x, range(size, size * parts, size), axis)


PLACEMENTS = [
    (P.full_shard(0, 1), T.MeshShardingPolicy(y=0, x=1), lambda x, r, c: split(split(x, 0, 2)[r], 1, 3)[c]),
    (P.full_shard(1, 0), T.MeshShardingPolicy(y=1, x=0), lambda x, r, c: split(split(x, 1, 2)[r], 0, 3)[c]),
    (P.full_shard(0, 0), T.MeshShardingPolicy(y=0, x=0), lambda x, r, c: x[4 * r : 4 * r + 4][2 * c : 2 * c + 2]),
    (P.row_shard(1), T.MeshShardingPolicy(y=1, replicate=T.MeshReplicationType.ROW), lambda x, r, c: split(x, 1, 2)[r]),
    (
        P.col_shard(0),
        T.MeshShardingPolicy(0, replicate=T.MeshReplicationType.COLUMN),
        lambda x, r, c: split(x, 0, 3)[c],
    ),
    (P.replicated(), T.MeshShardingPolicy(replicate=T.MeshReplicationType.ALL), lambda x, r, c: x),
    (P.mesh_as_line(0), T.MeshShardingPolicy(cross_mesh_dim=0), lambda x, r, c: split(x, 0, 6)[3 * r + c]),
]


@pytest.mark.parametrize(("placement", "policy", "shard"), PLACEMENTS)
def test_each_core_sees_its_shard(placement, policy, shard):
    @T.prim_func
    def main(X: T.MeshTensor((7, 5), policy, (2, 3)), Seen: T.MeshTensor((2, 3, 7, 5), P.full_shard(0, 1), (2, 3))):
        with T.Kernel():
            assert X.global_shape == (7, 5) and X.shape == X.local_shape
            rows, columns = X.get_local_extent()
            for i, j in T.Tiles([7, 5]):
                Seen[0, 0, i, j] = T.if_then_else(i < rows and j < columns, X[i, j], -1.0)

    x, kernel = random(7, 5), T.compile(main, out_idx=1, target="interpreter")
    shards = cl.Shards(x, placement, (2, 3))
    assert placement == policy and np.array_equal(shards.gather(), x)
    for seen in (kernel(x), kernel(shards)):
        for core in np.ndindex(2, 3):
            own, expected = shard(x, *core), np.full((7, 5), -1, np.float32)
            expected[: len(own)] = np.pad(own, ((0, 0), (0, 5 - own.shape[1])), constant_values=-1)
            np.testing.assert_array_equal(seen[core], expected)
            np.testing.assert_array_equal(shards[core], own)


@pytest.mark.parametrize(("grid", "k"), [((4, 4), 70), ((2, 2), 16)])
def test_gathered_panels_are_multiplied_part_by_part(grid, k):
    a, b = random(50, k), random(k, 30)
    with proved("interpreter") as launches:
        found = T.jit(by_gathering, out_idx=2, target=sunmmio(grid))(50, 30, k, 8, 8, 8)(a, b)
    np.testing.assert_allclose(found, a @ b, atol=1e-4)
    (matmul,) = walk.find(launches[0].compiled.kernel.launches[0].programs[1].body, ir.Matmul)
    assert matmul.a.shape == (8, 8)


def test_all_gather_in_place():
    def work(_, own, result):
        T.copy(own, result[0:2])
        T.comm.all_gather(result[0:2], result, "h", axis=0)

    x = random(1, 3, 2)
    np.testing.assert_array_equal(on_each_core(work, x, (6,))[0, :, 0], [x.ravel()] * 3)


def product(work, scopes=("shared", "shared", "shared"), size=32, dtype="float32"):
    Whole = T.MeshTensor((size, size), P.replicated(), (1, 2))

    @T.prim_func
    def main(X: Whole, Y: Whole):
        with T.Kernel():
            a = T.alloc_shared((size, size), dtype, scopes[0])
            b = T.alloc_shared((size, size), dtype, scopes[1])
            c = T.alloc_shared((size, size), "float32", scopes[2])
            T.copy(X, a)
            T.copy(X, b)
            work(a, b, c)
            T.copy(c, Y)

    x = random(size, size)
    with proved("interpreter") as launches:
        y = T.compile(main, out_idx=1, target="sunmmio")(x)
    return x, y, launches[0].compiled


def multiply(a, b, c):
    T.gemm(a, b, c, clear_accum=True)


def scale_then_multiply(a, b, c):
    for i, j in T.Tiles(a):
        a[i, j] *= 2
    T.gemm(a, b, c, transpose_B=True, clear_accum=True)


EXPLICIT = ("shared.asram", "shared.wsram", "shared.rsram")


@pytest.mark.parametrize(
    ("arguments", "expected", "staged"),
    [
        ((multiply,), lambda x: x @ x, 0),
        ((multiply, EXPLICIT), lambda x: x @ x, 0),
        ((multiply, ("shared.rsram",) * 3), lambda x: x @ x, 2),
        ((multiply, EXPLICIT, 32, "float64"), lambda x: x @ x, 2),
        ((scale_then_multiply,), lambda x: 2 * x @ x.T, 1),
        ((lambda a, b, c: multiply(a, a, c),), lambda x: x @ x, 2),
    ],
)
def test_scopes_are_inferred_and_operands_staged(arguments, expected, staged):
    x, y, compiled = product(*arguments)
    np.testing.assert_allclose(y, expected(x), atol=1e-4)
    statements = list(walk.launch_statements(compiled.kernel.launches[0]))
    (matmul,) = [s for s in statements if isinstance(s, ir.Matmul)]
    memories = [getattr(region.memory, "ring", region.memory) for region in (matmul.a, matmul.b, matmul.dst)]
    assert [memory.space for memory in memories] == ["asram", "wsram", "rsram"]
    writes = [s for s in statements if isinstance(s, ir.Store) and s.memory in memories[:2]]
    assert len(writes) == staged and all(isinstance(s.value, ir.Load) for s in writes)


@pytest.mark.parametrize(
    ("work", "error", "message"),
    [
        (lambda a, b, c: T.copy(a, c), cl.CompileError, "`a` is in ASRAM, so it cannot be copied or read"),
        (lambda a, b, c: T.comm.broadcast(b, c, 0), cl.CompileError, "`b` is in WSRAM, so it cannot be copied"),
        (lambda a, b, c: T.clear(b), cl.CompileError, "`b` is in WSRAM, so it cannot be computed"),
        (lambda a, b, c: T.gemm(b, a, c), cl.CompileError, "cannot be a matmul's left operand"),
        (lambda a, b, c: T.comm.put(c, c, 0, (1, 0)), cl.BoundsError, r"core \(1, 0\) is outside the 1 x 2 mesh"),
        (lambda a, b, c: T.comm.all_gather(c, c), cl.CompileError, r"from 2 cores gives \(2, 32, 32\)"),
        (lambda a, b, c: T.comm.broadcast(c, c, 0, "up"), cl.CompileError, "no direction 'up'"),
        (lambda a, b, c: T.comm.all_reduce(c, c, "bitor", "h"), cl.CompileError, "bitor cannot combine float32"),
        (lambda a, b, c: T.comm.put(c[0:2], c[2:5], 0, 1), cl.CompileError, r"cannot pass \(2, 32\)"),
    ],
)
def test_illegal_programs_are_refused_at_their_line(work, error, message):
    with pytest.raises(error, match=message) as caught:
        product(work, EXPLICIT)
    assert caught.value.span.line == work.__code__.co_firstlineno


def test_communication_cannot_depend_on_data():
    def work(a, b, c):
        if a[0, 0] > 0:
            T.comm.broadcast(b, c, 0)

    with pytest.raises(cl.CompileError, match=r"test_meshes.py:\d+: communication cannot depend"):
        product(work)


def test_a_collective_that_one_core_skips_is_a_deadlock():
    def work(a, b, c):
        T.clear(c)
        if T.comm.current_core() == 0:
            T.comm.all_reduce(a, c, "sum", "h")

    with pytest.raises(cl.DeadlockError, match=r"test_meshes.py:\d+"):
        product(work)


def test_each_memory_has_its_own_limit():
    with pytest.raises(cl.CapacityError, match=r"test_meshes.py:\d+: .* of (a|r)sram memory"):
        product(multiply, size=544)


def test_magnitudes_are_summed_in_the_results_type():
    @T.prim_func
    def main(X: T.MeshTensor((2,), P.col_shard(0), "int8"), Y: T.MeshTensor((2,), P.col_shard(0), "int32")):
        with T.Kernel():
            T.comm.barrier([])
            T.comm.all_reduce(X, Y, "abssum", "all")

    with proved("interpreter"):
        assert T.compile(main, out_idx=1, target=sunmmio((1, 2)))(np.int8([-128, 3])).tolist() == [131, 131]


def test_a_core_outside_the_mesh_has_no_extent():
    with pytest.raises(cl.BoundsError, match=r"core \(4, 1\) is outside the 4 x 4 mesh"):

        @T.prim_func
        def main(X: T.MeshTensor((5, 5), P.full_shard(0, 1), (4, 4))):
            with T.Kernel():
                X[0, 0] = X.get_local_extent(17)[0]
