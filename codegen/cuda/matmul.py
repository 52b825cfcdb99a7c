"""Matrix products, by the three methods that `products` chooses from."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import product
from typing import NamedTuple

from corelane.codegen.cuda import layouts, products, ptx, sweeps
from corelane.codegen.cuda.access import Cell, MemoryEmitter, region_element
from corelane.codegen.cuda.arithmetic import Index
from corelane.codegen.cuda.layouts import LANE_DIGITS, LayoutAxis
from corelane.codegen.cuda.overlap import is_asynchronous
from corelane.codegen.cuda.reductions import read_run, write_run
from corelane.codegen.cuda.sweeps import ThreadShare
from corelane.codegen.llvm.builder import Value, literal, register_type
from corelane.dataflow import ir
from corelane.dataflow.ir import dtypes
from corelane.dataflow.ir import expressions as ex

_NAMES = {
    **{dtypes.float16: "f16", dtypes.bfloat16: "bf16", dtypes.float32: "tf32", dtypes.int8: "s8"},
    **{dtypes.float8_e4m3fn: "e4m3", dtypes.float8_e5m2: "e5m2"},
}
_SWIZZLE_MODES = {128: 1, 64: 2, 32: 3}
_UNROLLED_DEPTH = 64  # of the inner dimension, in a loop of mma.sync
_FULL_TILE, _UNROLLED_STEPS = 64, 16  # with so many sums a thread, few warps are there to hide the operands' latency
_SMALL_TILE = 16  # sums a thread, whose operands are few enough to load several steps ahead
_TRUE = Value("i1", "1")
_FENCE = "wgmma.fence.sync.aligned;"
_COMMIT = "wgmma.commit_group.sync.aligned;"
_WAIT = "wgmma.wait_group.sync.aligned 0;"


class _Instructions(NamedTuple):
    cells: Sequence[Cell]
    args: list[Value]
    text: str


def pin(team: MemoryEmitter, buffer: ir.Memory, text: str = "") -> None:
    """Pass a float32 buffer's registers through some PTX, so that LLVM moves no work on them across it."""
    assert isinstance(buffer, ir.Buffer)
    cells = layouts.cells(team.registers[buffer])
    values = ptx.asm(team.f, text, tied=[team.get(buffer, cell) for cell in cells])
    team.put(buffer, dict(zip(cells, values, strict=True)))


def settle(team: MemoryEmitter, done: Sequence[ir.Matmul], running: int) -> None:
    """Wait until only the latest `running` products are in flight."""
    for n, buffer in enumerate(dict.fromkeys(statement.dst.memory for statement in done)):
        pin(team, buffer, "" if n else f"wgmma.wait_group.sync.aligned {running};")


def hold_back(team: MemoryEmitter, results: Sequence[ir.Memory]) -> None:
    """Keep a wait for products from being hoisted above the work on `results` that was meant to overlap them.

    ptxas does that within a basic block, so this ends the block with a loop that is never entered.
    """
    for buffer in results:
        pin(team, buffer)
    never = team.f.compare("eq", team.frame.number, 0)
    ptx.asm(team.f, "{ NEVER: @$0 nanosleep.u32 1; @$0 bra.uni NEVER; }", never)


