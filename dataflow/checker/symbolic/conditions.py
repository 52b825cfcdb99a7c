"""Path conditions: bounds on sums, learnt from the way that branches went, and the bounds that follow from them."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence

from corelane.dataflow.analysis import ranges
from corelane.dataflow.checker.symbolic import sums
from corelane.dataflow.checker.symbolic.sums import UNBOUNDED, Atom, Bounds, Multiples, Sum, Value
from corelane.dataflow.ir.dtypes import DType
from corelane.dataflow.ir.expressions import wrapped

MOST_CASES = 256  # values of one number that are tried in turn
_HIGHEST = 6  # atom whose bounds are worked out again from its operands'
_FOLDS: dict[str, Callable[[int, int], int]] = {
    **{"mul": operator.mul, "min": min, "max": max, "and": operator.and_, "or": operator.or_, "xor": operator.xor},
    "floordiv": lambda a, b: a // b if b else 0,
    "mod": lambda a, b: a % b if b else 0,
    "abs": lambda a, _: abs(a),
    "shl": lambda a, b: a << (b if 0 <= b < 64 else 64),
    "shr": lambda a, b: a >> (b if 0 <= b < 64 else 64),
}


class Conditions:
    """Never changed. Its atoms' functions are those of `terms`: a name with a type, or else something opaque."""

    def __init__(self, known: Mapping[Multiples, Bounds], shallow: bool = False) -> None:
        """`known` is keyed on primitive multiples. `shallow` bounds do not look inside atoms."""
        self.known, self.shallow = known, shallow
        self._relations = [(multiples, bounds) for multiples, bounds in known.items() if len(multiples) > 1]
        self._found: dict[Atom, Bounds] = {}

    def constant(self, value: Value) -> int | None:
        low, high = self.bounds(value)
        return low if low == high else None

    def settled(self, value: Value) -> Value:
        """With numbers in place of the atoms that can only be one."""
        for atom, factor in sums.parts(value)[0]:
            low, high = self._of_atom(atom)
            if low == high:
                value = sums.add(value, Sum(((atom, 1),), -low), -factor)
        return value

    def bounds(self, value: Value) -> Bounds:
        """By interval arithmetic, after eliminating an atom with any one of the relations."""
        if isinstance(value, int):
            return value, value
        best = self._interval(value)
        for multiples, bounds in self._relations:
            factors = dict(value.multiples)
            for atom, theirs in multiples:
                if atom in factors:
                    rest = self._interval(sums.add(sums.scaled(value, theirs), Sum(multiples, 0), -factors[atom]))
                    low, high = sums.stretched(bounds, factors[atom])
                    best = sums.common(best, sums.shrunk((low + rest[0], high + rest[1]), theirs))
                    break
        return best

    def _interval(self, value: Value) -> Bounds:
        multiples, low = sums.parts(value)
        high = low
        for atom, factor in multiples:
            least, most = sums.stretched(self._of_atom(atom), factor)
            low, high = low + least, high + most
        return low, high

    def _of_atom(self, atom: Atom) -> Bounds:
        if not self.known:
            return atom.bounds
        if atom not in self._found:
            found = self._found[atom] = sums.common(atom.bounds, self.known.get(((atom, 1),), UNBOUNDED))
            if found[0] < found[1] and atom.args and not self.shallow:
                if atom.height <= _HIGHEST or atom.function[0] in ("le", "eq", "all"):
                    self._found[atom] = sums.common(found, self.of_function(atom.function, atom.args))
        return self._found[atom]

    def of_function(self, function: tuple[object, ...], args: Sequence[Value]) -> Bounds:
        match function:
            case ("le",):
                low, high = self.bounds(args[0])
                return int(high <= 0), int(low <= 0)
            case ("eq",):
                low, high = self.bounds(args[0])
                return int(low == 0 == high), int(low <= 0 <= high)
            case ("all",):
                lows, highs = zip(*map(self.bounds, args), strict=True)
                return min(lows), min(highs)
            case ("where", DType() as dtype):
                sides = [(self.given(args[0], truth, truth, True), arg) for truth, arg in ((1, args[1]), (0, args[2]))]
                found = [side.bounds(arg) for side, arg in sides if side is not None] or [UNBOUNDED]
                return sums.clamped(sums.hull(found[0], found[-1]), dtype.limits)
            case ("wrap", DType() as dtype):
                return inner if sums.within(inner := self.bounds(args[0]), dtype.limits) else dtype.limits
            case (str(name), DType() as dtype) if name in _FOLDS:
                a, b = (sums.clamped(self.bounds(arg), dtype.limits) for arg in (args[0], args[-1]))
                if a[0] == a[1] and b[0] == b[1]:
                    return (wrapped(_FOLDS[name](a[0], b[0]), dtype),) * 2
                values = ranges.apply(name, ranges.Values(*a), ranges.Values(*b))
                return values.wrapped(dtype)[:2] if values else dtype.limits
        return UNBOUNDED

    def given(self, value: Value, low: float, high: float, shallow: bool = False) -> Conditions | None:
        """With the value between these bounds as well, or None if it cannot be."""
        known = dict(self.known)
        return Conditions(known, shallow) if self._learn(known, value, (low, high)) else None

    def _learn(self, known: dict[Multiples, Bounds], value: Value, bounds: Bounds) -> bool:
        least, most = sums.common(before := self.bounds(value), bounds)
        if least > most or isinstance(value, int) or (least, most) == before:
            return bool(least <= most)
        multiples, factor = sums.primitive(value)
        learnt = sums.shrunk(bounds, factor, value.offset)
        low, high = known[multiples] = sums.common(known.get(multiples, UNBOUNDED), learnt)
        if low > high:
            return False
        low, high = sums.shrunk((least, most), factor, value.offset)
        if (atom := sums.sole_atom(value)) is None or low != high:
            return True
        match atom.function, low:
            case ("le",), _:
                return self._learn(known, atom.args[0], (UNBOUNDED[0], 0) if low else (1, UNBOUNDED[1]))
            case ("eq",), 1:
                return self._learn(known, atom.args[0], (0, 0))
            case ("eq",), 0 if 0 in (ends := self.bounds(atom.args[0])):
                return self._learn(known, atom.args[0], (1, UNBOUNDED[1]) if ends[0] == 0 else (UNBOUNDED[0], -1))
            case ("all",), 1:
                return all(self._learn(known, arg, (1, 1)) for arg in atom.args)
        return True

    def cases(self, values: Sequence[Value]) -> Iterator[tuple[Conditions, tuple[int, ...]]]:
        """Conditions that cover these between them, each with the numbers that the values then are.

        It raises OverflowError if one value has too many.
        """
        unsettled = next((value for value in values if self.constant(value) is None), None)
        if unsettled is None:
            yield self, tuple(self.bounds(value)[0] for value in values)
            return
        pivot = self._pivot(unsettled)
        low, high = self.bounds(pivot)
        if high - low >= MOST_CASES:
            raise OverflowError
        for number in range(high, low - 1, -1):
            if (case := self.given(pivot, number, number)) is not None:
                yield from case.cases(values)

    def _pivot(self, value: Value) -> Value:
        """What to try the values of: something inside it if that will do, since other threads may ask about that."""
        unsettled = [atom for atom, _ in sums.parts(value)[0] if self.constant(Sum(((atom, 1),), 0)) is None]
        if len(unsettled) == 1 and unsettled[0].function and unsettled[0].function[0] in ("all", "floordiv", "mod"):
            for arg in unsettled[0].args:
                low, high = self.bounds(arg)
                if high - low >= MOST_CASES:
                    break
                if low < high:
                    return self._pivot(arg)
        return value


NOTHING_KNOWN = Conditions({})
