"""Ordinary tile programs on private memories: the transfers that are derived for them."""

import math
import random
from collections import Counter

import islpy
import numpy as np
import pytest
import tile_kernels as tk
import torch
from gpu import cases, on_gpu
from private_memories import GRIDS, events, foreign_accesses, link_bytes, proved, sunmmio
from random_tile_programs import choose_at_random, random_case, random_mapping, seeds

import corelane as cl
import corelane.tile as T
from corelane.dataflow import ir
from corelane.dataflow.machine.mesh import find_mesh, generic_mesh
from corelane.polyhedral import derive
from corelane.polyhedral.mapping.spacetime import space_time_map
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


def on_shards(tiled, grid, placements, mapping=None):
    """Derive a kernel, and require the serial results, a proof, and that no core leaves its own shards."""
    mesh = distributed_memory.sunmmio_mesh(sunmmio(grid))
    derivation, expected = derive(tiled, mesh, mapping, placements=placements), tk.arrays_for(tiled)
    found = [array.copy() for array in expected]
    tk.run_serially(tiled, expected)
    with proved("interpreter") as launches:
        launcher_for(Compiled(derivation.kernel, Settings("interpreter", mesh), mesh), found).run(found, (), dry=False)
    for got, want in zip(found, expected, strict=True):
        np.testing.assert_array_equal(got, want)
    assert foreign_accesses(launches[0])[0] == 0 and "core[r, c]" in derivation.account
    return derivation, launches[0]


def random_job(rng, tiled):
    grid = rng.randint(1, 3), rng.randint(1, 4)
    placements = {t.name: random_placement(rng, len(t.shape)) for t in tiled.tensors if rng.random() < 0.85}
    mapping = random_mapping(rng, generic_mesh(grid), len(tiled.launches[0].blocks)) if rng.random() < 0.6 else {}
    return grid, placements, mapping | {"forward": True} if rng.random() < 0.2 else mapping


def check_random_program(seed):
    case = random_case(2 * seed)
    if case.scalars:
        return False  # placed tensors have static shapes
    try:
        on_shards(case.tiled, *random_job(random.Random(seed), case.tiled))
    except cl.CompileError as error:
        assert "cannot be a transfer" in error.message
        return False
    return True


@pytest.mark.parametrize("first", seeds(1, 6))
def test_random_programs_placements_and_mappings_give_the_serial_result(first):
    assert sum(map(check_random_program, range(6 * first, 6 * first + 6))) >= 2


def random_kernel(rng, size):
    """With whether it has a loop to split."""
    match rng.choice(["product", "product", "attention", "stencil", "taps", "cannon"]):
        case "product":
            return tk.gemm(size(), size(), size(), stages=rng.randint(0, 3), flat=rng.random() < 0.2), True
        case "attention":
            return tk.attention(1, 12 if size() % 12 == 0 else 2, 12, 12, causal=True, group=2), True
        case "stencil":
            reach = [(rng.randint(0, 5), rng.randint(0, 2)) for _ in range(2)]
            return tk.stencil(size(), size(), (4, rng.randint(3, 9)), *reach), False
        case "taps":
            return tk.taps(4, size(), flat=rng.random() < 0.5), False
    return tk.cannon(3), True


@pytest.mark.parametrize("seed", seeds(2, 40))
def test_random_shapes_placements_and_splits(seed):
    rng = random.Random(seed)
    tiled, splits = random_kernel(rng, lambda: rng.randint(1, 21))
    grid, placements, mapping = random_job(rng, tiled)
    if splits and rng.random() < 0.6:
        mapping = {"split": rng.randint(1, grid[1])}
    derivation, _ = on_shards(tiled, grid, placements, mapping)
    assert derivation.plans[0].space.parts == mapping.get("split", derivation.plans[0].space.parts)


