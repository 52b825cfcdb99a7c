"""Live ranges of a program's buffers, as intervals of its statements in source order."""

from __future__ import annotations

from collections import defaultdict

from corelane.dataflow import ir
from corelane.dataflow.ir import walk


def live_ranges(body: ir.Body) -> dict[ir.Buffer, range]:
    """Outside its range a buffer holds nothing that is read later, in this iteration of any loop or in another."""
    paths = dict(walk.nested(body))
    number = {s: n for n, s in enumerate(paths)}
    uses: dict[ir.Buffer, list[ir.Stmt]] = defaultdict(list)
    for s, around in paths.items():
        whole = next((outer for outer, _ in around if isinstance(outer, ir.Map)), s)  # its iterations overlap
        for buffer in walk.find(s, ir.Buffer, nested=False):
            uses[buffer].append(whole)
    found = {}
    for buffer, (first, *others) in uses.items():
        depth = len(paths[first])
        # If its first use defines it and comes before all others on every path, no iteration needs an earlier one's.
        is_fresh = _defines(first, buffer) and all(paths[s][:depth] == paths[first] for s in others)
        spans = [(*(outer for outer, _ in paths[s][depth * is_fresh :]), s)[0] for s in (first, *others)]
        found[buffer] = range(number[spans[0]], number[spans[-1]] + len(list(walk.statements(spans[-1:]))))
    return found


def _defines(statement: ir.Stmt, buffer: ir.Buffer) -> bool:
    """Whether it gives every element a value, whatever they held."""
    if any(buffer in walk.reads(s) for s in walk.statements([statement])):
        return False
    if store := walk.defining_store(statement):
        return store.memory is buffer
    return any(region.memory is buffer and region.is_whole for region, _ in walk.regions(statement))
