"""Values that exist only at run time: scalars, blocks, and the elementwise arithmetic that they share."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NoReturn, TypeAlias, TypeGuard, TypeVar, cast

from corelane.dataflow import ir
from corelane.dataflow.errors import CompileError
from corelane.dataflow.frontend.engine import promotion
from corelane.dataflow.frontend.engine.builder import NeedsConstant, caller_span, current, shallow, tracing
from corelane.dataflow.ir import dtypes
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir.dtypes import DType, as_dtype
from corelane.dataflow.ir.operations import OPERATIONS, ROUNDINGS

T = TypeVar("T", bound="Operand")
Number: TypeAlias = bool | int | float
_DEEPEST = 48
_WRAPPING = ("add", "sub", "mul", "and", "or", "xor")  # beside a block a literal may wrap, as the result would


class Symbol:
    """Something that the kernel has at run time. Python can pass it around but cannot look inside."""

    noun = ""  # for errors, where the name of its class would tell the user nothing

    def bound(self, name: str) -> Any:
        """What a Python name holds after this is assigned to it. Lazy values are evaluated here."""
        return self

    def seen_as(self, name: str) -> None:
        """Hear a Python name that this goes by. Buffers and semaphores take the first for their own."""


def no_text(*_: object) -> NoReturn:
    hint = "Pass it to print(), or use an f-string."
    raise CompileError("a run-time value has no text while the kernel is compiled", hint=hint)


def _binary(name: str, swapped: bool = False) -> Callable[[Any, Any], Any]:
    def method(self: Operand, other: object) -> Any:
        if not isinstance(other, Operand) and as_number(other) is None:
            return NotImplemented
        return apply(name, other, self) if swapped else apply(name, self, other)

    return method


class Operand(Symbol):
    """A scalar or a block. A block is a shape and a function from indices to an expression."""

    shape: tuple[int, ...]
    dtype: DType
    depth = 0  # of the calls that `element` makes
    __array_ufunc__ = None  # so that `np.float32(2) * x` comes to us

    def element(self, indices: Sequence[ir.Expr]) -> ir.Expr:
        raise TypeError(f"{type(self).__name__} has no elements")

    def derived(self, shape: tuple[int, ...], dtype: DType, at: Callable[[Sequence[ir.Expr]], ir.Expr]) -> Operand:
        """A value of this one's kind, with these elements."""
        return Scalar(at(()))

    def astype(self, dtype: object) -> Any:
        wanted = as_dtype(dtype)
        return combine(lambda value: ex.cast(value, wanted), self)

    __add__, __radd__ = _binary("add"), _binary("add", True)
    __sub__, __rsub__ = _binary("sub"), _binary("sub", True)
    __mul__, __rmul__ = _binary("mul"), _binary("mul", True)
    __truediv__, __rtruediv__ = _binary("div"), _binary("div", True)
    __floordiv__, __rfloordiv__ = _binary("floordiv"), _binary("floordiv", True)
    __mod__, __rmod__ = _binary("mod"), _binary("mod", True)
    __pow__, __rpow__ = _binary("pow"), _binary("pow", True)
    __and__, __rand__ = _binary("and"), _binary("and", True)
    __or__, __ror__ = _binary("or"), _binary("or", True)
    __xor__, __rxor__ = _binary("xor"), _binary("xor", True)
    __lshift__, __rlshift__ = _binary("shl"), _binary("shl", True)
    __rshift__, __rrshift__ = _binary("shr"), _binary("shr", True)
    __lt__, __gt__ = _binary("lt"), _binary("lt", True)
    __le__, __ge__ = _binary("le"), _binary("le", True)
    __eq__, __ne__ = _binary("eq"), _binary("ne")

    def __neg__(self) -> Any:
        return apply("neg", self)

    def __pos__(self) -> Any:
        return self.astype(self.dtype)

    def __abs__(self) -> Any:
        return apply("abs", self)

    def __invert__(self) -> Any:
        return apply("not", self)

    def __divmod__(self, other: object) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: object) -> tuple[Any, Any]:
        return other // self, other % self

    def __str__(self) -> str:
        builder = tracing()
        return no_text() if builder and builder.is_eager else repr(self)

    def _unknown(self, *_: object) -> NoReturn:
        raise NeedsConstant(
            "Python needs this value now, but it is known only when the kernel runs",
            caller_span(),
            "Shapes, depths, dict keys and the conditions outside a program must be constants.",
        )

    __bool__ = __index__ = __int__ = __float__ = __hash__ = _unknown


