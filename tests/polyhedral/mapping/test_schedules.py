"""Every block runs exactly once, wherever it is placed, and the user may say where."""

import random
import re
from collections import Counter, defaultdict
from dataclasses import replace

import islpy
import numpy as np
import pytest
import tile_kernels as tk
from random_tile_programs import random_mapping, random_mesh

import corelane as cl
from corelane.dataflow import ir, stepping
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import walk
from corelane.dataflow.ir.tile import TileLaunch
from corelane.dataflow.machine.mesh import find_mesh, generic_mesh
from corelane.ops.products import product_kernel
from corelane.polyhedral import derive
from corelane.polyhedral.mapping.spacetime import space_time_map
from corelane.polyhedral.model.accesses import BlockProgram
from corelane.polyhedral.model.constraints import System, instance
from corelane.polyhedral.model.polyhedra import dependence
from examples.tile_gemm import gemm

ROW, COLUMN = ir.Var("core_row"), ir.Var("core_column")


def marking(rng, sizes, extents):
    """Each block writes its own element. Its loads give the search reasons to split, reverse and band its axes."""
    blocks = tk.BLOCKS[: len(sizes)]
    source, out, tile = tk.tensor("source", 99, 99), tk.tensor("out", *sizes, 1), tk.buffer("tile", 1)
    iterations = rng.choice([2, ex.add(rng.choice(blocks), 1)])
    places = [ex.floordiv(block, rng.choice([1, 1, 2, 3])) for block in blocks]
    loads = tk.loop(0, iterations, lambda k: [tk.load(source, (place, k), tk.buffer("unused", 8)) for place in places])
    body = [loads, tk.clear(tile), tk.store(tile, out, (*blocks, 0))]
    return tk.kernel((source, out), extents, body, tk.scalars_in(*extents))


def relation(block, access):
    """From a block's indices and its loops' iterations to the elements of an access."""
    system, at = System(), instance(block, access.nest)
    iterations = [system.value(var, at) for var in at.own]
    system.within(block.launch.blocks, block.extents, at)
    system.reaches(access.nest, at)
    element = system.touches(access, at)
    hidden = [name for name in system.symbols.values() if name not in (*iterations, *element)]
    formula = " and ".join(part.text for part in (*system.constraints, *system.definitions))
    formula = f"exists ({', '.join(hidden)} : {formula})" if hidden else formula
    return islpy.Map(f"{{ [{', '.join(iterations)}] -> [{', '.join(element)}] : {formula} }}")


def written_elements(derived, scalars, mode="write"):
    """isl's relation from each core and iteration of the derived writer, or reader, to the element that it moves."""
    (launch,) = derived.launches
    values = {ir.CoreIndex(0): ROW, ir.CoreIndex(1): COLUMN} | {ir.Var(k): ex.index(v) for k, v in scalars.items()}
    body = walk.substitute(launch.programs[-1 if mode == "write" else 0].body, values)
    block = BlockProgram(TileLaunch((ROW, COLUMN), tuple(map(ex.index, launch.grid)), body), ())
    (store,) = (access for access in block.accesses if access.mode == mode)
    # Without the tensor's bounds, so that a block outside the grid would show.
    unbounded = replace(store.tensor, shape=(ex.index(1 << 20),) * len(store.origin))
    return relation(block, replace(store, tensor=unbounded, origin=tuple(ex.add(at, 1000) for at in store.origin)))


@pytest.mark.parametrize("seed", range(40))
def test_isl_confirms_that_every_block_runs_exactly_once(seed):
    rng = random.Random(seed)
    sizes = [rng.choice([1, 2, 3, 4, 6, 7, 9, 12]) for _ in range(rng.randint(1, 3))]
    scalars = {"n": sizes[0]} if rng.random() < 0.3 else {}
    mesh = random_mesh(rng)
    tiled = marking(rng, sizes, [ir.Var("n") if scalars else sizes[0], *sizes[1:]])
    elements = written_elements(derive(tiled, mesh, random_mapping(rng, mesh, len(sizes))).kernel, scalars)
    names = [f"x{axis}" for axis in range(len(sizes) + 1)]
    bounds = " and ".join(f"1000 <= {x} < {1000 + size}" for x, size in zip(names, [*sizes, 1], strict=True))
    assert elements.is_bijective()
    assert elements.range().is_equal(islpy.Set(f"{{ [{', '.join(names)}] : {bounds} }}"))


