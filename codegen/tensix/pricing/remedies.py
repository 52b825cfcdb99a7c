"""The back end's slow paths in an author's words, each with the way round it."""

from __future__ import annotations

from corelane.codegen.tensix.steps import Gather, Scatter
from corelane.dataflow import ir
from corelane.dataflow.ir import walk
from corelane.dataflow.timing.code import Slowness

_WHOLE_TILES = "Slice and reshape only at multiples of 32 in the last two axes"

IN_A_MOVER = Slowness(
    "a data mover does this cell by cell, with floats in software",
    "Do it on whole blocks in the compute program.",
)
TENSOR_CELLS = Slowness(
    "a tensor is reached cell by cell, or a few cells at a time, each with a trip over the network",
    "Copy a box of it that starts at a multiple of 32 into a block, and index that.",
)
LOCK = Slowness(
    "the cores take turns at these atomics, under one lock for the tensor",
    "Sum in a block first and add that once, or send partial results between cores.",
)
OUTER_PRODUCTS = Slowness(
    "this product is a sum of outer products on the vector unit",
    'Give it float operands of at most 32 bits, and a `fidelity` other than "float32".',
)


def _name(memory: ir.Memory) -> str:
    name = walk.storage(memory).name
    return "a block" if " " in name else f"`{name}`"  # the planner's own blocks have spaces in their names


def on_processor(why: str) -> Slowness:
    """`why` is the planner's note, if it made one."""
    if "scan" in why:
        return Slowness("a processor does this scan cell by cell", "For sums, multiply by a triangle of ones instead.")
    reason = why.partition("element by element")[2]
    remedy = "Write it as arithmetic on whole blocks of at most 32 bits, without loops or stores that depend on data."
    return Slowness(f"a processor does this cell by cell{reason}", remedy)


def of_gather(source: Gather) -> Slowness:
    loads = walk.find(source.value, ir.Load)
    if source.lanes.row and len(source.counts) == 1:
        what = _name(loads[0].memory) if loads else "a vector"
        remedy = "If it serves many tiles, broadcast it once into a block of 32 x 32 and use that."
        return Slowness(f"a processor spreads {what} cell by cell, again for each tile", remedy)
    plain = source.value.value if isinstance(source.value, ir.Cast) else source.value
    if not isinstance(plain, ir.Load):
        remedy = "Keep integers to 32 bits, and divide them only by powers of two."
        return Slowness("a processor computes part of this cell by cell, since the vector unit cannot", remedy)
    how = "cell by cell" if source.run == 1 else f"cell by cell, in runs of {source.run}"
    remedy = (
        "Shift it only by constants, with any loop over them inside the parallel loop. Reshape only at multiples of "
        "32 in the last two axes, transpose only 16-bit floats, or have the copy that fills it do the rearranging."
    )
    return Slowness(f"a processor rearranges {_name(plain.memory)} {how}, since it is not read in whole tiles", remedy)


def of_scatter(sink: Scatter, reduces: bool) -> Slowness:
    if reduces:
        remedy = "Combine whole blocks elementwise first, and reduce once at the end."
        return Slowness("a processor stores each result of this reduction cell by cell", remedy)
    how = "cell by cell" if sink.run == 1 else f"cell by cell, in runs of {sink.run}"
    return Slowness(f"a processor writes {_name(sink.memory)} {how}, since it is not whole tiles", f"{_WHOLE_TILES}.")


def of_copy(copy: ir.Copy, shifted: bool) -> Slowness:
    what = f"the copy of {_name(copy.src.memory)}" if copy.src.memory.name != "piped" else "this block"
    if shifted:
        cause = f"{what} is shifted cell by cell, by a processor"
        return Slowness(cause, "Start both ends at the same column modulo 16, or better, at multiples of 32.")
    remedy = "Start both ends at multiples of 32 in the last two axes, and move multiples of 32 rows and columns."
    return Slowness(f"{what} goes in short runs of cells, and not in whole tiles", remedy)
