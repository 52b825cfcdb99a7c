"""The explicit language's result types, which are torch's."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import reduce
from typing import NamedTuple, TypeAlias

from corelane.dataflow.errors import CompileError
from corelane.dataflow.ir import dtypes
from corelane.dataflow.ir.dtypes import DType

LITERAL, SCALAR, BLOCK = range(3)


class Typed(NamedTuple):
    """An operand's type, and its rank among LITERAL, SCALAR and BLOCK. A literal is a bool, int64 or `plain_float`."""

    dtype: DType
    rank: int


def category(dtype: DType) -> int:
    return {"bool": 0, "int": 1, "uint": 1, "float": 2}[dtype.kind]


def common_type(a: DType, b: DType) -> DType:
    """The narrowest type that suits both."""
    if a is b or category(a) != category(b):
        return max(a, b, key=category)
    if a.is_float:
        return dtypes.float32 if a.is_narrow and b.is_narrow else max(a, b, key=lambda t: t.bits)
    if a.kind == b.kind:
        return max(a, b, key=lambda t: t.bits)
    signed, unsigned = (a, b) if a.kind == "int" else (b, a)
    if unsigned.bits == 64:
        raise CompileError(f"no integer type holds both {a} and {b}", hint="Cast one of them.")
    return dtypes.integer(max(signed.bits, 2 * unsigned.bits))


def like_torch(operands: Sequence[Typed], arithmetic: bool) -> DType:
    """Among the operands of the highest category, blocks decide before scalars, and scalars before literals."""
    top = max((category(operand.dtype), operand.rank) for operand in operands)
    result = reduce(common_type, (o.dtype for o in operands if (category(o.dtype), o.rank) == top))
    return result.widened if arithmetic else result


Rule: TypeAlias = Callable[[Sequence[Typed], bool], DType]
"""The type in which operands meet, given whether they will be computed on or only chosen between."""

rule: ContextVar[Rule] = ContextVar("promotion", default=like_torch)

plain_float: ContextVar[DType] = ContextVar("plain_float", default=dtypes.float32)
"""The type of a float that is made only of literals and integers."""


def note_argument(dtype: DType) -> None:
    """Beside a float64 argument, `1 / n` must not round what it meets to float32's precision."""
    if dtype is dtypes.float64:
        plain_float.set(dtype)


@contextmanager
def beside(arguments: Iterable[DType]) -> Iterator[None]:
    """Trace one kernel, which has arguments of these types and any that are noted meanwhile."""
    token = plain_float.set(dtypes.float32)
    try:
        for dtype in arguments:
            note_argument(dtype)
        yield
    finally:
        plain_float.reset(token)
