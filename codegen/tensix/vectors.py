"""One step of the vector unit: which pages its expressions need in Dst, and the code that works on them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

from corelane.codegen.tensix import columns, isa, rows, runs, sfpu
from corelane.codegen.tensix.columns import COLUMN_GROUPS, Table
from corelane.codegen.tensix.lanes import SMALL_DIVIDEND_BITS, Operations, Unsupported
from corelane.codegen.tensix.layout import FACE, TILE, held_as, local_layout
from corelane.codegen.tensix.sfpu import Graph, Node
from corelane.codegen.tensix.steps import Gather, Open, Page, PageLanes, Ramp, Source, Sweep
from corelane.dataflow import ir
from corelane.dataflow.analysis.accesses import Strided, strided
from corelane.dataflow.analysis.facts import Facts
from corelane.dataflow.analysis.ranges import Values
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import walk
from corelane.dataflow.ir.dtypes import DType, bool_, float64, int32, int64, uint64

_FAR = 1 << 29  # further from zero than any lane's offset, and too near to overflow
_FLAGS = -1  # an input's key
_ROW_GROUPS = tuple(half + row for half in (0, TILE) for row in range(0, FACE, 4))  # and its first even columns
_SHORT_RUN = 4  # the report names a gather with shorter ones


class Crowded(Unsupported):
    """A step has more operands than Dst holds."""


class _Input(NamedTuple):
    """A tile of Dst. Its rows are shifted first, and then its columns are shuffled."""

    source: Source
    shift: rows.Shift | None = None
    table: Table | None = None


def matching_page(
    memory: ir.Local, indices: Sequence[ir.Expr], lanes: PageLanes, facts: Facts, reading: bool = False
) -> Page | None:
    """The page whose elements the indices name, lane for lane, or transposed.

    For `reading` a few columns, it may start in the middle of a tile, since the unpacker takes any 16th byte.
    """
    slopes = [found for index in indices if (found := strided(index, lanes.variables, facts))]
    layout = local_layout(memory.shape)
    if len(slopes) < len(indices) or layout.tiled != bool(lanes.row):
        return None
    moving = {axis: each.strides for axis, each in enumerate(slopes) if each.strides}
    sides = {axis: layout.side(axis) for axis in moving}
    if reading and lanes.row and lanes.columns <= FACE and moving.get(layout.column_axis or 0) == {lanes.column: 1}:
        sides[layout.column_axis or 0] = max(
            1 << (lanes.columns - 1).bit_length(), 16 // held_as(memory.dtype).itemsize
        )
    if not all(facts.divides(sides[axis], slopes[axis].start) for axis in moving):
        return None
    axes = (layout.row_axis, layout.column_axis)[-len(lanes.variables) :]
    for transposed in (False, True):
        if moving == {axis: {v: 1} for axis, v in zip(axes, lanes.variables[:: -1 if transposed else 1], strict=True)}:
            return Page(memory, tuple(each.start for each in slopes), transposed)
    return None


class VectorStep:
    """`counts` says how many rows and columns matter in this very page. `trusted` loads never leave their pages."""

    def __init__(self, lanes: PageLanes, counts: Mapping[ir.Var, ir.Expr], facts: Facts, trusted: bool = True) -> None:
        self.lanes, self.counts, self.facts, self.trusted = lanes, counts, facts, trusted
        self.graph = Graph()
        self.operations = Operations(self.graph)
        self.slow: list[str] = []  # what a processor has to compute
        self.rearranged: list[ir.Load] = []  # those that take more than one tile
        self._inputs: dict[_Input, int] = {}
        self._flags: dict[ir.Expr, int] = {}  # truths that all lanes share, which are the bits of one input
        self._done: dict[int, tuple[ir.Expr, Node]] = {}

    def statements(self, values: Sequence[ir.Expr]) -> list[ir.Stmt]:
        """Open a step and leave value n in tile n, as its elements are held."""
        if len(values) > isa.DST_TILES // 2:
            raise Unsupported("more than four results")
        results = [self._held(self._value(value), value.dtype) for value in values]
        keys = [node.number for node in sfpu.ordered(results) if node.op == "input"]
        word: ir.Expr = ex.const(0, int32)
        for flag, bit in self._flags.items():
            word = ex.op("or", word, ex.op("mul", _as_word(flag), ex.const(1 << bit, int32)))
        inputs = [_Input(Ramp(word, self.lanes)) if key == _FLAGS else list(self._inputs)[key] for key in keys]
        below = dict.fromkeys(each.shift.lower for each in inputs if each.shift and each.shift.lower)
        lower = {page: tile for tile, page in enumerate(below, len(inputs))}
        sources = [*(each.source for each in inputs), *lower]
        if len(sources) > isa.DST_TILES:
            raise Crowded("more operands than Dst holds")
        addresses = {key: tile * isa.TILE_ROWS for tile, key in enumerate(keys)}
        stores = {tile * isa.TILE_ROWS: node for tile, node in enumerate(results)}
        stores = {at: node for at, node in stores.items() if node.op != "input" or addresses[node.number] != at}
        spare = [at for at in addresses.values() if at in stores or at >= len(results) * isa.TILE_ROWS]
        routine = sfpu.assemble(stores, addresses, max(len(sources), len(results)), spare)
        if routine.tiles > isa.DST_TILES:
            raise Crowded("more operands than Dst holds")
        sweeps = [sweep for tile, source in enumerate(sources) for sweep in self._spread(tile, source)]
        sweeps += [self._shift(tile, each.shift, lower) for tile, each in enumerate(inputs) if each.shift]
        sweeps += [self._shuffle(tile, each.table) for tile, each in enumerate(inputs) if each.table]
        sweeps += [Sweep(routine.setup, routine.body, self.lanes.addresses)] if stores else []
        return [Open(tuple(sources), wide=routine.tiles > isa.DST_TILES // 2), *sweeps]

    def _held(self, node: Node, dtype: DType) -> Node:
        return self.operations.cast(node, bool_, int32) if dtype is bool_ else node

    def _input(self, source: Source, dtype: DType, shift: rows.Shift | None = None, table: Table | None = None) -> Node:
        node = self.graph.input(self._inputs.setdefault(_Input(source, shift, table), len(self._inputs)))
        return self.graph("shift", node, number=31) if dtype is bool_ else node

    def _value(self, node: ir.Expr) -> Node:
        if id(node) not in self._done:
            if node.dtype is float64:
                raise Unsupported("float64")
            if node.dtype.bits > 32 and not self.facts.fits(node, int32):
                raise Unsupported(f"{node.dtype} values that may need more than 32 bits")
            self._done[id(node)] = node, self._computed(node)
        return self._done[id(node)][1]

    def _computed(self, node: ir.Expr) -> Node:
        if isinstance(node, ir.Const):
            return self.operations.constant(node)
        varying = [var for var in self.lanes.variables if var in walk.find(node, ir.Var)]
        if not varying and node.dtype is bool_ and len(self._flags) < 32:
            bit = self._flags.setdefault(node, len(self._flags))
            return self.graph("shift", self.graph.input(_FLAGS), number=31 - bit)
        if not varying:
            return self._input(Ramp(_as_word(node), self.lanes), node.dtype)
        if line := strided(node, self.lanes.variables, self.facts):
            return self._ramp(line)
        if isinstance(node, ir.Load):
            return self._loaded(node, varying)
        if isinstance(node, ir.Cast) and not node.bitwise and node.value.dtype in (int64, uint64):
            if not self.facts.fits(node.value) and (narrower := _sunk(node.value, node.dtype)):
                return self._value(narrower)
        try:
            return self._compared(node) or self._bounded(node) or self.operations.combine(node, self._value)
        except Unsupported as reason:
            self.slow.append(str(reason))
            return self._input(self._gather(node, varying), node.dtype)

    def _ramp(self, line: Strided) -> Node:
        down = line.strides.get(self.lanes.row, 0) if self.lanes.row else 0
        across = line.strides.get(self.lanes.column, 0)
        return self._input(Ramp(ex.cast(line.start, int32), self.lanes, down, across), int32)

    def _compared(self, node: ir.Expr) -> Node | None:
        """A mask from indices, as one ramp. Its start is clamped, so the indices may be of any size."""
        if not isinstance(node, ir.Op) or node.dtype is not bool_ or node.args[0].dtype.kind != "int":
            return None
        gap = strided(ex.sub(*node.args), self.lanes.variables, self.facts)
        if gap is None or sum(map(abs, gap.strides.values())) * self.lanes.side >= _FAR:
            return None
        start = ex.minimum(ex.maximum(ex.sub(gap.start, int(node.name == "le")), -_FAR), _FAR)
        if self.facts.interval(gap.start) == int64.limits:  # the difference may wrap
            a, b = (side.start for arg in node.args if (side := strided(arg, self.lanes.variables, self.facts)))
            less = ex.op("le" if node.name == "le" else "lt", a, b)
            far = ex.where(less, ex.index(-_FAR), ex.index(_FAR))
            start = ex.where(ex.op("eq", less, ex.lt(start, 0)), start, far)
        ramp = self._ramp(Strided(start, gap.strides))
        if node.name in ("lt", "le"):
            return ramp
        return self.operations.apply(node.name, int32, [ramp, self.graph.constant(0)])

    def _bounded(self, node: ir.Expr) -> Node | None:
        """Integer arithmetic that is quicker, or only possible, because an operand is small and not negative."""
        if not isinstance(node, ir.Op) or not node.dtype.is_integer or node.name not in ("mul", "floordiv", "mod"):
            return None
        (a, b), known = node.args, ex.constant(node.args[1])
        bits = {x: high.bit_length() if low >= 0 else 32 for x in (a, b) for low, high in [self.facts.interval(x)]}
        if node.name == "mul" and known is None and ex.constant(a) is None:
            a, b = sorted((a, b), key=bits.__getitem__, reverse=True)
            return self.operations.product(self._value(a), self._value(b), min(bits[b], b.dtype.bits), node.dtype)
        if node.name != "mul" and known and known > 0 and known.bit_count() > 1 and bits[a] <= SMALL_DIVIDEND_BITS:
            quotient, rest = self.operations.divided(self._value(a), known, bits[a])
            return rest if node.name == "mod" else quotient
        return None

    def _loaded(self, load: ir.Load, varying: Sequence[ir.Var]) -> Node:
        if page := self._page(load):
            return self._input(page, load.dtype)
        pieces = columns.windows(load, self.lanes, self.facts) if len(varying) == 2 and load.dtype.bits <= 32 else []
        if not pieces:
            source, shift = self._source(load, varying)
            self.rearranged += [load] if shift else []
            return self._input(source, load.dtype, shift)
        self.rearranged.append(load)
        parts = []
        for number, (piece, width, table) in enumerate(pieces):
            lanes = replace(self.lanes, columns=width)
            step = VectorStep(lanes, {**self.counts, lanes.column: ex.index(width)}, self.facts, self.trusted)
            with self.facts.scope():
                self.facts.assume(lanes.column, Values(0, width - 1))
                step.trusted &= number < 2  # a further one may be far past the block's end
                source, shift = step._source(piece, varying)
            parts.append(self._input(source, load.dtype, shift, table))
            self.slow += step.slow
        return reduce(lambda a, b: self.graph("or", a, b), parts)

    def _source(self, load: ir.Load, varying: Sequence[ir.Var]) -> tuple[Source, rows.Shift | None]:
        if page := self._page(load):
            return page, None
        found = rows.aligned(load, self.lanes, self.facts)
        if found and (page := self._page(found[0])) and not page.transposed:
            return rows.tiles(page, found[1], self.lanes)
        return self._gather(load, varying), None

    def _shift(self, tile: int, shift: rows.Shift, lower: Mapping[Page, int]) -> Sweep:
        upper, below = tile * isa.TILE_ROWS, (lower[shift.lower] if shift.lower else tile) * isa.TILE_ROWS
        return Sweep((), tuple(rows.shifted(shift.distance, self.lanes.rows, upper, below)), (0,))

    def _shuffle(self, tile: int, table: Table) -> Sweep:
        routine = columns.shuffle(table, tile * isa.TILE_ROWS)
        return Sweep(routine.setup, routine.body, tuple(at for at in _ROW_GROUPS if at in self.lanes.addresses))

    def _page(self, load: ir.Load) -> Page | None:
        assert not isinstance(load.memory, ir.Tensor)
        page = matching_page(load.memory, load.indices, self.lanes, self.facts, reading=not load.memory.dtype.is_packed)
        if page is None or held_as(load.dtype).bits > 32 or (page.transposed and not _is_short(load.memory.dtype)):
            return None  # a transpose passes through registers of 19 bits
        if load.pad is None and (self.trusted or self.facts.inside(page.at, load.memory.shape) == ex.TRUE):
            return page
        return None

    def _gather(self, node: ir.Expr, varying: Sequence[ir.Var]) -> Gather:
        counts = {var: self.counts[var] for var in varying}
        if not isinstance(node, ir.Load):
            return Gather(_as_word(node), self.lanes, tuple(counts.items()))
        run = runs.longest(node, self.lanes.column, counts, self.facts, padded=node.pad is None)
        if self.lanes.row and len(varying) == 2 and run < _SHORT_RUN <= self.lanes.columns:
            self.slow.append(f"a read of `{node.memory.name}` that is not of whole tiles")
        return Gather(_as_word(node), self.lanes, tuple(counts.items()), run)

    def _spread(self, tile: int, source: Source) -> list[Sweep]:
        """Repeat the first row or column of a tile, if only that was gathered."""
        if not isinstance(source, Gather) or len(source.counts) == len(self.lanes.variables):
            return []
        base, used = tile * isa.TILE_ROWS, self.lanes.addresses
        if source.counts[0][0] == self.lanes.column:
            stores = [isa.store(0, base + at) for at in _ROW_GROUPS if at in used]
            return [Sweep((), (*_rows_apart(base), *stores), tuple(at for at in COLUMN_GROUPS if at in used))]
        g = Graph()
        first = g.is_zero(g("and", g("twice_lane"), g.constant(14)))
        x = _across_lanes(g, g("choose", first, g.input(0), g.constant(0)), lambda a, b: g("or", a, b))
        routine = sfpu.assemble({base + at: x for at in COLUMN_GROUPS if at in used}, {0: base}, isa.DST_TILES)
        return [Sweep(routine.setup, routine.body, tuple(at for at in _ROW_GROUPS if at in used))]


def _sunk(wide: ir.Expr, dtype: DType) -> ir.Expr | None:
    """A cast of a 64-bit integer, moved towards its operands, which may fit a lane."""
    match wide:
        case ir.Where():
            return ex.where(wide.condition, ex.cast(wide.then, dtype), ex.cast(wide.otherwise, dtype))
        case ir.Op(name="add" | "sub" | "mul" | "neg" | "and" | "or" | "xor" | "not") if dtype.is_integer:
            return ex.op(wide.name, *(ex.cast(arg, dtype) for arg in wide.args))
        case ir.Cast(value=inner) if inner.dtype.kind == "uint" and inner.dtype.bits == 32:
            return ex.cast(inner, dtype)
    return None


def _is_short(dtype: DType) -> bool:
    return dtype.is_narrow or dtype.is_packed


def _as_word(node: ir.Expr) -> ir.Expr:
    return ex.cast(node, node.dtype.widened if node.dtype.is_float else int32)


def _rows_apart(address: int) -> list[int]:
    """Leave row n of the four at an address in every row of register n."""
    return [*(isa.load(register, address) for register in range(4)), isa.sfpu(isa.Opcode.SFPTRANSP)]


def _across_lanes(g: Graph, x: Node, combine: Callable[[Node, Node], Node]) -> Node:
    for distance in (1, 2, 4):
        x = combine(x, g.rotated(x, distance))
    return x


def fold(op: str, dtype: DType, lanes: PageLanes, across: bool) -> list[Sweep]:
    """Combine each row of tile 0 into its first column, or if not `across`, each column into its first row."""
    g = Graph()

    def combine(a: Node, b: Node) -> Node:
        return Operations(g).apply(op, dtype, [a, b])

    def sweep(sources: Sequence[int], addresses: Sequence[int], finish: Callable[[Node], Node] = lambda x: x) -> Sweep:
        result = finish(reduce(combine, map(g.input, sources)))
        routine = sfpu.assemble({0: result}, {at: at for at in sources}, 1)
        used = tuple(at for at in addresses if not lanes.row or at in lanes.addresses)
        return Sweep(routine.setup, routine.body, used)

    if across:
        return [sweep(COLUMN_GROUPS, _ROW_GROUPS, lambda x: _across_lanes(g, x, combine))]
    groups = sweep(_ROW_GROUPS, COLUMN_GROUPS)
    apart = replace(groups, setup=(), words=(*_rows_apart(0), *(isa.store(n, 4 * n) for n in range(4))))
    return [groups, apart, sweep(range(0, FACE, 4), COLUMN_GROUPS)]


def ramp_words(ramp: Ramp, tile: int) -> list[int]:
    """Fill a tile, given the ramp's start in register 0."""
    lanes, base = ramp.lanes, tile * isa.TILE_ROWS
    if not (ramp.down or ramp.across):
        return [isa.store(0, base + at) for at in lanes.addresses]
    g, words, reached = Graph(), [isa.store(0, base), isa.SETTLE], 0
    row, column = g("shift", g("twice_lane"), number=-4), g("and", g("twice_lane"), g.constant(14))
    per_row = ramp.down if lanes.row else ramp.across * FACE
    first = g("add", g("add", g.times(row, per_row), g.times(column, ramp.across)), g.input(0))
    routine = sfpu.assemble({base: first}, {0: base}, isa.DST_TILES)
    words += [*routine.setup, *routine.body, isa.SETTLE, isa.load(0, base)]
    for at in lanes.addresses[1:]:
        down, across = lanes.corner(at)
        wanted = down * ramp.down + across * ramp.across
        words += isa.load_constant(1, wanted - reached)
        words += [isa.sfpu(isa.Opcode.SFPIADD, 0, 1, 4), isa.store(0, base + at)]
        reached = wanted
    return words
