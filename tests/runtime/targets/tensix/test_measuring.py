"""Runs with time stamps. A simulator's clock repeats itself, so these tests may compare times."""

from collections import Counter

import numpy as np
import pytest
from channel_kernels import CASES, arguments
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
from wormhole_harness import BF16, DEVICE_VARIABLE, TARGET, error, needs_libttsim, normal

import corelane as cl
from corelane.runtime.targets import recordings
from corelane.runtime.targets.tensix import launcher, measuring

slow = pytest.mark.slow
PRODUCT = cl.kernel(product, grid=(2, 2), target=TARGET)


@pytest.fixture
def wolfpine(monkeypatch):
    monkeypatch.setenv(DEVICE_VARIABLE, "wolfpine")
    monkeypatch.delenv("TT_SIM_COST_MODEL", raising=False)


@pytest.fixture
def results_come_back(monkeypatch):
    monkeypatch.setattr(measuring._StampedExecutable, "returns_results", True)


def operands(size=32, steps=3):
    a, b = normal(2 * size, steps * size, dtype=BF16), normal(steps * size, 2 * size, dtype=BF16)
    return a, b, np.full((2 * size, 2 * size), np.nan, np.float32), size, size


@slow
def test_a_planted_slowdown_is_found_at_its_line_and_core(wolfpine, tmp_path):
    x, line = normal(32, 64), line_of(planted, "planted")
    out = np.zeros_like(x)
    view = cl.view(cl.kernel(planted, grid=(1, 2), target=TARGET), x, out, 0, 1, 2, measure=True)
    work = work_by_place(slices(view, tmp_path))
    assert work.most_common(1)[0][0] == ((0, 1), line)
    assert work[(0, 1), line] == pytest.approx(3 * work[(0, 0), line], rel=0.05)
    text = str(view)
    named = text.partition("slow cores\n")[2].splitlines()[0]
    assert "`work` on core (0, 1)" in named and named.endswith(line)
    assert "simulated time" in text and "x the simulated time" in text and "measured time" not in text
    assert view.seconds and not out.any() and '"kind":"simulated"' in view.html()
    check_consistent(view)


@slow
def test_the_stamped_product_is_right_and_about_as_quick(wolfpine, results_come_back, monkeypatch, tmp_path):
    monkeypatch.setenv("TT_SIM_COST_MODEL", "1")
    a, b, out, *blocks = operands(64)
    view = cl.view(PRODUCT, a, b, out, *blocks, measure=True)
    assert error(out, a.astype(float) @ b.astype(float)) < 1e-3
    PRODUCT(a, b, out, *blocks)
    assert 0.95 < view.cycles / launcher.last_clocks[0] < 1.2
    steps = Counter((step["program"], step["name"]) for step in slices(view, tmp_path))
    assert steps["multiply", "multiplies into `acc`"] == steps["multiply (pack)", "waits for a block of `top`"] == 4 * 3
    assert steps["read.1", "waits for the shared load of `b` into `top`"]  # the mover is split, as in any launch
    assert schedule_of(view).is_whole and all(one.end > one.start for one in schedule_of(view).transfers.movements)
    check_consistent(view)


def test_a_scalar_fallback_is_the_unpack_processors_work(wolfpine, tmp_path):
    @cl.kernel(grid=(1, 1), target=TARGET)
    def running(x, out):
        blocks, results = cl.CircularBuffer(x.shape, x.dtype), cl.CircularBuffer(x.shape, x.dtype)

        @cl.datamovement
        def move():
            with blocks.reserve() as block:
                cl.copy(x, block).wait()
            with results.wait() as result:
                cl.copy(result, out).wait()

        @cl.compute
        def add():
            with blocks.wait() as block, results.reserve() as result:
                result.store(block.cumsum(axis=1))  # scan

    x = normal(4, 32)
    work = Counter()
    for step in slices(cl.view(running, x, np.empty_like(x), measure=True), tmp_path):
        work[step["program"], step["args"]["line"]] += step["dur"] * (step["cat"] == "compute")
    (place, most), (_, next_most) = work.most_common(2)
    assert place == ("add (unpack)", line_of(running.__wrapped__, "scan")) and most > 4 * next_most


@slow
@pytest.mark.parametrize("name", ["send first", "signal between sends", "shared by one"])
def test_cores_that_talk_are_right_and_consistent(name, results_come_back):
    kernel, grid = CASES[name]
    (x, out), want = arguments(grid), arguments(grid)[1]
    kernel(x, want)
    view = cl.view(kernel.using(target=TARGET), x, out, measure=True)
    assert np.array_equal(out, want) and schedule_of(view).is_whole and view.html()
    check_consistent(view)


@slow
def test_a_tensor_on_the_chip_is_left_as_it_was_and_nothing_is_printed(capsys):
    x = normal(32, 64)
    resident, kernel = cl.to_device(x, TARGET), cl.kernel(doubled_in_place, grid=(1, 2))
    assert cl.view(kernel, resident, measure=True).cycles > 0
    assert np.array_equal(np.asarray(resident), x) and capsys.readouterr().out == ""
    kernel(resident)
    assert np.array_equal(np.asarray(resident), 2 * x)


@slow
def test_a_full_log_keeps_the_totals(wolfpine, monkeypatch, tmp_path):
    x, kernel = normal(32, 128), cl.kernel(planted, grid=(1, 1), target=TARGET)
    views = []
    for stamps in (recordings.STAMPS, 20):
        monkeypatch.setattr(recordings, "STAMPS", stamps)
        views.append(cl.view(kernel, x, np.empty_like(x), 0, 0, 0, measure=True))
    place = (0, 0), line_of(planted, "planted")
    whole, summed = (work_by_place(slices(view, tmp_path))[place] for view in views)
    assert summed == pytest.approx(whole, rel=0.05) and views[1].cycles == pytest.approx(views[0].cycles, rel=0.05)
    assert "Only the first 20 of" in str(views[1]) and "Only the first" not in str(views[0])


@needs_libttsim
def test_libttsims_clocks_are_not_called_cycles(results_come_back, monkeypatch):
    monkeypatch.setenv(DEVICE_VARIABLE, "libttsim")
    a, b, out, *blocks = operands(128, 6)
    view = cl.view(PRODUCT, a, b, out, *blocks, measure=True)
    assert error(out, a.astype(float) @ b.astype(float)) < 1e-3
    assert view.seconds is None and "clocks are not cycles" in str(view) and "x the simulated time" not in str(view)
    check_consistent(view)
