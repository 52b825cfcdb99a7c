"""Python's own functions, as they act on run-time values."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterable
from functools import partial, reduce
from typing import Any, NoReturn

from corelane.dataflow import ir
from corelane.dataflow.errors import CompileError
from corelane.dataflow.frontend.engine import promotion
from corelane.dataflow.frontend.engine.blocks import Block
from corelane.dataflow.frontend.engine.builder import NeedsConstant, current
from corelane.dataflow.frontend.engine.loops import Enumerated, Loop, Range
from corelane.dataflow.frontend.engine.values import Operand, Scalar, Symbol, apply, as_index, as_scalar, no_text
from corelane.dataflow.ir import dtypes
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir.operations import OPERATIONS


class Text(Symbol):
    """An f-string with run-time values in it."""

    def __init__(self, parts: Iterable[object]) -> None:
        self.parts: list[object] = [
            piece for part in parts for piece in (part.parts if isinstance(part, Text) else [part])
        ]

    def __eq__(self, other: object) -> NoReturn:
        no_text()


def is_symbolic(value: object) -> bool:
    if isinstance(value, tuple | list):
        return any(map(is_symbolic, value))
    if isinstance(value, dict):
        return any(map(is_symbolic, value.values()))
    return isinstance(value, Symbol)


def pieces(value: object) -> list[str | ir.Expr | ir.Region]:
    """A value as the parts of a Print."""
    if isinstance(value, Text):
        return [piece for part in value.parts for piece in pieces(part)]
    if isinstance(value, Block):
        return [value.stored().plain().region()]
    if isinstance(value, tuple | list) and is_symbolic(value):
        opening, closing = "()" if isinstance(value, tuple) else "[]"
        return pieces(Text([opening, *_between(value, ", "), closing]))
    return [value.expr if isinstance(value, Scalar) else str(value)]


def _between(values: Iterable[object], separator: str) -> list[object]:
    return [part for value in values for part in (separator, value)][1:]


def print_(*values: object, sep: str = " ", end: str = "\n", flush: bool = False) -> None:
    current().emit(ir.Print(tuple(pieces(Text([*_between(values, sep), end])))))


def assertion(condition: ir.Expr, parts: Iterable[object]) -> ir.Check:
    """A Check whose message is these parts. It can show the values of run-time integers."""
    message, values = "assertion failed: ", []
    for part in parts:
        if isinstance(part, Scalar) and not part.dtype.is_float:
            message += "{}"
            values.append(as_index(part))
        else:
            message += str(part).replace("{", "{{").replace("}", "}}")
    return ir.Check(condition, "assert", message.removesuffix(": "), tuple(values))


def _range(*args: object) -> Range:
    return Range(0, *args) if len(args) == 1 else Range(*args)


def enumerated(iterable: Any, start: Any = 0) -> Any:
    if isinstance(iterable, range):
        iterable = Range(iterable.start, iterable.stop, iterable.step)
    if isinstance(iterable, Loop):
        return Enumerated(iterable, start).once(*iterable.tickets)
    if isinstance(start, Symbol):
        return zip(map(partial(operator.add, start), itertools.count()), iterable, strict=False)
    return enumerate(iterable, start)


def _fold(name: str, *values: Any, **options: object) -> Any:
    if options:
        message = f"`{name}` of run-time values takes no `{next(iter(options))}`"
        raise NeedsConstant(message, hint="Compare them, and choose with `a if condition else b`.")
    return reduce(partial(apply, name), values[0] if len(values) == 1 else values)


def extreme(choose: Callable[..., Any], items: Iterable[Any]) -> Any:
    """`min` or `max` of an iterator, whose items may or may not be constants."""
    return reduce(lambda *pair: apply(choose.__name__, *pair) if is_symbolic(pair) else choose(pair), items)


def _whole(value: ir.Expr) -> ir.Expr | None:
    """The integer that a float was made from."""
    if isinstance(value, ir.Const):
        return ex.index(int(value.value)) if abs(value.value) < 2**24 and value.value % 1 == 0 else None
    if not isinstance(value, ir.Cast) or value.bitwise:
        return None
    return None if value.value.dtype.is_float or value.value.dtype is dtypes.uint64 else ex.index(value.value)


def _integer(rounding: str, value: Operand) -> Scalar:
    if isinstance(value, Scalar) and isinstance(value.expr, ir.Op) and value.expr.name == "div" and rounding != "round":
        a, b = map(_whole, value.expr.args)
        if a is not None and b is not None:  # `math.ceil(n / 64)` is exact, though float32 cannot hold every n
            down, up = ex.floordiv(a, b), ex.cdiv(a, b)
            return Scalar({"floor": down, "ceil": up, "trunc": ex.where(ex.lt(down, 0), up, down)}[rounding])
    return Scalar(as_scalar(value if rounding == "trunc" else apply(rounding, value), dtypes.int64))


def _float(value: Operand) -> Scalar:
    return Scalar(as_scalar(value, value.dtype.widened if value.dtype.is_float else promotion.plain_float.get()))


def _round(value: Operand, ndigits: object = None) -> Scalar:
    if ndigits is not None:
        raise CompileError("a run-time value can only be rounded to a whole number", hint="Scale it first.")
    return _integer("round", value)


def _power(*values: Any) -> Operand:
    return apply("pow", *(_float(value) if isinstance(value, Scalar) else value for value in values))


ON_SYMBOLS: dict[Any, Callable[..., Any]] = {
    range: _range,
    min: partial(_fold, "min"),
    max: partial(_fold, "max"),
    int: partial(_integer, "trunc"),
    float: _float,
    bool: lambda value: Scalar(as_scalar(value, dtypes.bool_)),
    round: _round,
    str: no_text,
    repr: no_text,
    format: no_text,
    **{getattr(math, name): partial(apply, name) for name in OPERATIONS if hasattr(math, name)},
    **{getattr(math, name): partial(_integer, name) for name in ("floor", "ceil", "trunc")},
    math.pow: _power,
    math.fabs: partial(apply, "abs"),
    math.isnan: lambda value: value != value,
    math.isinf: lambda value: abs(value) == math.inf,
    math.isfinite: lambda value: abs(value) < math.inf,
}
"""Functions that are replaced when an argument is a run-time value."""
