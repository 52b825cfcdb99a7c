"""Dead code elimination: the backward slice from every statement that something outside its program can notice.

a = n + 1
b = n + 2      ->      b = n + 2
x[0] = b               x[0] = b
"""

from __future__ import annotations

from dataclasses import replace

from corelane.dataflow import ir
from corelane.dataflow.analysis.slices import backward_slice
from corelane.dataflow.ir import walk
from corelane.dataflow.passes.manager import PassContext

_PRIVATE = (ir.Assign, ir.Rebind, ir.If, ir.For, ir.Map, ir.Break, ir.Continue)


def remove_dead_code(kernel: ir.Kernel, context: PassContext) -> ir.Kernel:
    return walk.with_programs(kernel, lambda _, program: without_dead_code(program.body))


def _inputs(s: ir.Stmt) -> list[object]:
    return [*walk.variables_read(s), *walk.find(s, (ir.Buffer, ir.Slot), nested=False)]


def _is_noticed(s: ir.Stmt) -> bool:
    if isinstance(s, ir.Store | ir.Matmul | ir.Reduce | ir.Scan):
        return not isinstance(walk.writes(s)[0], ir.Buffer)
    return not isinstance(s, _PRIVATE)


def without_dead_code(body: ir.Body) -> ir.Body:
    body = backward_slice(body, lambda s: _inputs(s) if _is_noticed(s) else None, _inputs)
    read = {var for s in walk.statements(body) for var in walk.variables_read(s)}
    # A plain reduction is much cheaper on a GPU.
    unread = {s: replace(s, old=None) for s in walk.find(body, ir.Atomic) if s.old and s.old not in read}
    return walk.rewrite(body, lambda s: unread.get(s) if isinstance(s, ir.Atomic) else None) if unread else body
