"""Online normalisation: sums of exponentials that a loop keeps relative to a running maximum, as a softmax does.

    peak' = max(peak, x)        total' = total * exp(c * (peak - peak')) + y * exp(-c * peak')

Here `total * exp(c * peak)` is a plain sum, so the loop is a reduction. Abstract interpretation of one iteration proves
that form, in whatever order and through whatever buffers it is written: each value is known by how it depends on the
old and the new maximum of one row.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

from corelane.dataflow import ir
from corelane.dataflow.analysis import effects
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import walk
from corelane.polyhedral.model.liveness import Uses

_MAXIMA = ("max", "fmax")
_BASES = {"exp": 1.0, "exp2": math.log(2)}


@dataclass(frozen=True)
class Rescaling:
    peak: ir.Buffer
    op: str  # its kind of maximum
    sums: dict[ir.Buffer, tuple[float, tuple[int, ...]]]  # each one's `c`, and its axes that are the peak's long ones
    shifts: dict[ir.Stmt, set[ir.Expr]]  # the statements in Maps that do arithmetic on the new maximum, and its names


@dataclass(frozen=True)
class _Value:
    """With `x = old * peak + new * peak'`, and `y` for anything that depends on neither:

    peak: `x`, copied.  linear: `x`.  shifted: `x + y`.  fade: `exp(x)`.  weight: `y * exp(x)`.
    sum: the element of `total` at `place`, times `exp(x)`, plus any weights.
    """

    kind: Literal["peak", "linear", "shifted", "fade", "weight", "sum"]
    row: tuple[ir.Expr, ...]  # which maximum
    old: float = 0.0
    new: float = 0.0
    total: ir.Buffer | None = None
    place: tuple[ir.Expr, ...] = ()


_Abstract: TypeAlias = _Value | None
"""None is a value that does not depend on earlier iterations."""


class _Unproved(Exception):
    pass


def _require(holds: object) -> None:
    if not holds:
        raise _Unproved


def _axes(buffer: ir.Memory) -> tuple[ir.Expr, ...]:
    """Stand-ins for the indices of a buffer's element."""
    return tuple(ex.ZERO if size == 1 else ir.Var(f"<axis {n}>") for n, size in enumerate(buffer.shape))


def _renamed(value: _Value, names: dict[ir.Expr, ir.Expr]) -> _Value:
    row, place = (tuple(names.get(at, at) for at in indices) for indices in (value.row, value.place))
    return replace(value, row=row, place=place)


