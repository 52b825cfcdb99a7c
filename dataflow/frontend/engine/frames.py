"""What the engine keeps while it walks: functions to inline, their variables, and the calls and loops that are open."""

from __future__ import annotations

import ast
import builtins
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum
from types import FunctionType
from typing import Any

from corelane.dataflow import ir
from corelane.dataflow.errors import CompileError
from corelane.dataflow.frontend.engine import source
from corelane.dataflow.frontend.engine.builder import current
from corelane.dataflow.frontend.engine.merging import Unusable

_ENCLOSING = "_annotation_scope"


def capture_annotation_scope(function: FunctionType) -> None:
    """Keep the outer variables that annotations in the body name, while the functions around it are still running.

    Where annotations are lazy, Python makes no cell for a variable that nothing else uses.
    """
    statements = ast.walk(source.syntax(function))
    annotations = (node.annotation for node in statements if isinstance(node, ast.AnnAssign))
    wanted = {node.id for each in annotations for node in ast.walk(each) if isinstance(node, ast.Name)}
    inner, frame, found = function.__code__, inspect.currentframe(), dict[str, Any]()
    while frame := frame and frame.f_back:
        if any(part is inner for part in frame.f_code.co_consts):
            inner = frame.f_code
            if inner.co_flags & inspect.CO_OPTIMIZED:  # a function, and not a class or the module
                found = {name: value for name, value in frame.f_locals.items() if name in wanted} | found
    if found := {name: value for name, value in found.items() if name not in function.__code__.co_freevars}:
        vars(function).setdefault(_ENCLOSING, found)


@dataclass(eq=False)
class Frame:
    """One call's variables. `outer` resolves the names that are not its own."""

    file: str
    own: set[str]
    outer: Callable[[str], Any]
    locals: dict[str, Any] = field(default_factory=dict)

    def look_up(self, name: str) -> Any:
        if name not in self.own:
            return self.outer(name)
        if name not in self.locals:
            raise CompileError(f"`{name}` is used before it is assigned")
        value = self.locals[name]
        if isinstance(value, Unusable):
            raise value.error(name)
        return value


@dataclass(eq=False)
class Closure:
    """A function to be inlined."""

    node: source.FunctionNode
    file: str
    outer: Callable[[str], Any]
    defaults: Sequence[Any]
    keyword_defaults: dict[str, Any]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """For plain Python, which was given it."""
        engine = current().engine
        return engine.objects.seen(engine.inline(self, args, kwargs))

    @classmethod
    def of(cls, function: FunctionType) -> Closure:
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))

        def outer(name: str) -> Any:
            try:
                if name in cells:
                    return cells[name].cell_contents
                if name in (enclosing := vars(function).get(_ENCLOSING, ())):
                    return enclosing[name]
                return function.__globals__[name] if name in function.__globals__ else getattr(builtins, name)
            except (AttributeError, ValueError):
                raise CompileError(f"`{name}` is not defined") from None

        node, file = source.syntax(function), function.__code__.co_filename
        return cls(node, file, outer, function.__defaults__ or (), function.__kwdefaults__ or {})

    def arguments(self, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        """Match arguments to parameters as Python does."""
        spec, make = self.node.args, inspect.Parameter
        positional = [(arg, make.POSITIONAL_ONLY) for arg in spec.posonlyargs]
        kinds = [*positional, *((arg, make.POSITIONAL_OR_KEYWORD) for arg in spec.args)]
        defaults = [make.empty] * (len(kinds) - len(self.defaults)) + list(self.defaults)
        parameters = [make(arg.arg, kind, default=d) for (arg, kind), d in zip(kinds, defaults, strict=True)]
        if spec.vararg:
            parameters.append(make(spec.vararg.arg, make.VAR_POSITIONAL))
        for arg in spec.kwonlyargs:
            parameters.append(make(arg.arg, make.KEYWORD_ONLY, default=self.keyword_defaults.get(arg.arg, make.empty)))
        if spec.kwarg:
            parameters.append(make(spec.kwarg.arg, make.VAR_KEYWORD))
        bound = inspect.Signature(parameters).bind(*args, **kwargs)
        bound.apply_defaults()
        return dict(bound.arguments)


class Exit(Enum):
    """How statements ended, if they did not run off their end. After JUMPED, the IR already has the jump."""

    BREAK, CONTINUE, RETURN, JUMPED = range(4)


@dataclass(eq=False)
class Scope:
    """A program's top level, a run-time branch, or the body of a run-time loop."""

    outer: Scope | None = None
    repeats: bool = False


@dataclass(eq=False)
class OpenLoop:
    """A loop that is being compiled. One that is being unrolled has no `phis`."""

    scope: Scope
    managers: int  # how many `with` items were open when it began
    phis: dict[str, Any] | None = None
    initial: dict[str, Any] = field(default_factory=dict)
    others: list[Any] = field(default_factory=list)  # the values of the names that it leaves alone
    misfits: dict[str, Any] = field(default_factory=dict)
    results: list[tuple[list[ir.Stmt], Any]] = field(default_factory=list)
    independent: bool = False
    is_nest: bool = False
    body: Sequence[ast.stmt] = ()  # if it is unrolled, and each iteration runs all of this
    iterations: int = 0  # of that body, counting those of such loops around it
    broken: bool = False  # it has a `break`


@dataclass(eq=False)
class Call:
    """The control state of one inlined call."""

    scope: Scope
    number: int  # a later call's is higher
    arguments: list[Any]
    loops: list[OpenLoop] = field(default_factory=list)
    managers: list[Any] = field(default_factory=list)
    results: list[tuple[list[ir.Stmt], Any]] = field(default_factory=list)  # each `return`, with room to store it
    endings: list[dict[str, Any]] = field(default_factory=list)  # its variables at each of those
    returned: ir.Var | None = None  # set by a `return` that has to jump
    jumps: int = 0
    pending: int = 0  # enclosing bodies with statements still to run
