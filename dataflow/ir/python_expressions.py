"""The IR's expressions and regions as Python in the explicit language, with the same types and so the same bits."""

from __future__ import annotations

import keyword
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from typing import assert_never

from corelane.dataflow import ir
from corelane.dataflow.errors import CompileError
from corelane.dataflow.ir import affine, walk
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir.dtypes import DType, bool_, float64, int64
from corelane.dataflow.ir.operations import OPERATIONS

CHOICE, OR, AND, NOT, COMPARE, UNARY, POWER, ATOM = 0, 1, 2, 3, 4, 11, 12, 13  # Python's precedences
_BINARY = {"|": 5, "^": 6, "&": 7, "<<": 8, ">>": 8, "+": 9, "-": 9, "*": 10, "/": 10, "//": 10, "%": 10}
_RESERVED = (*keyword.kwlist, "cl", "math", "np", "abs", "max", "min", "print", "range")


class PythonNames:
    """The Python names of declarations and variables. A suffix that only made a name unique in the IR is dropped."""

    def __init__(self, outer: PythonNames | None = None) -> None:
        self.names: dict[object, str] = dict(outer.names) if outer else {}

    def declare(self, thing: object, wish: str, keep_suffix: bool = False) -> str:
        stem = re.sub(r"\W", "_", wish if keep_suffix else re.sub(r"(_\d+)+$", "", wish))
        stem = stem if stem.isidentifier() else f"_{stem}"
        taken = {*self.names.values(), *_RESERVED}
        self.names[thing] = next(name for n in count(1) if (name := stem if n == 1 else f"{stem}_{n}") not in taken)
        return self.names[thing]

    def __getitem__(self, thing: ir.Named | ir.Var | ir.CoreIndex) -> str:
        if thing in self.names:
            return self.names[thing]
        return self.declare(thing, ("row", "column")[thing.axis] if isinstance(thing, ir.CoreIndex) else thing.name)

    @contextmanager
    def loop(self, indices: Sequence[ir.Var]) -> Iterator[str]:
        """Name a loop's indices, for as long as the loop lasts."""
        fresh = [index for index in indices if index not in self.names]
        yield ", ".join(self[index] for index in indices)
        for index in fresh:
            del self.names[index]


def dtype_name(dtype: DType) -> str:
    return "cl.bool_" if dtype is bool_ else f"cl.{dtype}"


def literal(node: ir.Const) -> str:
    """The shortest Python number that becomes this constant."""
    value = node.value
    if not isinstance(value, float):
        return repr(value)
    if not math.isfinite(value):
        return "math.nan" if math.isnan(value) else "math.inf" if value > 0 else "-math.inf"
    nearby = (float(f"{value:.{digits}g}") for digits in range(1, 18 if node.dtype is not float64 else 0))
    return repr(next((near for near in nearby if ex.const(near, node.dtype).value == value), value))


def listed(parts: Iterable[object]) -> str:
    """A tuple."""
    texts = list(map(str, parts))
    return f"({texts[0]},)" if len(texts) == 1 else f"({', '.join(texts)})"


