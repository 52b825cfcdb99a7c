"""Following tiles, against the values that the interpreter really moves."""

import json
import random
from itertools import combinations

import ml_dtypes
import numpy as np
import pytest
from faulty_kernels import arguments, broadcast
from viewed_kernels import attended, product, summa

import corelane as cl
import corelane.tile as T
from corelane.cli import main
from corelane.dataflow import stepping
from corelane.inspection.checking import first_launch
from corelane.runtime.driver import verdicts
from corelane.runtime.targets.interpreter import watch
from corelane.viewer import layout
from corelane.viewer.provenance import Provenance
from examples.matmul import matmul
from examples.summa import by_gathering, by_hand


def journeys_of(view):
    (scene,) = view._study.scenes
    steps = scene.journeys.steps(scene.stage.schedule.events)
    return {tile.name.strip("`"): found for tile, found in steps.items()}


@pytest.mark.parametrize("name", ["shared loads", "semaphores", "pipes", "gathers"])
def test_a_slot_holds_the_very_values_of_the_tile_that_it_is_said_to(name):
    rng = np.random.default_rng(0)
    a, b, out = rng.standard_normal((3, 128, 128), np.float32)
    sizes, placed = (128, 128, 128, 32, 32, 32), {"out_idx": 2, "target": "sunmmio"}
    launch = {
        "shared loads": lambda: first_launch(matmul.using(grid=(2, 2)), a, b, out, 32, 32, 32),
        "semaphores": lambda: first_launch(broadcast, a[:, :32].copy(), out[:, :96].copy()),
        "pipes": lambda: first_launch(T.compile(by_hand(*sizes), **placed), a, b),
        "gathers": lambda: first_launch(T.compile(by_gathering(*sizes), **placed), a, b),
    }[name]()
    kernel, provenance, checked = launch.compiled.kernel, Provenance(), 0
    arrays, scalars = verdicts.copies(kernel, launch.tensors, {}), stepping.named_scalars(kernel, launch.scalars)
    for event, values in watch(kernel, kernel.launches[0], arrays, scalars):
        provenance.follow(event)
        if event.kind in ("compute", "copy", "send"):
            read = [values(access) for access in event.accesses if access.mode == "read"]
            for tile, _ in provenance.handled[event]:
                if tile.place is not None and tile.place.mode == "read":
                    checked += 1
                    assert any(np.isin(values(tile.place), block).all() for block in read), tile.name
    assert checked >= 16


def test_a_journey_goes_from_dram_through_each_core_and_slot_in_order():
    steps = journeys_of(cl.view(broadcast, *arguments()))["x[64:96, 0:32]"]
    way = [(step.event.core[1], step.text) for step in steps if step.event.core != (0, 1)]
    assert way[0][1].startswith("reads it from DRAM bank") and way[0][1].endswith("to slot 0 of `blocks`")
    assert way[1] == (0, "copies it from slot 0 of `blocks` to slot 0 of `blocks` on cores (0, 1:3)")
    assert [text.split()[0] for core, text in way if core == 2] == ["pushes", "waited", "writes", "pops"]
    assert steps[0].end <= steps[1].start < steps[1].end <= min(s.start for s in steps if s.event.core == (0, 2))
    assert "x.block(n, 0)" in steps[0].event.statement.span.excerpt()


def test_a_placed_tile_is_named_in_the_authors_indices_and_comes_from_its_owner():
    steps = journeys_of(summa())["A[160:192, 224:256]"]
    assert steps[0].event.core == (2, 3) and {step.event.core for step in steps} == {(2, n) for n in range(4)}
    assert {step.sender for step in steps if step.text.startswith("receives")} == {(2, 3)}


def test_every_transfer_in_the_trace_names_its_block_sender_and_receivers(tmp_path):
    product(mesh="n150", size=64, block=32).save(tmp_path / "trace.json")
    records = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    transfers = [record["args"] for record in records if record["ph"] == "b"]
    assert all({"block", "from", "to", "line"} <= one.keys() for one in transfers)
    ends = [(one["from"], one["to"]) for one in transfers if one["block"] == "a[32:64, 0:32]"]
    assert (
        ends[0][0].startswith("DRAM bank") and {*ends[1]} == {"core (1, 0)", "core (1, 1)"} and ends[0][1] == ends[1][0]
    )
    assert sum(one["block"].startswith("out[") for one in transfers) == 4


@cl.kernel(grid=(1, 2))
def logarithms(x, middle, out):
    @cl.compute
    def first():
        for i in cl.parallel(4):
            middle[cl.core()[1], i] = cl.math.log(x[cl.core()[1], i])

    cl.next_launch()

    @cl.compute
    def second():
        for i in cl.parallel(4):
            out[cl.core()[1], i] = middle[1 - cl.core()[1], i] * 0


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
@pytest.mark.parametrize(
    ("value", "found"),
    [
        (1, []),
        (-1, [(0, 1, "puts a NaN in `middle`")]),
        (0, [(0, 1, "puts an infinity in `middle`"), (1, 0, "puts a NaN in `out`")]),
        (np.nan, [(0, 1, "reads a NaN that `x[1, 0:4]` held")]),
    ],
)
def test_the_first_step_with_a_nan_or_an_infinity_is_found(dtype, value, found):
    x, out = np.ones((2, 4), dtype), np.full((2, 4), np.nan, dtype)
    x[1, 2] = value
    view = cl.view(logarithms, x, out.copy(), out)
    got = [(one.launch, one.event.core[1], one.text.split(", from")[0]) for one in view._study.appearances]
    assert got == found and ("finite" in str(view)) == bool(found) and np.isnan(out).all()


def test_an_overflow_is_traced_past_a_masks_own_infinities():
    infinity, nan = attended(huge=True)._study.appearances
    assert "T.gemm(queries, keys" in infinity.event.statement.span.excerpt() and infinity.execution == 1
    assert nan.event.core == infinity.event.core and nan.reaches == "`out[0, 1, 64:96, 0:32]`"


@pytest.mark.parametrize("seed", range(10))
def test_no_arc_of_a_diagram_crosses_a_node(seed):
    rng = random.Random(seed)
    levels = {node: node % 5 if node < 5 else rng.randrange(5) for node in range(12)}
    pairs = [pair for pair in combinations(levels, 2) if levels[pair[0]] != levels[pair[1]]]
    drawing = layout.Layout(levels, rng.choices(pairs, k=16))
    for route in map(np.array, drawing.routes):
        points = np.linspace(route[:-1], route[1:], 20).reshape(-1, 1, 2)
        inside = abs(points - list(drawing.centres.values())) < (layout.WIDE / 2 - 0.1, layout.TALL / 2 - 0.1)
        assert not inside.all(-1).any() and (route >= 0).all() and (route <= (drawing.width, drawing.height)).all()


@pytest.mark.slow
def test_a_large_kernels_values_are_looked_at_only_when_asked(tmp_path, capsys):
    (script := tmp_path / "large.py").write_text(
        "import numpy as np\nfrom examples.matmul import matmul\n"
        "a, b, out = np.ones((3, 1024, 1024), np.float32)\nmatmul(a, b, out, 128, 128, 128)\n"
        "a[300, 5] = np.nan\nmatmul(a, b, out, 128, 128, 128)\n"
    )
    for flags in ([], ["--values"]):
        assert main(["view", *flags, "-o", str(tmp_path / "view.html"), str(script)]) == 0
        assert ("reads a NaN that `a[256:384, 0:128]` held" in capsys.readouterr().out) == bool(flags)
