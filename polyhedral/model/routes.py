"""Movement on the mesh's graph: the trees that carry it, the load on each link, senders, and places for a grid."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from functools import cache, cached_property, lru_cache
from itertools import chain, product
from operator import itemgetter
from typing import NamedTuple, TypeAlias

from corelane.dataflow.machine.fabric import Core, Link
from corelane.dataflow.machine.mesh import Mesh

Shape: TypeAlias = tuple[int, int]
Loads: TypeAlias = dict[Link, float]
Sender: TypeAlias = tuple[Shape, Core]
"""The shape of a group, and a core that reads for its group of that shape in place of the one on the diagonal."""

_MOST_ROUTES = 256  # between cores and banks that one flow is worked out from, on a regular mesh
_MOST_MOVED = 4


class Placement(NamedTuple):
    """The rectangle of the mesh's cores that a launch works on."""

    grid: Shape
    corner: Core = (0, 0)


class Reads(NamedTuple):
    """From all the banks to one core of each group, and on to the others."""

    group: Shape = (1, 1)
    forwarded: bool = False
    senders: tuple[Sender, ...] = ()
    at_ends: bool = False
    network: int = 0


class Writes(NamedTuple):
    """From each of some cores to all the banks."""

    writers: tuple[Core, ...] | None = None  # None is all of them


class Messages(NamedTuple):
    pairs: tuple[tuple[Core, Core], ...]
    by_writer: bool = False
    multicast: bool = False  # all come from one core, and cross each link together


Flow: TypeAlias = Reads | Writes | Messages


class Tree(NamedTuple):
    hops: int  # to its farthest core
    slowdown: float  # of its slowest link
    legs: int  # the rectangles that the rest of its group makes round the sender
    crowd: int  # on a torus, the groups that go the long way round, and so over the same links


def add(total: Loads, shares: Mapping[Link, float], factor: float) -> None:
    for link, share in shares.items():
        total[link] = total.get(link, 0.0) + share * factor


def corners(grid: Shape, group: Shape) -> list[Core]:
    return list(product(range(0, grid[0], group[0]), range(0, grid[1], group[1])))


def members(corner: Core, group: Shape) -> list[Core]:
    return list(product(range(corner[0], corner[0] + group[0]), range(corner[1], corner[1] + group[1])))


def sender_of(corner: Core, flow: Reads, grid: Shape) -> Core:
    """Senders on a diagonal take different links from the banks.

    Chains start on the other diagonal. A core is then as far along its row's chain as along its column's, and so the
    tiles of one step reach it together. Senders at the ends have all of their group on one side: they are its first
    core, or alternately its first and its last where it spans the grid.
    """
    (row, column), (height, width) = corner, flow.group
    down, across = row // height, column // width
    if flow.forwarded:
        down, across = -down % min(grid), -across % min(grid)
    elif flow.at_ends:
        down, across = down % 2 * (width - 1) * (width == grid[1]), across % 2 * (height - 1) * (height == grid[0])
    moved = (core for shape, core in flow.senders if shape == flow.group and core in members(corner, flow.group))
    return next(moved, (row + across % height, column + down % width))


