"""Inlining: a tile program that calls another gets its launches, on the caller's tensors and sizes."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from corelane.dataflow import ir
from corelane.dataflow.errors import ArgumentError, CompileError, Span
from corelane.dataflow.frontend.engine.builder import NeedsConstant
from corelane.dataflow.frontend.engine.values import as_scalar, describe
from corelane.dataflow.frontend.tile.aliases import tensor_of
from corelane.dataflow.frontend.tile.arrays import Array, Region, spelled
from corelane.dataflow.frontend.tile.program import PrimFunc
from corelane.dataflow.frontend.tile.signature import Parameter, TensorType, solve
from corelane.dataflow.frontend.tile.tracing import TileBuilder, program
from corelane.dataflow.ir import affine, walk
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir.tile import TileLaunch, unrolled

LARGE = 1 << 20
"""Stands in for a size that is known only at launch, wherever Python has to choose by a number."""


class Wrapper(ABC):
    """A library's own way to hold a program's tensor. A kernel that is passed one gives its results likewise."""

    @classmethod
    @abstractmethod
    def of(cls, value: Any) -> Any: ...

    @property
    @abstractmethod
    def tensor(self) -> Array: ...


def calling() -> TileBuilder:
    """The builder of a program that is at a place where launches can go."""
    builder = program()
    if builder.in_launch:
        raise CompileError("a kernel cannot be called inside `with T.Kernel(...)`", hint="Call it before or after.")
    if not builder.engine.is_unconditional:
        raise NeedsConstant("a kernel cannot be called under a run-time `if` or loop")
    return builder


def as_tensor(value: object) -> Array | None:
    """A tensor of the program that is being traced, if the value is one or a slice of one."""
    if isinstance(value, Region) and value.array.is_global:
        sliced: Array = program().signature.aliases.sliced(value)
        return sliced
    return value.tensor if isinstance(value, Wrapper) else value if isinstance(value, Array) else None


def stand_in(array: Array) -> TensorType:
    """The type for which to trace a callee."""
    shape = tuple(size if isinstance(size, ir.Const) else ex.index(LARGE) for size in array.sizes)
    return TensorType(array.dtype, shape, ex.dense_strides(shape))


def _sizes(declared: Sequence[tuple[Parameter, Array]], values: dict[ir.Var, ir.Expr]) -> Iterator[ir.Stmt]:
    """Add the callee's sizes to `values`, and give the checks that have to wait for the launch."""
    pairs = [
        (p, array, pair) for p, array in declared if p.type for pair in zip(p.type.shape, array.sizes, strict=True)
    ]
    for _, _, (formula, size) in sorted(pairs, key=lambda each: not isinstance(each[2][0], ir.Var)):
        if isinstance(formula, ir.Var):
            values.setdefault(formula, size)
        elif isinstance(size, ir.Const) and (found := solve(walk.substitute(formula, values), int(size.value), {})):
            values.setdefault(found[0], ex.const(found[1], found[0].dtype))
    for parameter, array, (formula, size) in pairs:
        assert parameter.type
        wanted = walk.substitute(parameter.type.shape, values)
        problem = f"`{parameter.name}` must have shape {spelled(wanted)}, not {spelled(array.sizes)}"
        if not walk.variables(formula) <= values.keys() or (formula == ex.index(LARGE) and formula != size):
            raise ArgumentError(f"the kernel compiles a size of `{parameter.name}` in, so that cannot be dynamic")
        if (gap := affine.distance(value := walk.substitute(formula, values), size)) is None:
            yield ir.Check(ex.eq(value, size), "bounds", problem)
        elif gap:
            raise ArgumentError(problem)


def _declared(parameter: Parameter, value: object) -> Array:
    array, kind = as_tensor(value), parameter.type
    if array is None or kind is None:
        raise ArgumentError(f"`{parameter.name}` must be a tensor of the calling program, not {describe(value)}")
    if array.dtype.stored is not kind.dtype.stored or array.ndim != len(kind.shape):
        raise ArgumentError(f"`{parameter.name}` must be {kind.dtype}{spelled(kind.shape)}, not {array}")
    return array


def _own_copy(launch: TileLaunch, known: Mapping[Any, Any], builder: TileBuilder, span: Span | None) -> TileLaunch:
    own: list[ir.Var | ir.Buffer] = [*launch.blocks, *walk.assigned(launch.body), *walk.find(launch.body, ir.Buffer)]
    fresh: dict[object, object] = {
        each: replace(each, name=builder.names.fresh(each.name)) for each in dict.fromkeys(own)
    }
    fresh |= {old: replace(new, span=span) for old, new in fresh.items() if span and isinstance(new, ir.Buffer)}

    def change(node: Any) -> object:
        if isinstance(node, ir.Statement | ir.Load):
            return replace(node, span=span or node.span)
        return fresh.get(node) or known.get(node) if isinstance(node, ir.Var | ir.Named) else None

    return walk.rewrite(launch, change)


def inline(
    callee: PrimFunc,
    parameters: Sequence[Parameter],
    given: Mapping[str, Any],
    mapping: Mapping[str, object] | None,
    is_library: bool,
) -> dict[str, Array]:
    """Add a program's launches, and give the tensors that it allocates. A library's lines count as the caller's."""
    builder, kernel = calling(), callee.kernel
    if any(source.view for source in callee.sources) or any(t.placement for t in kernel.tensors) or callee.grid:
        raise CompileError(f"`{kernel.name}` views or places its tensors, so no other tile program can call it")
    values = {p.var: as_scalar(given[p.name], p.var.dtype) for p in parameters if p.var}
    declared = [(p, _declared(p, given[p.name])) for p in parameters if p.role in ("input", "pointer")]
    if callee.peeked and any(stand_in(array).shape != array.sizes for _, array in declared):
        raise ArgumentError(f"`{kernel.name}` compiles its arguments' shapes in, so they cannot be dynamic")
    for check in _sizes(declared, values):
        builder.emit(check)
    for parameter, array in declared:
        strides = zip(parameter.type.strides if parameter.type else (), array.steps, strict=True)
        values |= {var: step for var, step in strides if isinstance(var, ir.Var) and var not in values}
    made: dict[str, Array] = {}
    for p in sorted((p for p in parameters if p.role in ("output", "workspace")), key=lambda p: p.role != "output"):
        assert p.type
        shape = walk.substitute(p.type.shape, values)
        kind = TensorType(p.type.dtype, shape, ex.dense_strides(shape))
        made[p.name] = builder.signature.tensor(builder.fresh(p.name), kind, p.role)
        builder.signature.aliases.families[made[p.name].memory] = [made[p.name]]
    arrays = {p.name: array for p, array in declared} | made
    tensors = {t: tensor_of(arrays[source.parameter]) for t, source in zip(kernel.tensors, callee.sources, strict=True)}
    for launch in unrolled(kernel).launches:
        launch = _own_copy(launch, {**values, **tensors}, builder, builder.span if is_library else None)
        builder.open_launch(launch.blocks, launch.extents)
        builder.extend(list(launch.body))
        builder.launches.append(replace(launch, body=builder.close_launch().body, mapping=launch.mapping or mapping))
    return made
