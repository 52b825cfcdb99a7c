"""The state of one tile program's trace: its launches so far, and what is known about its variables."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from corelane.dataflow import ir
from corelane.dataflow.errors import CompileError
from corelane.dataflow.frontend.engine.builder import Builder, NeedsConstant, caller_span, shallow, tracing
from corelane.dataflow.frontend.tile.lockstep import Threads
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import walk
from corelane.dataflow.ir.dtypes import int64
from corelane.dataflow.ir.names import Names
from corelane.dataflow.ir.tile import TileLaunch


class TileBuilder(Builder):
    """Statements belong inside a `T.Kernel`. Outside one, scalars stay formulas of the kernel's parameters."""

    def __init__(self, names: Names, taken: dict[int, object]) -> None:
        super().__init__(names, taken)
        self.launches: list[TileLaunch] = []
        self.signature: Any = None
        self.wide: set[ir.Var] = set()  # int64 because the user said so, and not because indices are
        self.pads: dict[ir.Memory, ir.Const] = {}  # what a read outside a tensor gives
        self.blocks: tuple[ir.Var, ...] = ()  # of the open launch
        self.extents: tuple[ir.Expr, ...] = ()
        self.threads = Threads()
        self.layouts: dict[ir.Memory, Any] = {}  # what an adapter knows of the buffers' layouts
        self.rewrites: list[Callable[[ir.Body], ir.Body]] = []  # an adapter's, for the open launch's body
        self.grid: tuple[int, int] | None = None  # the mesh's, once the program depends on that
        self.guessed = False  # that grid is only the default, since no target is known yet
        self.unrolling = False  # a serial loop's index is a Python int for now
        self._outer: list[list[ir.Stmt]] | None = None
        self._checks: list[ir.Stmt] = []

    @property
    def in_launch(self) -> bool:
        return self._outer is not None

    @property
    def can_emit(self) -> bool:
        return self.in_launch

    def flattened(self, statements: list[ir.Stmt]) -> ir.Body:
        """Statements as they will finally be, with their holes filled."""
        outer, self._bodies = self._bodies, [statements]
        try:
            return self.finish()
        finally:
            self._bodies = outer

    def open_launch(self, blocks: tuple[ir.Var, ...], extents: tuple[ir.Expr, ...]) -> None:
        self.blocks, self.extents = blocks, extents
        self._outer, self._bodies, self._checks = self._bodies, [self._checks], []

    def close_launch(self, kind: type[TileLaunch] = TileLaunch) -> TileLaunch:
        assert self._outer is not None
        body = self.finish()
        while self.rewrites:
            body = self.rewrites.pop()(body)
        launch = kind(self.blocks, self.extents, body, span=self.span)
        self._bodies, self._outer, self.pads = self._outer, None, {}
        return launch

    def emit(self, statement: ir.Stmt) -> None:
        if self.in_launch:
            super().emit(statement)
        elif isinstance(statement, ir.Check) and self.engine.is_unconditional:
            with self.nested(self._checks):  # the next launch makes it
                super().emit(statement)
        else:
            raise NeedsConstant("this happens at run time, so it belongs inside `with T.Kernel(...)`")

    def define(self, value: ir.Expr, name: str) -> ir.Expr:
        if not self.in_launch and not self.splitter.measure(value).reads:
            return value
        value = self.splitter.split(value)
        if isinstance(value, ir.Const) or (isinstance(value, ir.Var) and value not in self.mutable):
            return value
        var = ir.Var(self.names.fresh(name), value.dtype)
        self.emit(ir.Assign(var, value))
        if self.is_steady(value):
            self.definitions[var] = len(self.definitions), value
        if self.is_wide(value):
            self.wide.add(var)
        return var

    def is_wide(self, value: ir.Expr) -> bool:
        """Whether TileLang too would call this int64. Its indices are int32, and ours are not."""
        if value.dtype is not int64 or isinstance(value, ir.Const):
            return isinstance(value, ir.Const) and value.dtype is int64 and not -(2**31) <= value.value < 2**31
        if isinstance(value, ir.Op | ir.Where):
            return any(map(self.is_wide, walk.operands(value)))
        return isinstance(value, ir.Load) or value in self.wide


def program() -> TileBuilder:
    builder = tracing()
    if not isinstance(builder, TileBuilder):
        raise CompileError(
            "this belongs inside a tile program", caller_span(), "Use it in a function marked @T.prim_func or @jit."
        )
    return builder


def marked_wide(value: ir.Expr) -> ir.Expr:
    """The value, remembered as one that the user made int64."""
    builder = tracing()
    if not isinstance(builder, TileBuilder) or not builder.in_launch or not builder.is_steady(value := shallow(value)):
        return value
    if ex.constant(value) is not None or builder.is_wide(value):
        return value
    var = ir.Var(builder.names.fresh("wide"))
    builder.emit(ir.Assign(var, value))
    builder.definitions[var] = len(builder.definitions), value
    builder.wide.add(var)
    return var
