"""The disk cache spares a warm start isl and the search, and never mixes kernels up."""

import sys

import pytest
import tile_kernels as tk

from corelane.dataflow.ir import printer
from corelane.dataflow.machine.mesh import find_mesh, generic_mesh
from corelane.polyhedral.mapping.search import Search
from corelane.runtime.driver.derivations import derive


def test_a_warm_start_needs_neither_isl_nor_the_search(monkeypatch, tmp_path):
    monkeypatch.setenv("CORELANE_CACHE_DIR", str(tmp_path))
    tiled = tk.attention(1, 4, 30, group=2, causal=True)
    cold = derive(tiled, generic_mesh())
    monkeypatch.setitem(sys.modules, "islpy", None)
    monkeypatch.delattr(Search, "ranked")
    warm = derive(tiled, generic_mesh())
    assert printer.kernel(warm.kernel) == printer.kernel(cold.kernel) and warm.account == cold.account


def test_another_mesh_or_mapping_gets_its_own_schedule(monkeypatch, tmp_path):
    monkeypatch.setenv("CORELANE_CACHE_DIR", str(tmp_path))
    tiled = tk.gemm(32, 32, 8)
    cases = [((8, 8), None), ((2, 2), None), ((8, 8), {"grid": (4, 2)})] * 2
    grids = [derive(tiled, generic_mesh(grid), mapping).kernel.launches[0].grid for grid, mapping in cases]
    assert grids == [(8, 8), (2, 2), (4, 2)] * 2


@pytest.mark.parametrize("tiled", [tk.gemm(64, 64, 8192, 64, 64, 64), tk.convolution(256, 256, 1, 32, 32)])
def test_nor_does_it_need_networkx_on_a_faulty_mesh(tiled, monkeypatch, tmp_path):
    monkeypatch.setenv("CORELANE_CACHE_DIR", str(tmp_path))
    path = tmp_path / "chip.toml"
    path.write_text('version = 1\nbase = "n150"\n[network]\nmissing_links = [{ between = [[1, 1], [1, 2]] }]')
    cold = derive(tiled, find_mesh(str(path)))
    for module in ("islpy", "networkx"):
        monkeypatch.setitem(sys.modules, module, None)
    warm = derive(tiled, find_mesh(str(path)))
    assert printer.kernel(warm.kernel) == printer.kernel(cold.kernel) and warm.kernel.launches[0].pipes
