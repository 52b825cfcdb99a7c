"""Index simplification, so that back ends see strides and alignment through division and remainder.

for i in range(0, 4, 1):              for i in range(0, 4, 1):
  x[((n * 4) + i) // 4] = 0      ->     x[n] = 0
"""

from __future__ import annotations

from corelane.dataflow import ir
from corelane.dataflow.analysis.facts import Facts
from corelane.dataflow.analysis.simplify import simplify
from corelane.dataflow.ir import walk
from corelane.dataflow.passes.manager import PassContext


def simplify_indices(kernel: ir.Kernel, context: PassContext) -> ir.Kernel:
    """It follows `guard_bounds`, since a load that drops out would take its check along."""

    def program(launch: ir.Launch, program: ir.Program) -> ir.Body:
        facts = Facts.at_start(kernel, launch.grid, program.body)

        def statement(s: ir.Stmt) -> ir.Stmt:
            s = facts.with_bodies(simplify(s, facts), lambda body: tuple(map(statement, body)))
            facts.passed(s)
            return s

        return tuple(map(statement, program.body))

    return walk.with_programs(kernel, program)
