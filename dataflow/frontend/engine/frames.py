"""What the engine keeps while it walks: functions to inline, their variables, and the calls and loops that are open."""

from __future__ import annotations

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
        return current().engine.inline(self, args, kwargs)

    @classmethod
    def of(cls, function: FunctionType) -> Closure:
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))

        def outer(name: str) -> Any:
            try:
                if name in cells:
                    return cells[name].cell_contents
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
class OpenLoop:
    """A loop that is being compiled. One that is being unrolled has no `phis`."""

    scope: object
    managers: int  # how many `with` items were open when it began
    phis: dict[str, Any] | None = None
    initial: dict[str, Any] = field(default_factory=dict)
    others: list[Any] = field(default_factory=list)  # the values of the names that it leaves alone
    misfits: dict[str, Any] = field(default_factory=dict)
    results: list[tuple[list[ir.Stmt], Any]] = field(default_factory=list)
    independent: bool = False
    is_nest: bool = False
    broken: bool = False  # it has a `break`


@dataclass(eq=False)
class Call:
    """The control state of one inlined call."""

    scope: object
    loops: list[OpenLoop] = field(default_factory=list)
    managers: list[Any] = field(default_factory=list)
    results: list[tuple[list[ir.Stmt], Any]] = field(default_factory=list)  # each `return`, with room to store it
    returned: ir.Var | None = None  # set by a `return` that has to jump
    jumps: int = 0
    pending: int = 0  # enclosing bodies with statements still to run
