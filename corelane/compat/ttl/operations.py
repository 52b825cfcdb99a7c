"""`ttl.operation` and its threads: a kernel that is launched once on each device that holds its tensors."""

from __future__ import annotations

import ast
import functools
import gc
import inspect
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from types import FunctionType, ModuleType
from typing import Any, Literal

import torch

from corelane.compat.ttl import completion
from corelane.compat.ttl.buffers import TensorArgument, in_units, is_tiled
from corelane.compat.ttl.launching import run_on_device
from corelane.compat.ttl.state import State, current_state, state
from corelane.compat.ttl.tables import membership
from corelane.compat.ttnn import Layout, Tensor
from corelane.compat.ttnn.tensors import common_mesh
from corelane.dataflow import ir
from corelane.dataflow.errors import CompileError, Error
from corelane.dataflow.frontend.engine import source
from corelane.dataflow.frontend.engine.blocks import Block, SlotView, View
from corelane.dataflow.frontend.engine.builder import Builder, caller_span
from corelane.dataflow.frontend.engine.frames import Frame
from corelane.dataflow.frontend.engine.statements import Engine
from corelane.dataflow.frontend.engine.values import Scalar, Symbol
from corelane.dataflow.frontend.explicit.declarations import add_program, outline, trace_launches
from corelane.dataflow.frontend.explicit.tensors import TensorView
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir.names import Names
from corelane.kernels.explicit import Kernel
from corelane.runtime.driver.session import Settings

_THREADS = "Put its work in inner functions marked @ttl.compute() and @ttl.datamovement()."


def _attribute(value: object, name: str) -> Any:
    if isinstance(value, Block) and name == "shape":
        return in_units(value)
    if isinstance(value, Block) and name == "layout":
        return Layout.TILE if is_tiled(value) else Layout.ROW_MAJOR
    return getattr(value, name)


def _views_of(memory: ir.Local, frames: Sequence[Frame]) -> int:
    """How many references to the memory the frames' names reach, through containers, objects and closures."""
    count, pending, seen = 0, list[object](frames), set[int]()
    while pending:
        value = pending.pop()
        count += isinstance(value, View) and value.memory is memory
        if id(value) not in seen and not isinstance(value, Symbol | Engine | ast.AST | type | ModuleType):
            seen.add(id(value))
            is_function = isinstance(value, FunctionType)  # its globals were there before the thread
            pending += getattr(value, "__closure__", None) or () if is_function else gc.get_referents(value)
    return count


