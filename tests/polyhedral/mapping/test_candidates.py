"""Whatever the search considers on a chip is a right program, and not only what it chooses."""

import random

import pytest
import tile_kernels as tk
from random_tile_programs import choose_at_random, seeds

import corelane.tile as T
from benchmarks import mapping_kernels
from corelane.dataflow import ir, stepping
from corelane.dataflow.ir import walk
from corelane.dataflow.machine.mesh import find_mesh
from corelane.polyhedral import derive
from corelane.polyhedral.mapping import banks
from corelane.polyhedral.mapping.mapper import Mapper
from corelane.polyhedral.model.routes import corners, sender_of


def small_chip(rng, folder):
    grid, base = [rng.randint(1, 4), rng.randint(2, 4)], rng.choice(["n150", "p150"])
    (path := folder / "chip.toml").write_text(f'version = 1\nbase = "{base}"\n[cores]\ngrid = {grid}')
    return find_mesh(str(path))


def random_kernel(rng):
    size = rng.randint(1, 24)
    kernels = [
        tk.gemm(size, rng.randint(1, 24), rng.randint(1, 12), flat=rng.random() < 0.3),
        tk.gemm(rng.randint(1, 8), rng.randint(1, 8), 4 * size),
        tk.attention(1, 2, size, group=2, causal=rng.random() < 0.7),
        tk.elementwise(size, rng.randint(1, 24)),
        tk.stencil(size, rng.randint(1, 24)),
        tk.taps(4, size),
        tk.cannon(3),
    ]
    return rng.choice(kernels)


@pytest.mark.parametrize("seed", seeds(2, 48))
def test_any_candidate(seed, tmp_path, monkeypatch):
    choose_at_random(rng := random.Random(seed), monkeypatch)
    tk.verified(random_kernel(rng), small_chip(rng, tmp_path), {"split": rng.random() < 0.3}, reprint=seed % 4 == 0)


@pytest.mark.parametrize("seed", seeds(1, 12))
def test_the_senders_that_were_costed_are_those_that_send(seed, tmp_path, monkeypatch):
    rng, ranked = random.Random(seed), Mapper._ranked

    def any_that_multicasts(mapper):
        found = ranked(mapper) and [(form, s) for form, s in mapper.considered() if s.at_ends == (seed % 3 < 2)]
        return [rng.choice(found)]

    monkeypatch.setattr(Mapper, "_ranked", any_that_multicasts)
    mapping = {"rows": [1], "columns": [0], "share": True, "forward": False}
    derivation = tk.verified(tk.gemm(32, 48, 8), small_chip(rng, tmp_path), mapping, reprint=False)
    (plan,), loads = derivation.plans, (e for e in stepping.trace(derivation.kernel, {}) if e.kind == "shared_load")
    schedule, groups = plan.schedule, {reuse.group(plan.schedule) for reuse in plan.reuses.values()} - {(1, 1)}
    costed = {
        (group, sender_of(first, schedule.reads(group), schedule.grid))
        for group in groups
        for first in corners(schedule.grid, group)
    }
    assert costed and costed == {((e.cores.rows, e.cores.columns), e.core) for e in loads if e.value}


@pytest.mark.parametrize("used_again", [False, True])
def test_a_last_update_is_computed_straight_into_the_slot_that_stores_it(used_again):
    @T.prim_func
    def rectified(x: T.Tensor((8, 4), T.float32), low: T.Tensor((8, 4), T.float16), full: T.Tensor((8, 4), T.float32)):
        with T.Kernel(2) as block:
            acc = T.alloc_fragment((4, 4), T.float32)
            T.copy(x[block * 4, 0], acc)
            for i, j in T.Parallel(4, 4):
                acc[i, j] = T.max(acc[i, j], 0)
            T.copy(acc, low[block * 4, 0])
            if used_again:
                T.copy(acc, full[block * 4, 0])

    (launch,) = tk.verified(rectified.kernel, find_mesh("n150")).kernel.launches
    assert len(walk.find([program.body for program in launch.programs], ir.Map)) == 1 + 2 * used_again


def test_a_counter_may_have_the_name_of_a_space_in_isl():
    @T.prim_func
    def persistent(x: T.Tensor((40, 4)), out: T.Tensor((40, 4))):
        with T.Kernel(3) as core:
            tile = T.alloc_shared(4, T.float32)
            for block in T.serial(core, 20, 3):
                for element in T.serial(2):
                    T.copy(x[2 * block + element, 0], tile)
                    T.copy(tile, out[2 * block + element, 0])

    derivation = tk.verified(persistent.kernel, find_mesh("n150"))
    assert not derivation.warnings and not any(tensor.overlapping for tensor in derivation.kernel.tensors)


def test_a_grid_for_a_gpu_fits_its_model_in_any_shape():
    tiled, mapping = tk.gemm(8, 8, 64), {"split": 16, "grid": (8, 16)}
    assert tk.verified(tiled, find_mesh("h100"), mapping, reprint=False).plans[0].space.parts == 16


@pytest.mark.parametrize(("depth", "crowded"), [(384, True), (416, False)])
def test_rows_as_long_as_the_banks_crowd_a_few_of_them(depth, crowded):
    """Twelve pages a row put a step's four columns of pages on four of Wormhole's twelve banks."""
    tiled = mapping_kernels.product(2304, 64, depth, 96, 64, 128).kernel
    (plan,) = derive(tiled, find_mesh("n150"), {"split": False, "resident": False}).plans
    blocks = banks.first_blocks(plan.space, plan.schedule, {})
    left = next(prefetch.access for prefetch in plan.reuses if prefetch.access.tensor.name == "a")
    assert banks.crowding(left, blocks, 12) == pytest.approx(3 if crowded else 1, rel=0.05)
