"""Where a core's buffers lie in a mesh's named memories, recorded in the LLVM module for whoever retargets it."""

from __future__ import annotations

from collections import Counter

from corelane.codegen.llvm.builder import Module
from corelane.dataflow import ir
from corelane.dataflow.ir import walk

_FIRST_NODE = 1 << 20  # clear of the module's other metadata


def _text(words: str) -> str:
    return '!"' + "".join(f"\\{byte:02X}" for byte in words.encode()) + '"'


def record_spaces(kernel: ir.Kernel, module: Module, notes: list[str]) -> None:
    """Each buffer that has a space lies after those declared before it there."""
    nodes: dict[str, str] = {}
    for number, launch in enumerate(kernel.launches):
        used = Counter[str]()
        storages: list[ir.Ring | ir.Buffer] = [*launch.rings, *walk.find([p.body for p in launch.programs], ir.Buffer)]
        for storage in storages:
            if space := storage.space:
                start, size = used[space], storage.nbytes
                used[space] += size
                fields = f"i32 {number}, {_text(storage.name)}, {_text(space)}, i64 {start}, i64 {size}"
                nodes[f"!{_FIRST_NODE + len(nodes)}"] = f"!{{{fields}}}"
                notes.append(f"`{storage.name}` is bytes {start:,} to {start + size:,} of {space}.")
    if nodes:
        module.lines.append(f"!corelane.memories = !{{{', '.join(nodes)}}}")
        module.lines += [f"{name} = {node}" for name, node in nodes.items()]
