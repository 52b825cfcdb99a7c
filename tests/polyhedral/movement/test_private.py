"""Ordinary tile programs on private memories: the transfers that are derived for them."""

import math
import random

import numpy as np
import pytest
import torch
from gpu import cases, on_gpu
from private_memories import GRIDS, foreign_accesses, link_bytes, proved, sunmmio
from random_tile_programs import random_case
from tile_kernels import arrays_for, run_serially

import corelane as cl
import corelane.tile as T
from corelane.dataflow.frontend.tile.program import PrimFunc
from corelane.runtime.dispatch.shard_launcher import launcher_for
from corelane.runtime.driver import distributed_memory
from corelane.runtime.driver.pipeline import Compiled, Settings
from examples.sharded_softmax import explicit, tiled
from examples.summa import BLOCKED, by_gathering, by_hand, plain
from examples.tile_attention import attention
from examples.tile_rms_norm import rms_norm

P = T.placement
EVERYWHERE = dict.fromkeys("ABC", BLOCKED)


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def multiplied(program, sizes, grid, target="interpreter", **settings):
    (m, n, k), out = sizes, torch.full(sizes[:2], torch.nan)
    with proved(target) as launches:
        T.compile(program, target=sunmmio(grid), **settings)(normal(m, k), normal(k, n), out)
    torch.testing.assert_close(out, normal(m, k) @ normal(k, n), rtol=1e-4, atol=1e-4)
    assert foreign_accesses(launches[0])[0] == 0
    return launches[0]


@pytest.mark.parametrize("grid", GRIDS)
def test_derived_summa_moves_no_more_than_the_hand_written_one(grid):
    m, n, k = sizes = 16 * grid[0], 8 * grid[1], 8 * math.lcm(*grid)
    derived = multiplied(plain(*sizes, 8, 8, 8), sizes, grid, "host", placements=EVERYWHERE)
    written = multiplied(by_hand(*sizes, 8, 8, 8), sizes, grid)
    # Each tile crosses each link of its row or column once for every round that uses it.
    assert link_bytes(derived) == link_bytes(written) == 4 * k * (m * (grid[1] - 1) + 2 * n * (grid[0] - 1))
    assert "`A` broadcasts it to its row" in derived.compiled.sources["mapping.txt"]


def test_placements_that_need_no_transfer_get_none():
    placements = {"A": P.row_shard(0), "B": P.col_shard(1), "C": BLOCKED}
    launch = multiplied(plain(32, 24, 20, 8, 8, 8), (32, 24, 20), (2, 3), placements=placements)
    assert not launch.compiled.kernel.launches[0].pipes


@pytest.mark.parametrize("grid", GRIDS)
def test_tiles_that_cross_uneven_shards(grid):
    multiplied(
        plain(37, 29, 21, 8, 8, 8),
        (37, 29, 21),
        grid,
        "host" if grid == (2, 3) else "interpreter",
        placements=EVERYWHERE,
    )


@pytest.mark.parametrize("placements", [{}, {"x": BLOCKED, "weight": P.col_shard(0), "out": BLOCKED}])
def test_rms_norm(placements):
    x, w = normal(13, 20), normal(20)
    with proved("interpreter"):
        out = T.jit(rms_norm.func, target=sunmmio((2, 3)), placements=placements)(x, w, 4)
    torch.testing.assert_close(out, torch.nn.functional.rms_norm(x, (20,), w), rtol=1e-4, atol=1e-4)


def test_causal_attention_whose_loops_differ_between_cores():
    q, k, v = normal(3, 1, 2, 48, 8)
    placements = dict.fromkeys(["q", "k", "v", "out"], P.full_shard(1, 2))
    with proved("interpreter"):
        out = T.jit(attention.func, target=sunmmio((2, 3)), placements=placements)(q, k, v, True, 8, 8)
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
    torch.testing.assert_close(out, expected, rtol=1e-4, atol=1e-4)


def random_placement(rng, rank):
    a, b = rng.randrange(rank), rng.randrange(rank)
    return rng.choice(
        [P.full_shard(a, b), P.full_shard(0, b), P.row_shard(a), P.col_shard(b), P.mesh_as_line(a), P.replicated()]
    )


def check_random_program(seed):
    case, rng = random_case(2 * seed), random.Random(seed)
    if case.scalars:
        return False  # placed tensors have static shapes
    tiled = case.tiled
    placements = {t.name: random_placement(rng, len(t.shape)) for t in tiled.tensors if rng.random() < 0.85}
    settings = Settings("interpreter", distributed_memory.sunmmio_mesh(sunmmio((rng.randint(1, 3), rng.randint(1, 3)))))
    expected = arrays_for(tiled)
    found = [array.copy() for array in expected]
    run_serially(tiled, expected)
    try:
        kernel, mesh, _ = distributed_memory.derive(
            PrimFunc(tiled, (), ()), settings, distributed_memory.Placed(placements), frozenset()
        )
    except cl.CompileError as error:
        assert "cannot be a transfer" in error.message
        return False
    with proved("interpreter"):
        launcher_for(Compiled(kernel, settings, mesh), found).run(found, (), dry=False)
    for got, want in zip(found, expected, strict=True):
        np.testing.assert_array_equal(got, want, err_msg=f"seed {seed}")
    return True


def test_random_programs_and_placements_give_the_serial_result():
    assert sum(map(check_random_program, range(6))) >= 4


def gather(placements):
    @T.prim_func
    def main(table: T.Tensor((8,), "int32"), x: T.Tensor((8, 16), "float32"), y: T.Tensor((8, 16), "float32")):
        with T.Kernel(8) as i:
            row = T.alloc_shared(16, "float32")
            T.copy(x[table[i], :], row)
            T.copy(row, y[i, :])

    return T.compile(main, out_idx=2, target="sunmmio", placements=placements)


def test_a_gather_needs_its_source_replicated():
    table, x = torch.arange(7, -1, -1, dtype=torch.int32), normal(8, 16)
    assert torch.equal(gather({})(table, x), x.flip(0))
    with pytest.raises(cl.CompileError, match=r"test_private.py:\d+: this may touch another core's shard of `x`"):
        gather({"x": P.row_shard(0)})(table, x)
    with pytest.raises(cl.ArgumentError, match="no tensor `z`"):
        gather({"z": P.row_shard(0)})(table, x)
    with pytest.raises(cl.ArgumentError, match="no axis 2"):
        gather({"x": P.row_shard(2)})(table, x)


def test_kernels_for_private_memories_on_cuda():
    a, b, x = normal(32, 64), normal(64, 32), normal(13, 50)
    with on_gpu():
        for program, settings in cases([(plain, {"placements": EVERYWHERE})], (by_hand, {}), (by_gathering, {})):
            out = T.compile(program(32, 32, 64, 8, 8, 8), out_idx=2, mesh="sunmmio", **settings)(a, b)
            torch.testing.assert_close(out, a @ b, rtol=1e-4, atol=1e-4)
        for kernel in cases([explicit.using()], T.compile(tiled(13, 50), target="sunmmio")):
            kernel(x, y := torch.full_like(x, torch.nan))
            torch.testing.assert_close(y, x.softmax(1))
