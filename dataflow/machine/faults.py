"""A chip as it really is: without its disabled cores, and with its slow and missing links."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import combinations
from typing import Any

from corelane.dataflow.errors import ArgumentError
from corelane.dataflow.machine.description import Hardware, Position
from corelane.dataflow.machine.fabric import Fabric

_COUNTED = "Rows and columns are counted from 0."
_MOST_TRIED = 12  # rows with disabled cores, for which every choice is tried


def without_disabled(hardware: Hardware, cores: Mapping[str, Any]) -> Hardware:
    """The largest grid of working cores, given the file's `[cores]`. Their routers still pass traffic on."""
    rows, columns, single = (cores.get(key, ()) for key in ("disabled_rows", "disabled_columns", "disabled"))
    if not (rows or columns or single):
        return hardware
    height, width = hardware.grid
    outside = [("disabled_rows", row) for row in rows if row >= height]
    outside += [("disabled_columns", column) for column in columns if column >= width]
    outside += [("disabled", [row, column]) for row, column in single if row >= height or column >= width]
    for key, value in outside:
        raise ArgumentError(
            f"`cores.{key}` has {value}, which lies outside `cores.grid`, {[height, width]}", hint=_COUNTED
        )
    kept = _largest_grid(set(range(height)) - set(rows), set(range(width)) - set(columns), single)
    if not all(kept):
        raise ArgumentError("every core is disabled", hint="Leave at least one row and one column.")
    places = hardware.core_rows or range(height), hardware.core_columns or range(width)
    core_rows, core_columns = (tuple(at[n] for n in sorted(own)) for at, own in zip(places, kept, strict=True))
    share = len(core_rows) * len(core_columns) / hardware.cores if hardware.private_dram else 1
    return replace(
        hardware,
        grid=(len(core_rows), len(core_columns)),
        routers=hardware.routers or hardware.grid,
        core_rows=core_rows,
        core_columns=core_columns,
        dram_rate=hardware.dram_rate and hardware.dram_rate * share,
        dram_bytes=hardware.dram_bytes and round(hardware.dram_bytes * share),
    )


def _largest_grid(rows: set[int], columns: set[int], disabled: Collection[Position]) -> tuple[set[int], set[int]]:
    """A multicast needs a whole rectangle, so each disabled core costs its row or its column."""
    holes = [(row, column) for row, column in disabled if row in rows and column in columns]
    counts: dict[int, int] = defaultdict(int)
    for row, _ in holes:
        counts[row] += 1
    worst = sorted(counts, key=lambda row: (-counts[row], row))
    choices: list[Sequence[int]] = [worst[:n] for n in reversed(range(len(worst) + 1))]
    if len(worst) <= _MOST_TRIED:
        choices += [some for n in range(len(worst)) for some in combinations(worst, n)]
    grids = ((rows - set(lost), columns - {column for row, column in holes if row not in lost}) for lost in choices)
    return max(grids, key=lambda grid: len(grid[0]) * len(grid[1]))


def with_links(hardware: Hardware, shares: Sequence[tuple[str, tuple[Position, Position], float]]) -> Hardware:
    """Each entry has its key in the file, two routers, and the share of the usual rate that their link has."""
    if not shares:
        return hardware
    if hardware.topology == "crossbar":
        raise ArgumentError(f"`{shares[0][0]}` names a link between routers, and a crossbar has none")
    hardware = replace(hardware, routers=hardware.routers or hardware.grid)
    healthy = Fabric(hardware, hardware.grid)
    neighbours, found = {(a, b) for _, a, b in healthy.links()}, dict[tuple[Position, Position], float]()
    for key, (a, b), share in shares:
        if (a, b) not in neighbours:
            hint = f"Name two neighbours among the {healthy.size[0]} x {healthy.size[1]} routers. {_COUNTED}"
            raise ArgumentError(f"`{key}` has {list(a)} and {list(b)}, which no link joins", hint=hint)
        if (a, b) in found:
            raise ArgumentError(f"`{key}` names the link between {list(a)} and {list(b)} again", hint="Name it once.")
        found[a, b] = found[b, a] = share
    hardware = replace(hardware, link_shares=tuple(sorted(found.items())))
    if not all(found.values()):
        _check_connected(Fabric(hardware, hardware.grid))
    return hardware


def _check_connected(fabric: Fabric) -> None:
    """By a flood fill, since reading a file must not cost a warm start the import of networkx."""
    first, *others = *fabric.place.values(), *fabric.banks
    for network in range(fabric.networks):
        onward: dict[Position, list[Position]] = defaultdict(list)
        for number, a, b in fabric.links():
            onward[a] += [b] * (number == network)
        reached, pending = {first}, [first]
        while pending:
            pending += (new := set(onward[pending.pop()]) - reached)
            reached |= new
        for router in (router for router in others if router not in reached):  # each way is one network's, reversed
            raise ArgumentError(f"`network.missing_links` leaves no way between {list(first)} and {list(router)}")
