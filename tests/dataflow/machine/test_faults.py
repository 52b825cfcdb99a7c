"""Disabled cores, and slow and missing links, in hardware files, routes and predicted times."""

import random
from itertools import pairwise

import networkx as nx
import pytest

import corelane as cl
from corelane.dataflow.machine.mesh import find_mesh
from corelane.dataflow.timing.network import Flight, Network


def mesh_of(tmp_path, text, base="n150"):
    path = tmp_path / f"chip{len(list(tmp_path.iterdir()))}.toml"
    path.write_text(f'version = 1\nbase = "{base}"\n{text}')
    return find_mesh(str(path))


def test_the_grid_closes_up_over_disabled_rows_and_columns(tmp_path):
    mesh, healthy = mesh_of(tmp_path, "[cores]\ndisabled_rows = [2]\ndisabled_columns = [7, 0]"), find_mesh("n150")
    assert mesh.grid == (8, 6) and mesh.fabric.size == healthy.fabric.size
    assert [mesh.fabric.place[row, 0] for row in (1, 2)] == [healthy.fabric.place[row, 1] for row in (1, 3)]
    assert mesh.graph.nodes[("router", *healthy.fabric.place[2, 3])]["kind"] == "router"


@pytest.mark.parametrize(
    ("cores", "grid"),
    [("[]", (9, 8)), ("[[4, 4]]", (8, 8)), ("[[1, 3], [5, 3]]", (9, 7)), ("[[0, 3], [5, 3], [7, 1], [7, 2]]", (8, 7))],
)
def test_disabled_cores_leave_the_largest_rectangle(tmp_path, cores, grid):
    assert mesh_of(tmp_path, f"[cores]\ndisabled = {cores}").grid == grid


def test_the_other_cores_keep_their_rates(tmp_path):
    for base in ("h100", "sunmmio"):
        chip, healthy = mesh_of(tmp_path, "[cores]\ndisabled_rows = [0]", base).hardware, find_mesh(base).hardware
        assert chip.matrix == healthy.matrix and chip.cores == healthy.cores - healthy.grid[1]
        assert chip.dram_rate == healthy.dram_rate * (0.75 if base == "sunmmio" else 1)


def sent(mesh, pairs):
    """When each of these transfers of 64 KiB ends."""
    network, ends = Network(mesh), []
    for source, targets in pairs:
        if len(targets) > 1:
            network.multicast(0, Flight(ends.append), source, targets, 8, 8192, 0)
        else:
            network.unicast(0, Flight(ends.append), source, [(targets[0], 8)], 8192, 0, reading=False, gap=0)
    network.run()
    return ends


def test_a_slow_link_slows_only_what_crosses_it(tmp_path):
    text = '[network]\nSlow_Links = [{ BETWEEN = [[1, 2], [1, 1]], link = "8 GB/s" }]'
    mesh, healthy = mesh_of(tmp_path, text), find_mesh("n150")
    over, beside = [((0, 0), ((0, 3),))], [((1, 0), ((1, 3),))]
    assert sent(mesh, beside) == sent(healthy, beside)
    assert 3.5 < sent(mesh, over)[0] / sent(healthy, over)[0] <= 4
    assert mesh.graph.edges[(0, 0), (0, 1)]["slowdown"] == 4


@pytest.mark.parametrize("base", ["n150", "sunmmio"])
def test_routes_go_round_missing_links_and_all_traffic_arrives(tmp_path, base):
    text = "[network]\nmissing_links = [{ between = [[1, 1], [1, 2]] }, { between = [[2, 3], [3, 3]] }]"
    mesh, rng = mesh_of(tmp_path, text, base), random.Random(0)
    fabric, cores = mesh.fabric, list(mesh.fabric.place)
    assert nx.is_strongly_connected(mesh.graph) and len(fabric.links()) == len(find_mesh(base).fabric.links()) - 4
    for _ in range(200):
        a, b = (fabric.place[core] for core in rng.sample(cores, 2))
        route = fabric.route(a, b, network := rng.randrange(fabric.networks))
        assert route[0][1] == a and route[-1][2] == b and all(x[2] == y[1] for x, y in pairwise(route))
        assert all(fabric.graphs[network].has_edge(*link[1:]) for link in route)
    pairs = [(core, tuple(rng.sample(cores, rng.choice([1, 1, 3])))) for core in cores * 4]
    assert len(sent(mesh, pairs)) == len(pairs)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[cores]\ndisabled_rows = [4]", "`cores.disabled_rows` has 4, which lies outside"),
        ("[cores]\ndisabled_columns = 2", "a list of whole numbers"),
        ("[cores]\ndisabled = [[0, 4]]", r"`cores.disabled` has \[0, 4\]"),
        ("[cores]\ndisabled = [1, 2]", r"\[row, column\] pairs"),
        ("[cores]\ndisabled_rows = [0, 1, 2, 3]", "every core is disabled"),
        ("[network]\nmissing_links = [[[0, 0], [0, 1]]]", "a list of tables such as"),
        ("[network]\nmissing_links = [{ between = [[0, 0], [1, 1]] }]", "which no link joins"),
        (
            "[network]\nmissing_links = [{ between = [[3, 3], [3, 2]] }, { between = [[3, 3], [2, 3]] }]",
            "no way between",
        ),
        ("[network]\nmissing_links = [{ between = [[0, 0], [0, 1]] }, { between = [[0, 1], [0, 0]] }]", "again"),
        ("[network]\nslow_links = [{ between = [[0, 0], [0, 1]] }]", 'link = "8 B/cycle"'),
        ('[network]\nslow_links = [{ between = [[0, 0], [0, 1]], link = "1 KiB/cycle" }]', "at most that rate"),
        ('[network]\nslow_links = [{ between = [[0, 0], [0, 1]], link = "1 GB/s" }]', "`cores.clock` is unknown"),
        ('[network]\ntopology = "crossbar"\nmissing_links = [{ between = [[0, 0], [0, 1]] }]', "a crossbar has none"),
    ],
)
def test_a_mistake_is_named(tmp_path, text, words):
    with pytest.raises(cl.ArgumentError, match=words):
        mesh_of(tmp_path, text, "sunmmio")
