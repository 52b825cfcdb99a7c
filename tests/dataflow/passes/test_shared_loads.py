import numpy as np
import pytest
from channel_kernels import SHARING, arguments
from handmade import multicast_matmul

from corelane.dataflow import ir
from corelane.dataflow.checker.proof import check
from corelane.dataflow.ir import walk
from corelane.dataflow.passes.manager import PassContext
from corelane.dataflow.passes.shared_loads import expand_shared_loads
from corelane.runtime.targets.interpreter import interpret, record


def traced(name):
    kernel, grid = SHARING[name]
    return kernel.using(target="interpreter").lower(*arguments(grid)).compiled.job().kernel, grid


@pytest.mark.parametrize("name", SHARING)
def test_the_protocol_is_proved_and_gives_what_the_shared_loads_do(name):
    kernel, grid = traced(name)
    expanded = expand_shared_loads(kernel, PassContext())
    assert not any(isinstance(s, ir.SharedLoad) for s in walk.launch_statements(*expanded.launches))
    want, got = arguments(grid), arguments(grid)
    interpret(kernel, want)
    interpret(expanded, got)
    assert not np.isnan(want[1]).any()
    np.testing.assert_array_equal(got[1], want[1])
    verdict = check(expanded, {})
    assert verdict.status == "proved", str(verdict)


@pytest.mark.parametrize("grid", [(1, 1), (1, 3), (3, 2)])
def test_a_shared_load_is_still_read_once_for_its_group(grid):
    kernel = multicast_matmul(24, 24, 12, 4, grid)
    a, b = np.random.default_rng(0).standard_normal((2, 24, 24), np.float32)
    tensors = [a[:, :12], b[:12], np.full((24, 24), np.nan, np.float32)]
    expanded = expand_shared_loads(kernel, PassContext())
    traffic = record(expanded, tensors).traffic()
    np.testing.assert_allclose(tensors[2], tensors[0] @ tensors[1], atol=1e-5)
    assert traffic == record(kernel, tensors).traffic()
    assert check(expanded, {}).status == "proved"


def test_the_notes_say_when_a_load_is_not_shared():
    notes = []
    expand_shared_loads(traced("moving sender")[0], PassContext(notes=notes))
    assert notes == []
    expand_shared_loads(traced("changing group")[0], PassContext(notes=notes))
    assert len(notes) == 2 and all("each core reads for itself" in note for note in notes)
