"""A machine: a grid of cores with local memories, joined by links."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from corelane.dataflow.errors import ArgumentError

if TYPE_CHECKING:
    import networkx as nx

MAX_CORES = 4096
DEFAULT_GRID = (8, 8)


@dataclass(frozen=True)
class Mesh:
    """What the compiler must know of a machine to fit a kernel onto it."""

    name: str
    grid: tuple[int, int]
    memories: tuple[tuple[str, int], ...]  # each core's spaces with their bytes; the first is the default
    max_rings: int | None = None

    @cached_property
    def graph(self) -> nx.DiGraph[Any]:
        """Nodes are cores, as (row, column), and main memory; each has a `kind`. Edges are one-way links."""
        import networkx as nx

        graph: nx.DiGraph[Any] = nx.DiGraph(nx.grid_2d_graph(*self.grid))
        nx.set_node_attributes(graph, "core", "kind")
        graph.add_node("dram", kind="dram")
        for row in range(self.grid[0]):
            graph.add_edges_from([("dram", (row, 0)), ((row, 0), "dram")])
        return graph


def generic_mesh(grid: tuple[int, int] | None = None) -> Mesh:
    """The host's default: any grid, with 4 MiB a core."""
    return Mesh("generic", grid or DEFAULT_GRID, (("local", 4 << 20),))


def find_mesh(name: str, grid: tuple[int, int] | None) -> Mesh:
    """The mesh that `--mesh` or `mesh=` names. `grid` is the kernel's, if it has one."""
    if name != "generic":
        raise ArgumentError(f"unknown mesh {name!r}", hint="Use generic.")
    return generic_mesh(grid)
