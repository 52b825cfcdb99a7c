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
from typing import Any, Literal, NamedTuple

import torch

from corelane.compat import gaps
from corelane.compat.ttl import completion, equal_writes, threads
from corelane.compat.ttl.buffers import TensorArgument, accumulate, in_units, is_tiled
from corelane.compat.ttl.launching import Launcher
from corelane.compat.ttl.pipes import Route
from corelane.compat.ttl.state import State, current_state, last_grid, state
from corelane.compat.ttl.tables import membership
from corelane.compat.ttnn import Layout, Tensor
from corelane.compat.ttnn.tensors import common_mesh
from corelane.dataflow import ir
from corelane.dataflow.errors import CompileError, Error, warn
from corelane.dataflow.frontend.engine import source
from corelane.dataflow.frontend.engine.blocks import Block, SlotView, View
from corelane.dataflow.frontend.engine.builder import Builder, caller_span, current
from corelane.dataflow.frontend.engine.frames import Closure, Frame
from corelane.dataflow.frontend.engine.statements import Engine
from corelane.dataflow.frontend.engine.values import Scalar, Symbol
from corelane.dataflow.frontend.explicit.declarations import ProgramSource, add_program, outline, trace_launches
from corelane.dataflow.frontend.explicit.tensors import TensorView
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import walk
from corelane.dataflow.ir.names import Names
from corelane.kernels.explicit import Kernel
from corelane.runtime.driver.session import Settings