class Expressions:
    def __init__(self, scope: PythonNames, constants: Iterable[ir.Var] = ()) -> None:
        self.scope = scope
        self.blocks: dict[ir.Load, str] = {}  # loads that stand for whole blocks, while a Map is written without a loop
        self._constants = set(constants)  # variables that Python may hold as plain numbers

    def __call__(self, node: ir.Expr, within: int = CHOICE) -> str:
        """A constant comes out as a bare number, which takes the type of whatever it meets."""
        text, precedence = self._spelled(node)
        return f"({text})" if precedence < within else text

    def typed(self, node: ir.Expr, within: int = CHOICE) -> str:
        """The expression where nothing else gives it a type."""
        if isinstance(node, ir.Const) and node.dtype not in (int64, bool_):
            return f"cl.cast({literal(node)}, {dtype_name(node.dtype)})"
        return self(node, within)

    def _operands(self, nodes: Sequence[ir.Expr], within: Sequence[int]) -> list[str]:
        bare = all(isinstance(node, ir.Const) for node in nodes)
        return [(self.typed if bare else self)(node, level) for node, level in zip(nodes, within, strict=False)]

    def _spelled(self, node: ir.Expr) -> tuple[str, int]:
        match node:
            case ir.Const():
                text = literal(node)
                return text, UNARY if text.startswith("-") else ATOM
            case ir.Var() | ir.CoreIndex():
                return self.scope[node], ATOM
            case ir.SlotNumber():
                raise CompileError("the explicit language has no spelling for a slot's number", node.slot.span)
            case ir.Op():
                return self._operation(node)
            case ir.Where():
                return self._choice(node)
            case ir.Cast():
                return f"cl.{'bit' * node.bitwise}cast({self.typed(node.value)}, {dtype_name(node.dtype)})", ATOM
            case ir.Load():
                return self._load(node)
            case _:
                assert_never(node)

    def _operation(self, node: ir.Op) -> tuple[str, int]:
        name, symbol = node.name, OPERATIONS[node.name].symbol
        if node.dtype is bool_ and not self.blocks and name in ("and", "or", "not"):
            level = {"or": OR, "and": AND, "not": NOT}[name]
            parts = [self(arg, level) for arg in node.args]
            return f"not {parts[0]}" if name == "not" else f" {name} ".join(parts), level
        if not symbol:
            if name in ("min", "max") and self.blocks:
                name = f"cl.{name}imum"
            elif name not in ("min", "max", "abs"):
                name = f"cl.math.{name}"
            return f"{name}({', '.join(self._operands(node.args, (CHOICE, CHOICE)))})", ATOM
        if len(node.args) == 1:
            return symbol + self.typed(node.args[0], POWER), UNARY
        level = COMPARE if OPERATIONS[name].gives_bool else _BINARY.get(symbol, POWER)
        sides = {COMPARE: (COMPARE + 1, COMPARE + 1), POWER: (ATOM, ATOM)}.get(level, (level, level + 1))
        return f" {symbol} ".join(self._operands(node.args, sides)), level

    def _choice(self, node: ir.Where) -> tuple[str, int]:
        if node.dtype is bool_ and not self.blocks and node.otherwise == ex.FALSE:
            return f"{self(node.condition, AND)} and {self(node.then, AND)}", AND
        if node.dtype is bool_ and not self.blocks and node.then == ex.TRUE:
            return f"{self(node.condition, OR)} or {self(node.otherwise, OR)}", OR
        then, otherwise = self._operands((node.then, node.otherwise), (OR, OR))
        if self.blocks:
            return f"cl.where({self(node.condition)}, {then}, {otherwise})", ATOM
        return f"{then} if {self(node.condition, OR)} else {otherwise}", CHOICE

    def _load(self, node: ir.Load) -> tuple[str, int]:
        if node in self.blocks:
            return self.blocks[node], ATOM
        if isinstance(node.memory, ir.Tensor):
            padded = node.pad is not None and literal(node.pad) != literal(ex.const(0, node.dtype))
            if padded or self._may_be_negative(node.indices):
                parts = [*map(self, node.indices), *([f"pad={literal(node.pad)}"] if padded and node.pad else [])]
                return f"{self.scope[node.memory]}.get({', '.join(parts)})", ATOM
        elif node.pad is not None:
            plain = ir.Load(node.memory, node.indices)
            return self._spelled(ex.where(ex.inside(node.indices, node.memory.shape), plain, node.pad))
        return self.element(node.memory, node.indices), ATOM

    def _may_be_negative(self, indices: Sequence[ir.Expr]) -> bool:
        """Whether an index may be a negative Python number, which a tensor's subscript refuses."""
        negative = any(isinstance(at, ir.Const) and at.value < 0 for at in indices)
        return negative or any(used and used <= self._constants for used in map(walk.variables, indices))

    def element(self, memory: ir.Memory, indices: Sequence[ir.Expr]) -> str:
        return f"{self.scope[memory]}[{', '.join(map(self, indices)) or '()'}]"

    def local(self, region: ir.Region) -> str:
        """A view of a buffer or slot, with the region's own dimensions."""
        name, sizes = self.scope[region.memory], dict(zip(region.axes, region.shape, strict=True))
        if region.origin and not sizes:
            return f"{self.local(_with_last_axis(region))}.reshape(())"
        parts = []
        for axis, (at, whole) in enumerate(zip(region.origin, region.memory.shape, strict=True)):
            if axis not in sizes:
                parts.append(self(at))
            elif at == ex.ZERO:
                parts.append(":" if sizes[axis] == whole else f":{sizes[axis]}")
            else:
                gap = "" if isinstance(at, ir.Const) else " "
                parts.append(f"{self(at, OR)}{gap}:{gap}{self(ex.add(at, sizes[axis]), OR)}")
        view = name if set(parts) <= {":"} else f"{name}[{', '.join(parts)}]"
        return view if list(region.axes) == sorted(region.axes) else f"{view}.T"

    def end(self, region: ir.Region) -> str:
        """One end of a copy. A tensor's takes its shape from the other."""
        region = region if region.shape or not region.origin else _with_last_axis(region)
        if not isinstance(region.memory, ir.Tensor):
            return self.local(region)
        name, rank = self.scope[region.memory], len(region.origin)
        kept: Sequence[int] = range(rank)
        if list(region.axes) != list(range(rank - len(region.axes), rank)):
            kept = region.axes
            name += f"[{', '.join(':' if axis in kept else self(at) for axis, at in enumerate(region.origin))}]"
        blocks = [affine.quotient(region.origin[axis], region.extents[axis]) for axis in kept]
        if None in blocks:
            return f"{name}.at({', '.join(self(region.origin[axis]) for axis in kept)})"
        return f"{name}.block({', '.join(self(index) for index in blocks if index is not None)})"

    def cores(self, node: ir.Cores) -> str:
        stretches = ((node.row, node.rows), (node.column, node.columns))
        return listed(self(at) if n == ex.ONE else f"range({self(at)}, {self(ex.add(at, n))})" for at, n in stretches)


def _with_last_axis(region: ir.Region) -> ir.Region:
    """A single element as a box of size 1, since indexing every axis gives a number and not a view."""
    return ir.Region(region.memory, region.origin, (1,), (len(region.origin) - 1,))
