"""Tracing a Python function into a tile program."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from types import FunctionType
from typing import Any

from corelane.dataflow import ir
from corelane.dataflow.errors import ArgumentError, CompileError, Error, Span
from corelane.dataflow.frontend.constants import Constants
from corelane.dataflow.frontend.engine import promotion
from corelane.dataflow.frontend.engine.builder import caller_span
from corelane.dataflow.frontend.engine.frames import Closure
from corelane.dataflow.frontend.engine.values import describe
from corelane.dataflow.frontend.tile import types
from corelane.dataflow.frontend.tile.arrays import Array, spelled
from corelane.dataflow.frontend.tile.engine import TileEngine, macro
from corelane.dataflow.frontend.tile.independence import legalized
from corelane.dataflow.frontend.tile.rerolling import rerolled
from corelane.dataflow.frontend.tile.signature import Learned, Parameter, Signature, TensorSource, Undeclared
from corelane.dataflow.frontend.tile.tracing import TileBuilder
from corelane.dataflow.ir import printer, walk
from corelane.dataflow.ir.names import Names
from corelane.dataflow.ir.tile import TileKernel


@dataclass(frozen=True, eq=False)
class PrimFunc:
    """A traced tile program, and how a call's arguments become its tensors and scalars."""

    kernel: TileKernel
    parameters: tuple[Parameter, ...]  # the function's own in order, then the tensors that it allocates
    sources: tuple[TensorSource, ...]  # one for each of the kernel's tensors
    returns: str | tuple[str, ...] | None = None
    peeked: bool = False  # it holds only for arguments just like those that it was traced with
    grid: tuple[int, int] | None = None  # of the mesh that it holds for, if it depends on one
    again: Callable[[], PrimFunc] | None = None  # traces it anew
    device: str | None = None  # for which it chose its tiles, if it asked
    constants: Constants = ()  # of the call of a jit function that made it

    def script(self) -> str:
        """The tile IR as text."""
        lines = [f"tile kernel {self.kernel.name}:"]
        lines += [f"  tensor {tensor.name}: {tensor.dtype}{spelled(tensor.shape)}" for tensor in self.kernel.tensors]
        lines += [f"  scalar {var.name}: {var.dtype}" for var in self.kernel.scalars]
        for n, launch in enumerate(self.kernel.launches):
            repeat = self.kernel.repeat_of(n)
            loop = f", for each {repeat.var.name} in {repeat.count}" if repeat else ""
            lines.append(f"  blocks {spelled(launch.blocks)} in {spelled(launch.extents)}{loop}:")
            lines += [f"    buffer {b.name}: {b.dtype}{b.shape}" for b in walk.find(launch.body, ir.Buffer)]
            lines += printer.body(launch.body, 2)
        return "\n".join(lines) + "\n"

    __str__ = script


def span_of(function: FunctionType) -> Span:
    return Span(function.__code__.co_filename, function.__code__.co_firstlineno)


def evaluated_annotations(function: FunctionType, scope: Mapping[str, Any]) -> dict[str, Any]:
    """A function's annotations. Those that are still text are evaluated where the function was defined."""
    found = {}
    for name, annotation in function.__annotations__.items():
        if name != "return":
            try:
                found[name] = (
                    eval(annotation, {**function.__globals__, **scope}) if type(annotation) is str else annotation
                )
            except NameError as error:
                message = f"the annotation of `{name}` cannot be evaluated: {error}"
                raise CompileError(message, span_of(function)) from None
    return found


def trace(
    function: FunctionType,
    arguments: Mapping[str, Any],
    annotated: Mapping[str, Any],
    constants: Mapping[str, int] | None = None,
    taken: dict[int, object] | None = None,
) -> PrimFunc:
    """Run the function on `arguments`, in which an `Undeclared` stands for whatever is passed at launch."""
    taken = {} if taken is None else taken
    known, again = dict(constants or {}), partial(trace, function, arguments, annotated, constants, taken)
    token = promotion.rule.set(types.like_tilelang)
    try:
        while True:
            builder = TileBuilder(Names(), taken)
            builder.span, builder.signature = span_of(function), Signature(builder, known)
            try:
                with builder.active(), promotion.beside([]):
                    result = _run(builder, function, arguments, annotated)
            except Learned:
                continue
            except Error:
                if not builder.guessed:
                    raise
                # It may be right for the mesh that it will be compiled for. If not, the error comes then.
                empty = TileKernel(function.__name__, (), (), (), span=span_of(function))
                return PrimFunc(empty, (), (), grid=(0, 0), again=again)
            if unused := sorted(known.keys() - builder.signature.asked):
                raise ArgumentError(f"{function.__name__}() has no parameter or T.const named `{unused[0]}`")
            return replace(_finished(builder, function, list(arguments), result), grid=builder.grid, again=again)
    except Error as error:
        error.span = error.span or span_of(function)
        raise
    finally:
        promotion.rule.reset(token)


