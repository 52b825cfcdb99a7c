"""A machine's routers and one-way links, and the way that data takes through them."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING, TypeAlias

from corelane.dataflow.machine.description import Hardware, Position

if TYPE_CHECKING:
    import networkx as nx

Core: TypeAlias = tuple[int, int]
Link: TypeAlias = tuple[int, Position, Position]
"""A network's number, and the routers that the link leaves and enters."""

HUB = (-1, -1)
"""A crossbar's one switch."""


class Fabric:
    """The layout for a grid of cores.

    A `grid` has one network with links both ways, and data goes along its row first. A `dual_torus` has two, which
    wrap around: 0 goes east and then south, and 1 north and then west. A `crossbar` joins everything to a hub.
    Data does not avoid a slow link. Where its way has a missing one, it takes the graph's quickest path.
    """

    def __init__(self, hardware: Hardware, grid: tuple[int, int]) -> None:
        self.topology, self.grid = hardware.topology, grid
        self.networks = 2 if self.topology == "dual_torus" else 1
        size = hardware.routers or hardware.grid
        rows, columns = hardware.core_rows or range(size[0]), hardware.core_columns or range(size[1])
        laid_out = bool(hardware.routers or hardware.banks) and grid[0] <= len(rows) and grid[1] <= len(columns)
        if not laid_out or self.topology == "crossbar":
            size, rows, columns = grid, range(grid[0]), range(grid[1])
        self.size = size
        self._shares = dict(hardware.link_shares) if laid_out else {}
        self.place = {(r, c): (rows[r], columns[c]) for r in range(grid[0]) for c in range(grid[1])}
        self.private = hardware.private_dram
        if self.private:
            self.banks = tuple(self.place.values())
        elif self.topology == "crossbar":
            self.banks = (HUB,)
        else:
            self.banks = (laid_out and hardware.banks) or tuple((row, 0) for row in range(size[0]))

    @property
    def is_regular(self) -> bool:
        """Whether no link is slow or missing."""
        return not self._shares

    def slowdown(self, link: Link) -> float:
        """How many times as long as usual a link takes."""
        return 1 / self._shares.get(link[1:], 1.0)

    @cached_property
    def graphs(self) -> tuple[nx.DiGraph[Position], ...]:
        """Each network's routers and links. A link has its `slowdown`."""
        import networkx as nx

        graphs = tuple(nx.DiGraph() for _ in range(self.networks))  # type: ignore[var-annotated]
        for graph in graphs:
            graph.add_nodes_from((*self.place.values(), *self.banks))
        for link in self.links():
            graphs[link[0]].add_edge(*link[1:], slowdown=self.slowdown(link))
        return graphs

    def links(self) -> list[Link]:
        height, width = self.size
        routers = [(row, column) for row in range(height) for column in range(width)]
        if self.topology == "crossbar":
            pairs = [(router, HUB) for router in routers]
        else:
            pairs = [((r, c), (r + down, c + 1 - down)) for r, c in routers for down in (0, 1)]
            if self.topology == "dual_torus":
                pairs = [(a, (b[0] % height, b[1] % width)) for a, b in pairs]
            pairs = [(a, b) for a, b in pairs if a != b and b[0] < height and b[1] < width]
        pairs = [pair for pair in pairs if self._shares.get(pair) != 0]
        return [(0, a, b) for a, b in pairs] + [(self.networks - 1, b, a) for a, b in pairs]

    def route(self, source: Position, destination: Position, network: int = 0) -> list[Link]:
        """The links from one router to another, in order."""
        links = self.usual_route(source, destination, network)
        if self._shares and any(self._shares.get(link[1:]) == 0 for link in links):
            import networkx as nx

            path = nx.dijkstra_path(self.graphs[network], source, destination, weight="slowdown")
            return [(network, a, b) for a, b in pairwise(path)]
        return links

    def usual_route(self, source: Position, destination: Position, network: int = 0) -> list[Link]:
        """Dimension-ordered routing, as if no link were missing."""
        if self.topology == "crossbar":
            stops = [source] if source == destination else list(dict.fromkeys((source, HUB, destination)))
            return [(0, a, b) for a, b in pairwise(stops)]
        links = []
        here = source
        for axis in (0, 1) if network else (1, 0):
            forward = network == 0 if self.topology == "dual_torus" else destination[axis] > here[axis]
            while here[axis] != destination[axis]:
                moved = (here[axis] + (1 if forward else -1)) % self.size[axis]
                after = (here[0], moved) if axis else (moved, here[1])
                links.append((network, here, after))
                here = after
        return links

    def branches(
        self, source: Position, destinations: Iterable[Position], network: int = 0
    ) -> dict[Position, list[Link]]:
        """The way of one packet to each of its destinations.

        On two tori, a multicast goes along its row to the first of their columns, unless it is among those already.
        It goes down that column, and from there along each of their rows.
        """
        ways = {end: self.route(source, end, network) for end in destinations}
        if len(ways) < 2 or self.topology != "dual_torus" or 0 in self._shares.values():
            return ways
        columns = [column for _, column in ways]
        inside = min(columns) <= source[1] <= max(columns)
        trunk = source[1] if inside else max(columns) if network else min(columns)
        turns = ((source, (source[0], trunk), (end[0], trunk), end) for end in ways)
        return {stops[-1]: [x for leg in pairwise(stops) for x in self.route(*leg, network)] for stops in turns}

    def tree(self, source: Position, destinations: Iterable[Position], network: int = 0) -> list[Link]:
        """The links of a multicast, each once, and each after the one that feeds it."""
        return list(
            dict.fromkeys(link for way in self.branches(source, destinations, network).values() for link in way)
        )
