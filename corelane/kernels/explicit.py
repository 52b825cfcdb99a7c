"""The `@kernel` decorator: a Python function that compiles itself for the arguments that it is called with."""

from __future__ import annotations

import functools
import inspect
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from corelane.dataflow import ir
from corelane.dataflow.errors import ArgumentError, CompileError, Error, Span
from corelane.dataflow.frontend.engine import promotion
from corelane.dataflow.frontend.engine.builder import caller_span
from corelane.dataflow.frontend.engine.dependencies import Snapshot, fingerprint
from corelane.dataflow.frontend.explicit.collectives import placed
from corelane.dataflow.frontend.explicit.declarations import trace_launches
from corelane.dataflow.frontend.explicit.functions import as_grid
from corelane.dataflow.frontend.explicit.signature import Signature, Tensor, TensorType, tensor_type
from corelane.dataflow.ir.dtypes import DType
from corelane.dataflow.ir.names import Names
from corelane.dataflow.passes.legality import check_grid
from corelane.kernels.pickling import LikeAFunction
from corelane.runtime.dispatch.arguments import Launcher, common_device
from corelane.runtime.dispatch.dynamo import opaque, untraced
from corelane.runtime.dispatch.shard_launcher import launcher_for
from corelane.runtime.dispatch.shortcuts import MISSED, RecordedCall, Shortcut
from corelane.runtime.driver.pipeline import Compiled, Settings
from corelane.runtime.memory.tensors import LIBRARIES, adopt, is_tensor, library_of, named_layout
from corelane.runtime.targets.registry import OPTIONS

Grid = tuple[int, int] | Callable[..., tuple[int, int]] | None
CONSTANTS = frozenset([bool, float, str, tuple, type(None), DType])  # common, and surely no tensors
_REMEMBERED = 256  # compiled variants, and sixteen times as many exact calls, before the oldest are dropped


def results_of(returned: Any) -> list[Any]:
    """What a kernel or its reference returned, which may be nothing, one tensor or several, as a list."""
    if returned is None:
        return []
    return list(returned) if isinstance(returned, tuple | list) else [returned]