class _Iteration:
    def __init__(self, peak: ir.Buffer, sums: Sequence[ir.Buffer]) -> None:
        self.peak, self.ops = peak, list[str]()
        self.shifts: dict[ir.Stmt, set[ir.Expr]] = {}
        self.state: dict[object, _Value] = {b: _Value("sum", (), total=b, place=_axes(b)) for b in sums}
        self.state[peak] = _Value("peak", tuple(at for at in _axes(peak) if at != ex.ZERO), old=1.0)
        self._shifting: set[ir.Expr] = set()
        self._units: dict[ir.Var, ir.Expr] = {}  # the present Map's indices that are always zero

    def body(self, body: ir.Body) -> None:
        for s in body:
            touched = [b for b in walk.find(s, ir.Buffer) if b in self.state]
            if not any(b in effects.read([s]) for b in touched):
                _require(all(Uses().use(s, b) == "replaces" for b in touched))
                self.state = {b: value for b, value in self.state.items() if b not in touched}
            elif isinstance(s, ir.Map):
                self._map(s)
            elif isinstance(s, ir.Matmul | ir.Reduce):
                self._contraction(s)
            else:
                raise _Unproved

    def _map(self, s: ir.Map) -> None:
        long = {index for index, size in zip(s.indices, s.shape, strict=True) if size > 1}
        sizes: dict[ir.Expr, int] = dict(zip(s.indices, s.shape, strict=True))
        self._units = {index: ex.ZERO for index in s.indices if index not in long}
        for inner in s.body:
            self._shifting = self.shifts[inner] = set()
            if isinstance(inner, ir.Assign):
                self._set(inner.var, self._value(inner.value))
                continue
            if not isinstance(inner, ir.Store) or any(map(self._value, inner.indices)):
                raise _Unproved
            indices, memory = walk.substitute(inner.indices, self._units), inner.memory
            if (value := self._value(inner.value)) or memory in self.state:
                spanned = [at for at in indices if at != ex.ZERO]
                _require(tuple(sizes.get(at, 1 if at == ex.ZERO else 0) for at in indices) == memory.shape)
                _require(len(spanned) == len(long) and set(spanned) == long and (not value or long >= {*value.row}))
            self._store(memory, value and _renamed(value, dict(zip(indices, _axes(memory), strict=True))))
        self.state = {key: value for key, value in self.state.items() if not isinstance(key, ir.Var)}

    def _contraction(self, s: ir.Matmul | ir.Reduce) -> None:
        _require(s.dst.is_whole)
        kept = [_axes(s.dst.memory)[axis] for axis in s.dst.axes]
        summed = ir.Var("<summed>")
        if isinstance(s, ir.Matmul):
            value = _product(self._region(s.a, [kept[0], summed]), self._region(s.b, [summed, kept[1]]))
        else:
            value = self._region(s.src, [*kept[: s.axis], summed, *kept[s.axis :]])
        op = "add" if isinstance(s, ir.Matmul) else s.op
        _require(value is None or (op == "add" and value.kind == "weight" and summed not in value.row))
        self._store(s.dst.memory, self._combined(op, self.state.get(s.dst.memory), value) if s.accumulate else value)

    def _region(self, region: ir.Region, indices: Sequence[ir.Expr]) -> _Abstract:
        _require(not any(map(self._value, region.origin)) and (region.is_whole or region.memory not in self.state))
        return self._value(ir.Load(region.memory, ex.element(region, indices)))

    def _set(self, key: object, value: _Abstract) -> None:
        self.state.pop(key, None)
        self.state |= {key: value} if value else {}

    def _store(self, memory: ir.Memory, value: _Abstract) -> None:
        if value and value.kind == "sum":
            _require(value.total is memory and value.place == _axes(memory))
        if value and value.kind == "peak":  # or its elements could be different maxima
            _require(isinstance(memory, ir.Buffer) and math.prod(memory.shape) == math.prod(self.peak.shape))
        if value and value.row:
            lengths = dict(zip(_axes(memory), memory.shape, strict=True))
            _require([lengths.get(at) for at in value.row] == [size for size in self.peak.shape if size > 1])
        self._set(memory, value)

    def _value(self, node: ir.Expr) -> _Abstract:
        if isinstance(node, ir.Var):
            return self.state.get(node)
        operands = [self._value(operand) for operand in walk.operands(node)]
        if isinstance(node, ir.Load):
            _require(not any(operands) and (node.pad is None or node.memory not in self.state))
            held, indices = self.state.get(node.memory), walk.substitute(node.indices, self._units)
            return held and _renamed(held, dict(zip(_axes(node.memory), indices, strict=True)))
        if not any(operands):
            return None
        _require(node.dtype.is_float)
        if not (isinstance(node, ir.Op) and node.name in _MAXIMA):
            for operand, value in zip(walk.operands(node), operands, strict=True):
                if value and value.kind == "peak" and value.new:
                    self._shifting.add(operand)
        return self._operation(node, operands)

    def _operation(self, node: ir.Expr, operands: list[_Abstract]) -> _Value:
        match node, operands:
            case ir.Cast(bitwise=False), [_Value(kind="weight") as weight]:
                return weight
            case ir.Where(otherwise=ir.Const(0)), [None, _Value(kind="weight") as weight, None]:
                return weight
            case ir.Where(then=ir.Const(0)), [None, None, _Value(kind="weight") as weight]:
                return weight
            case ir.Op(name="exp" | "exp2" as name), [_Value(kind="peak" | "linear" | "shifted") as x]:
                is_fade = x.old == -x.new != 0 and x.kind == "linear"
                _require(is_fade or not x.old)
                return replace(_scaled(x, _BASES[name]), kind="fade" if is_fade else "weight")
            case ir.Op(name="neg"), [_Value() as x]:
                return _scaled(x, -1.0)
            case ir.Op(name="mul" | "div" as name, args=(_, ir.Const(by))), [_Value() as x, None] if by:
                return _scaled(x, by if name == "mul" else 1 / by)
            case ir.Op(name="mul", args=(ir.Const(by), _)), [None, _Value() as x]:
                return _scaled(x, by)
            case ir.Op(name="mul"), [a, b] if product := _product(a, b):
                return product
            case ir.Op(name="sub"), [a, b] if difference := self._combined("add", a, b and _scaled(b, -1.0)):
                return difference
            case ir.Op(name=name), [a, b] if result := self._combined(name, a, b):
                return result
        raise _Unproved

    def _combined(self, op: str, a: _Abstract, b: _Abstract) -> _Abstract:
        if a is None or (b and b.kind == "sum"):
            a, b = b, a
        if a is None:
            return None
        if op in _MAXIMA:
            _require(b is None and a.kind == "peak" and a.old and not self.ops)
            self.ops.append(op)
            return replace(a, old=0.0, new=1.0)
        _require(op == "add" and (b is None or b.row == a.row))
        if a.kind in ("sum", "weight"):
            _require(b and b.kind == "weight" and a.new and math.isclose(a.new, b.new, rel_tol=1e-7))
            return a
        _require(a.kind != "fade" and (b is None or b.kind in ("peak", "linear", "shifted")))
        if b is None:
            return replace(a, kind="shifted")
        return _Value("shifted" if "shifted" in (a.kind, b.kind) else "linear", a.row, a.old + b.old, a.new + b.new)


def _scaled(value: _Value, factor: float) -> _Value:
    if value.kind == "weight":
        return value
    _require(value.kind in ("peak", "linear", "shifted"))
    return _Value("shifted" if value.kind == "shifted" else "linear", value.row, value.old * factor, value.new * factor)


def _product(a: _Abstract, b: _Abstract) -> _Abstract:
    if a is None or (b and b.kind == "sum"):
        a, b = b, a
    if a is None or b is None:
        _require(a is None or a.kind == "weight")
        return a
    _require(a.kind == "sum" and not a.new and b.kind == "fade")
    return replace(a, row=b.row, old=b.old, new=b.new)


def find_rescaling(body: ir.Body, carried: Sequence[ir.Buffer], plain: Collection[ir.Buffer]) -> Rescaling | None:
    """If the `carried` buffers are one running maximum and sums relative to it, which the `plain` ones do not see."""
    for peak in sorted(carried, key=lambda buffer: math.prod(buffer.shape)):
        sums = [buffer for buffer in carried if buffer is not peak]
        iteration = _Iteration(peak, sums)
        final = replace(iteration.state[peak], old=0.0, new=1.0)
        try:
            iteration.body(body)
        except _Unproved:
            continue
        ends = {b: end for b in sums if (end := iteration.state.get(b)) and end.total is b and end.old > 0}
        if iteration.state.get(peak) == final and len(ends) == len(sums) and iteration.state.keys().isdisjoint(plain):
            scales = {b: (end.old, tuple(map(_axes(b).index, end.row))) for b, end in ends.items()}
            return Rescaling(peak, iteration.ops[0], scales, iteration.shifts)
    return None