class ThreadEngine(Engine):
    """Counts a block's shape in tiles, and treats a computed block as a value."""

    def __init__(self, builder: Builder) -> None:
        super().__init__(builder)
        state().acquired.clear()

    def attribute(self, value: Any, name: str) -> Any:
        return _attribute(value, name) if isinstance(value, Block) else super().attribute(value, name)

    def call(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        match args:
            case [Block() as block] if function is len:
                return math.prod(in_units(block))
            case [Block() as block, "shape" | "layout" as name, *_] if function is getattr:
                return _attribute(block, name)
            case [Scalar() as number, kinds] if function is isinstance and number.dtype.is_integer:
                return isinstance(0, kinds)  # a node's number is an int to the source
        return super().call(function, args, kwargs)

    def updated(self, name: str, old: Any, value: Any) -> Any:
        """Other names for a computed block keep its old values, so it changes in place only if there are none."""
        if not isinstance(old, View) or isinstance(old, SlotView):
            return super().updated(name, old, value)
        new = getattr(operator, f"__{name}__")(old, value)
        fits = isinstance(old.memory, ir.Buffer) and (new.shape, new.dtype) == (old.shape, old.dtype)
        if not fits or _views_of(old.memory, [*self.callers, self.frame]) != 1:
            return new
        old.store(new)
        return old

    def carried(self, node: ast.For | ast.While) -> list[str]:
        """After `+=`, too, a name may hold another block."""
        targets = source.bound_names([node.target]) if isinstance(node, ast.For) else {}
        return [name for name in source.bound_names(node.body) if name in self.frame.locals and name not in targets]


def _thread(role: Literal["compute", "datamovement"], function: Any) -> None:
    add_program(function, role)
    outline().programs[-1].engine = ThreadEngine


def compute() -> Callable[[Any], None]:
    return functools.partial(_thread, "compute")


def datamovement() -> Callable[[Any], None]:
    return functools.partial(_thread, "datamovement")


class signpost(Symbol):
    """Names a stretch of a thread for Tenstorrent's profiler, and changes nothing."""

    def __init__(self, *names: object) -> None:
        self.names = names

    def __enter__(self) -> None:
        return None

    def __exit__(self, *_: object) -> None:
        return None


class _OnOneDevice(Kernel):
    """An operation for torch tensors with these layouts, by parameter."""

    def __init__(self, function: Callable[..., Any], grid: Any, layouts: dict[str, Layout | None]) -> None:
        super().__init__(function, grid, Settings())
        self._layouts = layouts

    def _launches(self, call: inspect.BoundArguments, names: Names, grid: tuple[int, int]) -> Sequence[ir.Launch]:
        for name, value in call.arguments.items():
            if isinstance(value, TensorView):
                layout = self._layouts.get(name) or Layout.TILE
                call.arguments[name] = TensorArgument(value, layout, getattr(torch, value.dtype.name, value.dtype))
        found, routes = State(), {}

        def declare() -> None:
            try:
                self._function(*call.args, **call.kwargs)
            except Error as error:
                if error.message == "this belongs inside a program":
                    raise CompileError("a unified body is not split into threads", error.span, _THREADS) from None
                raise
            if not outline().programs:
                raise CompileError("this operation has no threads", self._span, _THREADS)
            last = outline().programs[-1]
            emit = last.emit

            def then_note_routes(engine: Engine) -> None:
                emit(engine)
                routes.update({channel: net.routes() for net, channel in found.channels.items()})

            last.emit = then_note_routes

        token = current_state.set(found)
        try:
            (launch,) = trace_launches(declare, names, grid)
        finally:
            current_state.reset(token)
        # With nets, only the nodes at their pipes' ends run.
        netted = (
            route for net, channel in found.channels.items() if net not in found.bare for route in routes[channel]
        )
        ends = {core for route in netted for core in route.senders() + route.receivers()}
        active = membership(ends, grid) if ends else ex.TRUE
        programs = []
        for program in launch.programs:
            body = completion.add_releases(completion.add_waits(program.body), found.released, names)
            for channel, each in routes.items():
                body = completion.skip_loopback(body, channel, each)
            programs.append(replace(program, body=body if active == ex.TRUE else (ir.If(active, body),)))
        return [replace(launch, programs=tuple(programs), pipes=tuple(routes))]


class Operation:
    def __init__(self, function: Callable[..., Any], grid: tuple[int, int] | None) -> None:
        functools.update_wrapper(self, function)
        self._function, self._grid = function, grid
        self._names = tuple(inspect.signature(function).parameters)
        self._kernels: dict[tuple[object, ...], Kernel] = {}

    def __call__(self, /, *args: Any, **kwargs: Any) -> None:
        values = (*args, *kwargs.values())
        layouts = [value.layout if isinstance(value, Tensor) else None for value in values]
        kernel = self._kernels.get(key := (*layouts, *kwargs))
        if kernel is None:
            by_name = dict(zip((*self._names[: len(args)], *kwargs), layouts, strict=False))
            kernel = self._kernels[key] = _OnOneDevice(self._function, self._grid, by_name)
        for device in range(common_mesh(values).num_devices):
            run_on_device(kernel, args, kwargs, device)


def operation(
    grid: str | Sequence[int] = "full", fp32_dest_acc_en: bool | None = None, dst_full_sync_en: bool | None = None
) -> Callable[[Callable[..., Any]], Operation]:
    """`grid` is (x, y), or "full" or "auto" for the mesh's. Arithmetic is in float32 whatever the other two say."""
    if grid in ("full", "auto"):
        return lambda function: Operation(function, None)
    if not isinstance(grid, tuple | list) or not 1 <= len(grid) <= 2:
        raise CompileError(f'a grid is (x, y), "full" or "auto", not {grid!r}', caller_span())
    columns, rows = (*grid, 1)[:2]
    return lambda function: Operation(function, (rows, columns))
