"""The back end's own processors, writing into a `Tally`: the cycles of each planned statement on each of them."""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from corelane.codegen.llvm.builder import Value
from corelane.codegen.tensix import chips, isa
from corelane.codegen.tensix.block_floats import Section
from corelane.codegen.tensix.copying import Copying
from corelane.codegen.tensix.mover import Mover
from corelane.codegen.tensix.noc import Noc
from corelane.codegen.tensix.pipes import End, PipingMover
from corelane.codegen.tensix.pricing.tally import CALL, Tally, TallyModule
from corelane.codegen.tensix.processor import Processor, Shared, Word
from corelane.codegen.tensix.steps import ON_UNPACKER, Gather, Scatter
from corelane.codegen.tensix.threads import Math, Pack, TensixThread, Unpack
from corelane.dataflow import ir
from corelane.dataflow.analysis.definitions import Definitions
from corelane.dataflow.analysis.dependence import constant_iterations, controls, iteration_count
from corelane.dataflow.analysis.simplify import simplify
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import walk

_SAMPLES = 8
_SOME = 8  # the iterations of a loop of unknown length, in which invariants are worth hoisting


class Typical:
    """Numbers for one program's expressions, given the kernel's scalars. What is still unknown counts as 1."""

    def __init__(self, body: ir.Body, scalars: Mapping[ir.Var, ir.Expr]) -> None:
        self._definitions, self.scalars = Definitions(body), scalars
        loops = (s for s in walk.statements(body) if isinstance(s, ir.For))
        self._loops = {s.var: values for s in loops if (values := constant_iterations(s))}

    def value(self, node: ir.Expr, given: Mapping[ir.Var, ir.Expr] | None = None) -> int:
        def number(item: object) -> ir.Expr | None:
            if isinstance(item, ir.Var | ir.Load | ir.CoreIndex | ir.SlotNumber):
                known = (given or {}).get(item) or self.scalars.get(item) if isinstance(item, ir.Var) else None
                return known or ex.const(not isinstance(item, ir.CoreIndex), item.dtype)
            return None

        return ex.constant(walk.rewrite(self._definitions.expanded(node), number)) or 0

    def mean(self, node: ir.Expr) -> float:
        """Over the iterations of a loop of fixed length that it depends on."""
        if (known := ex.constant(node)) is not None:
            return known
        var = next((x for x in walk.find(self._definitions.expanded(node), ir.Var) if x in self._loops), None)
        if var is None:
            return self.value(node)
        values = self._loops[var]
        stride = -(-iteration_count(values) // _SAMPLES)
        return statistics.fmean(self.value(node, {var: ex.const(n, var.dtype)}) for n in values[stride // 2 :: stride])

    def iterations(self, s: ir.For | ir.While) -> float:
        if isinstance(s, ir.While) or walk.find(self._definitions.expanded(controls(s)), ir.Load):
            return 1
        if (values := constant_iterations(s)) is not None:
            return iteration_count(values)
        return max(self.mean(ex.sub(s.stop, s.start)) / (self.value(s.step) or 1), 1)


class Counting(Processor):
    """Each statement of the program is a part of the tally. Loops inside one count in full, and others once."""

    f: Tally

    def tallied(self, typical: Typical) -> Tally:
        self.typical, self._parts = typical, set(walk.statements(self._body))
        self.module = TallyModule()
        self.f = self.module.function("main", [])
        self.variables = {}
        self.prepare()
        self.body(self._body)
        return self.f

    def prepare(self) -> None:
        """What comes after the tally is made, and before the program."""

    def body(self, body: ir.Body) -> None:
        for s in body:
            if s in self._parts:
                with self.f.part(s):
                    self.statement(s)
            else:
                self.statement(s)

    def statement(self, s: ir.Statement) -> None:
        if not isinstance(s, ir.If) or s.condition == ON_UNPACKER:
            return super().statement(s)
        self.f.jump_unless(self.value(s.condition), "else")
        for side, body in enumerate(walk.bodies(s)):
            with self.facts.within(s, side):
                self.body(body)

    def _for(self, s: ir.For) -> None:
        times = self.typical.iterations(s)
        with self.f.repeated(times if times > 1 or s not in self._parts else _SOME) as counter, self.facts.within(s):
            self.set(s.var, self.f.convert("sext", counter, "i64"))
            self._loops.append(("next", "end"))
            self.body(s.body)
            self._loops.pop()

    @contextmanager
    def iterations(self, count: int | ir.Expr) -> Iterator[ir.Expr]:
        count = ex.index(count)
        if count == ex.ONE:
            yield ex.ZERO
            return
        with self.f.repeated(self.typical.mean(count)) as counter:
            yield self.named(counter, (0, max(self.facts.interval(count)[1] - 1, 0)))


class _CountingThread(Counting, TensixThread):
    def word(self, node: ir.Expr) -> Value:
        """LLVM knows the ranges of loop counters too."""
        return super().word(simplify(node, self.facts))

    def issue(self, *words: int) -> None:
        self.f.charge(CALL + sum(len(isa.encoded(self.unit, word)) for word in words))


class _Unpack(_CountingThread, Unpack):
    def _gathered(self, source: Gather) -> Value:
        with self.f.part(id(source)):
            return super()._gathered(source)


class _Math(_CountingThread, Math):
    pass


class _Pack(_CountingThread, Pack):
    def _scatter(self, tile: int, sink: Scatter) -> None:
        with self.f.part(id(sink)):
            super()._scatter(tile, sink)


def thread_tallies(shared: Shared, body: ir.Body, typical: Typical) -> list[Tally]:
    """Of the unpack, math and pack processors. A gather or a scatter is a part of its own, under its `id`."""
    threads = ((_Unpack, chips.UNPACK), (_Math, chips.MATH), (_Pack, chips.PACK))
    return [kind(shared, shared.memory.chip.harts[hart], body).tallied(typical) for kind, hart in threads]


class _CountingNoc(Noc):
    def finish(self, counter: int) -> None:
        assert isinstance(self.f, Tally)
        self.f.charge(trips=1)
        super().finish(counter)


class CountingMover(Counting, Mover):
    """A copy has further parts, such as `(copy, "page")` and `(copy, "run")`. Its wait for the network is left out."""

    def prepare(self) -> None:
        self.noc = _CountingNoc(self, self.noc.number)

    def statement(self, s: ir.Statement) -> None:
        if not isinstance(s, ir.Copy):
            return super().statement(s)
        with self.multicasting(s):
            _CountedCopying(self, s).emit()


class CountingPipingMover(CountingMover, PipingMover):
    """A send to several cores is one multicast. The wait for their offers is the timeline's."""

    patience = 1

    def _enter(self, s: End, row: ir.Expr, column: ir.Expr) -> None:
        if isinstance(s, ir.Receive) or self.typical.value(ex.mul(s.cores.rows, s.cores.columns)) <= 1:
            super()._enter(s, row, column)


class _CountedCopying(Copying):
    f: Tally

    def _whole_block(self) -> None:
        with self.f.part((self.copy, "block")):
            super()._whole_block()

    def _page(self, offsets: Sequence[ir.Expr]) -> None:
        with self.f.part((self.copy, "page")):
            super()._page(offsets)

    def _runs(
        self, start: Sequence[ir.Expr], along: int | None, length: ir.Expr, section: Section, width: int = 1
    ) -> None:
        with self.f.repeated(_SOME, overhead=0), self.f.part((self.copy, "run" if width == 1 else "rows")):
            super()._runs(start, along, length, section, width)

    def _faces(self, down: int, across: int) -> None:
        """Counted by the copy's place."""

    def _move(self, offsets: Sequence[ir.Expr], section: Section) -> None:
        with self.f.part((self.copy, "move")):
            super()._move(offsets, section)

    def _shift(self, source: Word, destination: Value, size: Value, item: int) -> None:
        """Counted with the elements, which only the copy's place tells."""
