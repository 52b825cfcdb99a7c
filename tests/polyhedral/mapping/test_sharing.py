"""Which loads are shared or kept, by which cores, and what that saves."""

from dataclasses import replace

import pytest
import tile_kernels as tk
from tile_kernels import bx, verified

from corelane.dataflow import ir, stepping
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import walk
from corelane.dataflow.machine.mesh import find_mesh, generic_mesh
from corelane.polyhedral import Mapping, derive

LINKED = replace(generic_mesh((4, 4)), private_caches=False)
GPU = replace(generic_mesh((3, 4)), name="gpu", multicast=False)


def groups(derivation):
    """For each tensor that is shared, its group's rows and columns."""
    loads = walk.find([p.body for p in derivation.kernel.launches[0].programs], ir.SharedLoad)
    return {load.src.memory.name: (ex.constant(load.group.rows), ex.constant(load.group.columns)) for load in loads}


def rings(derivation):
    return {ring.name.removesuffix("_ring"): ring for ring in derivation.kernel.launches[0].rings}


@pytest.mark.parametrize("flat", [False, True])
def test_a_gemm_shares_along_rows_and_columns(flat):
    assert groups(verified(tk.gemm(32, 32, 12, flat=flat))) == {"A": (1, 4), "B": (4, 1)}


def test_a_large_gemm_reads_an_eighth_on_eight_by_eight():
    tiled, once = tk.gemm(4096, 4096, 4096, 128, 128, 512), 4096 * 4096 * 4
    shared, alone = (derive(tiled, generic_mesh((8, 8)), {"share": share}) for share in (None, False))
    assert groups(shared) == {"A": (1, 8), "B": (8, 1)} and groups(alone) == {}
    assert alone.traffic() == (2 * 32 * once, once)
    assert shared.traffic() == (2 * 32 * once // 8, once) == stepping.trace(shared.kernel, {}).traffic()


def test_attention_shares_keys_and_values_across_query_blocks():
    derivation = verified(tk.attention(1, 4, 16))
    assert groups(derivation)["K"] == groups(derivation)["V"] in ((1, 4), (4, 1))
    assert derivation.traffic()[0] == 3 * 4 * 16 * 4 * 4  # every input once


@pytest.mark.parametrize("window", [None, 6])
def test_causal_attention_shares_although_its_loops_differ(window):
    tiled = tk.attention(1, 4, 30, causal=True, window=window)
    derivation = verified(tiled, mapping={"rows": [1], "columns": [0], "share": True})
    assert groups(derivation) == {"K": (1, 4), "V": (1, 4)}
    assert derivation.traffic()[0] < 0.7 * derive(tiled, LINKED, {"share": False}).traffic()[0]


def test_causal_attention_of_a_real_size_chooses_to_share():
    found = groups(derive(tk.attention(1, 8, 2048, 64, 64, 64, causal=True), find_mesh("n150")))
    assert found.keys() == {"K", "V"} and found["K"][0] * found["K"][1] >= 8


def test_grouped_heads_share_their_keys():
    tiled = tk.attention(1, 8, 4, group=2)  # one block of queries, so only heads can share
    assert groups(verified(tiled, generic_mesh((1, 8)))) == {"K": (1, 2), "V": (1, 2)}
    assert groups(verified(tk.attention(1, 8, 4), generic_mesh((1, 8)))) == {}
    assert groups(verified(tk.attention(1, 4, 16, group=4))) == {"K": (4, 4), "V": (4, 4)}


def test_a_convolution_shares_pixels_across_filters_and_filters_across_pixels():
    derivation = verified(tk.convolution(16, 16, 8, 8, 8))
    assert sorted(groups(derivation).items()) in ([("W", (1, 4)), ("X", (4, 1))], [("W", (4, 1)), ("X", (1, 4))])
    assert rings(derivation)["X"].shape == (10, 10)  # the tile and its halo, from element accesses


def test_elementwise_shares_nothing_and_uses_every_core():
    derivation = verified(tk.elementwise(18, 30))
    assert groups(derivation) == {} and derivation.kernel.launches[0].grid == (4, 4)
    assert derivation.traffic() == (2 * 18 * 30 * 4, 18 * 30 * 4)


def test_sharing_holds_for_every_dynamic_size():
    m, n = ir.Var("m"), ir.Var("n")
    for sizes in ({"m": 0, "n": 5}, {"m": 3, "n": 21}, {"m": 37, "n": 16}):
        assert groups(verified(tk.gemm(m, n, 6), scalars=sizes, reprint=sizes["m"] == 3)).keys() == {"A", "B"}


def test_a_panel_stays_while_it_is_reused():
    tiled = tk.gemm(16, 64, 12)
    kept, streamed = (
        verified(tiled, LINKED, Mapping(rows=(1,), columns=(0,), order="rows", share=True, resident=r))
        for r in (None, False)
    )
    assert rings(kept)["left"].shape == (4, 12) and rings(streamed)["left"].shape == (4, 4)
    assert kept.traffic()[0] == (16 * 12 + 12 * 64) * 4  # every input once
    assert streamed.traffic()[0] == (4 * 16 * 12 + 12 * 64) * 4


def test_a_panel_that_does_not_fit_is_streamed():
    small = replace(LINKED, memories=(("local", 700),))
    assert rings(verified(tk.gemm(16, 64, 40), small))["left"].shape == (4, 4)


def test_a_tile_that_every_block_reads_is_loaded_once():
    gain, out, tile = tk.tensor("gain", 8), tk.tensor("out", 50, 8), tk.buffer("tile", 8)
    derivation = verified(tk.kernel((gain, out), [50], [tk.load(gain, [0], tile), tk.store(tile, out, (bx, 0))]))
    assert derivation.traffic() == (8 * 4, 50 * 8 * 4)


@pytest.mark.parametrize("stages", [1, 3])
def test_stages_become_depths(stages):
    found = rings(derive(tk.gemm(8, 8, 40, stages=stages), generic_mesh()))
    assert found["left"].depth == found["right"].depth == stages


def test_rings_get_shallower_to_fit():
    small = replace(generic_mesh((2, 2)), memories=(("local", 6 * 64),))
    assert [ring.depth for ring in rings(verified(tk.gemm(8, 8, 40, stages=4), small)).values()] == [2, 2, 1]


@pytest.mark.parametrize(("kibibytes", "depths"), [(227, [5, 5, 1]), (163, [3, 3, 1])])
def test_a_gpu_keeps_its_rings_in_shared_memory(kibibytes, depths):
    mesh = replace(GPU, shared_bytes=kibibytes << 10)
    found = rings(derive(tk.gemm(1024, 1024, 1024, 128, 128, 32, stages=8), mesh))
    assert [ring.depth for ring in found.values()] == depths  # of 16, 16 and 64 KiB


def test_a_gpu_shares_through_its_cache():
    derivation = verified(tk.gemm(44, 80, 8), GPU, reprint=False)
    assert groups(derivation) == {} and derivation.kernel.launches[0].grid == (3, 4)
    assert derivation.plans[0].schedule.distributions[0].band == 4  # twelve blocks at once lie 4 x 3
