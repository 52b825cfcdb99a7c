"""A tile program's parameters: how they are annotated, and what each becomes in the IR."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, NoReturn

from corelane.dataflow import ir
from corelane.dataflow.errors import ArgumentError, CompileError
from corelane.dataflow.frontend.engine import promotion
from corelane.dataflow.frontend.engine.builder import caller_span
from corelane.dataflow.frontend.engine.values import Scalar, Symbol, describe
from corelane.dataflow.frontend.tile import indices, types, views
from corelane.dataflow.frontend.tile.aliases import Aliases
from corelane.dataflow.frontend.tile.arrays import Array
from corelane.dataflow.frontend.tile.indices import SYMBOL
from corelane.dataflow.frontend.tile.tracing import TileBuilder, program
from corelane.dataflow.ir import affine, walk
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir.dtypes import DType, Format, int8, int64, uint8

Role = Literal["input", "pointer", "scalar", "output", "workspace"]


@dataclass(frozen=True)
class TensorType:
    """Sizes and strides (in elements) are formulas of the kernel's scalars."""

    dtype: types.dtype
    shape: tuple[ir.Expr, ...]
    strides: tuple[ir.Expr, ...]

    def seen_as(self, whole: Array) -> Array:
        """What the program indexes for such a tensor."""
        return whole


def tensor_type(shape: object, dtype: object, strides: object = None) -> TensorType:
    if dtype is ptr:
        hint = "Pass one tensor, and a table of offsets into it."
        raise CompileError("a tensor of pointers is not supported", caller_span(), hint)
    sizes = indices.sizes(shape)
    steps = ex.dense_strides(sizes) if strides is None else indices.sizes(strides)
    if len(steps) != len(sizes):
        raise CompileError(f"{len(steps)} strides do not suit {len(sizes)} dimensions", caller_span())
    return TensorType(types.dtype(dtype), sizes, steps)


class Annotation:
    """`T.Tensor(shape, dtype)` or `T.Tensor[shape, dtype]`. With `data`, it is a view of that memory."""

    def __call__(
        self,
        shape: object,
        dtype: object = "float32",
        data: object = None,
        strides: object = None,
        scope: object = None,
    ) -> Any:
        return tensor_type(shape, dtype, strides) if data is None else views.make_tensor(data, shape, dtype, strides)

    def __getitem__(self, key: Any) -> Any:
        only_sizes = not isinstance(key, tuple) or all(isinstance(part, int | Scalar) for part in key)
        return self(key) if only_sizes else self(*key)

    def from_ptr(self, pointer: object, shape: object, dtype: object = "float32", strides: object = None) -> Array:
        return views.make_tensor(pointer, shape, dtype, strides)


class StridedAnnotation:
    """`T.StridedTensor(shape, strides, dtype)`."""

    def __call__(self, shape: object, strides: object, dtype: object = "float32", scope: object = None) -> TensorType:
        return tensor_type(shape, dtype, strides)

    def __getitem__(self, key: Any) -> TensorType:
        return self(*key)


class ptr:
    """Annotates a contiguous tensor of any shape and type, for `make_tensor` to give them."""

    def __init__(self, dtype: object = None) -> None:
        pass


class Actual(NamedTuple):
    """What a tensor argument is."""

    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def holds_pairs(given: DType, declared: DType | None) -> bool:
    """Whether a tensor of bytes could stand for a 4-bit one, with two elements in each."""
    return given in (int8, uint8) and isinstance(declared, Format) and not declared.is_scaled


class Undeclared(Symbol):
    """A parameter whose annotation has not been reached, or a pointer."""

    noun = "parameter with no `T.Tensor(shape, dtype)` yet"

    def __init__(self, name: str, actual: Actual | None) -> None:
        self.name, self.actual = name, actual

    def _peek(self) -> Actual:
        if self.actual is None:
            self.__getitem__()
        program().signature.peeked = True
        return self.actual

    @property
    def shape(self) -> tuple[int, ...]:
        return self._peek().shape

    @property
    def dtype(self) -> types.dtype:
        return types.dtype(self._peek().dtype)

    def __getitem__(self, *_: object) -> NoReturn:
        raise CompileError(
            f"`{self.name}` has no shape and type yet", hint=f"Declare them: `{self.name}: T.Tensor(shape, dtype)`."
        )

    __setitem__ = __getitem__