_NOT_IN_A_THREAD = "this belongs inside a program"  # what a thread's work raises in the outer function
_AT_RUN_TIME = "Python needs this value now"  # and what a thread's condition does
_THREADS = "Put its work in inner functions marked @ttl.compute() and @ttl.datamovement()."
_FIRST_ROW = (
    "a lone coordinate, as in (1,), is taken for (1, 0), since all of them fit the first row and no thread asks for "
    "node(dims=1). TT-Lang takes it for a node's number: write (1, 0) or 1"
)
_Traced = tuple[ir.Launch, State, dict[ir.Pipe, list[Route]]]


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
        self._compared: tuple[object, bool] = (self, False)  # the last `==` or `!=` of blocks, and what `is` would say
        state().acquired.clear()
        state().latest.clear()

    def attribute(self, value: Any, name: str) -> Any:
        return _attribute(value, name) if isinstance(value, Block) else super().attribute(value, name)

    def call(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if isinstance(function, Operation):  # it is expanded in place
            function = function._function
        match args:
            case [Block() as block] if function is len:
                return math.prod(in_units(block))
            case [Block() as block, "shape" | "layout" as name, *_] if function is getattr:
                return _attribute(block, name)
            case [Scalar() as number, kinds] if function is isinstance and number.dtype.is_integer:
                return isinstance(0, kinds)  # a node's number is an int to the source
        return super().call(function, args, kwargs)

    def _compare(self, op: type, left: Any, right: Any) -> Any:
        result = super()._compare(op, left, right)
        if op in (ast.Eq, ast.NotEq) and isinstance(left, Block) and isinstance(right, Block):
            self._compared = result, (left is right) == (op is ast.Eq)
        return result

    def truth(self, value: Any) -> bool | ir.Expr:
        """Older programs ask with `==` whether two names are one block. Its elements could decide no branch."""
        return self._compared[1] if value is self._compared[0] else super().truth(value)

    def updated(self, name: str, old: Any, value: Any) -> Any:
        """Other names for a computed block keep its old values, so it changes in place only if there are none."""
        if isinstance(old, SlotView) and name == "add":
            self.operate(accumulate, old, value)
            return old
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
    if state().is_unified:
        raise CompileError("an operation has threads or does their work itself, and this one does both", hint=_THREADS)
    add_program(function, role)
    outline().programs[-1].engine = ThreadEngine


def compute(verbose: bool = False, *, kernel: object = None) -> Callable[[Any], None]:
    return functools.partial(_thread, "compute")


def datamovement(verbose: bool = False, *, kernel: object = None) -> Callable[[Any], None]:
    return functools.partial(_thread, "datamovement")


class KernelKind(gaps.Choice):
    COMPUTE, DATA_MOVEMENT = range(2)


class ThreadName(NamedTuple):
    """`ttl.Kernel`, which chooses a thread for `kernel=`. Here a statement's buffers do that."""

    kind: object


def Program(*declared: object) -> Callable[..., None]:
    """Older operations end with `return Program(*threads)(*tensors)`. The decorators have declared the threads."""
    return lambda *tensors: None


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

    def __init__(
        self, function: Callable[..., Any], grid: Any, layouts: dict[str, Layout | None], compares: bool = False
    ) -> None:
        super().__init__(function, grid, Settings())
        self._layouts, self._compares = layouts, compares

    def _trace(self, kinds: dict[str, Any], settings: Settings) -> ir.Kernel:
        kernel = super()._trace(kinds, settings)
        return equal_writes.with_overlaps(kernel) if self._compares else kernel

    def _launches(self, call: inspect.BoundArguments, names: Names, grid: tuple[int, int]) -> Sequence[ir.Launch]:
        for name, value in call.arguments.items():
            if isinstance(value, TensorView):
                layout = self._layouts.get(name) or Layout.TILE
                call.arguments[name] = TensorArgument(value, layout, getattr(torch, value.dtype.name, value.dtype))
        launch = self._completed(call, names, grid)
        return (
            [launch, equal_writes.comparing(self._completed(call, names, grid), names)] if self._compares else [launch]
        )

    def _understood(self, call: inspect.BoundArguments, names: Names, grid: tuple[int, int]) -> _Traced:
        """A trace, made again if it shows that the body has no threads or that lone coordinates are numbers."""
        has_threads = not {"compute", "datamovement"}.isdisjoint(self._function.__code__.co_names)
        found = State(has_threads=has_threads, numbers_nodes=grid[0] == 1)
        while True:
            is_unified, numbers_nodes = found.is_unified, found.numbers_nodes
            try:
                traced = self._traced(call, names, grid, found)
                if numbers_nodes or not found.has_lone_coordinate:
                    return traced
                if not found.asks_for_number:
                    warn(_FIRST_ROW, self._span)
                    return traced
                numbers_nodes = True
            except Error as error:
                is_steered = error.message.startswith(_AT_RUN_TIME) and not has_threads
                is_unified |= error.message == _NOT_IN_A_THREAD or is_steered
                numbers_nodes |= found.has_lone_coordinate and is_unified == found.is_unified
                if (is_unified, numbers_nodes) == (found.is_unified, found.numbers_nodes):
                    raise
            found = State(has_threads=has_threads, is_unified=is_unified, numbers_nodes=numbers_nodes)

    def _completed(self, call: inspect.BoundArguments, names: Names, grid: tuple[int, int]) -> ir.Launch:
        launch, found, routes = self._understood(call, names, grid)
        if found.is_unified:
            launch = replace(launch, programs=tuple(threads.split(launch.programs[0], names)))
        acquires = [s for s in walk.launch_statements(launch) if isinstance(s, ir.Reserve | ir.Wait)]
        found.released |= {s.slot for s in acquires if (s.slot.ring, isinstance(s, ir.Reserve)) in found.by_hand}
        # With nets, only the nodes at their pipes' ends run.
        netted = (
            route for net, channel in found.channels.items() if net not in found.bare for route in routes[channel]
        )
        ends = {core for route in netted for core in route.senders() + route.receivers()}
        active = membership(ends, grid) if ends else ex.TRUE
        programs = []
        for program in launch.programs:
            body = completion.clear_accumulators(completion.add_waits(program.body), found.accumulated, names)
            body = completion.add_releases(body, found.released, names)
            for channel, each in routes.items():
                body = completion.skip_loopback(body, channel, each)
            programs.append(replace(program, body=body if active == ex.TRUE else (ir.If(active, body),)))
        return completion.without_repeats(replace(launch, programs=tuple(programs), pipes=tuple(routes)))

    def _traced(self, call: inspect.BoundArguments, names: Names, grid: tuple[int, int], found: State) -> _Traced:
        routes: dict[ir.Pipe, list[Route]] = {}

        def as_one_thread(engine: Engine) -> None:
            engine.inline(Closure.of(self._function), call.args, call.kwargs)

        def declare() -> None:
            if found.is_unified:
                outline().programs.append(ProgramSource("body", "compute", self._span, as_one_thread, ThreadEngine))
            else:
                self._function(*call.args, **call.kwargs)
            if not outline().programs:
                raise CompileError("this operation has no threads", self._span, _THREADS)
            last = outline().programs[-1]
            emit = last.emit

            def then_note_routes(engine: Engine) -> None:
                emit(engine)
                routes.update({channel: net.routes() for net, channel in found.channels.items()})

            last.emit = then_note_routes

        last_grid.set(grid)
        token = current_state.set(found)
        try:
            (launch,) = trace_launches(declare, names, grid)
        finally:
            current_state.reset(token)
        return launch, found, routes


def _layout_of(value: Any) -> Layout | None:
    """Of a tensor of our ttnn, or of the real one."""
    is_real = type(value).__module__.startswith("ttnn.") and type(value).__name__ == "Tensor"
    return value.layout if isinstance(value, Tensor) else Layout[value.layout.name] if is_real else None


class Operation:
    def __init__(self, function: Callable[..., Any], grid: Any) -> None:
        if not callable(function):
            hint = "It needs its parentheses, as in @ttl.operation(grid=(1, 1))."
            raise CompileError(
                f"@ttl.operation goes on a function, not a {type(function).__name__}", caller_span(), hint
            )
        functools.update_wrapper(self, function)
        self._function, self._grid = function, grid
        self._names = tuple(inspect.signature(function).parameters)
        self._kernels: dict[tuple[object, ...], Launcher] = {}

    def __call__(self, /, *args: Any, **kwargs: Any) -> None:
        if current_state.get():
            current()  # one operation in another is a thread's work
        if "options" not in self._names:
            kwargs.pop("options", None)
        values = (*args, *kwargs.values())
        layouts = list(map(_layout_of, values))
        kernel = self._kernels.get(key := (*layouts, *kwargs))
        if kernel is None:
            by_name = dict(zip((*self._names[: len(args)], *kwargs), layouts, strict=False))
            kernel = self._kernels[key] = Launcher(functools.partial(_OnOneDevice, self._function, self._grid, by_name))
        for device in range(common_mesh(values).num_devices):
            kernel.run(args, kwargs, device)


gaps.check_class(Operation, "ttl.Operation")


def _rows_and_columns(grid: Any) -> tuple[int, int]:
    if not isinstance(grid, tuple | list) or not 1 <= len(grid) <= 2:
        raise CompileError(f'a grid is (x, y), "full" or "auto", not {grid!r}', caller_span())
    columns, rows = (*grid, 1)[:2]
    return rows, columns


def operation(
    grid: str | Sequence[int] | Callable[..., Sequence[int]] | None = "full",
    fp32_dest_acc_en: bool | None = None,
    dst_full_sync_en: bool | None = None,
    *,
    options: str | None = None,
    math_fidelity: str | None = None,
    memory_space: str = "L1",
    tiled: bool = True,
    num_outs: int = 1,
) -> Callable[[Callable[..., Any]], Operation]:
    """`grid` is (x, y), a function of the arguments that gives it, or "full" or "auto" for the mesh's.

    The rest steer TT-Lang's compiler, and change nothing here: arithmetic is in float32, and tensors have layouts.
    """
    if callable(grid):
        return lambda function: Operation(function, lambda *args, **kwargs: _rows_and_columns(grid(*args, **kwargs)))
    size = None if grid in ("full", "auto", None) else _rows_and_columns(grid)
    return lambda function: Operation(function, size)
