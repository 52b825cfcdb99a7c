"""Gathers and scatters: a Map's accesses to tensors as local blocks, and the copies that fill or empty those."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from corelane.dataflow import ir
from corelane.dataflow.analysis.accesses import strided
from corelane.dataflow.analysis.entry_values import Point, Storage, box_axes, points
from corelane.dataflow.analysis.facts import Facts
from corelane.dataflow.analysis.ranges import Values
from corelane.dataflow.analysis.simplify import simplify
from corelane.dataflow.analysis.slices import backward_slice
from corelane.dataflow.errors import NOWHERE
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import walk

_LARGEST_BLOCK = 1 << 16  # elements


@dataclass(frozen=True)
class Block:
    """The elements of a tensor that one load or store names, with an axis for each variable in `sizes`."""

    tensor: ir.Tensor
    indices: tuple[ir.Expr, ...]
    sizes: Mapping[ir.Var, int]
    buffer: ir.Buffer  # it stands for the block in the Map, as `scalar` does if there is no variable
    writes: bool = False
    reached: ir.Expr = ex.TRUE
    pad: ir.Const | None = None

    @property
    def scalar(self) -> ir.Var:
        return ir.Var(self.buffer.name, self.buffer.dtype)


class Staged(NamedTuple):
    local: ir.Map
    reads: list[Block]  # to be made before it
    writes: list[Block]  # to be made after it, in order


def staged(s: ir.Map, storage: Storage, facts: Facts, numbers: Iterator[int]) -> Staged | None:
    """The Map without tensors. None if some element's place is not known before it starts."""
    staging = _Staging(facts, numbers)
    heads = {statement: staging.head(statement, point) for statement, point in points(s, storage)}

    def rebuilt(body: ir.Body) -> ir.Body:
        return tuple(walk.with_bodies(heads[each], rebuilt) for each in body)

    def wanted(each: ir.Stmt) -> list[ir.Var] | None:
        return walk.variables_read(each) if isinstance(each, ir.Store | ir.Atomic | ir.Check) else None

    body, writes = backward_slice(rebuilt(s.body), wanted, walk.variables_read), staging.writes
    late = walk.find([(block.indices, block.reached) for block in writes], ir.Tensor)  # these are read after the Map
    if walk.find(body, ir.Tensor) or set(map(storage, late)) & {storage(block.tensor) for block in writes}:
        return None
    used = {each.name for each in walk.find(body, (ir.Buffer, ir.Var))}
    reads = [block for block, _ in staging.reads.values() if block.buffer.name in used]
    return Staged(replace(s, body=body), reads, writes)


class _Staging:
    def __init__(self, facts: Facts, numbers: Iterator[int]) -> None:
        self.facts, self.numbers = facts, numbers
        self.reads: dict[ir.Load, tuple[Block, ir.Load]] = {}  # by the load at the Map's entry
        self.writes: list[Block] = []
        self._originals: dict[ir.Expr, ir.Load] = {}  # a mover follows an index table by itself

    def head(self, s: ir.Stmt, point: Point) -> ir.Stmt:
        """The statement with blocks in place of tensors, as far as that can be."""
        for var, size in point.sizes.items():
            self.facts.assume(var, Values(0, size - 1))
        head = walk.rewrite(s, lambda node: self._read(node, point), nested=False)
        if not (isinstance(s, ir.Store) and isinstance(s.memory, ir.Tensor) and isinstance(head, ir.Store)):
            return head
        indices = point.indices_at_entry(s.indices)
        if indices is None or point.reached is None or math.prod(point.sizes.values()) > _LARGEST_BLOCK:
            return head
        block = self._block(s.memory, simplify(indices, self.facts), point.sizes)
        self.writes.append(replace(block, writes=True, reached=point.reached))
        return ir.Store(block.buffer, tuple(block.sizes) or (ex.ZERO,), head.value, span=s.span)

    def _read(self, node: object, point: Point) -> ir.Expr | None:
        if not isinstance(node, ir.Load) or not isinstance(node.memory, ir.Tensor):
            return None
        original = walk.rewrite(node, lambda x: self._originals.get(x) if isinstance(x, ir.Load | ir.Var) else None)
        load = point.at_entry(original)
        if not isinstance(load, ir.Load):
            return None
        if load not in self.reads:
            indices, sizes, places = _distinct(simplify(load.indices, self.facts), point.sizes)
            if math.prod(sizes.values()) > _LARGEST_BLOCK:
                return None
            block = replace(self._block(node.memory, indices, sizes), pad=load.pad)
            self.reads[load] = block, ir.Load(block.buffer, tuple(places[var] for var in block.sizes))
        block, local = self.reads[load]
        result = walk.substitute(local, point.counters) if block.sizes else block.scalar
        self._originals[result] = original
        return result

    def _block(self, tensor: ir.Tensor, indices: tuple[ir.Expr, ...], sizes: Mapping[ir.Var, int]) -> Block:
        for var, size in sizes.items():
            self.facts.assume(var, Values(0, size - 1))
        box = list(box_axes(indices, list(sizes), self.facts))
        in_order = iter(box)  # a copy cannot transpose
        order = [next(in_order) if var in box else var for var in sizes]
        buffer = ir.Buffer(f"block__{next(self.numbers)}", tensor.dtype, tuple(sizes[var] for var in order) or (1,))
        return Block(tensor, indices, {var: sizes[var] for var in order}, buffer)


