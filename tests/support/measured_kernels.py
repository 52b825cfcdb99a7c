"""Kernels to measure, and ways to read a measured view."""

import inspect
import json
import math
import re
from collections import Counter
from itertools import pairwise

import corelane as cl


def planted(x, out, slow_row, slow_column, extra):
    """One core does the marked line `extra` more times than the others, for each block."""
    row, column = cl.core()
    blocks, results = cl.CircularBuffer((32, 32), x.dtype), cl.CircularBuffer((32, 32), x.dtype)
    steps = x.shape[1] // 64

    @cl.datamovement
    def read():
        for k in range(steps):
            with blocks.reserve() as block:
                cl.copy(x.block(row, column * steps + k), block).wait()

    @cl.compute
    def work():
        for _ in range(steps):
            with blocks.wait() as block:
                value = block * 0.5
            for _ in range(1 + extra * (row == slow_row) * (column == slow_column)):
                value = cl.math.tanh(value)  # planted
            with results.reserve() as result:
                result.store(value)

    @cl.datamovement
    def write():
        for k in range(steps):
            with results.wait() as result:
                cl.copy(result, out.block(row, column * steps + k)).wait()


def product(a, b, out, size, inner):
    """`out = a @ b` with shared loads, a block of `size` x `size` on each core."""
    row, column = cl.core()
    left, top = cl.CircularBuffer((size, inner), a.dtype), cl.CircularBuffer((inner, size), b.dtype)
    done, steps = cl.CircularBuffer((size, size), out.dtype, depth=1), a.shape[1] // inner

    @cl.datamovement
    def read():
        for k in range(steps):
            with left.reserve() as p, top.reserve() as q:
                cl.shared_load(a.block(row, k), p, across="row")
                cl.shared_load(b.block(k, column), q, across="column")

    @cl.compute
    def multiply():
        acc = cl.zeros((size, size))
        for _ in range(steps):
            with left.wait() as p, top.wait() as q:
                acc += p @ q  # product
        with done.reserve() as result:
            result.store(acc)

    @cl.datamovement
    def write():
        with done.wait() as result:
            cl.copy(result, out.block(row, column)).wait()


def doubled_in_place(x):
    row, column = cl.core()
    blocks, results = cl.CircularBuffer((32, 32), x.dtype), cl.CircularBuffer((32, 32), x.dtype)

    @cl.datamovement
    def move():
        with blocks.reserve() as block:
            cl.copy(x.block(row, column), block).wait()
        with results.wait() as result:
            cl.copy(result, x.block(row, column)).wait()
        print("moved")

    @cl.compute
    def double():
        with blocks.wait() as block, results.reserve() as result:
            result.store(block + block)


def line_of(function, comment):
    """As the viewer names it."""
    lines, first = inspect.getsourcelines(function)
    (number,) = (first + n for n, line in enumerate(lines) if line.rstrip().endswith(f"# {comment}"))
    return f"{inspect.getsourcefile(function).rpartition('/')[2]}:{number}"


def slices(view, folder):
    """The steps of the run in its Perfetto file, each with its `core` and its `program`."""
    view.save(folder / "trace.json")
    records = json.loads((folder / "trace.json").read_text())["traceEvents"]
    names = {(r["name"], r["pid"], r.get("tid")): r["args"]["name"] for r in records if r["ph"] == "M"}
    found = []
    for record in (r for r in records if r["ph"] == "X"):
        process = names["process_name", record["pid"], None]
        if core := re.search(r"core \((\d+), (\d+)\), (measured|simulated)$", process):
            program = names["thread_name", record["pid"], record["tid"]]
            found.append({**record, "core": (int(core[1]), int(core[2])), "program": program})
    return found


def work_by_place(steps):
    """Microseconds by core and line."""
    work = Counter()
    for step in steps:
        if step["cat"] in ("compute", "issue"):
            work[step["core"], step["args"]["line"]] += step["dur"]
    return work


def schedule_of(view):
    return view._shown[0].scenes[0].stage.schedule


def check_consistent(view):
    """What holds of any true run, whatever its times."""
    for scene in view._shown[0].scenes:
        schedule, breakdown = scene.stage.schedule, scene.breakdown
        for intervals in (*breakdown.threads, breakdown.critical_path):
            assert all(a.end == b.start for a, b in pairwise(intervals)) and all(
                one.end > one.start for one in intervals
            )
        assert math.isclose(sum(breakdown.critical_shares.values()), schedule.cycles)
        for events in schedule.threads:
            assert all(schedule.end[a.index] <= schedule.start[b.index] for a, b in pairwise(events))
        for event in (event for event in schedule.events if event.kind in ("wait", "reserve", "semaphore_wait")):
            assert all(schedule.start[cause] <= schedule.start[event.index] for cause in event.after)
