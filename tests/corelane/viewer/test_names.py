"""The page and the reports use the author's names."""

import pytest
from viewed_kernels import attended, product

import corelane.tile as T
from corelane.dataflow import ir
from corelane.dataflow.ir import walk
from corelane.viewer.labels import qualifiers


def test_a_line_is_said_to_write_what_it_names():
    (scene,) = attended()._study.scenes
    activities = {activity for cycles in scene.breakdown.by_program.values() for activity in cycles}
    texts = {one.text for one in activities}
    assert {"computes `scores`", "multiplies into `scores`"} <= texts and not any("weights" in text for text in texts)


def test_buffers_from_an_unpacked_assignment_take_its_names():
    @T.prim_func
    def unpacked(x: T.Tensor((32,), "float32")):
        with T.Kernel(1):
            first, (second, _) = T.alloc_shared((32,), "float32"), (T.alloc_fragment((32,), "float32"), 0)
            third, fourth = (T.alloc_fragment((32,), "float32") for _ in range(2))
            for source, target in ((x, first), (first, second), (second, third), (third, fourth), (fourth, x)):
                T.copy(source, target)

    names = [buffer.name for buffer in walk.find(unpacked.kernel.launches[0].body, ir.Buffer)]
    assert sorted(names) == ["first", "fourth", "second", "third"]


@pytest.mark.slow
def test_kernels_of_one_name_are_told_apart_by_what_differs():
    views = (
        attended(),
        attended(causal=False),
        product(size=64, block=32),
        product(size=128, block=32),
        product(size=64, block=16),
    )
    found = qualifiers([view._study for view in views])
    assert found == [" (causal=True)", " (causal=False)", " (bm=32, a 64x64)", " (bm=32, a 128x128)", " (bm=16)"]
    assert qualifiers([views[0]._study, views[2]._study]) == ["", ""]
