"""Measured runs on the host. No test here depends on how fast or how busy the machine is."""

import functools
import json
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from channel_kernels import CASES, arguments
from commands import in_process
from measured_kernels import (
    check_consistent,
    doubled_in_place,
    line_of,
    planted,
    product,
    schedule_of,
    slices,
    work_by_place,
)

import corelane as cl
import corelane.tile as T
from corelane.codegen.host.compiler import compile_kernel
from corelane.codegen.host.cpu import find_cpu
from corelane.codegen.host.stamps import StampedProgramCode
from corelane.codegen.llvm.stamps import LOGS
from corelane.dataflow.passes.manager import PassContext
from corelane.dataflow.passes.marks import note_origins
from corelane.runtime import cache
from corelane.runtime.targets import recordings
from corelane.runtime.targets.registry import TARGETS

rng = np.random.default_rng(0)
PRODUCT = cl.kernel(product, grid=(2, 2))
PLANTED = cl.kernel(planted, grid=(2, 2))


def operands(size=32, inner=32, steps=5):
    a, b = (rng.standard_normal(shape, np.float32) for shape in ((2 * size, steps * inner), (steps * inner, 2 * size)))
    return a, b, np.full((2 * size, 2 * size), np.nan, np.float32), size, inner


@pytest.fixture(scope="module")
def measured():
    return cl.view(PRODUCT, *operands(), measure=True)


def test_a_planted_slowdown_is_found_at_its_line_and_core(tmp_path):
    """It is milliseconds beside microseconds, and the quickest of several runs is kept."""
    x = rng.random((64, 128), np.float32)
    view = cl.view(PLANTED, x, np.empty_like(x), 1, 0, 3000, measure=True)
    line = line_of(planted, "planted")
    assert work_by_place(slices(view, tmp_path)).most_common(1)[0][0] == ((1, 0), line)
    named = str(view).partition("slow cores\n")[2].splitlines()[0]
    assert "`work` on core (1, 0)" in named and named.endswith(line)


def test_every_step_has_a_stamp_and_its_event(measured, tmp_path):
    counts = Counter((step["program"], step["name"].split()[0]) for step in slices(measured, tmp_path))
    assert counts["multiply", "multiplies"] == 4 * 5 and counts["read", "puts"] == counts["multiply", "packs"] == 4 * 10
    assert schedule_of(measured).is_whole and len(schedule_of(measured).events) > 4 * 5 * 11
    check_consistent(measured)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["send first", "signal between sends", "relayed broadcast", "moving sender"])
def test_cores_that_talk_give_a_consistent_run(name):
    kernel, grid = CASES[name]
    view = cl.view(kernel, *arguments(grid), measure=True)
    assert schedule_of(view).is_whole and view.html()
    check_consistent(view)


def test_it_is_labelled_as_measured(measured, tmp_path):
    text = str(measured)
    assert "measured time" in text and "an ordinary call" in text and "predicted" not in text
    assert measured.seconds == measured.cycles / 1e9 > 0
    assert '"kind":"measured"' in measured.html() and '"kind":"predicted"' not in measured.html()
    measured.save(tmp_path / "still.svg")
    assert "measured time" in (tmp_path / "still.svg").read_text()


@pytest.mark.slow
def test_it_stands_beside_the_prediction_of_a_real_chip(tmp_path):
    view = cl.view(cl.kernel(product, grid=(2, 2), mesh="wormhole"), *operands(), measure=True)
    html, text = view.html(), str(view)
    assert html.index('"kind":"measured"') < html.index('"kind":"predicted"')
    assert text.count("predicted time") == 1  # a CPU's time is not set against a Wormhole's
    view.save(tmp_path / "both.json")
    assert json.loads((tmp_path / "both.json").read_text())["otherData"]["times"].startswith("measured and predicted")


