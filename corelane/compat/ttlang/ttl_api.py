"""The early dialect's decorators and functions, as `from ttlang.ttl_api import *` gives them."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial
from types import FunctionType
from typing import Any, Literal

from corelane.compat import gaps
from corelane.compat.ttlang.releases import release_at_loop_ends
from corelane.compat.ttlang.threads import CircularBuffer, Resident, Semaphore, ThreadEngine, rectangle
from corelane.dataflow import ir
from corelane.dataflow.errors import ArgumentError, CompileError, Span
from corelane.dataflow.frontend.engine.builder import caller_span
from corelane.dataflow.frontend.engine.frames import Closure
from corelane.dataflow.frontend.engine.merging import Handle
from corelane.dataflow.frontend.engine.values import Scalar, Symbol, describe
from corelane.dataflow.frontend.explicit import movement
from corelane.dataflow.frontend.explicit.declarations import ProgramSource, outline, trace_launches
from corelane.dataflow.frontend.explicit.functions import as_grid
from corelane.dataflow.frontend.explicit.tensors import TensorBlock, TensorView
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir.names import Names
from corelane.kernels.explicit import Kernel
from corelane.runtime.driver.session import Settings

__all__ = [
    "CircularBuffer",
    "Program",
    "Semaphore",
    "Stream",
    "TensorAccessor",
    "compute",
    "core_index",
    "datamovement",
    "dma",
    "pykernel_gen",
]
__getattr__ = gaps.absent(__name__)


class TensorAccessor(Symbol):
    """A tensor whose indices count blocks."""

    def __init__(self, tensor: object) -> None:
        if not isinstance(tensor, TensorView):
            raise CompileError(f"expected one of the kernel's tensors, not {describe(tensor)}", caller_span())
        self._tensor = tensor

    def __getitem__(self, key: object) -> TensorBlock:
        return self._tensor.block(*key if isinstance(key, tuple) else (key,))


Stream = TensorAccessor


def core_index(axis: int) -> Scalar:
    if axis not in (0, 1):
        raise CompileError(f"a core's axis is 0 (its row) or 1 (its column), not {axis!r}", caller_span())
    return Scalar(ir.CoreIndex(axis))


def dma(source: object, destination: object, core: object = None, mcast: object = None) -> Handle:
    return movement.copy(source, destination, to=rectangle(core, mcast))


@dataclass(frozen=True)
class Thread:
    role: Literal["compute", "datamovement"]
    function: FunctionType

    @property
    def span(self) -> Span:
        return Span(self.function.__code__.co_filename, Closure.of(self.function).node.lineno)

    def parameters(self, kind: type) -> list[str]:
        """The names of the parameters that are annotated with this class."""
        found = []
        for name, parameter in inspect.signature(self.function).parameters.items():
            spelled = str(getattr(parameter.annotation, "__name__", parameter.annotation)).rpartition(".")[2]
            if spelled not in ("CircularBuffer", "Semaphore"):
                raise CompileError(f"`{name}` must be annotated as a CircularBuffer or a Semaphore", self.span)
            found += [name] if spelled == kind.__name__ else []
        return found


_declared: ContextVar[list[Thread]] = ContextVar("threads")  # by the kernel that is being traced


def _thread(role: Literal["compute", "datamovement"], function: FunctionType) -> Thread:
    _declared.get([]).append(thread := Thread(role, function))
    return thread


def compute() -> Callable[[FunctionType], Thread]:
    return partial(_thread, "compute")


def datamovement() -> Callable[[FunctionType], Thread]:
    return partial(_thread, "datamovement")


class Program:
    """A kernel's threads. Calling it names the tensors that their buffers belong to."""

    def __init__(self, *threads: object) -> None:
        self.threads = [thread for thread in threads if isinstance(thread, Thread)]
        self.tensors: Sequence[Any] = ()
        if len(self.threads) != len(threads) or not threads:
            raise CompileError("a Program takes functions marked @compute() or @datamovement()", caller_span())

    def __call__(self, *tensors: object) -> Program:
        if not all(isinstance(tensor, TensorView) for tensor in tensors):
            raise CompileError("a Program is called with the kernel's tensors", caller_span())
        self.tensors = tensors
        return self


