"""Where a core's buffers lie in a mesh's named memories, recorded in the LLVM module for whoever retargets it."""

from __future__ import annotations

from itertools import accumulate

from corelane.codegen.llvm.builder import Module
from corelane.dataflow import ir
from corelane.dataflow.analysis import occupancy

_FIRST_NODE = 1 << 20  # clear of the module's other metadata


def _text(words: str) -> str:
    return '!"' + "".join(f"\\{byte:02X}" for byte in words.encode()) + '"'


def _starts(kernel: ir.Kernel, launch: ir.Launch) -> dict[occupancy.Storage, int]:
    starts = {storage: 0 for storage in occupancy.storages(launch) if storage.space}
    held = occupancy.holders(kernel, launch) if starts else {}
    for space in {storage.space for storage in starts}:
        sizes = {storage: storage.nbytes for storage in starts if storage.space == space}
        overlay = occupancy.Overlay(sizes, held)
        in_turn = dict(zip(sizes, accumulate(sizes.values(), initial=0), strict=False))
        starts |= overlay.offsets if overlay.nbytes < sum(sizes.values()) else in_turn
    return starts


def record_spaces(kernel: ir.Kernel, module: Module, notes: list[str]) -> None:
    """Each buffer that has a space lies after those declared before it there, or else over those of other cores."""
    nodes: dict[str, str] = {}
    for number, launch in enumerate(kernel.launches):
        for storage, start in _starts(kernel, launch).items():
            space, size = str(storage.space), storage.nbytes
            fields = f"i32 {number}, {_text(storage.name)}, {_text(space)}, i64 {start}, i64 {size}"
            nodes[f"!{_FIRST_NODE + len(nodes)}"] = f"!{{{fields}}}"
            notes.append(f"`{storage.name}` is bytes {start:,} to {start + size:,} of {space}.")
    if nodes:
        module.lines.append(f"!corelane.memories = !{{{', '.join(nodes)}}}")
        module.lines += [f"{name} = {node}" for name, node in nodes.items()]
