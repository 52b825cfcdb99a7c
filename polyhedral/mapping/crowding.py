"""Occupancy on a GPU: how many cores of the grid each multiprocessor gets, so that one works while another waits."""

from __future__ import annotations

from corelane.dataflow import ir
from corelane.dataflow.ir import walk
from corelane.polyhedral.mapping.reuse import MappingPlan

# By the bytes of their accumulators, how many cores of one warpgroup have room in a multiprocessor's registers.
_FITTING = ((4 << 10, 6), (16 << 10, 3), (96 << 10, 2))


def crowded_grid(plan: MappingPlan) -> tuple[int, int]:
    machine, body = plan.space.machine, plan.space.block.launch.body
    products = walk.find(body, ir.Matmul)
    if not products:
        return machine.crowded_grid(plan.nbytes)
    by_memory, cores = machine.crowded_grid(sum(ring.nbytes for ring in set(plan.rings.values())))
    totals = sum(memory.nbytes for memory in {s.dst.memory for s in products} if isinstance(memory, ir.Buffer))
    count = min(by_memory, next((n for nbytes, n in _FITTING if totals <= nbytes), 1))
    is_narrow = all(s.a.dtype.bits < 32 and s.dst.shape[0] <= 64 and s.dst.shape[1] < 256 for s in products)
    return (count, cores) if count > 1 and is_narrow and _interrupts_tensor_cores(body) else machine.mesh.grid


def _interrupts_tensor_cores(body: ir.Body) -> bool:
    """A loop of nothing but 16-bit products keeps them busy by itself, and does better with all the memory."""
    for s, around in walk.nested(body):
        if isinstance(s, ir.Matmul):
            loops = [outer for outer, _ in around if isinstance(outer, ir.For | ir.While)]
            if s.a.dtype.bits != 16 or not loops or walk.find(loops[-1], (ir.Map, ir.Reduce)):
                return True
    return False
