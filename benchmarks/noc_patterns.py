"""Replays, in the timing model, the programs behind Tenstorrent's network-on-chip measurements.

A row of their files says who moves how much to whom. The cores' positions follow the tests that made the files, in
tt-metal's `tests/tt_metal/tt_metal/data_movement/noc_estimator_tests`.
"""

import csv
import math
import statistics
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from corelane.dataflow.machine.mesh import find_mesh
from corelane.dataflow.timing.network import Flight, Network

CHIPS = {"wormhole": ("n150", (8, 8)), "blackhole": ("p150", (10, 11))}
"""The machine for each folder of measurements, and the grid that the tests had."""


@dataclass(frozen=True)
class Harness:
    """What the measuring programs do that no Corelane kernel does, in cycles."""

    core_read_issue: float  # between requests to read another core's memory
    next_core: float  # to look up the next core of a list
    barrier: float  # between two cores' leaving the barrier that starts a test of all cores on DRAM


HARNESS = {"wormhole": Harness(19.5, 18.5, 12.5), "blackhole": Harness(34.3, 16.9, 10.9)}


@dataclass(frozen=True)
class Row:
    file: str
    memory: str
    mechanism: str
    pattern: str
    size: int
    transactions: int
    others: int
    same_axis: bool
    loopback: bool
    network: int
    cycles: float


def read_rows(folder):
    rows = []
    for path in sorted(Path(folder).glob("*.csv")):
        with path.open(encoding="utf-8-sig", newline="") as file:
            rows += [
                Row(
                    path.stem,
                    line["Memory type"].lower(),
                    line["Mechanism"].lower(),
                    line["Pattern"].lower(),
                    int(line["Transaction Size (bytes)"]),
                    int(line["Number of Transactions"]),
                    int(line["Number of subordinates"]),
                    line["Same axis"] == "True",
                    line["Loopback"] == "True",
                    int(line["NoC Index"]),
                    float(line["Latency (cycles)"]),
                )
                for line in csv.DictReader(file)
            ]
    return rows


@cache
def chip_mesh(chip):
    name, grid = CHIPS[chip]
    return replace(find_mesh(name), grid=grid)


def with_timing(mesh, timing):
    changed = replace(mesh, description=replace(mesh.hardware, timing=timing))
    vars(changed)["fabric"] = mesh.fabric  # routes are remembered by fabric
    return changed


def _block(rows, columns, top=0, left=0):
    return [(top + r, left + c) for r in range(rows) for c in range(columns)]


def _cores(row, grid):
    """The cores that issue the requests, and those at the other end."""
    who, _, whom = row.pattern.split("_")
    side = math.isqrt(row.others)
    square = (side, side) if side > 1 and side * side == row.others else grid
    shape = {"row": (1, grid[1]), "column": (grid[0], 1), "all": square}.get(whom)
    if shape is None:
        return [(0, 0)], [(1, 0) if row.same_axis else (1, 1)]
    unicast = row.mechanism == "unicast"
    if whom == "all":
        corner = (0, 0) if who != "one" or row.loopback or shape == grid else (0, side)
    else:
        corner = (0, 0) if unicast or row.loopback else (1, 0) if whom == "row" else (0, 1)
    others = sorted(_block(*shape), key=lambda core: core[::-1])  # tt-metal lists a rectangle column by column
    if who == "one":
        return [corner], [core for core in others if core != corner or not unicast]
    return _block(*shape, *corner), others


def replay(row, mesh, harness):
    """The cycles that the model predicts for one row."""
    network, ends = Network(mesh), {}

    def flight(core):
        return Flight(lambda time: ends.__setitem__(core, time))

    if "dram" in row.memory:
        _start_dram(row, mesh, harness, network, flight)
    else:
        _start_cores(row, mesh, harness, network, flight)
    network.run()
    # The DRAM files time all cores together; the others give the median core.
    return max(ends.values()) if "dram" in row.memory else statistics.median(ends.values())


def _start_dram(row, mesh, harness, network, flight):
    timing, banks = mesh.hardware.timing, len(network.banks)
    count, size = network.packets(row.size)
    cores = _block(*mesh.grid) if row.pattern.startswith("all") else [(0, 0)]
    for number, core in enumerate(cores):
        if "sharded" in row.memory:
            legs, gap = [(number % banks, row.transactions * count)], timing.issue
        else:
            shares = [len(range(step, row.transactions, banks)) * count for step in range(banks)]
            legs, gap = (
                [((number + step) % banks, n) for step, n in enumerate(shares)],
                timing.issue + timing.interleave,
            )
        start, reading = number * harness.barrier, "_from_" in row.pattern
        network.unicast(start, flight(core), core, legs, size, row.network, reading=reading, gap=gap)


def _start_cores(row, mesh, harness, network, flight):
    count, size = network.packets(row.size)
    issuers, others = _cores(row, mesh.grid)
    reading = "_from_" in row.pattern
    gap = harness.core_read_issue if reading else mesh.hardware.timing.issue
    for core in issuers:
        time, all_of_it = 0.0, flight(core)
        if row.mechanism == "unicast":
            each = max(row.transactions // len(others), 1) * count
            for other in others:
                time += harness.next_core * (len(others) > 1)
                time = network.unicast(
                    time, all_of_it, core, [(other, each)], size, row.network, reading=reading, gap=gap
                )
        else:
            # The last transaction is never linked, but its first packet still rides on the others' reservation.
            total = row.transactions * count
            linked = total - count + 1 if row.mechanism == "multicast_linked" else 0
            for packets, link in ((linked, True), (total - linked, False)):
                if packets:
                    time = network.multicast(
                        time, all_of_it, core, tuple(others), packets, size, row.network, linked=link
                    )
