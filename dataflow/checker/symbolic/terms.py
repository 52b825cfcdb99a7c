"""Value numbering: the IR's scalar operations on symbolic values, with one atom for each distinct application.

A value of an integer type stands for its sum wrapped into that type. So additions and narrowing casts leave sums as
they are, and `exact` wraps one when its very number matters.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from itertools import count

from corelane.dataflow import ir
from corelane.dataflow.checker.symbolic import sums
from corelane.dataflow.checker.symbolic.conditions import NOTHING_KNOWN, Conditions
from corelane.dataflow.checker.symbolic.sums import UNBOUNDED, Atom, Bounds, Sum, Value, add, scaled, sub
from corelane.dataflow.ir.dtypes import DType, bool_
from corelane.dataflow.ir.expressions import wrapped


def limits(dtype: DType) -> Bounds:
    return UNBOUNDED if dtype.is_float else dtype.limits


def negation(truth: Value) -> Value:
    return sub(1, truth)


class Terms:
    def __init__(self) -> None:
        self._numbers = count()
        self._atoms: dict[Hashable, Value] = {}

    def symbol(self, bounds: Bounds = UNBOUNDED) -> Value:
        """Any number within the bounds."""
        if bounds[0] == bounds[1]:
            return int(bounds[0])
        number = next(self._numbers)
        return Sum(((Atom(number, None, (), bounds, frozenset([number]), 0), 1),), 0)

    @property
    def age(self) -> int:
        """Less than the number of any atom that is made from now on."""
        return next(self._numbers)

    def applied(self, function: tuple[Hashable, ...], args: Sequence[Value], bounds: Bounds = UNBOUNDED) -> Value:
        """The same value for the same function and arguments."""
        key = function, *args
        if (found := self._atoms.get(key)) is None:
            low, high = sums.common(bounds, NOTHING_KNOWN.of_function(function, args))
            inner = [atom for arg in args for atom, _ in sums.parts(arg)[0]]
            symbols = frozenset().union(*(atom.symbols for atom in inner))
            height = 1 + max((atom.height for atom in inner), default=0)
            atom = Atom(next(self._numbers), function, tuple(args), (low, high), symbols, height)
            found = self._atoms[key] = low if low == high else Sum(((atom, 1),), 0)
        return found

    def constant(self, node: ir.Const) -> Value:
        return self.applied(("float", node.dtype, repr(node.value)), ()) if node.dtype.is_float else int(node.value)

    def exact(self, value: Value, dtype: DType, conditions: Conditions) -> Value:
        """The value as a sum that lies within its type."""
        if dtype.is_float:
            return value
        if isinstance(value, int):
            return wrapped(value, dtype)
        if sums.within(conditions.bounds(value), dtype.limits):
            return value
        return self.applied(("wrap", dtype), (value,))

    # Truths.

    def _test(self, name: str, value: Value) -> Value:
        """Whether a value is at most zero ("le") or is zero ("eq"), in a normal form."""
        if isinstance(value, int):
            return int(value == 0 or (value < 0 and name == "le"))
        if (atom := sums.sole_atom(value)) is not None and atom.bounds == (0, 1):
            no, yes = (self._test(name, value.offset + n) for n in (0, value.multiples[0][1]))
            return no if no == yes else add(no, Sum(((atom, 1),), 0), 1 if yes else -1)
        multiples, factor = sums.primitive(value)
        if name == "eq":
            return 0 if value.offset % factor else self.applied(("eq",), (Sum(multiples, value.offset // factor),))
        if factor < 0:
            return negation(self._test("le", sub(1, value)))
        return self.applied(("le",), (Sum(multiples, -(-value.offset // factor)),))

    def less(self, a: Value, b: Value) -> Value:
        return self._test("le", add(sub(a, b), 1))

    def both(self, a: Value, b: Value) -> Value:
        if a == 0 or b == 0:
            return 0
        if isinstance(a, int) or isinstance(b, int) or a == b:
            return b if isinstance(a, int) else a
        return self.applied(("all",), sorted((a, b), key=lambda v: (v.multiples[0][0].number, v.offset)), (0, 1))

    def choice(self, truth: Value, a: Value, b: Value, dtype: DType, conditions: Conditions) -> Value:
        if isinstance(truth, int):
            return a if truth else b
        if isinstance(step := sub(a, b), int):
            return add(b, truth, step)
        if truth.multiples[0][1] < 0:
            truth, a, b = negation(truth), b, a
        a, b = self.exact(a, dtype, conditions), self.exact(b, dtype, conditions)
        if dtype is bool_:
            return negation(self.both(negation(self.both(truth, a)), negation(self.both(negation(truth), b))))
        return self.applied(("float where",) if dtype.is_float else ("where", dtype), (truth, a, b))

    # Operations.

    def cast(self, node: ir.Cast, value: Value, conditions: Conditions) -> Value:
        source, target = node.value.dtype, node.dtype
        if source.is_integer and target.is_integer and target.bits <= source.bits:
            return value
        value = self.exact(value, source, conditions)
        if source.is_float or target.is_float:
            return self.applied(("cast", source, target, node.bitwise), (value,), limits(target))
        return negation(self._test("eq", value)) if target is bool_ else value

    def operation(self, node: ir.Op, args: Sequence[Value], conditions: Conditions) -> Value:
        name, dtype = node.name, node.args[0].dtype
        if dtype.is_float:
            return self.applied(("float", dtype, name), args, limits(node.dtype))
        if dtype is not bool_ and (linear := _linear(name, args[0], args[-1], dtype)) is not None:
            return linear
        a, b = (self.exact(arg, dtype, conditions) for arg in (args[0], args[-1]))
        match name:
            case "lt" | "le":
                return self.less(a, b) if name == "lt" else negation(self.less(b, a))
            case "eq":
                return self._test("eq", sub(a, b))
            case "ne" | "xor" if node.dtype is bool_:
                return negation(self._test("eq", sub(a, b)))
            case "not":
                return negation(a)
            case "and" | "min" if dtype is bool_:
                return self.both(a, b)
            case "or" | "max" if dtype is bool_:
                return negation(self.both(negation(a), negation(b)))
        return self._nonlinear(name, a, b, dtype)

    def _nonlinear(self, name: str, a: Value, b: Value, dtype: DType) -> Value:
        if name in ("mul", "min", "max", "and", "or", "xor") and _rank(a) < _rank(b):
            a, b = b, a
        if isinstance(b, int) and name == "shr" and 0 <= b < dtype.bits - 1:
            name, b = "floordiv", 1 << b
        elif isinstance(b, int) and name == "and" and 0 < b < dtype.limits[1] and not b & (b + 1):
            name, b = "mod", b + 1
        if isinstance(b, int) and b > 0 and name in ("floordiv", "mod"):
            quotient, rest = sums.divided(a, b)
            if sums.within(bounds := NOTHING_KNOWN.bounds(rest), (0, b - 1)):
                return rest if name == "mod" else quotient
            if sums.within(bounds, dtype.limits):
                return add(self.applied((name, dtype), (rest, b)), 0 if name == "mod" else quotient)
        return self.applied((name, dtype), (a, b))


def _rank(value: Value) -> tuple[list[tuple[int, int]], int]:
    multiples, offset = sums.parts(value)
    return [(atom.number, factor) for atom, factor in multiples], offset


def _linear(name: str, a: Value, b: Value, dtype: DType) -> Value | None:
    """The operations that wrapping commutes with."""
    match name:
        case "add" | "sub":
            result = add(a, b, 1 if name == "add" else -1)
        case "neg" | "not":
            result = sub(0 if name == "neg" else -1, a)
        case "mul" if isinstance(a, int):
            result = scaled(b, a)
        case "mul" if isinstance(b, int):
            result = scaled(a, b)
        case "shl" if isinstance(b, int) and 0 <= b < dtype.bits:
            result = scaled(a, 1 << b)
        case _:
            return None
    if isinstance(result, int):
        return wrapped(result, dtype)
    multiples = ((atom, wrapped(factor)) for atom, factor in result.multiples)  # lest they grow without end
    return sums.summed(tuple(item for item in multiples if item[1]), wrapped(result.offset))