@lru_cache(maxsize=256)
def guessed_tree(grid: Shape, flow: Reads) -> Tree:
    """The worst of a flow's trees, judging by the grid alone."""
    legs = crowd = 1
    for corner in corners(grid, flow.group):
        offsets = [at - first for at, first in zip(sender_of(corner, flow, grid), corner, strict=True)]
        legs = max(legs, sum((at > 0) + (at < size - 1) for at, size in zip(offsets, flow.group, strict=True)))
        crowd = max(crowd, *(grid[n] // flow.group[n] * (offsets[n] > 0) for n in (0, 1)))
    return Tree(sum(flow.group) - 2, 1.0, legs, crowd)


class Routes:
    def __init__(self, mesh: Mesh) -> None:
        self.mesh = mesh
        self._route = cache(lambda *ends: mesh.fabric.route(*ends))
        self._shares: dict[object, Loads] = {}
        self._trees: dict[object, Tree] = {}

    def _router(self, placement: Placement, core: Core) -> Core:
        return self.mesh.fabric.place[core[0] + placement.corner[0], core[1] + placement.corner[1]]

    def _between(self, placement: Placement, source: Core, target: Core, network: int = 0) -> list[Link]:
        return self._route(self._router(placement, source), self._router(placement, target), network)

    def shares(self, placement: Placement, flow: Flow) -> Loads:
        """The share of a flow's bytes that each link carries."""
        key = placement, type(flow), flow
        if key not in self._shares:
            fabric, loads = self.mesh.fabric, dict[Link, float]()
            if isinstance(flow, Messages):
                network = fabric.networks - 1 if flow.by_writer else 0
                ways = Counter(link for pair in flow.pairs for link in self._between(placement, *pair, network))
                loads = {link: 1.0 if flow.multicast else n / len(flow.pairs) for link, n in ways.items()}
            else:
                group = flow.group if isinstance(flow, Reads) else (1, 1)
                firsts = (isinstance(flow, Writes) and flow.writers) or corners(placement.grid, group)
                step = math.ceil(len(firsts) * len(fabric.banks) / _MOST_ROUTES) if fabric.is_regular else 1
                for n, first in enumerate(firsts):
                    banks = fabric.banks[n % step :: step] or fabric.banks[:1]
                    self._add_group(loads, placement, flow, first, banks, 1 / len(firsts))
            self._shares[key] = loads
        return self._shares[key]

    def _add_group(
        self, loads: Loads, at: Placement, flow: Reads | Writes, first: Core, banks: tuple[Core, ...], share: float
    ) -> None:
        reading = isinstance(flow, Reads)
        network = flow.network if isinstance(flow, Reads) else self.mesh.fabric.networks - 1
        router = self._router(at, sender_of(first, flow, at.grid) if isinstance(flow, Reads) else first)
        ways = (self._route(bank, router, network) if reading else self._route(router, bank, network) for bank in banks)
        add(loads, Counter(chain.from_iterable(ways)), share / len(banks))
        for link in self._spread(at, flow, first) if isinstance(flow, Reads) else ():
            loads[link] = loads.get(link, 0.0) + share

    def _spread(self, placement: Placement, flow: Reads, first: Core) -> list[Link]:
        """The links by which a tile gets from a group's sender to the rest, as often as it crosses them."""
        sender, cores = sender_of(first, flow, placement.grid), members(first, flow.group)
        if not flow.forwarded:
            ways = (self._between(placement, sender, core, flow.network) for core in cores)
            return list(dict.fromkeys(chain.from_iterable(ways)))

        def before(core: Core) -> Core:
            row, column = (
                start + (at - start - 1) % size for at, start, size in zip(core, first, flow.group, strict=True)
            )
            return (row, core[1]) if core[1] == sender[1] else (core[0], column)

        return [link for core in cores if core != sender for link in self._between(placement, before(core), core)]

    def tree(self, placement: Placement, flow: Reads) -> Tree:
        """The worst of a flow's trees. On a regular mesh, the first stands for all."""
        import networkx as nx

        key, fabric = (placement, flow), self.mesh.fabric
        if key not in self._trees:
            hops, slowdown, links = 0, 1.0, fabric.graphs[flow.network].edges
            for first in corners(placement.grid, flow.group)[: 1 if fabric.is_regular else None]:
                tree = nx.DiGraph([link[1:] for link in self._spread(placement, flow, first)])
                tree.add_node(root := self._router(placement, sender_of(first, flow, placement.grid)))
                hops = max(hops, *nx.single_source_shortest_path_length(tree, root).values())
                slowdown = max([slowdown, *(links[edge]["slowdown"] for edge in tree.edges)])
            self._trees[key] = guessed_tree(placement.grid, flow)._replace(hops=hops, slowdown=slowdown)
        return self._trees[key]

    @cached_property
    def round_trip(self) -> float:
        """The mean hops from a core to a bank and back."""
        if self.mesh.grid == (1, 1):  # nothing is left to decide, so spare the import
            return 0.0
        import networkx as nx

        fabric = self.mesh.fabric
        graph, bank, cores = fabric.graphs[0], fabric.banks[len(fabric.banks) // 2], fabric.place.values()
        there, back = nx.shortest_path_length(graph, target=bank), nx.shortest_path_length(graph, source=bank)
        return sum(there[core] + back[core] for core in cores) / len(cores)

    def busiest(self, loads: Loads) -> tuple[Link | None, float]:
        """The link that takes longest, and how many bytes an ordinary one would carry in that time."""
        fabric = self.mesh.fabric
        times = loads if fabric.is_regular else {link: nbytes * fabric.slowdown(link) for link, nbytes in loads.items()}
        return max(times.items(), key=itemgetter(1), default=(None, 0.0))

    def better_senders(self, placement: Placement, flows: Iterable[tuple[Flow, float]]) -> tuple[Sender, ...]:
        """Greedily, move the sender of a group that loads the busiest link to the member that relieves it most."""
        loads, volumes, moved = dict[Link, float](), Counter[Reads](), list[Sender]()
        for flow, nbytes in flows:
            add(loads, self.shares(placement, flow), nbytes)
            if isinstance(flow, Reads) and flow.group != (1, 1):
                volumes[flow] += nbytes / len(corners(placement.grid, flow.group))  # type: ignore[assignment]

        def own(flow: Reads, first: Core, *senders: Sender) -> Loads:
            found: Loads = {}
            self._add_group(
                found, placement, flow._replace(senders=senders), first, self.mesh.fabric.banks, volumes[flow]
            )
            return found

        groups = {(flow, first): own(flow, first) for flow in volumes for first in corners(placement.grid, flow.group)}
        while groups and len(moved) < _MOST_MOVED:
            link, longest = self.busiest(loads)
            flow, first = max(groups, key=lambda group: groups[group].get(link, 0.0) if link else 0.0)
            add(loads, groups.pop((flow, first)), -1)
            trials = {core: dict(loads) for core in members(first, flow.group)[:: 1 + math.prod(flow.group) // 16]}
            for core, trial in trials.items():
                add(trial, own(flow, first, (flow.group, core)), 1)
            best = min(trials, key=lambda core: self.busiest(trials[core])[1])
            if self.busiest(loads := trials[best])[1] > 0.98 * longest:
                break
            moved.append((flow.group, best))
        return tuple(moved)

    def placements(self) -> Iterator[Placement]:
        """The rectangles of cores on each side of the worst link, if any is slow or missing."""
        fabric, grid = self.mesh.fabric, self.mesh.grid
        if fabric.is_regular:
            return
        graph = fabric.graphs[0]
        named = (
            ends
            for ends, _ in self.mesh.hardware.link_shares
            if graph.has_edge(*ends) or not graph.has_edge(*ends[::-1])
        )
        worst = max(named, key=lambda ends: graph.edges[ends]["slowdown"] if graph.has_edge(*ends) else 2.0)
        for axis in (0, 1):
            low, high = sorted(end[axis] for end in worst)
            lines = [fabric.place[(n, 0) if axis == 0 else (0, n)][axis] for n in range(grid[axis])]
            for side in ([n for n, at in enumerate(lines) if at < high], [n for n, at in enumerate(lines) if at > low]):
                if 0 < len(side) < grid[axis]:
                    yield (
                        Placement((grid[0], len(side)), (0, side[0]))
                        if axis
                        else Placement((len(side), grid[1]), (side[0], 0))
                    )
