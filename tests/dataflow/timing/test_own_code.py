"""On a Tenstorrent mesh, the model times the code that our back end emits."""

import json
from contextlib import suppress
from itertools import pairwise

import numpy as np
import pytest
from channel_kernels import CASES, arguments
from fuzz.campaign import generate
from fuzz.worker import Unsuitable

import corelane as cl
from benchmarks import own_code
from benchmarks.own_code_kernels import HALF, TUNED, UNSEEN, atomic_sums, normal
from corelane.dataflow.timing import predict
from corelane.dataflow.timing.breakdown import Breakdown
from corelane.viewer.study import Study
from examples.matmul import matmul


def studied(case, target="wormhole"):
    launches = []
    own_code.run(case, target, launches.append, on_host=True)
    return Study(launches[0])


def is_consistent(prediction):
    for stage in prediction.stages:
        schedule = stage.schedule
        assert all(start <= end for start, end in zip(schedule.start, schedule.end, strict=True))
        assert all(movement.start <= movement.end <= schedule.cycles for movement in schedule.transfers.movements)
        path = Breakdown(schedule).critical_path
        assert all(a.end == b.start for a, b in pairwise(path))
        assert not path or (path[0].start, path[-1].end) == (0, schedule.cycles)
    return prediction.back_end is not None and max(prediction.bounds.values()) <= prediction.cycles


def against_wolfpine(case, target="wormhole"):
    pairs = zip(own_code.predicted(case, target), own_code.simulated(case, target), strict=True)
    return [ours / theirs for (_, ours), theirs in pairs]


@pytest.fixture
def cost_model(monkeypatch):
    for variable in ("CORELANE_WORMHOLE", "CORELANE_BLACKHOLE"):
        monkeypatch.setenv(variable, "wolfpine")
    monkeypatch.setenv("TT_SIM_COST_MODEL", "1")


@pytest.mark.slow
@pytest.mark.parametrize("target", ["wormhole", "blackhole"])
def test_predictions_agree_with_wolfpine(cost_model, target):
    names = ("one tile", "transpose, float32", "rows off a tile", "matmul, 1 core", "column sums", "single elements")
    ratios = [ratio for name in names for ratio in against_wolfpine(TUNED[name], target)]
    assert np.median(np.abs(np.subtract(ratios, 1))) < 0.3 and min(ratios) > 0.5 and max(ratios) < 2


@pytest.mark.parametrize(
    ("name", "cause", "source"),
    [
        ("transpose, float32", "rearranges `blocks` cell by cell", "formula(block)"),
        ("scan", "scan cell by cell", "cumsum"),
        ("rows off a tile", "the copy of `x` goes in short runs", "cl.copy(x[n]"),
        ("columns off a tile", "the copy of `x` is shifted", "cl.copy(x[n]"),
        ("product in float32", "outer products", "x @ x"),
        ("a mover's arithmetic", "floats in software", "* 3 + 1"),
        ("single elements", "a trip over the network", "out[n] = x[n]"),
        ("atomic sums", "take turns", "cl.parallel"),
    ],
)
def test_each_slow_path_is_named_at_its_line(name, cause, source):
    prediction = studied(TUNED[name]).prediction
    line = prediction.slow_lines[0]
    assert cause in line.cause and source in line.span.excerpt() and line.remedy and line.share > 0.4
    assert is_consistent(prediction)
    assert prediction.cycles > predict(prediction.kernel, prediction.mesh).cycles


@pytest.mark.parametrize("name", ["exp", "transpose, bfloat16", "matmul, 2 x 2", "tensors in compute"])
def test_whole_tiles_are_not_slow(name):
    assert studied(TUNED[name]).prediction.slow_lines == []


def test_slow_lines_are_in_the_summary_and_the_trace(tmp_path):
    view = cl.View(studied(TUNED["reshape"]))
    view.save(tmp_path / "trace.json")
    about = json.loads((tmp_path / "trace.json").read_text())["otherData"]
    first = about["slow_lines"][0]
    assert about["version"] == 1 and first["line"].startswith("own_code_kernels.py:")
    assert f"{first['line']}: {first['share']:.0%} of the time: {first['cause']}. {first['remedy']}" in str(view)


