"""What Python's statements mean in a tile program, where they differ from the explicit language."""

from __future__ import annotations

import ast
import importlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import islice, takewhile
from types import FunctionType, MethodType, ModuleType
from typing import Any

from corelane.dataflow import ir
from corelane.dataflow.errors import ArgumentError, CompileError, Span, warn
from corelane.dataflow.frontend.engine import source
from corelane.dataflow.frontend.engine.builder import is_library
from corelane.dataflow.frontend.engine.frames import Call, Closure, Exit, Frame, OpenLoop
from corelane.dataflow.frontend.engine.intrinsics import is_symbolic
from corelane.dataflow.frontend.engine.loops import Loop
from corelane.dataflow.frontend.engine.merging import Unusable
from corelane.dataflow.frontend.engine.native import is_plain
from corelane.dataflow.frontend.engine.statements import Engine
from corelane.dataflow.frontend.engine.values import Operand, Scalar, Symbol, as_number, describe
from corelane.dataflow.frontend.tile import loops, scalars, types
from corelane.dataflow.frontend.tile.arrays import Array, Element, Ref, Region, Variable
from corelane.dataflow.frontend.tile.signature import TensorType, Undeclared
from corelane.dataflow.frontend.tile.tracing import TileBuilder

_IN_LOOP = Unusable(
    "is assigned inside a loop, and a plain name keeps no value from there", "Make it a variable with T.alloc_var."
)
_IN_KERNEL = Unusable("belongs to an earlier T.Kernel", "Pass values from one kernel to the next in a tensor.")
_ARITHMETIC = ("math", "tile.scalars", "tile.types")  # the modules whose functions only compute
_ON_SYMBOLS: dict[Any, Any] = {range: loops.serial, max: scalars.maximum, min: scalars.minimum}


def macro(function: Any = None) -> Any:
    """Mark a function as part of the tile programs that call it. Scalars are passed by value, or as `T.Ref`."""
    if function is None:
        return macro
    function.is_macro = True
    return function


class _Itself(Symbol):
    """Carries a variable or an element into a call without reading it."""

    def __init__(self, value: Scalar) -> None:
        self.value = value

    def bound(self, name: str) -> Scalar:
        return self.value


def _named(value: Any) -> Any:
    """Note that the variables in a value have names already, so that the next name gets only their values."""
    for part in value if isinstance(value, tuple) else ():
        _named(part)
    if isinstance(value, Variable):
        value.is_new = False
    return value


def _only_computes(closure: Closure, depth: int = 0) -> bool:
    """Whether a function is known to write nothing and keep nothing, so that it may guard a read that it is given."""

    def is_pure(callee: ast.expr) -> bool:
        if isinstance(callee, ast.Attribute):
            owner = found(callee.value.id) if isinstance(callee.value, ast.Name) else None
            function = vars(owner).get(callee.attr) if isinstance(owner, ModuleType) else None
            return callee.attr == "astype" or is_harmless(function)
        return isinstance(callee, ast.Name) and is_harmless(found(callee.id))

    def found(name: str) -> object:
        with suppress(CompileError):
            return None if name in local else closure.outer(name)
        return None

    def is_harmless(function: object) -> bool:
        if isinstance(function, FunctionType) and not is_library(function.__module__):
            return depth < 4 and bool(source.find_syntax(function)) and _only_computes(Closure.of(function), depth + 1)
        module = getattr(function, "__module__", None) or ""
        return module.endswith(_ARITHMETIC) or function in (abs, min, max, int, float, bool, len, range)

    local = {*source.local_names(closure.node), *(x.arg for x in ast.walk(closure.node.args) if isinstance(x, ast.arg))}
    for node in islice(ast.walk(closure.node), 1, None):
        if isinstance(node, ast.Lambda | ast.FunctionDef | ast.GeneratorExp):
            return False
        if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store):
            return False
        if isinstance(node, ast.Call) and not is_pure(node.func):
            return False
    return True


@dataclass
class _Watch:
    """Finds the plain names that a serial loop both reads and assigns, as if they were loop-carried."""

    frame: Frame
    old: dict[str, list[Any]]  # for each name, the values that may be the one from before the loop
    read: set[str] = field(default_factory=set)
    assigned: dict[str, Span] = field(default_factory=dict)

    def holds_old(self, frame: Frame, name: str, value: object) -> bool:
        return frame is self.frame and any(value is each for each in self.old.get(name, ()))

    def warn(self) -> None:
        for name, span in self.assigned.items():
            if name in self.read:
                message = (
                    f"`{name}` is a plain name, so every iteration starts with its value from before the loop, "
                    "as it does "
                    "in TileLang. To carry a value, use T.alloc_var or a buffer; otherwise assign to a new name."
                )
                warn(message, span)


