"""What cores give each other in place of reading it: forwarded tiles, halos and shifts. And what a block reads once."""

import random
from dataclasses import replace
from pathlib import Path

import pytest
import tile_kernels as tk
from random_tile_programs import random_mapping, seeds
from tile_kernels import (
    at,
    buffer,
    bx,
    cannon,
    fill,
    load,
    plus,
    stencil,
    store,
    taps,
    tensor,
    verified,
)

from corelane.cli import main
from corelane.dataflow import ir
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import walk
from corelane.dataflow.machine.mesh import find_mesh, generic_mesh
from corelane.dataflow.timing import predict
from corelane.polyhedral import derive
from corelane.runtime.driver.session import PROCESS

BOTH_AXES = {"rows": [1], "columns": [0], "exchange": True, "blocked": False}


def linked(*grid):
    return replace(generic_mesh(grid), private_caches=False)


def found(derivation, kind):
    return walk.find([program.body for program in derivation.kernel.launches[0].programs], kind)


def machine(tmp_path, text):
    (path := tmp_path / "chip.toml").write_text(f'version = 1\nbase = "n150"\n{text}')
    return find_mesh(str(path))


def test_with_halos_each_cell_is_read_once():
    derivation = verified(stencil(12, 16), linked(3, 4), BOTH_AXES)
    assert (
        derivation.traffic()[0] == 12 * 16 * 4 < derive(stencil(12, 16), linked(3, 4), {"exchange": False}).traffic()[0]
    )


@pytest.mark.parametrize("seed", seeds(3, 30))
def test_random_windows(seed):
    rng = random.Random(seed)
    height, width = rng.randint(1, 20), rng.randint(1, 20)
    scalars = {"n": width} if rng.random() < 0.3 else {}
    tile, before, after = ((rng.randint(low, 4), rng.randint(low, 4)) for low in (1, 0, 0))
    mesh = linked(rng.randint(1, 4), rng.randint(1, 4))
    mapping = rng.choice([BOTH_AXES, random_mapping(rng, mesh, 2) | {"exchange": True}])
    verified(
        stencil(height, ir.Var("n") if scalars else width, tile, before, after),
        mesh,
        mapping,
        scalars,
        reprint=seed % 3 == 0,
    )


def test_a_stencil_that_updates_its_input_exchanges_nothing():
    tiled = stencil(12, 12)
    assert not found(derive(tiled, linked(3, 3), BOTH_AXES, aliased=frozenset({"x", "out"})), ir.Send)


@pytest.mark.parametrize("sign", [1, -1])
def test_cannon_reads_each_tile_once(sign):
    derivation = verified(cannon(3, sign), linked(3, 3), BOTH_AXES, reprint=sign == 1)
    assert derivation.traffic()[0] == 2 * 12 * 12 * 4 and not found(derivation, ir.SharedLoad)


def test_shifts_go_the_way_that_the_torus_runs():
    turned = [
        derive(cannon(8, sign, side=64), find_mesh("n150"), BOTH_AXES).summary.count("mirrored") for sign in (1, -1)
    ]
    assert turned == [2, 0]


@pytest.mark.parametrize("seed", seeds(2, 12))
def test_random_shifts(seed):
    rng = random.Random(seed)
    mesh = rng.choice([linked(rng.randint(1, 4), rng.randint(1, 4)), replace(find_mesh("n150"), grid=(3, 4))])
    mapping = rng.choice([BOTH_AXES, random_mapping(rng, mesh, 2) | {"exchange": True}])
    verified(cannon(rng.randint(1, 6), rng.choice([1, -1]), rng.randint(1, 5)), mesh, mapping, reprint=False)


@pytest.mark.parametrize("seed", seeds(2, 20))
def test_random_forwarding(seed):
    rng = random.Random(seed)
    mesh = linked(rng.randint(1, 4), rng.randint(1, 4))
    heads = tk.attention(1, 4, rng.randint(1, 20), group=rng.choice([1, 4]), causal=rng.random() < 0.6)
    tiled = rng.choice([tk.gemm(rng.randint(1, 26), rng.randint(1, 26), 10, stages=rng.randint(0, 2)), heads])
    mapping = random_mapping(rng, mesh, len(tiled.launches[0].blocks)) | {"share": True, "forward": True}
    assert not found(verified(tiled, mesh, mapping, reprint=seed % 3 == 0), ir.SharedLoad)


@pytest.mark.slow
def test_a_mesh_without_multicast_forwards(tmp_path):
    mesh, tiled = machine(tmp_path, "[network]\nmulticast = false"), tk.gemm(512, 512, 1024, 64, 64, 128)
    passed, alone = derive(tiled, mesh), derive(tiled, mesh, {"forward": False})
    assert found(passed, ir.Send) and not found(passed, ir.SharedLoad) + found(alone, (ir.Send, ir.SharedLoad))
    assert predict(passed.kernel, mesh).cycles < 0.75 * predict(alone.kernel, mesh).cycles