class MatmulEmitter:
    def __init__(self, team: MemoryEmitter, statement: ir.Matmul) -> None:
        self.team, self.f, self.statement = team, team.f, statement
        self.product = team.role.fragments.products[statement]
        self.dtype = statement.dst.dtype.widened
        self.type = register_type(self.dtype)
        self.depth = statement.a.shape[1]
        self.left, self.right = team.origin(statement.a), team.origin(statement.b)
        self.tile = [Index(), Index()]  # where the part of the result that is in hand starts

    def emit(self) -> None:
        team, dst, layout = self.team, self.statement.dst, self.product.layout
        target, first = team.origin(dst), team.is_first(layouts.spare_digits(layout, team.threads))
        with ExitStack() as loops:
            self.tile = [loops.enter_context(team.count(n, a.size)) for n, a in zip(dst.shape, layout, strict=True)]
            loose = [0, 1] if self.product.method == "fma" and dst.memory not in team.registers else []
            share = loops.enter_context(sweeps.sweep(team, layout, loose, 64))
            target = team.within(dst, target, self.tile)
            sums = {cell: literal(self.type, 0) for cell in layouts.cells(share.layout)}
            for run in share.runs() if self.statement.accumulate else ():
                olds = [team.cast(old, dst.dtype, self.dtype) for old in read_run(team, dst, target, run)]
                sums.update(zip(run.cells(), olds, strict=True))
            {"wgmma": self._wgmma, "mma": self._mma, "fma": self._fma}[self.product.method](share, sums)
            for run in share.runs():
                values = [team.cast(sums[cell], self.dtype, dst.dtype) for cell in run.cells()]
                write_run(team, dst, target, run, values, team.both(first, share.exists(team, run)))

    def _at(self, left: bool, outer: Index, inner: Index) -> list[Index]:
        """The indices in an operand's memory of a row of `a` or a column of `b`, at a place on the inner dimension."""
        team = self.team
        if left:
            return team.within(self.statement.a, self.left, [team.sum(self.tile[0], outer), inner])
        return team.within(self.statement.b, self.right, [inner, team.sum(self.tile[1], outer)])

    def _shared_start(self, axis: LayoutAxis, digits: int) -> Index:
        """Where the elements of the threads that differ in their lowest `digits` start."""
        return self.team.digits([0] * digits + list(axis.strides[digits:]))

    def _from_registers(self, row: int, step: int) -> list[Value]:
        a, team = self.statement.a, self.team
        cells = [region_element(a, (row + r, step + k)) for k in (0, 128 // a.dtype.bits) for r in (0, 8)]
        return [team.word(a.memory, c) if a.dtype.bits == 16 else self._tf32(team.get(a.memory, c)) for c in cells]

    def _tf32(self, value: Value) -> Value:
        rounding = "rn" if self.team.plan.architecture.wgmma else "rna"  # Hopper has one instruction for the first
        return ptx.one(
            self.f, "i32", f"cvt.{rounding}.tf32.f32 $0, $1;", ptx.from_bits(self.f, value, "float"), pure=True
        )

    # Hopper's warpgroup instructions, which read their operands from shared memory themselves.

    def _descriptors(self, left: bool, outer: Index) -> tuple[list[Value], int]:
        """One for each step along the inner dimension, and whether the operand counts as transposed."""
        f, region = self.f, self.statement.a if left else self.statement.b
        home = self.team.storage(region.memory)
        transposed = region.axes[left] != home.column_axis
        # A descriptor counts in 16 bytes. Its low word is the start and the distance between panels, and its high word
        # the distance between groups of eight rows, and the swizzle. The start must lack the block's rank in a cluster.
        leading = home.panel_bytes if transposed else 16
        high = 8 * home.pitch >> 4 | _SWIZZLE_MODES[home.pitch] << 30
        known = region.origin[region.axes[left]] == ex.ZERO
        result, first = [], None
        for step in range(0, self.depth, 32 // home.itemsize):
            if first and known:
                panels, near = divmod(step, home.panel)
                distance = step * home.pitch if transposed else panels * home.panel_bytes + near * home.itemsize
            else:
                address = self.team.address(region.memory, self._at(left, outer, Index(offset=step)), swizzle=False)
                start = f.binary("lshr", f.binary("and", f.convert("ptrtoint", address, "i32"), 0x3FFFF), 4)
                first, distance = f.binary("or", start, leading >> 4 << 16), 0
            # It is not pure, or LLVM would hoist every descriptor out of the loop, where they would be spilled.
            text = f"{{ .reg .b32 low; add.u32 low, $1, {distance >> 4}; mov.b64 $0, {{low, {high}}}; }}"
            result.append(ptx.one(f, "i64", text, first))
        return result, int(transposed)

    def _instructions(self, share: ThreadShare, row: int, column: int, width: int, adds: bool) -> _Instructions:
        """For 64 rows and `width` columns of each warpgroup's result."""
        a, b = self.statement.a, self.statement.b
        top, side = (self._shared_start(axis, LANE_DIGITS + 2) for axis in share.layout)
        held = a.memory in self.team.registers
        cells = [(row + r, column + j + e) for j in range(0, width, 8) for r in (0, 8) for e in (0, 1)]
        rights, right_flag = self._descriptors(False, side.plus(column))
        lefts, left_flag = ([], 0) if held else self._descriptors(True, top.plus(row))
        name = f"wgmma.mma_async.sync.aligned.m64n{width}k{256 // a.dtype.bits}.f32.{_NAMES[a.dtype]}.{_NAMES[b.dtype]}"
        flags = "" if a.dtype.bits == 8 else f", {right_flag}" if held else f", {left_flag}, {right_flag}"
        args, lines = [Value("i1", str(int(adds))), _TRUE], []
        for n, right in enumerate(rights):
            at = len(cells) + len(args)
            args += [*(self._from_registers(row, 16 * n) if held else [lefts[n]]), right]
            operands = f"{ptx.operands(at, 4)}, ${at + 4}" if held else f"${at}, ${at + 1}"
            lines.append(f"{name} {ptx.operands(0, len(cells))}, {operands}, ${len(cells) + (n > 0)}, 1, 1{flags};")
        return _Instructions(cells, args, " ".join(lines))

    def _wgmma(self, share: ThreadShare, sums: dict[Cell, Value]) -> None:
        f, (rows, columns), adds = self.f, share.layout, self.statement.accumulate
        lossy = self.statement.a.dtype.bits == 8  # its sums keep about 14 bits, so the long ones are made apart
        width, widest = 8 * columns.repeats, 128 if lossy else 256
        piece = width if width <= widest else math.gcd(width, widest)
        corners = [(row, column) for row in rows.offsets[::2] for column in range(0, width, piece)]
        calls = [self._instructions(share, *corner, piece, adds and not lossy) for corner in corners]
        if lossy:
            for cells, args, text in calls:
                ptx.asm(f, _FENCE)
                parts = ptx.asm(f, f"{text} {_COMMIT} {_WAIT}", *args, out=["float"] * len(cells))
                totals = [f.binary("fadd", sums[cell], part) for cell, part in zip(cells, parts, strict=True)]
                sums.update(zip(cells, ptx.asm(f, "", tied=totals), strict=True))
            return
        # The fence must follow every write to the registers that the products use, so they are pinned before it.
        if adds:
            sums.update(zip(list(sums), ptx.asm(f, "", tied=list(sums.values())), strict=True))
        ptx.asm(f, _FENCE, *(arg for call in calls for arg in call.args if arg.type == "i32"))
        for cells, args, text in calls:
            tied = [sums[cell] for cell in cells] if adds else []
            sums.update(zip(cells, ptx.asm(f, text, *args, out=["float"] * len(cells), tied=tied), strict=True))
        ptx.asm(f, _COMMIT)
        if not is_asynchronous(self.team.role, self.statement):
            sums.update(zip(list(sums), ptx.asm(f, _WAIT, tied=list(sums.values())), strict=True))

    # Warp instructions, which take their operands from registers.

    def _matrices(self, left: bool, outer: Index, inner: Index) -> list[Value] | None:
        """Sixteen lines of 32 bytes of an operand by ldmatrix, if they lie where that can read them."""
        team, region = self.team, self.statement.a if left else self.statement.b
        home, spare = team.storage(region.memory), [0] * (len(layouts.radices(team.threads)) - LANE_DIGITS)
        transposed, unit = region.axes[left] != home.column_axis, 16 // home.itemsize
        if not home.shared or home.column_axis not in region.axes:
            return None
        if home.itemsize != 2 and (transposed or region.dtype.is_narrow):
            return None
        line, none = [1, 2, 4], [0, 0, 0]
        outers = (none if transposed else line) + ([8, 0] if left else [0, 8])
        inners = (line if transposed else none) + ([0, unit] if left else [unit, 0])
        at = self._at(left, team.sum(outer, team.digits(outers + spare)), team.sum(inner, team.digits(inners + spare)))
        if team.width(region.memory, at, home.column_axis, unit) < unit:
            return None
        text = f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * transposed}.shared.b16 {ptx.operands(0, 4)}, [$4];"
        words = ptx.asm(self.f, text, team.address(region.memory, at), out=["i32"] * 4)
        return list(map(self._tf32, words)) if region.dtype is dtypes.float32 else words

    def _words(self, left: bool, outer: Index, inner: Index, lines: Sequence[int]) -> list[Value]:
        """The same by ordinary loads, for eight rows or columns from each of `lines`. 8-bit floats become float16."""
        team, region = self.team, self.statement.a if left else self.statement.b
        step, spare = products.depth_step(self.statement), [0] * (len(layouts.radices(team.threads)) - LANE_DIGITS)
        each = step // 8
        outer = team.sum(outer, team.digits([0, 0, 1, 2, 4, *spare]))
        inner = team.sum(inner, team.digits([each, 2 * each, 0, 0, 0, *spare]))
        words = []
        for half in (0, step // 2):
            for line in lines:
                at = self._at(left, outer.plus(line), inner.plus(half))
                values = team.read(region.memory, at, region.axes[left], each)
                if region.dtype.is_narrow and region.dtype.bits == 8:
                    values = [team.cast(value, region.dtype, dtypes.float16) for value in values]
                elif region.dtype is dtypes.float32:
                    values = [self._tf32(values[0])]
                words += team.pack(values)
        return words

    def _mma(self, share: ThreadShare, sums: dict[Cell, Value]) -> None:
        f, team, a, (rows, columns) = self.f, self.team, self.statement.a, share.layout
        top, side = (self._shared_start(axis, LANE_DIGITS) for axis in share.layout)
        step, held = products.depth_step(self.statement), a.memory in team.registers
        operand = "f16" if a.dtype.is_narrow and a.dtype.bits == 8 else _NAMES[a.dtype]
        total = "f32" if self.dtype.is_float else "s32"
        name = f"mma.sync.aligned.m16n8k{step}.row.col.{total}.{operand}.{operand}.{total}"
        text = f"{name} {ptx.operands(0, 4)}, {ptx.operands(4, 4)}, {ptx.operands(8, 2)}, {ptx.operands(0, 4)};"
        places = {cell: f.variable(self.type, value) for cell, value in sums.items()}
        quick = a.dtype.bits == 16 and team.storage(self.statement.b.memory).shared
        most = _UNROLLED_DEPTH if quick else 4 * step if len(places) <= _SMALL_TILE else step
        unrolled = self.depth if held else math.gcd(self.depth, most)
        with team.count(self.depth, unrolled) as iteration:
            sums.update({cell: f.load(self.type, place) for cell, place in places.items()})
            for inner in map(iteration.plus, range(0, unrolled, step)):
                lefts = {
                    row: self._from_registers(row, inner.offset)
                    if held
                    else self._matrices(True, top.plus(row), inner) or self._words(True, top.plus(row), inner, (0, 8))
                    for row in rows.offsets[::2]
                }
                right: list[Value] = []
                for column in columns.offsets[::2]:
                    if not right and column + 8 < 8 * columns.repeats:
                        right = self._matrices(False, side.plus(column), inner) or []
                    right = right or self._words(False, side.plus(column), inner, (0,))
                    for row, left in lefts.items():
                        cells = [(row + r, column + e) for r in (0, 8) for e in (0, 1)]
                        results = ptx.asm(f, text, *left, *right[:2], tied=[sums[cell] for cell in cells])
                        sums.update(zip(cells, results, strict=True))
                    right = right[2:]
            for cell, place in places.items():
                f.store(sums[cell], place)
        sums.update({cell: f.load(self.type, place) for cell, place in places.items()})

    # Scalar multiply-adds on a tile of registers.

    def _operand(self, left: bool, share: ThreadShare, iteration: Index, steps: int) -> dict[tuple[int, int], Value]:
        """This thread's rows of `a` or columns of `b`, by their offset and the step."""
        team, region = self.team, self.statement.a if left else self.statement.b
        axis, start = share.layout[not left], share.starts[not left]
        outer, inner = region.axes[not left], region.axes[left]
        pad = ex.const(0, region.dtype) if start.high + axis.offsets[-1] >= axis.size else None
        found: dict[tuple[int, int], Value] = {}
        if team.storage(region.memory).column_axis == inner:
            for offset in axis.offsets:
                values = team.read(region.memory, self._at(left, start.plus(offset), iteration), inner, steps, pad)
                found |= {(offset, step): value for step, value in enumerate(values)}
        else:
            for step in range(steps):
                for offset in axis.offsets[:: axis.run]:
                    at = self._at(left, start.plus(offset), iteration.plus(step))
                    values = team.read(region.memory, at, outer, axis.run, pad)
                    found |= {(offset + n, step): value for n, value in enumerate(values)}
        return {key: team.cast(value, region.dtype, self.dtype) for key, value in found.items()}

    def _fma(self, share: ThreadShare, sums: dict[Cell, Value]) -> None:
        f, steps = self.f, math.gcd(self.depth, 4)
        places = {cell: f.variable(self.type, value) for cell, value in sums.items()}
        unrolled = math.gcd(self.depth, _UNROLLED_STEPS if len(places) == _FULL_TILE else steps)
        with self.team.count(self.depth, unrolled) as iteration:
            sums.update({cell: f.load(self.type, place) for cell, place in places.items()})
            for inner in map(iteration.plus, range(0, unrolled, steps)):
                lefts, rights = self._operand(True, share, inner, steps), self._operand(False, share, inner, steps)
                for step, (row, column) in product(range(steps), places):
                    a, b, total = lefts[row, step], rights[column, step], sums[row, column]
                    total = f.intrinsic("fma", a, b, total) if self.dtype.is_float else f.add(total, f.mul(a, b))
                    sums[row, column] = total
            for cell, place in places.items():
                f.store(sums[cell], place)
        sums.update({cell: f.load(self.type, place) for cell, place in places.items()})