class Scalar(Operand):
    """One number."""

    shape = ()

    def __init__(self, expr: ir.Expr) -> None:
        vars(self).update(expr=expr, dtype=expr.dtype)

    @property
    def expr(self) -> ir.Expr:
        """Its expression, for use here. Arithmetic takes `element`, which is not split yet."""
        return shallow(self.element(()))

    def __repr__(self) -> str:
        return f"<run-time {self.dtype}>"

    def element(self, indices: Sequence[ir.Expr]) -> ir.Expr:
        expr: ir.Expr = vars(self)["expr"]
        return expr

    def bound(self, name: str) -> Scalar:
        return Scalar(current().define(self.expr, name))


def kept(value: T) -> T:
    """A value that has just been made. Plain Python could keep it anywhere, so for that it is evaluated now."""
    builder = tracing()
    if not (builder and builder.is_eager and builder.can_emit):
        return value
    if isinstance(value, Scalar) and not builder.splitter.measure(expr := value.element(())).is_large:
        if builder.is_steady(expr):
            return value
    with builder.eagerly(False):
        return cast(T, value.bound("value"))


def from_index(expr: ir.Expr) -> int | Scalar:
    """An index as the user sees it: a plain int where it is constant."""
    value = ex.constant(expr)
    return Scalar(expr) if value is None else value


def as_number(value: object) -> Number | None:
    """The Python number in a Python or NumPy scalar."""
    if isinstance(value, bool | int | float):
        return value
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real):
        return float(value)
    return bool(value) if type(value).__name__ == "bool" else None


def describe(value: object) -> str:
    if isinstance(value, Operand) and not isinstance(value, Scalar):
        return _one(f"{value.dtype} block of shape {value.shape}")
    if isinstance(value, Scalar):
        return f"a run-time {value.dtype}"
    if isinstance(value, Symbol) and value.noun:
        return _one(value.noun)
    return repr(value) if value is None or isinstance(value, bool | int | float | str) else _one(type(value).__name__)


def _one(noun: str) -> str:
    return f"an {noun}" if noun.lower().startswith(("a", "e", "i", "o", "nd")) else f"a {noun}"


def _number(value: object) -> Number:
    number = as_number(value)
    if number is None:
        raise CompileError(
            f"expected a number or a block, not {describe(value)}",
            hint="Arithmetic works on local blocks; copy a tensor's data into a slot first.",
        )
    return number


def typed(value: object) -> promotion.Typed:
    if isinstance(value, Operand):
        return promotion.Typed(value.dtype, promotion.SCALAR if isinstance(value, Scalar) else promotion.BLOCK)
    number = _number(value)
    if isinstance(number, float):
        return promotion.Typed(promotion.plain_float.get(), promotion.LITERAL)
    return promotion.Typed(dtypes.bool_ if isinstance(number, bool) else dtypes.int64, promotion.LITERAL)


def meeting_type(values: Sequence[object], arithmetic: bool = False, holds_scalars: bool = True) -> DType:
    """The type in which values are compared, divided or chosen between. It widens for a literal that it would change.

    So `-1` stays negative beside a uint8, and `1e30` finite beside a float16. With `holds_scalars`, a block widens for
    a scalar too, so that a loop's index of 256 is not 0 to a uint8. No type holds both a uint64 and a signed integer.
    """
    dtype = promotion.rule.get()([typed(value) for value in values], arithmetic)
    if holds_scalars and any(typed(value).rank == promotion.BLOCK for value in values):
        dtype = reduce(_holding, (value for value in values if isinstance(value, Scalar)), dtype)
    literals = [number for number in map(as_number, values) if number is not None]
    if dtype.is_narrow and any(ex.const(x, dtype).value != x and not math.isnan(x) for x in literals):
        return dtypes.float32
    if not dtype.is_integer or not literals:
        return dtype
    bounds = [*literals, *(dtype.limits if len(literals) < len(values) else ())]
    for wider in (dtype, dtypes.int32, dtypes.int64, dtypes.uint64):
        if wider.limits[0] <= min(bounds) and max(bounds) <= wider.limits[1]:
            return wider
    raise CompileError(f"no integer type holds both {dtype} and {', '.join(map(str, literals))}")


