"""A mover that loads two rings for groups of cores is split between the NoCs, where that can change nothing."""

import numpy as np
import pytest
from wormhole_harness import example, normal

import corelane as cl
from corelane.codegen.tensix.readers import split_readers
from corelane.dataflow import ir
from corelane.dataflow.ir import walk
from corelane.dataflow.passes.tensor_routing import AliasContext
from corelane.runtime.driver.pipeline import Compiled


def split(kernel, *arguments, aliased=()):
    lowered, context = kernel.lower(*arguments), AliasContext(aliased=frozenset(aliased))
    return lowered, split_readers(lowered.compiled.kernel, context), context.notes


def test_a_matmuls_operands_get_a_mover_each_and_the_checker_agrees():
    a, b = normal(2, 96, 96)
    out, matmul = np.full((96, 96), np.nan, np.float32), example("matmul")["matmul"]
    lowered, kernel, notes = split(matmul.using(target="interpreter", grid=(2, 2)), a, b, out, 32, 32, 32)
    loaded = [[s.src.memory.name for s in walk.find(p.body, ir.SharedLoad)] for p in kernel.launches[0].programs]
    assert loaded == [["a"], ["b"], [], []] and "on NoC 1" in notes[0]
    Compiled(kernel, lowered.compiled.settings, lowered.compiled.mesh).launch(lowered)
    np.testing.assert_allclose(out, a @ b, atol=1e-4)


@cl.kernel(grid=(2, 2), target="interpreter", check=False)
def both(a, b, out, also=""):
    rings, ready = [cl.CircularBuffer(a.shape, a.dtype, depth=1) for _ in "ab"], cl.Semaphore(1)

    @cl.datamovement
    def read():
        with rings[0].reserve() as p, rings[1].reserve() as q:
            cl.shared_load(a, p, across="row")
            if also == "waits":
                ready.wait(1)
            cl.shared_load(b, q, across="column")

    @cl.datamovement
    def write():
        with rings[0].wait() as p, rings[1].wait():
            cl.copy(p, b if also == "writes" else out).wait()


@pytest.mark.parametrize(
    ("also", "aliased", "why"),
    [("waits", (), "more than load rings"), ("writes", (), "may write what"), ("", ("b", "out"), "may write what")],
)
def test_a_mover_whose_order_may_matter_is_left_whole(also, aliased, why):
    _, kernel, (note,) = split(both, *normal(3, 8), also, aliased=aliased)
    assert len(kernel.launches[0].programs) == 2 and why in note
