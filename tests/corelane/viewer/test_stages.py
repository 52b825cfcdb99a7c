"""A fused program is drawn with its stages."""

import json
from itertools import product

import pytest
from viewed_kernels import data_of, layered

from corelane.dataflow.analysis.facts import Facts
from corelane.dataflow.ir import expressions as ex
from corelane.polyhedral.fusion.residence import Cut

pytestmark = pytest.mark.slow
TITLES = ["1 scaled", "2 scaled", "3 linear", "4 rms_norm"]


def visits(scene, program, core=0):
    """The stages that one program goes through."""
    number = [name for name, *_ in scene["programs"]].index(program)
    return scene["bands"][core * len(scene["programs"]) + number][1::2]


@pytest.mark.parametrize("measure", [False, True])
def test_each_program_has_a_band_for_each_stage_even_where_two_share_their_lines(measure):
    view = layered(measure=measure)
    for scene in data_of(view.html())["scenes"]:
        assert [stage["title"] for stage in scene["stages"]] == TITLES
        assert visits(scene, "compute") == visits(scene, "write") == [0, 1, 2, 1, 2, 1, 2, 3]
        lines = [scene["source"][stage["row"]][1] for stage in scene["stages"]]
        assert "T.Kernel" in lines[0] and lines[0] == lines[1] and "ops.linear" in lines[2]
        assert sum(stage["share"] for stage in scene["stages"]) == pytest.approx(1, abs=0.2 * measure + 1e-6)
    assert "stage 3 linear, which writes `" in str(view)


def test_the_trace_names_the_stages_and_a_program_that_is_not_fused_has_none(tmp_path):
    layered().save(tmp_path / "trace.json")
    records = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert sorted({record["args"]["stage"] for record in records if record["ph"] == "X"}) == TITLES
    assert not any(scene["stages"] or scene["bands"] for scene in data_of(layered(fuse=False).html())["scenes"])


def test_an_intermediate_on_the_cores_has_the_names_that_it_would_have_in_dram():
    def written(fuse):
        tiles = (tile for scene in data_of(layered(fuse=fuse).html())["scenes"] for tile in scene["tiles"])
        return {tile["name"] for tile in tiles if tile["name"].startswith("`result[")}

    assert written(True) == written(False) and len(written(True)) > 4


def test_an_index_is_found_again_from_its_core_and_its_place_there():
    for size, unit, cores in product(range(1, 14), (1, 2, 4), (1, 2, 3)):
        cut = Cut(0, size, unit, "rows", cores)
        dealt = [(cut.place(at), cut.local(at, Facts())) for at in map(ex.index, range(size))]
        assert [cut.whole(*map(ex.constant, pair)) for pair in dealt] == list(range(size))