def test_only_the_blocks_at_a_ragged_edge_are_copied_in_runs():
    @cl.kernel(grid=(1, 1), mesh="n150")
    def through(x):
        @cl.datamovement
        def move():
            block = cl.empty((32, 32), x.dtype)
            for n in range(3):
                cl.copy(x.block(n, 0), block, pad=1).wait()
                cl.copy(block, x.block(n, 0)).wait()

    schedule = cl.view(through, normal(90, 32))._study.prediction.stages[0].schedule
    writes = [event for event in schedule.events if event.kind == "copy"][1::2]
    assert [schedule.code.requests(event).packets for event in writes] == [1, 1, 4]  # one for each face


def test_a_shared_load_goes_to_each_side_of_its_sender_in_turn_on_both_networks():
    square = [np.empty((96, 96), HALF) for _ in range(3)]
    schedule = cl.view(matmul.using(mesh="n150", grid=(3, 3)), *square, 32, 32, 96)._study.prediction.stages[0].schedule
    sent = [one for one in schedule.transfers.movements if one.sources == ((1, 1),) and one.event.kind == "shared_load"]
    row, column = ([one for one in sent if one.network == network] for network in (0, 1))
    assert [one.targets for one in row] == [((1, 0),), ((1, 2),)] and row[0].end <= row[1].start
    assert [one.targets for one in column] == [((0, 1),), ((2, 1),)] and column[0].start < row[1].end


def test_cores_take_turns_at_atomics():
    one, nine = (
        cl.view(atomic_sums.using(grid=grid, mesh="n150"), normal(4, 32, 32, dtype="f"), normal(32, 32, dtype="f"), 4)
        for grid in ((1, 1), (3, 3))
    )
    assert nine.cycles > 6 * one.cycles


def test_a_file_keeps_its_own_arithmetic_and_a_refused_kernel_is_said_to_be(tmp_path):
    def timed(text):
        (path := tmp_path / f"{len(text)}.toml").write_text(f'version = 1\nbase = "n150"\n{text}')
        return cl.view(matmul.using(mesh=str(path), grid=(2, 2)), *(normal(64, 64) for _ in range(3)), 32, 32, 32)

    assert timed("[cores]\ndisabled_rows = [3]")._study.prediction.back_end
    other = timed('[compute]\nbf16 = "2048 FLOP/cycle"')._study.prediction
    assert other.back_end is None and other.cycles == predict(other.kernel, other.mesh).cycles

    @cl.kernel(grid=(1, 1), mesh="n150")
    def wide(x):
        large = cl.Semaphore(1 << 40)

        @cl.datamovement
        def wait():
            large.wait_at_least(1)

    assert "not our code for it, which refuses: a semaphore on Wormhole has 32 bits" in str(cl.view(wide, normal(1)))


@pytest.mark.slow
def test_every_kind_of_channel_is_timed_consistently():
    for kernel, grid in CASES.values():
        assert is_consistent(cl.view(kernel.using(mesh="n150"), *arguments(grid))._study.prediction)


@pytest.mark.slow
def test_every_benchmarked_kernel_is_timed_consistently():
    for case in (*TUNED.values(), *UNSEEN.values()):
        assert is_consistent(studied(case, "blackhole").prediction)


@pytest.mark.parametrize("kind", ["compute", "movement", "formats", "indexing"])
@pytest.mark.parametrize("seeds", [range(1), pytest.param(range(1, 7), marks=pytest.mark.slow)], ids=["one", "more"])
def test_random_programs_are_timed_consistently(kind, seeds):
    for seed in seeds:
        case = generate(kind, seed)
        with suppress(Unsuitable):
            prediction = studied(case.check).prediction
            assert is_consistent(prediction) or "refuses" in " ".join(prediction.assumptions)
