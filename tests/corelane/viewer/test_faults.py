"""Each kind of fault, planted on one core: the page opens there, and it and the terminal say what to change."""

import numpy as np
import pytest
from viewed_kernels import data_of

import corelane as cl
from corelane.cli import main

pytestmark = pytest.mark.slow
LATER = """
import numpy as np
import corelane as cl

@cl.kernel(grid=(1, 3))
def pick(places, out):
    @cl.compute
    def work():
        block = cl.zeros((4,))
        out[cl.core()[1]] = block[places[cl.core()[1]]]

for last in (3, 4):
    pick(np.array([0, 1, last]), np.zeros(3, np.float32))
"""


@cl.kernel(grid=(2, 2), mesh="wormhole")
def planted(x, places, out, mistake):
    """Each mistake is made by core (1, 0), at the line that names it in a comment."""
    (row, column), pipe, flag = cl.core(), cl.Pipe(), cl.Semaphore()
    is_it = 2 * row + column == 2
    given, done = cl.CircularBuffer((32, 32), x.dtype), cl.CircularBuffer((32, 32), x.dtype)

    @cl.datamovement
    def read():
        spare = cl.empty((32, 32), x.dtype)
        if mistake == "lone load" and row == 1 and column == 1:
            return
        with given.reserve() as block:  # [empty push]
            if not (mistake == "empty push" and is_it):
                is_other = mistake == "other block" and is_it
                source = x.block(0 if is_other else row, 0)
                if mistake == "empty push":
                    cl.copy(source, block).wait()
                else:
                    cl.shared_load(source, block, across="row")  # [lone load] [other block]
        if is_it:
            if mistake == "lone send":
                pipe.send(spare, to=(0, 1)).wait()  # [lone send]
            if mistake == "lone receive":
                pipe.receive(spare, sender=(0, 1)).wait()  # [lone receive]
            if mistake == "never set":
                flag.wait(1)  # [never set]
            if mistake == "no wait":
                cl.copy(x.block(0, 0), spare)  # [no wait]
            if mistake == "too soon":
                copy = cl.copy(x.block(0, 0), spare)
                spare[0, 0] = 1  # [too soon]
                copy.wait()
            if mistake == "off the grid":
                flag.increment(to=(row + 1, column))  # [off the grid]
            if mistake == "bare push":
                given.push()  # [bare push]

    @cl.compute
    def work():
        with given.wait() as block, done.reserve() as result:
            if mistake == "undefined" and is_it:
                result += block  # [undefined]
            result.store(block * 2)
            if mistake == "iterations" and is_it:
                for i in cl.parallel(31):
                    result[0, i + 1] = result[0, i]  # [iterations]
            if mistake == "index":
                result[0, 0] = block[0, 32 if is_it else 0]  # [index]
            if mistake == "loaded index":
                result[0, 0] = block[0, places[row, column]]  # [loaded index]
            if mistake == "slice":
                result[0:2, 0:2] = block[0:2, (31 if is_it else 0) : (31 if is_it else 0) + 2]  # [slice]
            if mistake == "assertion":
                assert not is_it, "not here"  # [assertion]
        if mistake == "starved" and is_it:
            given.wait()  # [starved]
        if mistake == "full" and is_it:
            for _ in range(3):
                done.reserve().store(cl.zeros((32, 32), x.dtype))  # [full]
                done.push()

    @cl.datamovement
    def write():
        with done.wait() as result:
            is_astray = mistake == "same block" and is_it
            cl.copy(result, out.block(0 if is_astray else row, column)).wait()  # [same block]


MISTAKES = [
    *("empty push", "lone load", "other block", "lone send", "lone receive", "never set", "no wait", "too soon"),
    *("off the grid", "bare push", "undefined", "iterations", "index", "loaded index", "slice", "assertion"),
    *("starved", "full", "same block"),
]


@pytest.mark.parametrize("mistake", MISTAKES)
def test_the_page_opens_on_the_core_and_the_line_with_the_cure(mistake):
    x, out, places = np.ones((64, 32), np.float32), np.zeros((64, 64), np.float32), np.array([[0, 1], [32, 3]])
    view = cl.view(planted, x, places, out, mistake)
    (scene,) = data_of(view.html())["scenes"]
    fault = scene["fault"]
    first, blamed = fault["parties"][0], [scene["cores"][party["core"]] for party in fault["parties"]]
    assert [1, 0] in blamed[: 1 + (mistake == "other block")]  # of two that disagree, either may be wrong
    assert f"[{mistake}]" in scene["source"][first["row"]][1] and scene["status"] == "faulty"
    assert (fault["hint"] or mistake == "assertion") and view.verdict.error.hint in str(view)


@pytest.mark.parametrize("flags", [[], ["--measure"]])
def test_a_bad_index_in_a_later_launch_is_on_the_page(tmp_path, capsys, flags):
    (script := tmp_path / "later.py").write_text(LATER)
    assert main(["view", *flags, "-o", str(tmp_path / "view.html"), str(script)]) == 1
    scene = data_of((tmp_path / "view.html").read_text())["scenes"][-1]
    (party,) = scene["fault"]["parties"]
    assert scene["cores"][party["core"]] == [0, 2] and "block[places" in scene["source"][party["row"]][1]
    assert "Bound the value" in scene["fault"]["hint"] and "Bound the value" in capsys.readouterr().err