@pytest.mark.parametrize("seed", range(8))
def test_isl_confirms_that_every_iteration_of_a_split_loop_runs_exactly_once(seed):
    rng = random.Random(seed)
    blocks, steps, mesh = rng.randint(1, 9), rng.randint(1, 20), generic_mesh((rng.randint(1, 4), rng.randint(2, 4)))
    x, out, tile, acc = tk.tensor("x", blocks, steps, 1), tk.tensor("out", blocks, 1), *(tk.buffer(n, 1) for n in "ta")
    added = tk.fill(acc, lambda i: tk.plus(tk.at(acc, i), tk.at(tile, i)))
    body = [
        tk.clear(acc),
        tk.loop(0, steps, lambda k: [tk.load(x, (tk.bx, k, 0), tile), added]),
        tk.store(acc, out, (tk.bx, 0)),
    ]
    derivation = derive(tk.kernel((x, out), [blocks], body), mesh, {"split": rng.randint(2, mesh.grid[1])})
    elements = written_elements(derivation.kernel, {}, "read")
    wanted = islpy.Set(f"{{ [b, k, 1000] : 1000 <= b < {1000 + blocks} and 1000 <= k < {1000 + steps} }}")
    assert derivation.plans[0].space.split and elements.is_bijective() and elements.range().is_equal(wanted)


@pytest.mark.parametrize("seed", range(8))
def test_the_space_time_map_says_where_and_when_blocks_run(seed):
    rng = random.Random(seed)
    sizes, mesh = [rng.randint(1, 7), rng.randint(1, 7)], random_mesh(rng)
    derivation = derive(marking(rng, sizes, sizes), mesh, random_mapping(rng, mesh, 2))
    (plan,), points = derivation.plans, []
    schedule = space_time_map(plan.space, plan.schedule).to_isl(islpy.Context())
    assert schedule.is_bijective()
    count = len(plan.space.axes)
    schedule.flatten_range().wrap().foreach_point(lambda p: points.append(list(map(int, re.findall(r"\d+", str(p))))))
    promised, ran = defaultdict(list), defaultdict(list)
    for point in sorted(points, key=lambda point: point[count:]):
        values = {axis.var: ex.index(n) for axis, n in zip(plan.space.axes, point, strict=False)}
        block = (ex.constant(walk.substitute(plan.space.grid.blocks[var], values)) for var in tk.BLOCKS[:2])
        promised[tuple(point[count : count + 2])].append((*block, 0))
    for event in stepping.trace(derivation.kernel, {}):
        if event.kind == "copy" and isinstance(event.accesses[1].memory, ir.Tensor):
            ran[event.core].append(tuple(event.accesses[1].origin))
    assert ran == promised


def test_a_dependence_names_the_blocks_of_another_launch_that_one_needs():
    x, tile, wide = tk.tensor("x", 64), tk.buffer("tile", 4), tk.buffer("wide", 10)
    bodies = [tk.store(tile, x, [ex.mul(tk.bx, 4)])], [tk.load(x, [ex.mul(tk.bx, 8)], wide)]
    producer, consumer = (
        BlockProgram(tk.kernel((x,), [n], b).launches[0], ()) for n, b in zip((16, 8), bodies, strict=True)
    )
    needs = dependence((consumer, consumer.accesses[0]), (producer, producer.accesses[0])).to_isl(
        context := islpy.Context()
    )
    assert needs.is_equal(islpy.Map("{ block[i] -> block[j] : 0 <= i < 8 and 2i <= j <= 2i + 2 and j < 16 }", context))


@pytest.mark.parametrize("dynamic", [False, True])
def test_bands_cover_a_grid_that_they_do_not_divide(dynamic):
    gpu = replace(generic_mesh((11, 12)), multicast=False)
    derivation = derive(tk.gemm(ir.Var("m") if dynamic else 37 * 4, 41 * 4, 400), gpu)
    assert derivation.plans[0].schedule.distributions[0].band
    elements = written_elements(derivation.kernel, {"m": 37 * 4})
    assert elements.is_injective() and elements.range().is_equal(
        islpy.Set("{ [i, j] : 1000 <= i < 1148 and 1000 <= j < 1164 }")
    )


def matmuls_by_core(derivation):
    events = stepping.trace(derivation.kernel, {})
    return Counter(event.core for event in events if isinstance(event.statement, ir.Matmul))


def test_triangular_work_is_balanced():
    gpu = replace(generic_mesh((1, 6)), multicast=False)
    counts = matmuls_by_core(derive(tk.attention(1, 1, 96, causal=True), gpu))
    assert len(counts) == 6 and len(set(counts.values())) == 1


def test_idle_cores_do_no_arithmetic():
    counts = matmuls_by_core(derive(tk.gemm(20, 20, 8), generic_mesh((4, 4)), {"rows": [1], "columns": [0]}))
    assert sum(counts.values()) == 5 * 5 * 2


