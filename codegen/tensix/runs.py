"""Block moves: gathers and scatters whose elements are adjacent, up to 16 at a time, as those of a reshape are.

A processor works out one address for each run, and copies its words without looking at them.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from corelane.codegen.llvm.builder import Value
from corelane.codegen.tensix.layout import FACE, held_as, local_layout
from corelane.codegen.tensix.processor import Processor, Word
from corelane.codegen.tensix.steps import Gather, Move, Scatter
from corelane.dataflow import ir
from corelane.dataflow.analysis.accesses import strided
from corelane.dataflow.analysis.facts import Facts
from corelane.dataflow.analysis.ranges import Values
from corelane.dataflow.analysis.simplify import simplify
from corelane.dataflow.ir import affine, walk
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir.dtypes import int64


def longest(load: ir.Load, lane: ir.Var, counts: Mapping[ir.Var, ir.Expr], facts: Facts, padded: bool = False) -> int:
    """How many lanes in a row surely have adjacent elements, all of which are in range if the first is.

    If `padded`, a page's padding counts as in range.
    """
    assert not isinstance(load.memory, ir.Tensor)
    axis, run = local_layout(load.memory.shape).column_axis, 1 if load.memory.dtype.is_packed else FACE
    while run > 1 and axis is not None and lane in counts and held_as(load.dtype).bits <= 32:
        if facts.divides(run, counts[lane]) and (padded or load.memory.shape[axis] % run == 0):
            with facts.scope():
                first, within = facts.fresh("run"), facts.fresh("run", interval=(0, run - 1))
                facts.assume(first, Values(0, max(facts.interval(counts[lane])[1] // run - 1, 0)))
                at = walk.substitute(load.indices, {lane: ex.add(ex.mul(first, run), within)})
                at = tuple(map(affine.collected, simplify(walk.rewrite(at, _by_quotient), facts)))
                line = strided(at[axis], [within], facts)
                alone = within not in walk.variables(at[:axis] + at[axis + 1 :])
                if alone and line and line.strides == {within: 1} and facts.divides(run, line.start):
                    return run
        run //= 2
    return 1


def _by_quotient(node: object) -> ir.Expr | None:
    """A remainder by way of the quotient, which may not depend on a lane's place in its run."""
    if isinstance(node, ir.Op) and node.name == "mod" and node.dtype is int64 and ex.constant(node.args[1]):
        return ex.sub(node.args[0], ex.mul(ex.floordiv(*node.args), node.args[1]))
    return None


def _starts(p: Processor, counts: Sequence[tuple[ir.Var, ir.Expr]], run: int) -> Iterator[dict[ir.Var, ir.Expr]]:
    """Loop over the lanes at which runs start. They lie along the last variable."""
    steps = [1] * (len(counts) - 1) + [run]
    with p.nest(ex.floordiv(count, step) for (_, count), step in zip(counts, steps, strict=True)) as numbers:
        yield {var: ex.mul(number, step) for (var, _), number, step in zip(counts, numbers, steps, strict=True)}


def _read(p: Processor, address: Value, count: int) -> list[Value]:
    """All the loads go first, so that none waits for another."""
    return [p.peek(p.f.add(address, 4 * n)) for n in range(count)]


def _write(p: Processor, address: Value, words: Sequence[Word]) -> None:
    for n, word in enumerate(words):
        p.poke(p.f.add(address, 4 * n), word)
    p.settle(p.f.add(address, 4 * (len(words) - 1)))


def move(p: Processor, s: Move) -> None:
    (rows, columns), words = s.src.shape, FACE * held_as(s.src.dtype).itemsize // 4
    assert not isinstance(s.src.memory, ir.Tensor) and not isinstance(s.dst.memory, ir.Tensor)
    with p.nest([rows, columns // FACE]) as (row, run):
        at = row, ex.mul(run, FACE)
        source, landing = p.address(s.src.memory, ex.element(s.src, at)), p.address(s.dst.memory, ex.element(s.dst, at))
        _write(p, landing, _read(p, source, words))


def gather(p: Processor, source: Gather, page: Word) -> None:
    """Fill a page of 32-bit elements."""
    f, (load, *_) = p.f, walk.find(source.value, ir.Load)
    assert not isinstance(load.memory, ir.Tensor)
    for lanes in _starts(p, source.counts, source.run):
        lanes = dict.fromkeys(source.lanes.variables, ex.ZERO) | lanes
        at = tuple(map(p.once, walk.substitute(load.indices, lanes)))
        landing = f.add(p.word(ex.mul(walk.substitute(source.lanes.element, lanes), 4)), page)
        for inside in p.cases(p.facts.inside(at, load.memory.shape)):
            if not inside:
                pad = ex.cast(load.pad or ex.const(0, load.dtype), source.value.dtype)
                words = [p.held(p.value(pad), pad.dtype)] * source.run
            elif held_as(load.dtype).bits == 32:
                words = _read(p, p.address(load.memory, at), source.run)
            else:
                pairs = _read(p, p.address(load.memory, at), source.run // 2)
                words = [half for pair in pairs for half in (f.binary("shl", pair, 16), f.binary("and", pair, -65536))]
            _write(p, landing, words)


def scatter(p: Processor, sink: Scatter, page: Word) -> None:
    """Empty a page of 32-bit elements."""
    f = p.f
    for lanes in _starts(p, sink.counts, sink.run):
        at = tuple(map(p.once, walk.substitute(sink.indices, lanes)))
        for inside in p.cases(p.facts.inside(at, sink.memory.shape) if sink.guarded else ex.TRUE):
            if inside:
                words = _read(p, f.add(p.word(ex.mul(walk.substitute(sink.element, lanes), 4)), page), sink.run)
                if held_as(sink.memory.dtype).bits < 32:
                    pairs = zip(words[::2], words[1::2], strict=True)
                    words = [f.binary("or", f.binary("lshr", a, 16), f.binary("and", b, -65536)) for a, b in pairs]
                _write(p, p.address(sink.memory, at), words)