class _Assembly:
    """Declares a Program's buffers, semaphores and threads."""

    def __init__(self, program: Program, factors: Sequence[tuple[int, int]], span: Span) -> None:
        threads, self._factors = program.threads, factors
        names = max((thread.parameters(CircularBuffer) for thread in threads), key=len)
        if not len(names) <= len(program.tensors) == len(factors):
            counts = f"{len(names)} buffers, {len(program.tensors)} tensors and {len(factors)} block factors"
            raise CompileError(f"each buffer needs a tensor, and each tensor its factors, but there are {counts}", span)
        self._buffers = [
            CircularBuffer(tensor, _block_shape(tensor, pair), name)
            for name, tensor, pair in zip(names, program.tensors, factors, strict=False)
        ]
        counters = max((thread.parameters(Semaphore) for thread in threads), key=len)
        self._semaphores = [Semaphore(name) for name in counters]
        self._output = self._buffers[-1] if len(names) == len(program.tensors) else None
        self._resident: Resident | None = None

        def declare(name: str, role: Any, where: Span, emit: Callable[[Any], None]) -> None:
            outline().programs.append(ProgramSource(name, role, where, emit, ThreadEngine))

        # The movers are compiled first, since the output is resident if they leave it alone.
        movers = [thread for thread in threads if thread.role == "datamovement"]
        self._computes = len(movers) < len(threads)
        for thread in movers:
            declare(
                thread.function.__name__, thread.role, thread.span, partial(self._move, thread, thread is movers[-1])
            )
        if not movers:
            declare("write_back", "datamovement", span, partial(self._move, None, True))
        for thread in threads:
            if thread.role == "compute":
                declare(thread.function.__name__, thread.role, thread.span, partial(self._compute, thread))

    def _run(self, thread: Thread, engine: ThreadEngine) -> None:
        buffers = zip(thread.parameters(CircularBuffer), self._buffers, strict=False)
        semaphores = zip(thread.parameters(Semaphore), self._semaphores, strict=False)
        engine.inline(Closure.of(thread.function), (), dict([*buffers, *semaphores]))

    def _move(self, thread: Thread | None, last: bool, engine: ThreadEngine) -> None:
        if thread:
            with engine.builder.when(ex.TRUE):  # which releases its slots before it waits for the output
                self._run(thread, engine)
        if last and self._computes and self._output and not self._output.used:
            self._resident = self._output.resident = Resident(self._output, self._factors[-1])
            self._resident.write_back()

    def _compute(self, thread: Thread, engine: ThreadEngine) -> None:
        engine.resident = self._resident
        with self._resident.held() if self._resident else nullcontext():
            self._run(thread, engine)

    def completed(self, program: ir.Program, names: Names) -> ir.Program:
        """A compiled thread, with the releases and the accumulation that the dialect leaves unsaid."""
        body = release_at_loop_ends(program.body, names, self._resident.node if self._resident else None)
        return replace(program, body=self._resident.products.resolved(body) if self._resident else body)


def _block_shape(tensor: TensorView, factors: tuple[int, int]) -> tuple[int, int]:
    grid = outline().grid
    high, wide = grid[0] * factors[0], grid[1] * factors[1]
    if tensor.ndim != 2 or 0 in tensor.shape or tensor.shape[0] % high or tensor.shape[1] % wide:
        raise ArgumentError(
            f"`{tensor.tensor.name}` of shape {tensor.shape} does not divide into {high} x {wide} blocks",
            hint=f"That is the grid {grid} times its block factors {factors}.",
        )
    return tensor.shape[0] // high, tensor.shape[1] // wide


class _EarlyKernel(Kernel):
    def __init__(self, function: Callable[..., Any], grid: Any, block_factors: Any) -> None:
        self._block_factors = block_factors
        if callable(grid):
            super().__init__(function, lambda *args, **_: grid(*_tensors(args)), Settings())
        else:
            super().__init__(function, grid, Settings())

    def _sources(self) -> Sequence[object]:
        return [*super()._sources(), self._block_factors]

    def _launches(self, call: inspect.BoundArguments, names: Names, grid: tuple[int, int]) -> Sequence[ir.Launch]:
        tensors, factors = _tensors(call.args), self._block_factors
        factors = factors(*tensors) if callable(factors) else factors or [(1, 1)] * len(tensors)
        if not isinstance(factors, Sequence) or not all(isinstance(pair, Sequence) for pair in factors):
            raise CompileError(f"`block_factors` has (rows, columns) for each tensor, and is {factors!r}", self._span)
        for name, value in (("block_factors", factors), ("grid", grid)):
            if name in call.arguments:
                call.arguments[name] = value
        assembly: list[_Assembly] = []

        def declare() -> None:
            token = _declared.set(threads := list[Thread]())
            try:
                program = self._function(*call.args, **call.kwargs)
            finally:
                _declared.reset(token)
            if program is None and threads:  # its last versions left this out
                program = Program(*threads)(*tensors)
            if not isinstance(program, Program) or not program.tensors:
                raise CompileError("the kernel must end with `return Program(threads)(tensors)`", self._span)
            assembly.append(_Assembly(program, [as_grid(pair) for pair in factors], self._span))

        (launch,) = trace_launches(declare, names, grid)
        return [replace(launch, programs=tuple(assembly[0].completed(each, names) for each in launch.programs))]


def _tensors(args: Sequence[object]) -> list[TensorView]:
    return [arg for arg in args if isinstance(arg, TensorView)]


def pykernel_gen(
    grid: Any = None,
    block_factors: Any = None,
    *,
    memory_space: str = "L1",
    tiled: bool = True,
    num_outs: int = 1,
    kernel_source_dir: object = None,
    kernel_source_mode: object = None,
) -> Callable[[Callable[..., Any]], Kernel]:
    """Make a function a kernel. Only `grid` and `block_factors` shape what it computes."""
    if num_outs != 1:
        raise CompileError("a kernel in this dialect has one output, its last tensor", caller_span())
    return lambda function: _EarlyKernel(function, grid, block_factors)