def _holding(dtype: DType, scalar: Scalar) -> DType:
    """The type to which a block widens for a scalar. One of 32 bits stays as it is wherever that is known to do."""
    if dtype.is_narrow and scalar.dtype.is_integer:
        return dtypes.float32
    if dtype.bits >= 32 and (dtype.is_float or _fits(scalar, dtype) == ex.TRUE):
        return dtype
    if scalar.dtype.is_integer and dtypes.uint64 in (dtype, scalar.dtype) and dtype.kind != scalar.dtype.kind:
        return dtypes.integer(64, dtype.kind == "int")
    return promotion.common_type(dtype, scalar.dtype)


def _exact_type(values: Sequence[object], arithmetic: bool = False) -> DType:
    """The type for `_exactly`. An integer block of 32 bits or more keeps its own, since later arithmetic may wrap."""
    own = meeting_type(values, arithmetic, holds_scalars=False)
    return own if own.is_integer and own.bits >= 32 else meeting_type(values, arithmetic)


def _within(scalar: Scalar, dtype: DType) -> tuple[ir.Expr, ir.Expr]:
    """Whether an integer is not below a type's range, and whether it is not above it."""
    builder, (low, high) = tracing(), dtype.limits
    least, most = builder.facts.interval(scalar.expr) if builder else scalar.dtype.limits
    return (
        ex.TRUE if least >= low else ex.op("le", ex.const(low, scalar.dtype), scalar.expr),
        ex.TRUE if most <= high else ex.op("le", scalar.expr, ex.const(high, scalar.dtype)),
    )


def _fits(scalar: Scalar, dtype: DType) -> ir.Expr:
    return ex.all_of(*_within(scalar, dtype))


def _exactly(values: Sequence[object], dtype: DType) -> list[Operand]:
    """The values in their `_exact_type`. A scalar that it might not hold is checked at run time."""
    for value in values:
        if dtype.is_integer and _meets_integer_block(value, values) and (fits := _fits(value, dtype)) != ex.TRUE:
            message = f"the block's type, {dtype}, cannot hold this {value.dtype}. Cast one of them"
            current().emit(ir.Check(fits, "assert", message))
    return [converted(value, dtype) for value in values]


def _meets_integer_block(value: object, values: Sequence[object]) -> TypeGuard[Scalar]:
    blocks = [kind for kind in map(typed, values) if kind.rank == promotion.BLOCK]
    return isinstance(value, Scalar) and value.dtype.is_integer and any(kind.dtype.is_integer for kind in blocks)


def _compared(name: str, a: Any, b: Any) -> Operand:
    """An integer block against an integer scalar, in the block's own width: a scalar beyond it decides alone."""
    scalar, block = (a, b) if isinstance(a, Scalar) else (b, a)
    not_below, not_above = _within(scalar, block.dtype)
    # Saturating the scalar changes the answer only where it makes the two equal, at one end or at both.
    ends = {"lt": not_below if scalar is a else not_above, "le": not_above if scalar is a else not_below}
    unchanged, near = ends.get(name) or ex.all_of(not_below, not_above), Scalar(_saturated(scalar, block.dtype))

    def compare(left: ir.Expr, right: ir.Expr) -> ir.Expr:
        test = ex.op(name, left, right)
        return ex.op("and", test, unchanged) if name in ("le", "eq") else ex.op("or", test, ex.op("not", unchanged))

    return combine(compare, *(near if value is scalar else value for value in (a, b)))


def _saturated(scalar: Scalar, dtype: DType) -> ir.Expr:
    (not_below, not_above), (low, high) = _within(scalar, dtype), (ex.const(end, dtype) for end in dtype.limits)
    return ex.where(not_below, ex.where(not_above, ex.cast(scalar.expr, dtype), high), low)


def converted(value: object, dtype: DType) -> Operand:
    """A number, scalar or block, in this type."""
    if isinstance(value, Operand):
        return value if value.dtype is dtype else _combined(lambda element: ex.cast(element, dtype), value)
    return Scalar(ex.const(_number(value), dtype))


