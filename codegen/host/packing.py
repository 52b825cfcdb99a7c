"""Copying a matmul's operand into the form in which the microkernel reads it."""

from __future__ import annotations

from corelane.codegen.host.boxes import chunks, copy_box, fill_box, transposed
from corelane.codegen.host.core import Core, Index, Place
from corelane.codegen.host.dots import BIAS, Dot, add_dots
from corelane.codegen.host.tiling import Packing
from corelane.codegen.llvm.builder import Value, i32, i64, literal, vector
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir.dtypes import int32


def packed_place(pointer: Value, form: Packing) -> Place:
    """The left operand by row and step, or the right one by step, panel and column. A group counts as one word."""
    dtype, pitch = int32 if form.dot else form.dtype, form.pitch
    return Place(pointer, (pitch, 1) if form.side == "left" else (pitch, form.panel_rows * pitch, 1), dtype)


def pack(core: Core, to: Value, source: Place, form: Packing) -> None:
    if form.side == "left":
        _pack_rows(core, to, source, form)
    elif form.dot:
        _GroupedPanels(core, to, source, form, form.dot).pack()
    else:
        _pack_panels(core, packed_place(to, form), source, form)


def _pack_rows(core: Core, to: Value, source: Place, form: Packing) -> None:
    (rows, depth), place = form.shape, Place(to, (form.pitch * form.group, 1), form.dtype)
    copy_box(core, place, source, form.shape, "source")
    if spare := form.steps * form.group - depth:
        fill_box(core, core.moved(place, [0, depth]), (rows, spare), ex.const(0, form.dtype))
    if form.dot and form.dot.is_biased:
        for start, count in chunks(core, rows * form.pitch, core.cpu.lanes(4)):
            words = core.f.offset(to, start, "i32")
            core.write(core.f.binary("xor", core.read(words, int32, count), BIAS), words, int32)


def _pack_panels(core: Core, packed: Place, source: Place, form: Packing) -> None:
    (rows, columns), (down, across) = form.shape, source.strides
    panels, rest = divmod(columns, form.width)
    step = across * form.width if isinstance(across, int) else core.f.mul(across, form.width)
    unpacked = source._replace(strides=(down, step, across))
    if panels:
        copy_box(core, packed, unpacked, (rows, panels, form.width), "source")
    if rest:
        copy_box(core, core.moved(packed, [0, panels, 0]), core.moved(unpacked, [0, panels, 0]), (rows, 1, rest))


class _GroupedPanels:
    """Packs a right operand so that each word holds the elements of one column that an instruction takes together."""

    def __init__(self, core: Core, to: Value, source: Place, form: Packing, dot: Dot) -> None:
        self._core, self._source, self._form, self._dot = core, source, form, dot
        self._packed, self._lanes = packed_place(to, form), core.cpu.lanes(4)

    def pack(self) -> None:
        core, form, lanes, (down, across) = self._core, self._form, self._lanes, self._source.strides
        (depth, columns), f = form.shape, core.f
        if spare := form.steps - depth // form.group:
            last = core.moved(self._packed, [form.steps - spare, 0, 0])
            fill_box(core, last, (spare, form.panels, form.width), ex.const(0, int32))
        done = 0, 0
        if across == 1:
            done = depth - depth % form.group, columns
            with f.loop(0, depth // form.group) as step:
                for column, count in chunks(core, columns, lanes):
                    self._interleave(step, column, count)
        elif down == 1:
            done = depth - depth % (lanes * form.group), columns - columns % lanes
            with f.loop(0, done[1], lanes) as column, f.loop(0, done[0] // form.group, lanes) as step:
                self._transpose(step, column)
        self._by_elements(range(done[0], depth), range(columns))
        self._by_elements(range(done[0]), range(done[1], columns))
        if self._dot.is_biased:
            self._sum_bias()

    def _word(self, step: Index, column: Index) -> Value:
        f, width = self._core.f, self._form.width
        return self._core.address(self._packed, [step, *(f.binary(op, i64(column), width) for op in ("udiv", "urem"))])

    def _run(self, row: Index, column: Index, count: int) -> Value:
        """Elements that are adjacent in the source."""
        core, source = self._core, self._source
        value = core.read(core.address(source, [row, column]), source.dtype, count)
        return core.cast(value, source.dtype, self._form.dtype)

    def _interleave(self, step: Value, column: Index, count: int) -> None:
        f, group = self._core.f, self._form.group
        rows = [self._run(f.add(f.mul(step, group), n), column, count) for n in range(group)]
        self._core.prefetch(self._core.address(self._source, [f.mul(f.add(step, 4), group), column]))
        while len(rows) > 1:
            half, lanes = len(rows) // 2, rows[0].lanes
            order = [n // 2 + lanes * (n % 2) for n in range(2 * lanes)]
            rows = [f.shuffle(rows[n], rows[n + half], order) for n in range(half)]
        self._core.write(rows[0], self._word(step, column), self._form.dtype)

    def _transpose(self, step: Value, column: Value) -> None:
        core, f, lanes, group = self._core, self._core.f, self._lanes, self._form.group
        type, row, lines = vector("i32", lanes), f.mul(step, group), []
        for n in range(lanes):
            lines.append(f.op(type, f"bitcast {self._run(row, f.add(column, n), lanes * group)} to {type}"))
            core.prefetch(core.address(self._source, [row, f.add(column, lanes + n)]), 2)
        first = self._word(step, column)
        for n, line in enumerate(transposed(f, lines, 4)):
            core.write(line, f.offset(first, n * self._form.width, "i32"), int32)

    def _by_elements(self, rows: range, columns: range) -> None:
        f, form = self._core.f, self._form
        if rows and columns:
            with f.loop(rows.start, rows.stop) as row, f.loop(columns.start, columns.stop) as column:
                word = self._word(f.binary("udiv", row, form.group), column)
                place = Place(word, (1,), form.dtype)
                at = self._core.address(place, [f.binary("urem", row, form.group)])
                self._core.write(self._run(row, column, 0), at, form.dtype)

    def _sum_bias(self) -> None:
        """A panel's last row is where its sums start: less what the left operand's bias will add."""
        core, f, form, type = self._core, self._core.f, self._form, vector("i32", self._lanes)
        with f.loop(0, form.shape[1], self._lanes) as column:
            total = f.variable(type, literal(type, 0))
            with f.loop(0, form.steps) as step:
                words = core.read(self._word(step, column), int32, self._lanes)
                f.store(add_dots(f, self._dot, f.load(type, total), i32(BIAS), words), total)
            core.write(f.binary("sub", 0, f.load(type, total)), self._word(form.steps, column), int32)