class TileEngine(Engine):
    """In a program or a macro, a name is bound once and only a variable changes. Other functions are plain Python."""

    builder: TileBuilder
    reads_in_order = False  # as in TileLang, and `A[i]` must stay a place

    def __init__(self, builder: TileBuilder) -> None:
        super().__init__(builder)
        self._in_macro = True
        self._breaking: set[Call] = set()  # calls whose T.loop_break() leaves a caller's loop
        self._watches: list[_Watch] = []

    # Calls.

    def call(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if function is print:  # Python's own runs while the kernel is compiled
            return print(*args, **kwargs)
        if isinstance(function, FunctionType) and hasattr(function, "is_macro"):
            return self.inline(macro(self.closure_of(function)), args, kwargs)
        if any(function is known for known in _ON_SYMBOLS) and any(isinstance(arg, Scalar) for arg in args):
            function = _ON_SYMBOLS[function]
        return super().call(function, args, kwargs)

    def inline(self, closure: Closure, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        is_macro, spec = hasattr(closure, "is_macro"), closure.node.args
        named = [*spec.posonlyargs, *spec.args, *spec.kwonlyargs]
        references = {arg.arg for arg in named if arg.annotation and ast.unparse(arg.annotation).endswith(".Ref")}

        def passed(name: str | None, value: Any) -> Any:
            if name in references and isinstance(value, Element):
                return _Itself(Ref(value.array, [self.builder.define(at, "index") for at in value.indices]))
            if name in references and isinstance(value, Operand | int | float) and not isinstance(value, Variable):
                raise CompileError(f"`{name}` is a T.Ref, so it needs a variable or an element")
            if isinstance(value, Element) and not is_macro and self.builder.in_launch and not _only_computes(closure):
                return _Itself(value.read(name or "element"))
            itself = isinstance(value, Variable | Element) and (name in references or not is_macro)
            return _Itself(value) if itself else value

        args = [passed(named[n].arg if n < len(named) else None, value) for n, value in enumerate(args)]
        outer, self._in_macro = self._in_macro, is_macro
        try:
            return super().inline(closure, args, {name: passed(name, value) for name, value in kwargs.items()})
        finally:
            self._in_macro = outer

    def passed(self, value: Symbol, name: str) -> Any:
        if isinstance(value, Variable | Ref) or (isinstance(value, Region) and self.builder.is_steady(value.dims)):
            return value
        return value.read(name) if isinstance(value, Element) else value.bound(name)

    def _finish(self, call: Call, body: list[ir.Stmt]) -> Any:
        if call.returned and call in self._breaking:  # a `return` that jumps takes over the IR's Break
            raise CompileError("a function cannot both `return` early and call T.loop_break() for its caller")
        return super()._finish(call, body)

    # Expressions.

    def on_Attribute(self, node: ast.Attribute) -> Any:
        owner = self.visit(node.value)
        if isinstance(owner, Scalar) and node.attr in ("dtype", "astype"):
            return types.dtype(owner.dtype) if node.attr == "dtype" else MethodType(types.cast, owner)
        return _named(self.attribute(owner, node.attr))

    def on_Name(self, node: ast.Name) -> Any:
        value = super().on_Name(node)
        for watch in self._watches:
            if watch.holds_old(self.frame, node.id, value):
                watch.read.add(node.id)
        return value

    def on_Subscript(self, node: ast.Subscript) -> Any:
        return _named(super().on_Subscript(node))

    def binary(self, name: str, a: Any, b: Any) -> Any:
        return self.operate(partial(scalars.binary, name), a, b)

    # Assignment.

    def _is_variable(self, value: object) -> bool:
        return self._in_macro and isinstance(value, Variable | Ref)

    def _stored_in(self, old: Any, value: Any) -> bool:
        """If what is being replaced is a variable, store the value in it."""
        is_new = isinstance(value, Variable) and value.is_new
        stores = self._is_variable(old) and not is_new and (isinstance(value, Scalar) or as_number(value) is not None)
        if stores:
            old.store(value)
        return stores

    def bind(self, name: str, value: Any) -> None:
        if self._stored_in(self.frame.locals.get(name), value):
            return
        super().bind(name, value)
        _named(value)
        for watch in self._watches:
            if watch.frame is self.frame and name in watch.old:
                watch.assigned.setdefault(name, self.builder.span)
                watch.old[name] = [each for each in watch.old[name] if each is not value]

    def sequence(self, items: Any) -> Iterator[Any]:
        def read(value: Symbol, name: str) -> Any:
            return value.bound(name) if isinstance(value, Variable) else self.passed(value, name)

        return self.iterate(self.settle(items, "item", read))

    def take(self, target: ast.expr, item: Any) -> None:
        super().take(target, _named(item))

    def _set_item(self, container: Any, key: Any, value: Any) -> None:
        old = container[key] if isinstance(container, list) and isinstance(key, int) else None
        if not self._stored_in(old, value):
            super()._set_item(container, key, value)

    def _merged(self, arrivals: Sequence[tuple[list[ir.Stmt], dict[str, Any]]]) -> dict[str, Any]:
        phis = super()._merged(arrivals)
        for watch in self._watches:
            for name, old in watch.old.items():
                if any(watch.holds_old(self.frame, name, values.get(name)) for _, values in arrivals):
                    old.append(phis.get(name))
        return phis

    def updated(self, name: str, old: Any, value: Any) -> Any:
        return self.binary(name, old, value) if is_plain(old) else super().updated(name, old, value)

    def on_AnnAssign(self, node: ast.AnnAssign) -> None:
        if node.value or not isinstance(node.target, ast.Name):
            super().on_AnnAssign(node)
        elif isinstance(given := self.frame.locals.get(node.target.id), Undeclared):
            declared = self.builder.signature.declare(given.name, self.visit(node.annotation), given.actual)
            self.frame.locals[node.target.id] = declared
        elif not isinstance(given, Symbol | int | float) and node.target.id in self.frame.locals:
            if given is not None and isinstance(self.visit(node.annotation), TensorType):
                raise ArgumentError(
                    f"`{node.target.id}` must be a NumPy, torch or DLPack tensor, not {describe(given)}"
                )

    # Simple statements.

    def on_Expr(self, node: ast.Expr) -> Exit | None:  # type: ignore[override]
        if self.visit(node.value) is not loops.BREAK:
            return None
        if self._calls[-1].loops:
            return self.on_Break(ast.Break())
        around = [loop for call in self._calls for loop in call.loops]
        if not around or around[-1].phis is None or around[-1].independent:
            raise CompileError("T.loop_break() needs a serial loop around it")
        around[-1].broken = True
        self._breaking.update(takewhile(lambda call: not call.loops, reversed(self._calls)))
        self.builder.emit(ir.Break())
        return None

    def on_Return(self, node: ast.Return) -> Exit:
        if len(self._calls) == 1 and not self.is_unconditional:
            raise CompileError("a block cannot `return` early", hint="Put the rest of its work under an `if`.")
        return super().on_Return(node)

    def on_Assert(self, node: ast.Assert) -> Exit | None:
        # While a size is missing, the trace will start again and know more.
        return None if self.builder.signature.missing else super().on_Assert(node)

    def on_Import(self, node: ast.Import) -> None:
        for alias in node.names:
            module, package = importlib.import_module(alias.name), alias.name.partition(".")[0]
            self._imported(alias.asname or package, module if alias.asname else importlib.import_module(package))

    def on_ImportFrom(self, node: ast.ImportFrom) -> None:
        if node.level:
            raise CompileError("a relative import cannot be compiled", hint="Move it to the top of the file.")
        module = __import__(node.module or "", fromlist=[alias.name for alias in node.names])
        for alias in node.names:
            self._imported(alias.asname or alias.name, getattr(module, alias.name))

    def _imported(self, name: str, value: object) -> None:
        self.frame.own.add(name)
        self.frame.locals[name] = value

    # Kernels and loops.

    def _value_for(self, target: ast.expr | None, node: ast.expr) -> Any:
        value = super()._value_for(target, node)
        if isinstance(value, loops.Kernel) and target:
            value.names = list(source.bound_names([target]))
        return value

    def on_With(self, node: ast.With) -> Exit | None:
        launches, before = len(self.builder.launches), dict(self.frame.locals)
        ending = super().on_With(node)
        if len(self.builder.launches) > launches:
            for name, value in self.frame.locals.items():
                is_tensor = isinstance(value, Array) and value.is_global
                if is_symbolic(value) and not is_tensor and value is not before.get(name):
                    self.frame.locals[name] = _IN_KERNEL
        return ending

    def on_For(self, node: ast.For) -> Exit | None:
        for name in source.bound_names([node.target]):
            if self._is_variable(self.frame.locals.get(name)):  # the index takes the name, and is not stored
                self.frame.locals[name] = Scalar(self.frame.locals[name].expr)
        return super().on_For(node)

    def on_While(self, node: ast.While) -> Exit | None:
        if self.builder.in_launch:
            self._check_progress(node)
            return super().on_While(node)
        iterations = iter(lambda: bool(self.visit(node.test)), False)  # outside a kernel, a loop is Python's
        return self._unroll_while(node, iterations)

    def _check_progress(self, node: ast.While) -> None:
        tested = {part.id for part in ast.walk(node.test) if isinstance(part, ast.Name)}
        for name in source.bound_names(node.body) if self._in_macro else ():
            if name in tested and name in self.frame.locals and not self._is_variable(self.frame.locals[name]):
                message = f"`{name}` is a plain name, so this test never sees what the loop assigns to it"
                raise CompileError(message, hint=_IN_LOOP.hint)

    def _unroll_range(self, node: ast.For, items: range) -> Exit | None:
        outer, self.builder.unrolling = self.builder.unrolling, True
        try:
            return super()._unroll_range(node, items)
        finally:
            self.builder.unrolling = outer

    def carried(self, node: ast.For | ast.While) -> list[str]:
        return [] if self._in_macro else super().carried(node)

    def _loop(self, node: ast.For | ast.While, items: Loop | None) -> OpenLoop:
        before = dict(self.frame.locals)
        watched = self._in_macro and not (items and items.independent)
        watch = _Watch(self.frame, {name: [before[name]] for name in super().carried(node)} if watched else {})
        self._watches.append(watch)
        try:
            loop = super()._loop(node, items)
        finally:
            self._watches.pop()
        watch.warn()
        if self._in_macro:
            for name in source.bound_names(node.body):
                self.frame.locals[name] = before[name] if self._is_variable(before.get(name)) else _IN_LOOP
        return loop