def storable(value: object, dtype: DType) -> Operand:
    """A value as a memory of this type is given it. A float saturates at the limits of a packed integer."""
    if dtype.is_packed and dtype.is_integer and typed(value).dtype.is_float:
        low, high = (ex.const(end, dtype.computed) for end in dtype.limits)
        return _combined(lambda x: ex.op("max", ex.op("min", x, high), low), converted(value, dtype.computed))
    return converted(value, dtype.computed)


def as_scalar(value: object, dtype: DType) -> ir.Expr:
    operand = converted(value, dtype)
    if any(size != 1 for size in operand.shape):
        raise CompileError(f"expected one number, not {describe(value)}", hint="Index or reduce it, or use where().")
    return shallow(operand.element([ex.ZERO] * len(operand.shape)))


def atomic_operand(op: str, value: object, dtype: DType) -> ir.Expr:
    """A value in its element's type. For a minimum or a maximum an integer saturates, which keeps its order."""
    if op not in ("min", "max") or not (dtype.is_integer and typed(value).dtype.is_integer):
        return as_scalar(value, dtype)
    return _saturated(Scalar(as_scalar(value, meeting_type([value]))), dtype)


def as_index(value: object) -> ir.Expr:
    if typed(value).dtype.is_float:
        raise CompileError(f"expected an integer, not {describe(value)}", hint="Use `//`, or int().")
    return as_scalar(value, dtypes.int64)


def as_size(value: object, what: str) -> int:
    """A positive constant."""
    number = value.__index__() if isinstance(value, Operand) else as_number(value)
    if not isinstance(number, int) or number < 1:
        raise CompileError(f"{what} must be a positive integer, not {describe(value)}", caller_span())
    return number


def as_shape(value: object) -> tuple[int, ...]:
    return tuple(as_size(size, "a size") for size in (value if isinstance(value, tuple | list) else (value,)))


def as_axis(value: object, rank: int, owner: str) -> int:
    """A constant axis of something with `rank` dimensions. A negative one counts from the end."""
    axis = value.__index__() if isinstance(value, Operand) else as_number(value)
    if not isinstance(axis, int) or not -rank <= axis < rank:
        raise CompileError(f"{owner} has no axis {value!r}", caller_span())
    return axis % rank


def broadcast_shape(*shapes: tuple[int, ...]) -> tuple[int, ...]:
    rank = max(map(len, shapes))
    columns = [set(sizes) - {1} for sizes in zip(*((1,) * (rank - len(s)) + s for s in shapes), strict=True)]
    if any(len(sizes) > 1 for sizes in columns):
        raise CompileError(f"blocks of shapes {' and '.join(map(str, shapes))} do not broadcast")
    return tuple(max(sizes, default=1) for sizes in columns)


def broadcast_element(value: Operand, indices: Sequence[ir.Expr]) -> ir.Expr:
    own = indices[len(indices) - len(value.shape) :]
    return value.element([ex.ZERO if size == 1 else at for size, at in zip(value.shape, own, strict=True)])


def combine(function: Callable[..., ir.Expr], *operands: Operand) -> Operand:
    """Apply a function of expressions to every element. Nothing is emitted until the result is stored."""
    return kept(_combined(function, *operands))


def _combined(function: Callable[..., ir.Expr], *operands: Operand) -> Operand:
    shape = broadcast_shape(*(operand.shape for operand in operands))
    dtype = function(*(ir.Var("probe", operand.dtype) for operand in operands)).dtype
    kind = next((operand for operand in operands if not isinstance(operand, Scalar)), operands[0])
    # An operand that is used twice gives one shared subtree, so chains of such uses stay linear in size.
    known: dict[tuple[ir.Expr, ...], ir.Expr] = {}

    def at(indices: Sequence[ir.Expr]) -> ir.Expr:
        if (key := tuple(indices)) not in known:
            known[key] = function(*(broadcast_element(operand, indices) for operand in operands))
        return known[key]

    return chained(kind.derived(shape, dtype, at), 1 + max(operand.depth for operand in operands))


def chained(value: T, depth: int) -> T:
    """A lazy block at the end of a chain of so many operations. A long chain is stored, and goes on from there."""
    if isinstance(value, Scalar):
        return value
    value.depth = depth
    return cast(T, value.bound("part")) if depth > _DEEPEST and tracing() else value


