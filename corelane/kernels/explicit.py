"""The `@kernel` decorator: a Python function that compiles itself for the arguments that it is called with."""

from __future__ import annotations

import functools
import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from corelane.dataflow import ir
from corelane.dataflow.errors import ArgumentError, CompileError, Span
from corelane.dataflow.frontend.constants import plain_constants
from corelane.dataflow.frontend.engine import promotion
from corelane.dataflow.frontend.engine.builder import caller_span
from corelane.dataflow.frontend.explicit.declarations import trace_launches
from corelane.dataflow.frontend.explicit.functions import as_grid
from corelane.dataflow.frontend.explicit.shards import placed
from corelane.dataflow.frontend.explicit.signature import Signature, Tensor, TensorType, tensor_type
from corelane.dataflow.frontend.guards.guards import Guards
from corelane.dataflow.ir import printer, walk
from corelane.dataflow.ir.dtypes import DType
from corelane.dataflow.ir.names import Names
from corelane.dataflow.passes.legality import check_grid
from corelane.kernels.pickling import LikeAFunction
from corelane.runtime.dispatch.arguments import common_device
from corelane.runtime.dispatch.dispatcher import Dispatcher, Route, plain_signature
from corelane.runtime.dispatch.shard_launcher import launcher_for
from corelane.runtime.dispatch.variants import Variant, Variants
from corelane.runtime.driver.pipeline import Compiled
from corelane.runtime.driver.session import Settings
from corelane.runtime.memory.tensors import library_of, named_layout
from corelane.runtime.targets.registry import TARGETS

Grid = tuple[int, int] | Callable[..., tuple[int, int]] | None


def results_of(returned: Any) -> list[Any]:
    """What a kernel or its reference returned, which may be nothing, one tensor or several, as a list."""
    if returned is None:
        return []
    return list(returned) if isinstance(returned, tuple | list) else [returned]


class Kernel(Dispatcher, LikeAFunction):
    """Call it to run it. It returns nothing: results are written to the tensors passed in."""

    def __init__(self, function: Callable[..., Any], grid: Grid, settings: Settings) -> None:
        if not inspect.isfunction(function):
            raise CompileError("@kernel goes on a function", caller_span(), "Name the grid: @kernel(grid=(2, 2)).")
        functools.update_wrapper(self, function)
        self._function, self._grid, self._settings = function, grid, settings
        self._span = Span(function.__code__.co_filename, function.__code__.co_firstlineno)
        signature = plain_signature(function, "a kernel")
        self._annotations = [self._annotation(parameter) for parameter in signature.parameters.values()]
        at_launch = [isinstance(annotation, DType) for annotation in self._annotations]
        super().__init__(signature, at_launch, Variants(function.__name__, self._span, self._sources()))

    def _sources(self) -> Sequence[object]:
        """What a trace runs or reads, besides the arguments. Other dialects add to this."""
        return [self._function, self._grid]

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

    def _route(self, values: Sequence[Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Route, Guards]:
        scalars = [n for n, at_launch in enumerate(self.at_launch) if at_launch]
        tensors = [n for n, value in enumerate(values) if n not in scalars and library_of(value)]
        compiled, guards = self._specialised(values)
        return Route(launcher_for(compiled, [values[n] for n in tensors]), tensors, scalars), guards

    def _specialised(self, values: Sequence[Any]) -> Variant:
        kinds: dict[str, Any] = {}
        layouts = {}
        for name, annotation, value in zip(self._names, self._annotations, values, strict=True):
            if isinstance(annotation, DType):
                kinds[name] = annotation
            elif library_of(value) or (annotation and value is not None):
                layout = layouts[name] = named_layout(name, value)
                kinds[name] = tensor_type(name, annotation or Tensor(), *layout[:3])
            else:
                kinds[name] = value
        device = common_device(layouts)
        constants = {name: kind for name, kind in kinds.items() if name not in layouts}
        rest = device, *(kinds[name] for name in layouts)
        return self._variants.find(constants, rest, functools.partial(self._compile, kinds, device))

    def _compile(self, kinds: dict[str, Any], device: str) -> Compiled:
        settings = self._settings.resolved(device)
        traced = self._trace(kinds, settings)
        grids = [launch.grid for launch in traced.launches]
        mesh = settings.mesh_for((max(r for r, _ in grids), max(c for _, c in grids)))
        spans = [statement.span for launch in traced.launches for statement in walk.launch_statements(launch)]
        text = repr((settings, mesh, spans)) + printer.kernel(traced)
        compiled = self._variants.compile(text, lambda: Compiled(traced, settings, mesh))
        compiled.constants = compiled.constants or plain_constants(kinds)
        return compiled

    def _trace(self, kinds: dict[str, Any], settings: Settings) -> ir.Kernel:
        names = Names()
        signature, arguments = Signature(names, self._span), dict(kinds)
        for (name, kind), at_launch in zip(kinds.items(), self.at_launch, strict=True):
            if at_launch or isinstance(kind, TensorType):
                arguments[name] = signature.scalar(name, kind) if at_launch else signature.tensor(name, kind)
        call = inspect.BoundArguments(self.signature, arguments)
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
    if unknown := sorted(name for name in changes if name not in TARGETS.options()):
        known = ", ".join(["grid", "target", "mesh", "check", *dict.fromkeys(TARGETS.options())])
        raise ArgumentError(f"a kernel has no setting `{unknown[0]}`", caller_span(), f"The settings are {known}.")
    if isinstance(general.get("mesh"), os.PathLike):
        general["mesh"] = os.fspath(general["mesh"])
    return replace(base, options={**base.options, **changes}, **general)


def kernel(function: Callable[..., Any] | None = None, /, *, grid: Grid = None, **settings: Any) -> Any:
    """Make a function a kernel. `grid` is (rows, columns), or a function of the kernel's arguments that gives them."""
    chosen = settings_from(Settings(), **settings)
    return functools.partial(Kernel, grid=grid, settings=chosen) if function is None else Kernel(function, grid, chosen)