def test_stamps_keep_the_fast_paths_and_an_elided_copy_says_so(measured, tmp_path):
    job = PRODUCT.lower(*operands()).compiled.job()
    noted = replace(note_origins(job.kernel, PassContext()), scalars=(LOGS,))
    plain, stamped = (
        compile_kernel(*each)
        for each in (
            (job.kernel, job.aliased, find_cpu(), False),
            (noted, job.aliased, find_cpu(), False, StampedProgramCode),
        )
    )
    assert (stamped.notes, stamped.launches) == (plain.notes, plain.launches)
    assert "holds references" in "".join(plain.notes) and "computed in `out` itself" in "".join(plain.notes)
    names = {step["name"] for step in slices(measured, tmp_path)}
    assert "puts a reference to a block of `a` in `left`, and copies nothing" in names
    assert "multicasts it" not in measured.html() and "multicasts it" in cl.view(PRODUCT, *operands()).html()
    assert "copies only those blocks of `done` that were not computed in `out` itself" in names


@pytest.mark.slow
@pytest.mark.parametrize("name", ["host", "cuda", "wormhole"])
def test_noting_origins_changes_no_code(name):
    target = TARGETS[name]
    job = cl.kernel(product, grid=(2, 2), target=name).lower(*operands()).compiled.job()
    noted = replace(job, kernel=note_origins(job.kernel, PassContext()))
    assert target.build(noted, listings=False).files == target.build(job, listings=False).files


@pytest.mark.slow
def test_an_ordinary_launch_is_unchanged_by_a_measured_one(tmp_path, monkeypatch):
    kernel, given, kept = cl.kernel(product, grid=(2, 2)), operands(steps=3), []
    for measure in (False, True):
        monkeypatch.setenv("CORELANE_CACHE_DIR", str(tmp_path / str(measure)))
        compiled = cl.kernel(product, grid=(2, 2)).lower(*given).compiled
        if measure:
            cl.view(kernel, *given, measure=True)
        kept.append(compiled.artifact(compiled.job()).files["o"])
    assert kept[0] == kept[1] and b"clock_gettime" not in kept[0]
    cached = (cache.fetch(path.stem).files["o"] for path in cache.folder().glob("*.zip"))
    assert not any(b"stamp" in code for code in cached)
    kernel(*given)
    np.testing.assert_allclose(given[2], given[0] @ given[1], atol=1e-4)


def test_tensors_are_left_as_they_were_and_nothing_is_printed(capsys):
    whole = rng.standard_normal((64, 128), np.float32)
    before = whole.copy()
    cl.view(cl.kernel(doubled_in_place, grid=(2, 2)), whole[::-1, 32:96], measure=True)
    assert np.array_equal(whole, before) and capsys.readouterr().out == ""


@pytest.mark.slow
def test_every_run_starts_from_the_given_values_and_keeps_their_overlap():
    @cl.kernel(grid=(1, 1))
    def once(flags, same):
        @cl.datamovement
        def flip():
            assert flags[0] == 7
            flags[0] = 8
            assert same[0] == 8

    flags = np.array([7], np.int32)
    assert cl.view(once, flags, flags, measure=True).seconds > 0 and flags[0] == 7
    with pytest.raises(cl.DeviceError, match=r"test_measure\.py"):
        assert cl.view(once, flags, flags.copy(), measure=True).seconds


@pytest.mark.slow
def test_a_long_run_keeps_its_totals_and_says_what_was_left_out(monkeypatch, tmp_path):
    monkeypatch.setattr(recordings, "STAMPS", 100)
    x = rng.random((64, 64 * 40), np.float32)
    view = cl.view(PLANTED, x, np.empty_like(x), 0, 1, 200, measure=True)
    logs = view._shown[0].recording.launches[0].logs
    kept, every = sum(len(log.marks) for log in logs), 12 + 4 * 40 * 10 + 40 * 200
    assert kept <= 100 + 12 * recordings.LEAST_RECORDS
    assert f"Only the first {kept:,} of {every:,} stamps were kept" in str(view) and "only for the first" in str(view)
    assert work_by_place(slices(view, tmp_path)).most_common(1)[0][0] == ((0, 1), line_of(planted, "planted"))
    check_consistent(view)
    assert view.html()