def first_blocks(mapping):
    """The blocks that core (0, 1) writes, in order."""
    derivation = tk.verified(tk.gemm(16, 16, 4), generic_mesh((2, 2)), mapping, reprint=False)
    stores = (e for e in stepping.trace(derivation.kernel, {}) if e.kind == "copy" and e.core == (0, 1))
    return [
        tuple(at // 4 for at in e.accesses[1].origin) for e in stores if isinstance(e.accesses[1].memory, ir.Tensor)
    ]


def test_the_user_may_choose_axes_order_and_blocking():
    plain = {"rows": 1, "columns": 0, "order": "rows", "blocked": False}
    assert first_blocks(plain) == [(0, 1), (0, 3), (2, 1), (2, 3)]
    assert first_blocks(plain | {"order": "columns"}) == [(0, 1), (2, 1), (0, 3), (2, 3)]
    assert first_blocks(plain | {"blocked": True}) == [(0, 2), (0, 3), (1, 2), (1, 3)]
    assert first_blocks(plain | {"rows": 0, "columns": 1}) == [(1, 0), (3, 0), (1, 2), (3, 2)]
    assert first_blocks({"rows": (1, 0), "columns": (1, 0), "blocked": False}) == [(0, 1), (1, 1), (2, 1), (3, 1)]


def test_the_user_may_choose_the_grid_or_a_runner_up():
    tiled = tk.gemm(32, 32, 8)
    assert derive(tiled, generic_mesh(), {"grid": (2, 4)}).kernel.launches[0].grid == (2, 4)
    summaries = [candidate.summary for candidate in derive(tiled, generic_mesh((4, 4))).candidates()]
    assert len(set(summaries)) == len(summaries) > 1
    assert tk.verified(tiled, mapping={"candidate": 2}).summary == summaries[1]


@pytest.mark.parametrize(
    ("mapping", "error", "words"),
    [
        ({"rows": [2]}, cl.ArgumentError, "axes 0 to 1"),
        ({"rows": [0], "columns": [0, 1]}, cl.ArgumentError, "an axis twice"),
        ({"rows": "x"}, cl.ArgumentError, "holds integers"),
        ({"grid": (9, 1)}, cl.CapacityError, "does not fit the generic mesh"),
        ({"grid": (0, 1)}, cl.ArgumentError, "two positive integers"),
        ({"order": "diagonal"}, cl.ArgumentError, '"rows" or "columns"'),
        ({"share": 1}, cl.ArgumentError, "True or False"),
        ({"split": 0}, cl.ArgumentError, "a number of parts"),
        ({"split": 2.0}, cl.ArgumentError, "a number of parts"),
        ({"candidate": 0}, cl.ArgumentError, "counts from 1"),
        ({"candidate": 99}, cl.ArgumentError, "there are only"),
        ({"colums": [0]}, cl.ArgumentError, "no field 'colums'"),
        (3, cl.ArgumentError, "is a dict such as"),
    ],
)
def test_a_bad_mapping_is_refused(mapping, error, words):
    with pytest.raises(error, match=words):
        derive(tk.gemm(8, 8, 8), generic_mesh(), mapping)


@pytest.mark.parametrize("sizes", [(0, 8, 8), (8, 8, 0), (1, 1, 1)])
def test_empty_and_single_blocks(sizes):
    tk.verified(tk.gemm(*sizes))


def test_two_negative_extents_are_no_blocks():
    n, out, tile = ir.Var("n"), tk.tensor("out", 4), tk.buffer("tile", 4)
    tiled = tk.kernel((out,), [ex.sub(n, 3)] * 2, [tk.clear(tile), tk.store(tile, out, [0])], [n])
    assert tk.verified(tiled, mapping={"rows": (0, 1)}, scalars={"n": 1}, reprint=False).traffic({"n": 1}) == (0, 0)


def test_size_does_not_limit_the_search():
    size = 1 << 24
    derivation = derive(tk.gemm(size, size, size, 128, 128, 128), find_mesh("n150"))
    assert derivation.kernel.launches[0].grid == (9, 8)
    assert derivation.traffic()[1] == size * size * 4


def test_a_dynamic_size_may_be_short_on_a_mesh_without_caches():
    """Distributing the rows alone would multicast best, and leave all but two cores without a block."""
    a, b = np.ones((128, 768), np.float32), np.ones((768, 3072), np.float32)
    dynamic = cl.view(product_kernel.using(mesh="n150"), a, b, None, None, "", "float32", False, True, (64, 64, 128, 2))
    assert dynamic.cycles < 1.5 * cl.view(gemm.using(mesh="n150"), a, b, 64, 64, 128, stages=2).cycles