@pytest.mark.parametrize("seed", seeds(2, 20))
def test_random_convolutions(seed):
    rng = random.Random(seed)
    mesh, tiled = (
        linked(rng.randint(1, 3), rng.randint(1, 3)),
        taps(rng.randint(1, 7), rng.randint(1, 20), rng.choice([4, 12]), seed % 2),
    )
    mapping = random_mapping(rng, mesh, 3) | {"resident": True, "exchange": True}
    verified(tiled, mesh, mapping, reprint=seed % 3 == 0)


@pytest.mark.parametrize("flat", [False, True])
def test_overlapping_taps_are_cut_from_one_frame(flat):
    derivation = verified(taps(9, 8, flat=flat), linked(3, 3), {"exchange": True, "share": True}, reprint=False)
    assert derivation.traffic()[0] == (9 * 8 * 4 + 9 * 4 * 4) * 4


def test_a_frame_with_a_halo_stays_for_all_the_filters():
    tiled, mapping = taps(9, 8, 12), {"rows": [1], "columns": [1], "exchange": True, "share": True}
    assert verified(tiled, linked(3, 3), mapping, reprint=False).traffic()[0] == (9 * 8 * 4 + 9 * 4 * 12) * 4


@pytest.mark.parametrize("changed", [False, True])
def test_two_reads_of_one_tile_are_one_load_unless_a_buffer_changes(changed):
    x, out, first, second = tensor("x", 3, 4), tensor("out", 3, 4), buffer("first", 4), buffer("second", 4)
    total, doubled = buffer("total", 4), [fill(first, lambda i: plus(at(first, i), at(first, i)))] * changed
    body = [
        load(x, (bx, 0), first),
        *doubled,
        load(x, (bx, 0), second),
        fill(total, lambda i: plus(at(first, i), at(second, i))),
    ]
    assert verified(tk.kernel((x, out), [3], [*body, store(total, out, (bx, 0))])).traffic()[0] == 48 * (1 + changed)


FAULTS = '[cores]\ndisabled_rows = [3]\n[network]\nslow_links = [{{ between = {}, link = "2 B/cycle" }}]'


def test_a_mapping_works_round_a_slow_link(tmp_path):
    mesh, tiled = machine(tmp_path, FAULTS.format([[2, 3], [2, 4]])), tk.gemm(512, 512, 1024, 64, 64, 128)
    aware, unaware = derive(tiled, mesh), derive(tiled, find_mesh("n150"))
    assert predict(aware.kernel, mesh).cycles < 0.8 * predict(unaware.kernel, mesh).cycles


@pytest.mark.parametrize("seed", seeds(1, 12))
def test_random_faults(seed, tmp_path):
    rng = random.Random(seed)
    row, column = rng.randint(1, 3), rng.randint(1, 3)
    link = [[row, column], rng.choice([[row + 1, column], [row, column + 1]])]
    text = FAULTS.format(link).replace("[cores]", "[cores]\ngrid = [5, 4]").replace("2 B/", "0.01 B/")
    tiled = rng.choice([tk.gemm(16, 16, 12), tk.gemm(4, 8, 200), stencil(16, 16), cannon(4)])
    verified(tiled, machine(tmp_path, text), {"forward": rng.choice([None, True])}, reprint=seed % 3 == 0)


def test_a_flattened_grid_of_dynamic_width_shares():
    m, n = ir.Var("m"), ir.Var("n")
    for sizes in ({"m": 9, "n": 21}, {"m": 5, "n": 0}):
        derivation = verified(tk.gemm(m, n, 6, flat=True), scalars=sizes, reprint=False)
        assert {shared.src.memory.name for shared in found(derivation, ir.SharedLoad)} == {"A", "B"}


def test_composition_finds_groups_that_no_axis_shows():
    """Blocks read alike in runs of 4 that start at 2, so each aligned pair of cores does."""
    x, out, tile = tensor("x", 9, 4), tensor("out", 16, 4), buffer("tile", 4)
    body = [load(x, (ex.floordiv(ex.add(bx, 2), 4), 0), tile), store(tile, out, (bx, 0))]
    derivation = verified(tk.kernel((x, out), [16], body), generic_mesh((1, 8)), {"blocked": False})
    assert [shared.group.columns for shared in found(derivation, ir.SharedLoad)] == [ex.index(2)]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["tile_cannon", "tile_halo", "tile_split_k"])
def test_the_examples_communicate_and_check_themselves(name, target, capsys, tmp_path, monkeypatch):
    monkeypatch.setattr(PROCESS, "defaults", PROCESS.defaults)  # the command changes them
    script = str(Path(__file__).parents[3] / "examples" / f"{name}.py")
    assert main(["run", "--target", target, script]) == 0 and "Passed" in capsys.readouterr().out
    assert main(["view", "-o", str(tmp_path / "page.html"), script]) == 0
    assert "_pipe" in (tmp_path / "page.html").read_text()