@pytest.mark.parametrize("seed", seeds(1, 16))
def test_predicted_bytes_equal_counted_bytes(seed):
    rng = random.Random(seed)
    sizes = [rng.choice([6, 12, 18]) for _ in range(3)]
    tiled = rng.choice([tk.gemm(*sizes), tk.stencil(*sizes[:2], (3, 2), (2, 1), (1, 3))])
    placements = {tensor.name: random_placement(rng, 2) for tensor in tiled.tensors}
    grid = rng.choice([(2, 3), (3, 2), (1, 3)])
    mapping = rng.choice([random_mapping(rng, generic_mesh(grid), 2), {"split": 2}])
    derivation, launch = on_shards(tiled, grid, placements, mapping)
    assert derivation.traffic() == events(launch).traffic()


@pytest.mark.parametrize("seed", seeds(1, 24))
def test_isl_confirms_that_any_candidate_runs_every_iteration_once(seed, monkeypatch):
    """Or once in each replica, where all the cores along an axis of the mesh run the same blocks."""
    rng = random.Random(seed)
    choose_at_random(rng, monkeypatch)
    (m, n, k), grid = (rng.choice([6, 12, 18]) for _ in range(3)), rng.choice([(2, 3), (3, 2), (1, 3)])
    placements, mapping = {name: random_placement(rng, 2) for name in "ABC"}, {"split": rng.random() < 0.4}
    derivation, launch = on_shards(tk.gemm(m, n, k), grid, placements, mapping)
    assert derivation.traffic() == events(launch).traffic()

    (plan,), (blocks, steps) = derivation.plans, (math.ceil(m / 4) * math.ceil(n / 4), math.ceil(k / 4))
    places = space_time_map(plan.space, plan.schedule).to_isl(islpy.Context()).flatten_range()
    first = places
    for axis in plan.schedule.repeated:
        first = first.fix_val(islpy.dim_type.out, axis, 0)
    assert first.is_bijective() and first.domain().count_val().to_python() == blocks * plan.space.parts

    products, promised = Counter(e.core for e in events(launch) if isinstance(e.statement, ir.Matmul)), Counter()
    for core in np.ndindex(grid):
        own = places.range().fix_val(islpy.dim_type.set, 0, core[0]).fix_val(islpy.dim_type.set, 1, core[1])
        promised[core] = own.count_val().to_python() * steps
    assert products.total() * plan.space.parts == promised.total()
    assert products <= promised if plan.space.split else products == promised


def test_a_halo_is_all_that_crosses_links():
    derivation, launch = on_shards(tk.stencil(16, 24), (2, 3), {"x": BLOCKED})
    assert "come in pieces" in derivation.account
    # Six cells for each tile at an inner edge of its shard. A corner that crosses two links is among them twice.
    assert link_bytes(launch) == 4 * (2 * (6 * 6 - 2) + 4 * (4 * 6 - 2))


def test_a_reduction_is_split_where_its_inputs_lie():
    placements = {"A": P.mesh_as_line(1), "B": P.mesh_as_line(0)}
    derivation, launch = on_shards(tk.gemm(4, 4, 48), (2, 3), placements, {"split": True})
    sent = [event for event in events(launch) if event.kind == "send"]
    assert "split in 6" in derivation.summary and len(sent) == 5 + 1  # up the tree, and the result to every replica


def test_a_long_reduction_is_split_unasked():
    derivation = derive(tk.gemm(64, 64, 1 << 18, 64, 64, 128), find_mesh("sunmmio"))
    assert "split in 16" in derivation.summary


def test_blocks_leave_their_results_for_large_inputs():
    placements = {"A": P.mesh_as_line(0), "C": P.mesh_as_line(1)}
    derivation = derive(tk.gemm(1024, 64, 4096, 64, 4, 512), find_mesh("sunmmio"), placements=placements)
    assert "cores: by" in derivation.summary and "`C` are sent" in derivation.account


def test_the_user_may_give_a_mapping_with_placements():
    sizes, mapping = (16, 24, 24), {"rows": [0], "columns": [1], "grid": (2, 2)}
    launch = multiplied(plain(*sizes, 8, 8, 8), sizes, (2, 3), placements=EVERYWHERE, mapping=mapping)
    assert "2 x 2; rows: j" in launch.compiled.sources["mapping.txt"]
    with pytest.raises(cl.CompileError, match='cannot be "serial"'):
        multiplied(plain(*sizes, 8, 8, 8), sizes, (2, 3), mapping="serial")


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