def _distinct(
    indices: tuple[ir.Expr, ...], sizes: Mapping[ir.Var, int]
) -> tuple[tuple[ir.Expr, ...], dict[ir.Var, int], dict[ir.Var, ir.Expr]]:
    """Indices that name each element once, where a variable was only divided, as a group's scale is looked up.

    It also gives the sizes of their variables, and the value of each in the Map.
    """
    found, places = dict[ir.Var, int](), dict[ir.Var, ir.Expr]()
    for var in (var for var in sizes if var in walk.variables(indices)):
        quotients = [op for op in walk.find(indices, ir.Op) if op.name == "floordiv" and op.args[0] == var]
        divisor = ex.constant(quotients[0].args[1]) or 0 if quotients else 0
        group = ir.Var(f"{var.name}__{divisor}")
        grouped = walk.rewrite(indices, dict.fromkeys(quotients[:1], group).get) if divisor > 1 else indices
        if var in walk.variables(grouped):
            found[var], places[var] = sizes[var], var
        else:
            indices, found[group], places[group] = grouped, -(-sizes[var] // divisor), quotients[0]
    return indices, found, places


def copies(block: Block, slot: ir.Slot, facts: Facts, transfer: ir.Transfer) -> tuple[ir.Body, bool]:
    """A mover's code for a block, and whether it moves more than an element at a time."""
    tests = _conjuncts(block.reached)
    box = box_axes(block.indices, list(block.sizes), facts)
    for test in (test for test in tests if _hardest(test, box, block.sizes, facts) is None):
        box = {var: axis for var, axis in box.items() if var not in walk.variables(test)}
    order = list(block.sizes)

    def moved(swept: list[ir.Var]) -> ir.Body:
        """One copy if the condition holds all over the box, and else one for each slice of it, in the same way."""
        corner, shape = dict.fromkeys(swept, ex.ZERO), tuple(block.sizes[var] for var in swept)
        far = ir.Region(block.tensor, walk.substitute(block.indices, corner), shape, tuple(box[var] for var in swept))
        origin: tuple[ir.Expr, ...] = walk.substitute(tuple(order) or (ex.ZERO,), corner)
        near = ir.Region(slot, origin, shape, tuple(map(order.index, swept)))
        copy = ir.Copy(near, far, transfer) if block.writes else ir.Copy(far, near, transfer, block.pad)
        everywhere = ex.all_of(*(_hardest(test, swept, block.sizes, facts) or ex.FALSE for test in tests))
        if everywhere == ex.TRUE:
            return (copy,)
        partly = not walk.variables(block.reached).isdisjoint(swept)
        slices = walk.loop_nest([(swept[0], shape[0])], moved(swept[1:]), NOWHERE) if partly else ()
        return (ir.If(everywhere, (copy,), slices),)

    outer = [(var, size) for var, size in block.sizes.items() if var not in box]
    return (*walk.loop_nest(outer, moved(list(box)), NOWHERE), ir.Await(transfer)), bool(box) or not outer


def _conjuncts(test: ir.Expr) -> list[ir.Expr]:
    match test:
        case ir.Op("and", (a, b)) | ir.Where(a, b, ex.FALSE):
            return _conjuncts(a) + _conjuncts(b)
        case ir.Op("not", (ir.Op("lt" | "le" as name, (a, b)),)) if a.dtype.is_integer:
            return [ex.op("le" if name == "lt" else "lt", b, a)]
    return [test]


def _hardest(test: ir.Expr, swept: Collection[ir.Var], sizes: Mapping[ir.Var, int], facts: Facts) -> ir.Expr | None:
    """A linear inequality at the corner of a box where it fails first. None for any other test that varies there."""
    if walk.variables(test).isdisjoint(swept):
        return test
    if not isinstance(test, ir.Op) or test.name not in ("lt", "le"):
        return None
    a, b = (strided(side, swept, facts) for side in test.args)
    if a is None or b is None:
        return None
    ends = {var: ex.index((sizes[var] - 1) * (a.strides.get(var, 0) > b.strides.get(var, 0))) for var in swept}
    return walk.substitute(test, ends)
