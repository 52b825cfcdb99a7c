"""Delinearisation: the grid of blocks as axes, with an index cut into its digits wherever accesses divide it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

from corelane.dataflow import ir
from corelane.dataflow.ir import affine, walk
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir.names import Names
from corelane.polyhedral.model import counting
from corelane.polyhedral.model.accesses import BlockProgram, Guard, Nest, NestAccess, NestLoop, control

_MOST_AXES = 6


@dataclass(frozen=True)
class Axis:
    """An axis of the grid of blocks, or one digit of it where indices divide it, as `head // 4` does."""

    var: ir.Var
    extent: ir.Expr
    source: int  # its position in the launch's grid

    @property
    def size(self) -> int | None:
        return ex.constant(self.extent)


class Grid:
    """`axes` go from slow to fast, and the last index of a block is the slowest, as on a GPU.

    The index at position `whole` is not cut.
    """

    def __init__(self, block: BlockProgram, names: Names, whole: int | None = None) -> None:
        self.block, self._names = block, names
        self.axes: list[Axis] = []
        self.blocks: dict[ir.Var, ir.Expr] = {}  # each index of a block, in terms of the axes
        self._quotients: dict[ir.Expr, ir.Expr] = {}  # the divisions by a dynamic size that are axes
        cuts, self._spare = _cuts(block), _MOST_AXES - len(block.extents)
        for source, var in reversed(list(enumerate(block.launch.blocks))):
            index = self._cut_by_size(source) or self._cut_by_constants(source, sorted(cuts[var]) * (source != whole))
            self.blocks[var] = ex.cast(index, var.dtype)

    @property
    def domain(self) -> tuple[NestLoop, ...]:
        return tuple(counting.span(axis.var, axis.extent) for axis in self.axes)

    def reverse(self, number: int) -> None:
        """Count an axis from its end."""
        axis = self.axes[number]
        self.axes[number] = replace(axis, var=ir.Var(self._names.fresh(f"{axis.var.name}_from_end")))
        flipped = {axis.var: ex.sub(affine.collected(ex.sub(axis.extent, 1)), self.axes[number].var)}
        self.blocks = {block: walk.substitute(index, flipped) for block, index in self.blocks.items()}
        self._quotients = {node: walk.substitute(digit, flipped) for node, digit in self._quotients.items()}

    def in_axes(self, access: NestAccess) -> NestAccess:
        return replace(access, origin=tuple(map(self._moved, access.origin)), nest=self.nest(access.nest))

    def nest(self, nest: Nest) -> Nest:
        return tuple(
            Guard(self._moved(level.condition))
            if isinstance(level, Guard)
            else replace(
                level, start=self._moved(level.start), stop=self._moved(level.stop), step=self._moved(level.step)
            )
            for level in nest
        )

    def _moved(self, node: ir.Expr) -> ir.Expr:
        if not self._quotients:
            return walk.substitute(node, self.blocks)
        marks = {division: ir.Var(f"<digit {n}>") for n, division in enumerate(self._quotients)}
        marked = walk.rewrite(node, lambda x: marks.get(x) if isinstance(x, ir.Op) else None)
        return walk.substitute(marked, self.blocks | {marks[x]: digit for x, digit in self._quotients.items()})

    def _cut_by_constants(self, source: int, cuts: list[int]) -> ir.Expr:
        var, extent, scales = self.block.launch.blocks[source], self.block.extents[source], [1]
        for cut in cuts:
            is_proper = cut > 1 and cut % scales[0] == 0 and cut != ex.constant(extent)
            if self._spare > 0 and is_proper and affine.quotient(extent, cut):
                scales.insert(0, cut)
                self._spare -= 1
        index: ir.Expr = ex.ZERO
        for n, scale in enumerate(scales):
            digits = ex.index(scales[n - 1] // scale) if n else affine.quotient(extent, scale)
            assert digits is not None
            if digits != ex.ONE:
                part = "" if len(scales) == 1 else "_high" if n == 0 else "_low" if scale == 1 else "_middle"
                digit = ir.Var(self._names.fresh(var.name + part)) if part or var != ir.Var(var.name) else var
                self.axes.append(Axis(digit, digits, source))
                index = ex.add(index, ex.mul(digit, scale))
        return index

    def _cut_by_size(self, source: int) -> ir.Expr | None:
        """A flattened grid: its extent is `height * width`, and accesses divide its index by that dynamic width."""
        var, extent = self.block.launch.blocks[source], self.block.simplified(self.block.extents[source])
        for width in dict.fromkeys(node.args[1] for node in _divisions(self.block) if node.args[0] == ex.index(var)):
            factors, wanted = _factors(extent), _factors(width)
            if (
                self._spare < 1
                or isinstance(width, ir.Const)
                or any(wanted.count(f) > factors.count(f) for f in wanted)
            ):
                continue
            for factor in wanted:
                factors.remove(factor)
            if not all(map(self.block.is_count, (width, height := ex.product(factors)))):
                continue
            high, low = (ir.Var(self._names.fresh(var.name + part)) for part in ("_high", "_low"))
            self.axes += [Axis(high, height, source), Axis(low, width, source)]
            self._quotients |= {ex.floordiv(var, width): high, ex.mod(var, width): low}
            self._spare -= 1
            return ex.add(ex.mul(high, width), low)
        return None


def _factors(node: ir.Expr) -> list[ir.Expr]:
    is_product = isinstance(node, ir.Op) and node.name == "mul"
    return [factor for part in walk.operands(node) for factor in _factors(part)] if is_product else [node]


def _divisions(block: BlockProgram) -> Iterator[ir.Op]:
    """Those in the places of loads, and in the bounds and conditions around them."""
    for access in block.accesses:
        if access.is_copy and access.mode == "read":
            nodes = walk.find((*access.origin, *control(access.nest)), ir.Op)
            yield from (node for node in nodes if node.name in ("floordiv", "mod"))


def _cuts(block: BlockProgram) -> dict[ir.Var, set[int]]:
    """For each index of a block, the constants that divide it."""
    cuts: dict[ir.Var, set[int]] = defaultdict(set)

    def digit(node: ir.Expr) -> tuple[ir.Var, int] | None:
        if isinstance(node, ir.Cast):
            return digit(node.value)
        if isinstance(node, ir.Var) and node in block.launch.blocks:
            return node, 1
        if isinstance(node, ir.Op) and node.name in ("floordiv", "mod") and (inner := digit(node.args[0])):
            if (divisor := ex.constant(node.args[1]) or 0) > 0:
                cuts[inner[0]].add(inner[1] * divisor)
                return inner[0], inner[1] * (divisor if node.name == "floordiv" else 1)
        return None

    for node in _divisions(block):
        digit(node)
    return cuts