def apply(name: str, *values: object) -> Operand:
    """A row of the operations table, after promotion and broadcasting."""
    row = OPERATIONS[name]
    if len(values) != row.arity:
        raise CompileError(f"`{name}` takes {row.arity} run-time operand{'s' * (row.arity > 1)}, not {len(values)}")
    kinds = [typed(value) for value in values]
    scalar = next((value for value in values if _meets_integer_block(value, values)), None)
    if scalar is not None and row.gives_bool:
        return _compared(name, *values)
    if scalar is not None and scalar is values[-1] and name in ("shl", "shr"):
        width = kinds[0].dtype.bits  # a count of this shifts every bit out, as does any that the block cannot hold
        count = ex.where(_fits(scalar, kinds[0].dtype), scalar.expr, ex.const(width, scalar.dtype))
        values = values[0], Scalar(ex.cast(count, kinds[0].dtype))
    exact = name not in (*_WRAPPING, "shl") and row.takes != "float"
    if name in _WRAPPING or row.takes == "float":
        dtype = promotion.rule.get()(kinds, True)
        if _outgrown(dtype, values):
            dtype = meeting_type(values, arithmetic=True)
    else:
        dtype = _exact_type(values, True) if exact else meeting_type(values, arithmetic=True, holds_scalars=False)
    if dtype is dtypes.bool_ and row.takes in ("number", "integer") and all(k.rank != promotion.BLOCK for k in kinds):
        dtype = dtypes.int64  # single truths count as Python's do, whether or not they are constants
    exponent = as_number(values[-1]) if name == "pow" else None
    if isinstance(exponent, int) and exponent >= 0 and (exponent <= 4 or not dtype.is_float):
        return combine(lambda base: _power(base, exponent), converted(values[0], dtype))
    if name == "pow" and not dtype.is_float:
        hint = "Cast the base to a float, or write `1 << n` for `2 ** n`."
        raise NeedsConstant("an integer's exponent must be a constant, zero or more", hint=hint)
    if name in ROUNDINGS and not dtype.is_float:
        return combine(lambda whole: whole, converted(values[0], dtype))
    if row.takes == "float" and not dtype.is_float:
        dtype = promotion.plain_float.get()
    if dtype is dtypes.bool_:
        name = {"add": "or", "mul": "and"}.get(name, name)
    if scalar is not None and name in ("min", "max") and dtype.is_integer:  # one beyond the block's range never wins
        end, inside = ex.const(dtype.limits[name == "min"], scalar.dtype), _within(scalar, dtype)[name == "min"]
        values = tuple(Scalar(ex.where(inside, scalar.expr, end)) if x is scalar else x for x in values)
    operands = _exactly(values, dtype) if exact else [converted(value, dtype) for value in values]
    if scalar is not None and name in ("min", "max") and any(kind.dtype.bits < dtype.bits for kind in kinds):
        # As a choice, a target can narrow it again where it is stored in the block's own type.
        return combine(ex.where, _compared("lt", *values), *operands[:: 1 if name == "min" else -1])
    return combine(lambda *args: ex.op(name, *args), *operands)


def _outgrown(dtype: DType, values: Sequence[object]) -> bool:
    """Whether a scalar meets a literal too large for it. A name that a loop carries widens then, and so does this."""
    if not dtype.is_integer or dtype.bits == 64 or any(getattr(value, "shape", ()) for value in values):
        return False
    literals = [number for number in map(as_number, values) if number is not None]
    return any(dtype.limits[1] < number < 2**63 for number in literals)


def _power(base: ir.Expr, exponent: int) -> ir.Expr:
    if exponent < 2:
        return base if exponent else ex.const(1, base.dtype)
    half = _power(base, exponent // 2)
    square = ex.op("mul", half, half)
    return ex.op("mul", square, base) if exponent % 2 else square


def where(condition: object, then: object, otherwise: object) -> Any:
    """`then` where the condition holds and `otherwise` elsewhere."""
    dtype = _exact_type([then, otherwise])
    return combine(ex.where, converted(condition, dtypes.bool_), *_exactly([then, otherwise], dtype))