@pytest.mark.slow
def test_a_kernel_that_data_steers_is_timed_to_its_end(tmp_path):
    @cl.kernel(grid=(1, 2))
    def counted(counts, x, out):
        blocks, column = cl.CircularBuffer((8, 8), x.dtype), cl.core()[1]

        @cl.datamovement
        def read():
            for k in range(counts[column]):
                with blocks.reserve() as block:
                    cl.copy(x.block(column, k), block).wait()

        @cl.datamovement
        def write():
            for k in range(counts[column]):
                with blocks.wait() as block:
                    cl.copy(block, out.block(column, k)).wait()

    x = rng.random((16, 64), np.float32)
    view = cl.view(counted, np.array([3, 7], np.int32), x, np.empty_like(x), measure=True)
    copies = Counter(step["core"] for step in slices(view, tmp_path) if step["name"].startswith("copies"))
    assert copies == {(0, 0): 3, (0, 1): 7} and view.html()
    check_consistent(view)


@pytest.mark.slow
def test_a_tile_program_with_two_launches(tmp_path):
    @T.jit
    def twice(x):
        x: T.Tensor((64, 64), T.float32)
        middle, out = T.empty((64, 64), "float32"), T.empty((64, 64), "float32")
        with T.Kernel(2, 2) as (i, j):
            for p, q in T.Parallel(32, 32):
                middle[i * 32 + p, j * 32 + q] = x[i * 32 + p, j * 32 + q] * 2
        with T.Kernel(2, 2) as (i, j):
            for p, q in T.Parallel(32, 32):
                out[i * 32 + p, j * 32 + q] = middle[63 - j * 32 - q, i * 32 + p] + 1
        return middle, out

    view = cl.view(twice, rng.random((64, 64), np.float32), measure=True)
    ends = max(step["ts"] + step["dur"] for step in slices(view, tmp_path))
    assert ends == pytest.approx(view.seconds * 1e6, abs=0.01)
    check_consistent(view)


@pytest.mark.slow
def test_the_keyword_is_the_kernels_if_it_has_one_of_that_name():
    @cl.kernel(grid=(1, 1))
    def fill(out, measure):
        @cl.datamovement
        def write():
            out[0] = measure

    out = np.zeros(1, np.int32)
    assert "predicted time" in str(cl.view(fill, out, measure=1))
    assert "measured time" in str(cl.view(functools.partial(fill, measure=1), out, measure=True))
    with pytest.raises(cl.ArgumentError, match="True or False"):
        cl.view(PRODUCT, *operands(), measure="host")


def test_the_interpreter_and_a_faulty_kernel_are_not_measured():
    with pytest.raises(cl.ArgumentError, match="interpreter target has no clock"):
        cl.view(cl.kernel(product, grid=(2, 2), target="interpreter"), *operands(), measure=True)

    @cl.kernel(grid=(1, 1))
    def hangs(out):
        never = cl.Semaphore()

        @cl.datamovement
        def wait():
            never.wait(1)
            out[0] = 1

    view = cl.view(hangs, np.zeros(1), measure=True)
    assert isinstance(view.verdict.error, cl.DeadlockError) and '"kind":"measured"' not in view.html()


@pytest.mark.slow
def test_the_command_measures_and_the_script_runs_once(tmp_path, capsys):
    script = tmp_path / "script.py"
    script.write_text(
        "import numpy as np, corelane as cl\n"
        "from measured_kernels import doubled_in_place\n"
        "x = np.ones((32, 64), np.float32)\n"
        "cl.kernel(doubled_in_place, grid=(1, 2))(x)\n"
        "print('sum', x.sum())\n"
    )
    assert not in_process("view", "--measure", "-o", tmp_path / "page.html", script)
    said = capsys.readouterr().out
    assert said.count("moved") == 2 and "sum 4096.0" in said and "measured time" in said
    assert '"kind":"measured"' in (tmp_path / "page.html").read_text()
