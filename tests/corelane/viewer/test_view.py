import json
import random
import re
import subprocess
import sys
import xml.etree.ElementTree as ET
from collections import Counter
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from viewed_kernels import MARKUP, clash, data_of, odd, product, rotate, viewed

import corelane as cl
from corelane.viewer import page, tracks

ROOT = Path(__file__).parents[3]


def saved(view, path):
    view.save(path)
    return path.read_text()


def corelane_view(folder, *arguments):
    command = [sys.executable, "-m", "corelane", "view", *map(str, arguments)]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=120)


def test_the_summary_names_the_users_programs_buffers_and_lines():
    view = product()
    assert view.seconds == view.cycles / 1e9 and view.verdict.status == "proved"
    assert re.search(r"predicted time +[\d,]+ cycles", str(view))
    assert re.search(r"`multiply` is busy .*\n(.*\n)*? +\d+% +waits for a block of `left` +matmul.py:\d+", str(view))


def test_the_graph_has_each_cores_parts_and_the_multicasts_between_them():
    graph, block = product().graph(), 64 * 64 * 4
    assert Counter(kind for _, kind in graph.nodes(data="kind")) == {"program": 12, "buffer": 12, "tensor": 3}
    assert graph["a"]["read", 1, 1]["share"] == {"count": 16, "bytes": 16 * block}
    assert graph["read", 1, 1]["left", 1, 0]["multicast"]["bytes"] == 16 * block
    assert not graph.has_edge("a", ("read", 1, 0)) and graph.has_edge(("left", 1, 0), ("multiply", 1, 0))


def test_a_deadlock_is_a_cycle_in_the_graph_and_has_no_speed(tmp_path):
    view = viewed(rotate)
    waits = {(a, b) for a, b, verb in view.graph().edges(keys=True) if verb == "waits for"}
    assert waits == {(("exchange", 0, n), ("exchange", 0, (n + 1) % 3)) for n in range(3)}
    with pytest.raises(cl.DeadlockError):
        _ = view.cycles
    for ending in ("svg", "dot", "json"):
        assert "waits for core (0, 1)" in saved(view, tmp_path / f"view.{ending}")
    assert "on core (0, 1) starts a copy" in saved(viewed(clash), tmp_path / "race.svg")


def test_perfetto_slices_do_not_overlap_and_every_transfer_ends(tmp_path):
    view = product(mesh="n150")
    records = json.loads(saved(view, tmp_path / "view.json"))["traceEvents"]
    threads = {r["tid"]: r["args"]["name"] for r in records if r["name"] == "thread_name"}
    assert Counter(threads.values()) == {"read": 4, "multiply": 4, "write": 4}
    for thread in threads:
        slices = [r for r in records if r["ph"] == "X" and r["tid"] == thread]
        assert all(round(a["ts"] + a["dur"], 3) <= b["ts"] for a, b in pairwise(slices))
    assert max(r["ts"] + r["dur"] for r in records if r["ph"] == "X") == pytest.approx(view.seconds * 1e6, abs=0.01)
    assert {r["id"] for r in records if r["ph"] == "b"} == {r["id"] for r in records if r["ph"] == "e"} != set()
    assert {r["args"]["blocks"] for r in records if r["ph"] == "C" and r["name"] == "done"} == {0, 1}


def test_names_that_look_like_markup_stay_text_in_every_format(tmp_path):
    view = viewed(odd)
    html = view.html()
    assert "<img" not in html and data_of(html)["scenes"][0]["title"] == MARKUP
    assert MARKUP in ET.fromstring(saved(view, tmp_path / "view.svg")).itertext()
    assert json.loads(saved(view, tmp_path / "view.json"))["traceEvents"][0]["args"]["name"].startswith(MARKUP)
    dot, string = saved(view, tmp_path / "view.dot"), r'"((?:[^"\\]|\\.)*)"'
    assert MARKUP in [re.sub(r"\\(.)", r"\1", text).replace("&amp;", "&") for text in re.findall(string, dot)]
    assert "script" not in re.sub(string, "", dot)


def test_a_long_timeline_is_aggregated_and_keeps_its_totals():
    def totals(track):
        sums = Counter()
        for length, value in zip(track[::2], track[1::2], strict=True):
            sums[value] += length
        return sums

    study = product(size=128, block=16)._study
    (whole,), (short,) = (data_of(page.page([study], pieces))["scenes"] for pieces in (10**6, 500))
    assert sum(map(len, short["threads"])) < 1000 < sum(map(len, whole["threads"]))
    assert list(map(totals, short["threads"])) == list(map(totals, whole["threads"]))
    assert "aggregated" in short["notes"][-1] and "aggregated" not in whole["notes"][-1]


def test_loads_spread_each_span_over_its_bins():
    rng = random.Random(0)
    spans = [(start, start + rng.uniform(0.1, 30), 0.05) for start in (rng.uniform(0, 70) for _ in range(40))]
    want = [sum(busy * max(min(b, n + 10) - max(a, n), 0) / (b - a) for a, b, busy in spans) for n in range(0, 100, 10)]
    np.testing.assert_allclose(tracks.loads(spans, 100, 10) * 10, want, atol=1e-9)


