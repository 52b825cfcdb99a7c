"""A machine: a grid of cores with local memories, joined by links."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import networkx as nx

    from corelane.dataflow.machine.description import Hardware
    from corelane.dataflow.machine.fabric import Fabric


DEFAULT_GRID = (8, 8)


@dataclass(frozen=True)
class Mesh:
    """What the compiler must know of a machine to fit a kernel onto it."""

    name: str
    grid: tuple[int, int]
    memories: tuple[tuple[str, int], ...]  # each core's spaces with their bytes; the first is the default
    max_rings: int | None = None
    multicast: bool = True  # whether one core can read a block for several
    cache_bytes: int = 0  # of a cache that all cores share
    shared_bytes: int = 0  # if cores are a GPU's thread blocks: the fast memory that those on a multiprocessor divide
    private_caches: bool = False  # each core has a CPU's caches, which keep what it has read
    # Rates and positions shape no code, so they stay out of the repr, which keys the compile cache.
    description: Hardware | None = field(default=None, repr=False)

    @cached_property
    def hardware(self) -> Hardware:
        """The chip's figures. A mesh that was given none has the generic ones."""
        from corelane.dataflow.machine.catalogue import find_hardware

        return self.description or find_hardware("generic")

    @property
    def private_dram(self) -> bool:
        """Whether each core has main memory of its own, and reaches no other."""
        return self.description is not None and self.description.private_dram

    @property
    def tiled(self) -> bool:
        """Whether its cores pad blocks to Tenstorrent's pages."""
        return self.description is not None and self.description.tiled

    @property
    def forwards(self) -> bool:
        """Whether its cores have links but no multicast, and so share a block by passing it on."""
        hardware = self.description
        return hardware is not None and not hardware.multicast and hardware.topology != "crossbar"

    @cached_property
    def fabric(self) -> Fabric:
        from corelane.dataflow.machine.fabric import Fabric

        return Fabric(self.hardware, self.grid)

    @cached_property
    def graph(self) -> nx.DiGraph[Any]:
        """Edges are one-way links, with their `network` and `slowdown`, and each node has a `kind`.

        A "core" is (row, column). A "router" without a core is ("router", row, column), by its place in the network.
        The kind "dram" is the one node "dram", or ("dram", row, column) for each core where that is private.
        """
        import networkx as nx

        fabric = self.fabric
        cores = {place: core for core, place in fabric.place.items()}

        def node(place: tuple[int, int]) -> object:
            return cores.get(place) or ("router", *place)

        graph: nx.DiGraph[Any] = nx.DiGraph()
        graph.add_nodes_from(fabric.place, kind="core")
        for network, links in enumerate(fabric.graphs):
            graph.add_edges_from(((node(a), node(b), data) for a, b, data in links.edges(data=True)), network=network)
        for place in fabric.banks:
            memory = ("dram", *cores[place]) if fabric.private else "dram"
            graph.add_node(memory, kind="dram")
            graph.add_edges_from([(memory, node(place)), (node(place), memory)])
        for _, attributes in graph.nodes(data=True):
            attributes.setdefault("kind", "router")
        return graph


def generic_mesh(grid: tuple[int, int] | None = None) -> Mesh:
    """The host's default: any grid, with 4 MiB a core."""
    return Mesh("generic", grid or DEFAULT_GRID, (("local", 4 << 20),), private_caches=True)


def find_mesh(name: str, grid: tuple[int, int] | None = None) -> Mesh:
    """The mesh that `--mesh` or `mesh=` names: a built-in machine or a file. `grid` is the kernel's, if it has one."""
    if name.strip().lower() == "generic":
        return generic_mesh(grid)
    from corelane.dataflow.machine.catalogue import find_hardware

    hardware = find_hardware(name)
    # Cores on a crossbar have no positions, so they form any grid that there are enough of them for.
    if grid is None or hardware.topology != "crossbar" or grid[0] * grid[1] > hardware.cores:
        grid = hardware.grid
    memories = hardware.memories
    if hardware.register_bytes:  # a kernel's buffers include its accumulators, and do not say which those are
        (space, size), *others = memories
        memories = ((space, size + hardware.register_bytes), *others)
    multicast = hardware.multicast and hardware.topology != "crossbar"
    return Mesh(
        hardware.name, grid, memories, hardware.max_rings, multicast, hardware.cache_bytes or 0, description=hardware
    )