def _run(builder: TileBuilder, function: FunctionType, given: Mapping[str, Any], annotated: Mapping[str, Any]) -> Any:
    arguments = dict(given)
    for name, value in given.items():
        if isinstance(value, Undeclared):
            arguments[name] = Undeclared(builder.names.fresh(name), value.actual)
    for name, value in arguments.items():
        if isinstance(value, Undeclared) and name in annotated:
            arguments[name] = builder.signature.declare(value.name, annotated[name], value.actual)
    call = inspect.BoundArguments(inspect.signature(function), arguments)
    result = TileEngine(builder).inline(macro(Closure.of(function)), call.args, call.kwargs)
    builder.signature.require_constants()
    return result


def _finished(builder: TileBuilder, function: FunctionType, order: list[str], result: Any) -> PrimFunc:
    signature: Signature = builder.signature
    if not builder.launches:
        raise CompileError(f"`{function.__name__}` has no `with T.Kernel(...)`")
    returns = _returned(signature, result)
    results = list(result) if isinstance(result, tuple | list) else [result] * bool(returns)
    launches = tuple(
        replace(
            launch,
            extents=signature.adopted(launch.extents),
            body=legalized(signature.adopted(launch.body), builder.names, builder.threads.loops),
        )
        for launch in signature.aliases.resolved(builder.launches, results, builder.names, signature.redeclared)
    )
    declared = [(p.type.shape, p.type.strides) for p in signature.parameters.values() if p.type and p.role == "input"]
    for var in signature.symbols.values():
        if var not in walk.find(declared, ir.Var):
            raise CompileError(f"the dynamic size `{var.name}` is in no parameter's shape, so no call can give it")
    # A tensor that is reached only through views is left out, or the kernel would seem to alias itself.
    used, viewed = walk.find(launches, ir.Tensor), {s.parameter for s in signature.sources.values() if s.view}
    sources = {t: s for t, s in signature.sources.items() if t in used or s.parameter not in viewed}
    seen = (
        viewed | {each.name for each in results} | {p.name for p in signature.parameters.values() if p.role == "input"}
    )
    unseen = {t: replace(t, temporary=True) for t, s in sources.items() if s.parameter not in seen and not s.view}
    sources, launches = {unseen.get(t, t): s for t, s in sources.items()}, walk.substitute(launches, unseen)
    idle = {new for old, new in unseen.items() if old not in used}  # as from a loop that was begun and then unrolled
    tensors = tuple(tensor for tensor in sources if tensor not in idle)
    kernel = TileKernel(function.__name__, tensors, tuple(signature.scalars), launches, span=span_of(function))
    kernel = rerolled(kernel, builder.names)
    needed = walk.find([kernel.launches, *((t.shape, t.strides) for t in kernel.tensors)], ir.Var)
    given = [parameter.var for parameter in signature.parameters.values()]
    kernel = replace(kernel, scalars=tuple(var for var in signature.scalars if var in needed or var in given))
    merged = {sources[tensor].parameter for tensor in sources.keys() - set(kernel.tensors)}
    kept = (parameter for parameter in signature.parameters.values() if parameter.name not in merged)
    parameters = tuple(sorted(kept, key=lambda p: [*order, p.name].index(p.name)))
    found = tuple(sources[tensor] for tensor in kernel.tensors)
    return PrimFunc(kernel, parameters, found, returns, signature.peeked, device=signature.device)


def _returned(signature: Signature, result: Any) -> str | tuple[str, ...] | None:
    def name(value: object) -> str:
        if not isinstance(value, Array) or value.name not in signature.parameters:
            raise CompileError(f"a tile program returns tensors from T.empty, not {describe(value)}")
        if value in signature.aliases and value.memory not in signature.aliases.families:
            hint = "Return all of it, and take the view after the call."
            raise CompileError(f"a tile program cannot return a slice or transpose of `{value.name}`", hint=hint)
        return value.name

    return None if result is None else tuple(map(name, result)) if isinstance(result, tuple | list) else name(result)


def prim_func(function: Any = None) -> Any:
    """Trace a function whose parameters are annotated with their types."""
    if function is None:
        return prim_func
    if not isinstance(function, FunctionType):
        raise CompileError("@T.prim_func goes on a function", caller_span())
    annotated, names = (
        evaluated_annotations(function, sys._getframe(1).f_locals),
        inspect.signature(function).parameters,
    )
    if bare := [name for name in names if name not in annotated]:
        raise CompileError(f"`{bare[0]}` needs an annotation, such as T.Tensor(shape, dtype)", span_of(function))
    return trace(function, {name: Undeclared(name, None) for name in names}, annotated)
