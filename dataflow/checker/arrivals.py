"""Finds the values with which a program reaches some of its Maps, by stepping only what steers it there."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import TypeAlias

from corelane.dataflow import ir
from corelane.dataflow.analysis.dependence import Leaf
from corelane.dataflow.analysis.slices import control_slice
from corelane.dataflow.ir import walk
from corelane.dataflow.stepping.footprints import Footprint
from corelane.dataflow.stepping.translation import Translation, Translator

Inputs: TypeAlias = tuple[tuple[ir.Map, tuple[Leaf, ...]], ...]
"""Maps, each with the variables whose values are wanted."""


class _ArrivalTranslator(Translator):
    def __init__(self, program: ir.Program, marks: Mapping[ir.Stmt, tuple[ir.Map, tuple[Leaf, ...]]]) -> None:
        super().__init__(program, False, ())
        self.marks = marks

    def touch(self, s: ir.Stmt, found: Sequence[Footprint]) -> None:
        for mark in (each for each in walk.statements([s]) if each in self.marks):
            loop, leaves = self.marks[mark]
            known = (leaf for leaf in leaves if not self.dependence.on_data(leaf))
            values = ", ".join(f"{self.constant(leaf)}: {self.scalars.value(leaf)}" for leaf in known)
            self.emit(f"yield {self.constant(loop)}, {{{values}}}, {mark is s}")


@lru_cache(maxsize=256)
def arrivals(program: ir.Program, parameters: Sequence[ir.Var], inputs: Inputs) -> Translation:
    """Streams that yield a Map, those of its inputs that need no data, and whether it is surely reached.

    Each Map becomes a mark that reads its inputs, and the program is cut down to the marks.
    """
    wanted, marks = dict(inputs), {}

    def marked(node: object) -> ir.Stmt | None:
        if not isinstance(node, ir.Map) or node not in wanted:
            return None
        leaves = (*wanted[node], *walk.find(node, ir.CoreIndex))
        mark: ir.Stmt = ir.Print(leaves, span=node.span)
        marks[mark] = node, leaves
        return mark

    body = walk.rewrite(program.body, marked)
    # The rings are left out, so what a slot's number is must count as data.
    unknown = ir.Load(ir.Buffer("<slot number>", ir.SlotNumber.dtype, ()), ())
    body = walk.rewrite(body, lambda node: unknown if isinstance(node, ir.SlotNumber) else None)
    program = replace(program, body=control_slice(body, marks.__contains__))
    return _ArrivalTranslator(program, marks).finish(parameters)
