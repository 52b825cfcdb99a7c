"""What a compute program needs of a block: its threads, their registers, and room to combine their values."""

from __future__ import annotations

import math

from corelane.codegen.cuda import fragments, layouts, packed_shapes, products
from corelane.codegen.cuda.architecture import REGISTER_FILE
from corelane.codegen.cuda.sites import outside_maps
from corelane.codegen.cuda.storage import round_up
from corelane.dataflow import ir
from corelane.dataflow.ir import walk
from corelane.dataflow.passes.packed_products import PlaneProduct

_SLOW_ELEMENT = 16  # a branch with an atomic in it takes one element at a time, and waits for each
_MOST_EXCHANGED = 8192  # bytes at a time


def register_limit(threads: int) -> int:
    """Registers are allocated by quarters of a multiprocessor, eight at a time."""
    return min(REGISTER_FILE // round_up(threads, 128) // 8 * 8, 248)


def compute_threads(statements: list[ir.Stmt], wgmma: bool) -> int:
    """Enough that the largest result fits their registers, and so few that each has several elements of it."""
    matmuls = [s for s in statements if isinstance(s, ir.Matmul)]
    if fast := [s.dst.shape for s in matmuls if not products.tensor_core_obstacle(s)]:
        rows, columns = max(fast, key=math.prod)
        if wgmma and rows % 192 == 0 and rows % 128:
            return 384
        return 256 if rows * columns >= (8192 if rows % 128 == 0 else 16384) else 128
    if packed := [packed_shapes.threads(s.sums) for s in statements if isinstance(s, PlaneProduct)]:
        return max(packed)
    shapes = [s.shape for s in statements if isinstance(s, ir.Map)] + [s.dst.shape for s in matmuls]
    atomics = (s for s in statements if isinstance(s, ir.Map) and walk.find(s.body, ir.Atomic))
    shapes += [(*s.shape, _SLOW_ELEMENT) for s in atomics if not matmuls and walk.find(s.body, ir.If)]
    shapes += [s.src.shape for s in statements if isinstance(s, ir.Reduce | ir.Scan)]
    largest = max(map(math.prod, shapes), default=1)
    if matmuls:
        return 256 if largest >= 4096 else 128
    return next((threads for threads, cells in ((32, 4), (128, 32), (256, 32)) if largest <= threads * cells), 512)


def steered_by_data(program: ir.Program, constant: set[ir.Tensor]) -> bool:
    """Whether garbage in a slot could send threads different ways, or round a loop for ever."""
    statements, uniform, garbage = list(walk.statements(program.body)), set(outside_maps(program.body)), set[ir.Var]()
    if any(isinstance(s, ir.While) for s in statements):
        return True

    def is_tainted(s: ir.Stmt) -> bool:
        return not (constant.issuperset(walk.reads(s)) and garbage.isdisjoint(walk.variables_read(s)))

    # A branch in a map holds no wait, so it matters only by the variables that it assigns.
    sources = [s for s in statements if isinstance(s, ir.Assign | ir.Atomic | ir.If)]
    before = -1
    while before < (before := len(garbage)):
        garbage.update(var for s in sources if is_tainted(s) for var in walk.assigned([s]))
    deciding = (s for s in statements if s in uniform and isinstance(s, ir.If | ir.Check | ir.Rebind))
    return any(map(is_tainted, (*deciding, *(s for s in statements if isinstance(s, ir.For)))))


def exchange_bytes(placed: fragments.Fragments, threads: int) -> int:
    """A word for each value of a reduction that runs across warps, from each group of lanes that has a part."""
    most = 0
    for s, layout in placed.layouts.items():
        digits = layouts.used_digits([layout[s.axis]]) if isinstance(s, ir.Reduce) else []
        if isinstance(s, ir.Reduce) and max(digits, default=0) >= layouts.LANE_DIGITS:
            groups = threads >> sum(digit < layouts.LANE_DIGITS for digit in digits)
            word = max(s.dst.dtype.widened.itemsize, 4)
            most = max(most, word * groups * layouts.count(layout[: s.axis] + layout[s.axis + 1 :]))
    return min(round_up(most, 16), _MOST_EXCHANGED)
