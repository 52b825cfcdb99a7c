"""Where a core's buffers lie in a mesh's named memories, recorded in the LLVM module for whoever retargets it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from corelane.dataflow import ir
from corelane.dataflow.ir import walk

_FIRST_NODE = 1 << 20  # clear of the module's other metadata


class Allocation(NamedTuple):
    launch: int
    name: str
    space: str
    offset: int
    nbytes: int


def lay_out_spaces(kernel: ir.Kernel) -> list[Allocation]:
    """Each buffer that has a space, after those declared before it there."""
    found = []
    for number, launch in enumerate(kernel.launches):
        used = Counter[str]()
        storages: list[ir.Ring | ir.Buffer] = [*launch.rings, *walk.find([p.body for p in launch.programs], ir.Buffer)]
        for storage in storages:
            if storage.space:
                found.append(Allocation(number, storage.name, storage.space, used[storage.space], storage.nbytes))
                used[storage.space] += storage.nbytes
    return found


def _text(words: str) -> str:
    return '!"' + "".join(f"\\{byte:02X}" for byte in words.encode()) + '"'


def space_metadata(allocations: Sequence[Allocation]) -> list[str]:
    nodes = {
        f"!{number}": f"!{{i32 {a.launch}, {_text(a.name)}, {_text(a.space)}, i64 {a.offset}, i64 {a.nbytes}}}"
        for number, a in enumerate(allocations, _FIRST_NODE)
    }
    lines = [f"{name} = {node}" for name, node in nodes.items()]
    return [f"!corelane.memories = !{{{', '.join(nodes)}}}", *lines] if nodes else []


def space_notes(allocations: Sequence[Allocation]) -> list[str]:
    return [f"`{a.name}` is bytes {a.offset:,} to {a.offset + a.nbytes:,} of {a.space}." for a in allocations]