@dataclass(frozen=True)
class Parameter:
    name: str
    role: Role
    type: TensorType | None = None  # of a tensor
    var: ir.Var | None = None  # of a scalar


class TensorSource(NamedTuple):
    """Where an IR tensor's memory comes from. With `view`, it is not the parameter as that was declared."""

    parameter: str
    view: TensorType | None


class Learned(CompileError):
    """A `T.const` got its value, so the trace starts again with that."""


def solve(formula: ir.Expr, value: int, known: Mapping[ir.Var, int]) -> tuple[ir.Var, int] | None:
    """The unknown in a formula that is linear in it, with the value that comes nearest to making the formula hold."""
    line = affine.linear(walk.substitute(formula, {var: ex.const(n, var.dtype) for var, n in known.items()}))
    match list(line.terms.items()):
        case [(ir.Var() as var, factor)]:
            return var, (value - line.offset) // factor
    return None


@dataclass
class Signature:
    """Collects parameters while a program is traced. `constants` outlives a trace that has to start again."""

    builder: TileBuilder
    constants: dict[str, int]
    parameters: dict[str, Parameter] = field(default_factory=dict)
    sources: dict[ir.Tensor, TensorSource] = field(default_factory=dict)
    symbols: dict[ir.Var, ir.Var] = field(default_factory=dict)
    scalars: list[ir.Var] = field(default_factory=list)
    asked: list[str] = field(default_factory=list)  # the names given to `T.const`
    peeked: bool = False  # the trace has used an argument's own shape or type
    aliases: Aliases = field(default_factory=Aliases)
    device: str | None = None  # if the trace has chosen by it

    def adopted(self, node: Any) -> Any:
        """A node with each dynamic size replaced by a scalar of this kernel."""
        for var in walk.find(node, ir.Var):
            if var.name.startswith(SYMBOL) and var not in self.symbols:
                self.symbols[var] = self.scalar(var.name.removeprefix(SYMBOL))
        return walk.substitute(node, self.symbols)

    def scalar(self, name: str, dtype: DType = int64) -> ir.Var:
        self.scalars.append(ir.Var(self.builder.names.fresh(name), dtype))
        return self.scalars[-1]

    def _tensor(self, name: str, kind: TensorType) -> tuple[Array, TensorType]:
        if not self.builder.is_steady((kind.shape, kind.strides)) or any(
            var not in self.scalars and not var.name.startswith(SYMBOL)
            for var in walk.find((kind.shape, kind.strides), ir.Var)
        ):
            raise CompileError(f"the shape of `{name}` may depend only on sizes and scalar parameters")
        adopted = TensorType(kind.dtype, self.adopted(kind.shape), self.adopted(kind.strides))
        shape, strides = (
            tuple(x if isinstance(x, ir.Const | ir.Var) else self.scalar(f"{name}_{word}{n}") for n, x in enumerate(xs))
            for word, xs in (("size", adopted.shape), ("stride", adopted.strides))
        )
        promotion.note_argument(kind.dtype.stored)
        tensor = ir.Tensor(name, kind.dtype.stored, shape, strides, span=self.builder.span)
        return Array(tensor, kind.shape, kind.dtype, "global", kind.strides), adopted

    def tensor(self, name: str, kind: TensorType, role: Role) -> Array:
        """Declare a tensor under a name that is already reserved."""
        array, adopted = self._tensor(name, kind)
        array = kind.seen_as(array)
        assert isinstance(array.memory, ir.Tensor)
        self.parameters[name], self.sources[array.memory] = Parameter(name, role, adopted), TensorSource(name, None)
        return array

    def redeclared(self, array: Array, shape: tuple[ir.Expr, ...]) -> Array:
        """A tensor that the program allocates, in another shape. It takes the first one's place."""
        assert isinstance(array.memory, ir.Tensor)
        del self.sources[array.memory]
        kind = TensorType(array.dtype, shape, ex.dense_strides(shape))
        return self.tensor(array.name, kind, self.parameters[array.name].role)

    def declare(self, name: str, annotation: object, actual: Actual | None) -> Any:
        """What a parameter with this annotation is in the program."""
        if name in self.parameters:
            raise CompileError(f"`{name}` is declared twice")
        if isinstance(annotation, TensorType):
            if actual:
                self._learn(name, annotation, actual)
            return self.tensor(name, annotation, "input")
        if annotation is ptr or isinstance(annotation, ptr):
            self.parameters[name] = Parameter(name, "pointer")
            return Undeclared(name, actual)
        if not isinstance(annotation, types.dtype):
            raise CompileError(
                f"`{name}` is annotated with {describe(annotation)}",
                hint="A parameter is a T.Tensor(shape, dtype), a T.StridedTensor, a T.ptr, or a type such as T.int32.",
            )
        self.scalars.append(var := ir.Var(name, ex.check_value_type(annotation.stored)))
        promotion.note_argument(var.dtype)
        self.builder.wide.add(var)
        self.parameters[name] = Parameter(name, "scalar", var=var)
        return Scalar(var)

    def view(self, base: object, shape: Sequence[ir.Expr], dtype: types.dtype, strides: Any) -> Array:
        if isinstance(base, Undeclared):
            parameter = self.parameters.setdefault(base.name, Parameter(base.name, "pointer")).name
        elif isinstance(base, Array) and base in self.aliases:
            raise CompileError(
                f"`{base.name}` comes from another kernel, so it can be reshaped but not otherwise viewed"
            )
        elif isinstance(base, Array) and isinstance(base.memory, ir.Tensor):
            parameter = self.sources[base.memory].parameter
        else:
            raise CompileError(f"a tensor can be made only from a parameter's address, not from {describe(base)}")
        kind = TensorType(dtype, tuple(shape), strides or ex.dense_strides(shape))
        array, adopted = self._tensor(self.builder.fresh(f"{parameter}_view"), kind)
        assert isinstance(array.memory, ir.Tensor)
        self.sources[array.memory] = TensorSource(parameter, adopted)
        return array

    def _learn(self, name: str, kind: TensorType, actual: Actual) -> None:
        if len(kind.shape) != len(actual.shape):
            raise ArgumentError(f"`{name}` must have {len(kind.shape)} dimensions, and its shape is {actual.shape}")
        if actual.shape and holds_pairs(actual.dtype, kind.dtype.stored):
            shape = (*actual.shape[:-1], 2 * actual.shape[-1])
            actual = Actual(kind.dtype.stored, shape, ex.constant_strides(shape))
        learned = False
        for formula, value in zip(kind.shape + kind.strides, actual.shape + actual.strides, strict=True):
            found = solve(formula, value, {ir.Var(SYMBOL + known): n for known, n in self.constants.items()})
            if found and (wanted := found[0].name.removeprefix(SYMBOL)) in self.asked:
                self.constants[wanted], learned = found[1], True
        if learned:
            raise Learned(name)

    @property
    def missing(self) -> list[str]:
        return [name for name in self.asked if name not in self.constants]

    def require_constants(self) -> None:
        if self.missing:
            raise ArgumentError(
                f"nothing gives the constant `{self.missing[0]}` a value",
                hint=f"Make it a size of a tensor that is passed, or pass {self.missing[0]}=... by name.",
            )


def const(name: str, dtype: object = "int32") -> Any:
    """Sizes that are compiled in, with the values that the arguments' shapes give them. "M, N" gives two."""
    signature = program().signature
    names = indices.split_names(name)
    signature.asked += names
    values = tuple(signature.constants[n] if n in signature.constants else indices.dynamic(n) for n in names)
    return values if len(values) > 1 or "," in name else values[0]


def _allocated(role: Role, shape: object, dtype: object) -> Array:
    builder = program()
    array: Array = builder.signature.tensor(builder.fresh(role), tensor_type(shape, dtype), role)
    return array


def empty(*shape: Any, dtype: object = "float32") -> Array:
    """A tensor that each call allocates, for the function to return."""
    if len(shape) > 1 and not isinstance(shape[-1], int | Scalar):
        shape, dtype = shape[:-1], shape[-1]
    return _allocated("output", shape[0] if len(shape) == 1 else shape, dtype)


def alloc_global(shape: object, dtype: object, scope: str = "global") -> Array:
    """A tensor that each call allocates for its launches to share."""
    return _allocated("workspace", shape, dtype)
