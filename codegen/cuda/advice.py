"""Performance warnings: the paths of a launch that are many times slower than they might be, and what to change."""

from __future__ import annotations

from collections.abc import Iterator

from corelane.codegen.cuda import products, transfers
from corelane.codegen.cuda.plan import LaunchPlan
from corelane.codegen.cuda.sites import outside_maps
from corelane.codegen.cuda.storage import Owner, owner
from corelane.dataflow import ir
from corelane.dataflow.errors import Span
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import walk

_NOTICEABLE_BYTES = 4096  # of a block
_NOTICEABLE_ITERATIONS = 128
_SMALLER = "Use smaller blocks, or fewer slots."


def slow_paths(plan: LaunchPlan, most_cores: int) -> Iterator[tuple[Span | None, str]]:
    """Each with the place to blame, or None for the whole kernel, whose widest launch has `most_cores`."""
    room = plan.architecture.multiprocessors
    if plan.cores == most_cores and 2 * plan.cores < room:
        idle = f"its {plan.cores} cores leave most of the GPU's {room} multiprocessors idle"
        yield None, f"{idle}. Use a grid of about {room} cores; for a tile program, more blocks."
    yield from _memories(plan)
    yield from _products(plan)
    yield from _serial_loops(plan)


def _serial_loops(plan: LaunchPlan) -> Iterator[tuple[Span, str]]:
    for s in outside_maps(plan.compute.program.body) if plan.compute else ():
        if isinstance(s, ir.For) and s.unordered and (ex.constant(s.stop) or 0) >= _NOTICEABLE_ITERATIONS:
            if not all(isinstance(inner, ir.If) for inner in s.body):  # a search is shared out
                slow = "this parallel loop runs one iteration at a time, since several may update one element"
                yield s.span, f"{slow}. Use atomics, or write to another buffer than it reads."


def _first_use(plan: LaunchPlan, memory: Owner) -> Span:
    uses = (s for s in plan.statements if memory in map(walk.storage, (*walk.writes(s), *walk.reads(s))))
    return next((s.span for s in uses), memory.span)


def _memories(plan: LaunchPlan) -> Iterator[tuple[Span, str]]:
    for memory, home in plan.storage.items():
        # A result that only passes through on its way out loses little.
        busy = home.slot_bytes >= _NOTICEABLE_BYTES and (memory in plan.operands or isinstance(memory, ir.Buffer))
        if not home.shared and (busy or memory in plan.links.in_global):
            why, cure = plan.links.in_global.get(memory, ("shared memory is full", _SMALLER))
            yield _first_use(plan, memory), f"`{memory.name}` is in global memory, since {why}. {cure}"
    for role in plan.movers:
        for s, _, near in transfers.moves(role.program.body):
            if transfers.is_load(s) and near.memory in plan.links.mirror_slots and near.nbytes >= _NOTICEABLE_BYTES:
                slow = f"this load passes through global memory, since other cores write `{owner(near.memory).name}`"
                yield s.span, f"{slow}. Let each core load its blocks itself, or with `shared_load`."


def _products(plan: LaunchPlan) -> Iterator[tuple[Span, str]]:
    placed = plan.compute.fragments if plan.compute else None
    for s, product in placed.products.items() if placed else ():
        assert placed is not None
        total = s.dst.memory
        if product.method == "fma" and s.a.dtype.is_narrow and min(s.dst.shape) >= 8:
            cure = f"Use operands of one type, in multiples of 16 x 8 x {products.depth_step(s)}, and a float32 result."
            yield s.span, f"this product does not use the tensor cores, since {product.why}. {cure}"
        elif s.accumulate and isinstance(total, ir.Buffer) and total in placed.in_memory:
            why, size = placed.in_memory[total], "Keep it to 128 x 256 elements"
            yield s.span, f"`{total.name}` is not in registers, since {why}. {size}, and use it whole."