def remember(table: dict[Any, Any], key: object, value: object, limit: int, *users: dict[Any, Any]) -> None:
    """Add an entry, dropping the oldest from a full table. `users` are emptied then, or they would keep those alive."""
    if len(table) >= limit:
        for old in list(table)[: limit // 4]:
            table.pop(old, None)
        for user in users:
            user.clear()
    table[key] = value


class Kernel(LikeAFunction):
    """Call it to run it. It returns nothing: results are written to the tensors passed in."""

    def __init__(self, function: Callable[..., Any], grid: Grid, settings: Settings) -> None:
        if not inspect.isfunction(function):
            raise CompileError("@kernel goes on a function", caller_span(), "Name the grid: @kernel(grid=(2, 2)).")
        functools.update_wrapper(self, function)
        self._function, self._grid, self._settings = function, grid, settings
        self._span = Span(function.__code__.co_filename, function.__code__.co_firstlineno)
        self._signature = inspect.signature(function)
        parameters = self._signature.parameters.values()
        if any(parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD) for parameter in parameters):
            raise CompileError("a kernel cannot take *args or **kwargs", self._span)
        self._names = tuple(self._signature.parameters)
        self._positional = sum(parameter.kind is not parameter.KEYWORD_ONLY for parameter in parameters)
        self._defaults = tuple(parameter.default for parameter in parameters)
        self._required = max((n + 1 for n, p in enumerate(parameters) if p.default is p.empty), default=0)
        self._annotations = [self._annotation(parameter) for parameter in parameters]
        self.at_launch = [isinstance(annotation, DType) for annotation in self._annotations]
        self._snapshot: Snapshot | None = None
        self._shortcut = Shortcut()
        self._compiled: dict[object, Compiled] = {}
        self._launchers: dict[object, Launcher] = {}

    def _annotation(self, parameter: inspect.Parameter) -> Tensor | DType | None:
        annotation = parameter.annotation
        if isinstance(annotation, str):
            try:
                annotation = eval(annotation, self._function.__globals__)
            except NameError as error:
                raise CompileError(
                    f"the annotation of `{parameter.name}` cannot be evaluated: {error}", self._span
                ) from None
        return Tensor() if annotation is Tensor else annotation if isinstance(annotation, Tensor | DType) else None

    def __repr__(self) -> str:
        return f"<kernel {self._function.__name__} at {self._span}>"

    def using(self, *, grid: Grid = None, **settings: Any) -> Kernel:
        """The same kernel with some of the decorator's arguments changed."""
        other = self._variant({"grid": grid, **settings})  # keeps a dialect's class and state
        Kernel.__init__(other, self._function, grid or self._grid, settings_from(self._settings, **settings))
        return other

    @opaque
    def __call__(self, /, *args: Any, **kwargs: Any) -> None:
        try:
            if self._shortcut.attempt(args, kwargs) is MISSED:
                self._run(args, kwargs)
        except Error as error:
            error.span = error.span or (caller_span() if isinstance(error, ArgumentError) else None)
            raise error.with_traceback(None) from error.__cause__  # the message has the line that matters

    @untraced
    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        launcher, tensors, scalars = self._prepare(args, kwargs)
        launcher(tensors, scalars)
        if self._shortcut.is_due():
            self._learn(args, kwargs, launcher)

    def _learn(self, args: tuple[Any, ...], kwargs: dict[str, Any], launcher: Launcher) -> None:
        values = self._bound(args, kwargs)
        scalars = [n for n, at_launch in enumerate(self.at_launch) if at_launch]
        tensors = [n for n, value in enumerate(values) if n not in scalars and is_tensor(value)]
        self._shortcut.learn(
            RecordedCall.of(self._names, values, tensors, scalars, args, kwargs),
            lambda values: launcher([values[n] for n in tensors], [values[n] for n in scalars]),
            launcher.flattened(tensors),
            self._snapshot,
        )

    def _prepare(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Launcher, list[Any], list[Any]]:
        values = args + self._defaults[len(args) :]
        if kwargs or not self._required <= len(args) <= self._positional:
            values = self._bound(args, kwargs)
        key: list[object] = []
        tensors, scalars = [], []
        for value, at_launch in zip(values, self.at_launch):  # noqa: B905
            if at_launch:
                scalars.append(value)
            elif type(value) is int:
                key.append(value)
            elif type(value) in CONSTANTS:
                key.append(fingerprint(value))
            elif library := LIBRARIES.get(type(value)) or library_of(value := adopt(value)):
                key.append(library.key(value))
                tensors.append(value)
            else:
                key.append(fingerprint(value))
        if self._snapshot is None or not self._snapshot.is_current():
            self._compiled, self._launchers, self._snapshot = {}, {}, None
        launcher = self._launchers.get(exact := tuple(key))
        if launcher is None:
            launcher = launcher_for(self._compile(values), tensors)
            remember(self._launchers, exact, launcher, 16 * _REMEMBERED)
        return launcher, tensors, scalars

    def _bound(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        named = self._names[len(args) :]
        rest = tuple(map(kwargs.get, named, self._defaults[len(args) :]))
        if len(args) > self._positional or kwargs.keys() - named or any(x is inspect.Parameter.empty for x in rest):
            try:
                self._signature.bind(*args, **kwargs)
            except TypeError as error:
                raise ArgumentError(f"{self._function.__name__}(): {error}") from None
        return args + rest

    def _compile(self, values: Sequence[Any]) -> Compiled:
        kinds: dict[str, Any] = {}
        layouts = {}
        for name, annotation, given in zip(self._names, self._annotations, values, strict=True):
            if isinstance(annotation, DType):
                kinds[name] = annotation
            elif library_of(value := adopt(given)) or (annotation and value is not None):
                layout = layouts[name] = named_layout(name, value)
                kinds[name] = tensor_type(name, annotation or Tensor(), *layout[:3])
            else:
                kinds[name] = value
        device = common_device(layouts)
        key = (device, *(kind if isinstance(kind, TensorType) else fingerprint(kind) for kind in kinds.values()))
        compiled = self._compiled.get(key)
        if compiled is None:
            settings = self._settings.resolved(device)
            traced = self._trace(kinds, settings)
            grids = [launch.grid for launch in traced.launches]
            compiled = Compiled(
                traced, settings, settings.mesh_for((max(r for r, _ in grids), max(c for _, c in grids)))
            )
            self._snapshot = self._snapshot or Snapshot(self._function, self._grid)
            remember(self._compiled, key, compiled, _REMEMBERED, self._launchers)
        return compiled

    def _trace(self, kinds: dict[str, Any], settings: Settings) -> ir.Kernel:
        names = Names()
        signature, arguments = Signature(names, self._span), dict(kinds)
        for (name, kind), at_launch in zip(kinds.items(), self.at_launch, strict=True):
            if at_launch or isinstance(kind, TensorType):
                arguments[name] = signature.scalar(name, kind) if at_launch else signature.tensor(name, kind)
        call = inspect.BoundArguments(self._signature, arguments)
        grid = self._grid(*call.args, **call.kwargs) if callable(self._grid) else self._grid
        grid = settings.mesh_for(None).grid if grid is None else as_grid(grid)
        check_grid(grid, self._span)
        call.arguments.update({name: placed(value, signature, grid) for name, value in arguments.items()})
        tensors, scalars = tuple(signature.tensors), tuple(signature.scalars)
        with promotion.beside([tensor.dtype for tensor in tensors] + [scalar.dtype for scalar in scalars]):
            launches = self._launches(call, names, grid)
        return ir.Kernel(self._function.__name__, tensors, scalars, tuple(launches), span=self._span)

    def _launches(self, call: inspect.BoundArguments, names: Names, grid: tuple[int, int]) -> Sequence[ir.Launch]:
        """Run the outer function. Other dialects override this."""
        return trace_launches(functools.partial(self._function, *call.args, **call.kwargs), names, grid)


def settings_from(base: Settings, **changes: Any) -> Settings:
    """`base` with the keywords that `@kernel` takes applied to it."""
    general = {name: changes.pop(name) for name in ("target", "mesh", "check") if name in changes}
    if unknown := sorted(changes.keys() - OPTIONS):
        known = ", ".join(["grid", "target", "mesh", "check", *OPTIONS])
        raise ArgumentError(f"a kernel has no setting `{unknown[0]}`", caller_span(), f"The settings are {known}.")
    if isinstance(general.get("mesh"), os.PathLike):
        general["mesh"] = os.fspath(general["mesh"])
    return replace(base, options={**base.options, **changes}, **general)


def kernel(function: Callable[..., Any] | None = None, /, *, grid: Grid = None, **settings: Any) -> Any:
    """Make a function a kernel. `grid` is (rows, columns), or a function of the kernel's arguments that gives them."""
    chosen = settings_from(Settings(), **settings)
    return functools.partial(Kernel, grid=grid, settings=chosen) if function is None else Kernel(function, grid, chosen)