def test_a_kernel_that_follows_its_data_is_viewed_on_a_copy_of_it():
    @cl.kernel(grid=(1, 1))
    def some(count, out):
        blocks = cl.CircularBuffer((32,), out.dtype)

        @cl.compute
        def fill():
            for _ in range(count[0]):
                with blocks.reserve() as block:
                    block.store(cl.full((32,), 1.0))

        @cl.datamovement
        def write():
            for n in range(count[0]):
                with blocks.wait() as block:
                    cl.copy(block, out.block(n)).wait()

    out = np.zeros(256, np.float32)
    few, many = (cl.view(some, np.array([count]), out) for count in (2, 8))
    assert many.cycles > 2 * few.cycles and "This is one run" in str(many) and not out.any()
    assert data_of(many.html())["scenes"][0]["counts"][0].count(8) == 3


@pytest.mark.slow
@pytest.mark.parametrize("mesh", ["n150", "h100"])
def test_a_loop_on_data_that_only_computes_is_timed_at_its_length(mesh):
    @cl.kernel(grid=(1, 1), mesh=mesh)
    def powers(count, out):
        done = cl.CircularBuffer(out.shape, out.dtype)

        @cl.compute
        def square():
            value = cl.full(out.shape, 0.5)
            for _ in range(count[0]):
                value = cl.math.tanh(value)
            with done.reserve() as block:
                block.store(value)

        @cl.datamovement
        def write():
            with done.wait() as block:
                cl.copy(block, out.block(0, 0)).wait()

    out = np.zeros((64, 64), np.float32)
    few, many, endless = (cl.view(powers, np.array([count], np.int32), out) for count in (20, 80, 2**30))
    assert 3 * few.cycles < many.cycles < 4 * few.cycles and "This is one run" in str(many)
    assert "counted as one iteration" in str(endless)


def test_kernels_with_several_launches_or_with_nothing_to_do(tmp_path):
    @cl.kernel(grid=(1, 2))
    def twice(x, out):
        @cl.compute
        def idle():
            pass

        cl.next_launch()

        @cl.datamovement
        def move():
            block = cl.empty((32, 32), x.dtype)
            cl.copy(x.block(*cl.core()), block).wait()
            cl.copy(block, out.block(*cl.core())).wait()

    @cl.kernel(grid=(1, 1))
    def nothing(x, out):
        @cl.compute
        def idle():
            pass

    assert [scene["title"] for scene in data_of(viewed(twice).html())["scenes"]][1] == "twice, launch 2 of 2"
    for view in (viewed(twice), viewed(nothing)):
        assert all(saved(view, tmp_path / f"view.{ending}") for ending in ("html", "svg", "dot", "json")) and str(view)
    assert view.cycles == 0


@pytest.mark.parametrize("fault", ["ProtocolError", "RaceError"])
def test_a_faulty_kernel_that_takes_no_time_is_drawn(tmp_path, fault):
    chip = tmp_path / "chip.toml"
    chip.write_text('version = 1\ncores.grid = [1, 2]\nmemories.l1 = "1 MiB"\nnetwork.link = "8 B/cycle"')

    @cl.kernel(grid=(1, 2), mesh=str(chip))
    def hasty(x):
        blocks = cl.CircularBuffer(x.shape, x.dtype)

        @cl.compute
        def shift():
            if fault == "RaceError":
                for i in cl.parallel(8):
                    x[cl.core()[1], i + 1] = x[cl.core()[1], i]

        @cl.datamovement
        def read():
            if fault == "ProtocolError":
                cl.copy(x.at(2, 0), blocks.reserve())

    view = cl.view(hasty, np.zeros((32, 32), np.float32))
    (scene,) = data_of(view.html())["scenes"]
    assert scene["verdict"] == fault and len(scene["fault"]["parties"]) == 1
    assert ET.fromstring(saved(view, tmp_path / "hasty.svg")).tag.endswith("svg") and view.graph()


def test_the_command_ranks_a_tile_programs_mappings(tmp_path):
    run = corelane_view(tmp_path, "--mesh", "Wormhole", "--rank", "-o", "new/a.HTML", ROOT / "examples/tile_gemm.py")
    assert (run.returncode, run.stderr) == (0, "") and run.stdout.startswith("Passed")
    ranking = data_of((tmp_path / "new/a.HTML").read_text())["scenes"][0]["ranking"]
    cycles = [int(time.split()[0].replace(",", "")) for time, _ in ranking]
    assert len(cycles) > 1 and cycles == sorted(cycles) and ranking[0][1] in run.stdout


def test_the_command_writes_the_page_of_a_faulty_kernel_and_fails(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        f"import sys; sys.path += {[str(ROOT), str(ROOT / 'tests/support')]}\n"
        "import numpy as np, viewed_kernels as k\n"
        "x = np.ones((64, 96), np.float32)\n"
        "k.odd(x, x.copy()); k.odd(x, x.copy()); k.rotate(x, x.copy())\n"
    )
    run = corelane_view(tmp_path, script)
    assert run.returncode == 1 and run.stderr.startswith("DeadlockError")
    assert [scene["status"] for scene in data_of((tmp_path / "view.html").read_text())["scenes"]] == [
        "proved",
        "faulty",
    ]
    refused = corelane_view(tmp_path, "-o", script, script)
    assert refused.returncode == 1 and ".html, .svg, .dot, .json" in refused.stderr and "import" in script.read_text()
