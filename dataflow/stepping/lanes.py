"""Runs scalar statements on NumPy arrays, with one lane for each index of a Map and a mask of the live lanes."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, TypeAlias

import numpy as np

from corelane.dataflow import ir
from corelane.dataflow.analysis.dependence import controls, operands
from corelane.dataflow.errors import BoundsError
from corelane.dataflow.ir.dtypes import float8_e4m3fn
from corelane.dataflow.ir.walk import Mode
from corelane.dataflow.stepping import arithmetic, mx_cells
from corelane.dataflow.stepping.events import BoxAccess, Point, Thread, Visit
from corelane.dataflow.stepping.translation import Values
from corelane.dataflow.stepping.wording import IN_RANGE, blaming_statement, failed, place

Array: TypeAlias = Any  # a NumPy array or scalar that broadcasts against the lanes
_Reader = Callable[[ir.Memory, Array], Array]
ALL, NONE = np.True_, np.False_


@dataclass
class _Loop:
    """The lanes that have left the innermost loop, and those that have only left its current iteration."""

    broken: Array = NONE
    continued: Array = NONE


class Lanes(ABC):
    """One statement's evaluation on one thread. A subclass says what the memories hold."""

    def __init__(self, thread: Thread, values: Values, statement: ir.Stmt, touched: list[BoxAccess] | None) -> None:
        """If `touched` is a list, the accesses are appended to it."""
        self.thread, self.statement, self.touched = thread, statement, touched
        self.values: Values = {
            key: arithmetic.typed(value, key.dtype) if isinstance(key, ir.Var) else value
            for key, value in values.items()
        }
        self.shape: Point = ()
        self.loop = _Loop()
        self.follows_iterations = False  # whether accesses get a `visit`

    @abstractmethod
    def array(self, memory: ir.Memory) -> Array:
        """What a memory holds."""

    def values_of(self, memory: ir.Memory, cells: Array) -> Array:
        """What some of the items of that array stand for."""
        return cells

    # Expressions.

    def evaluate(self, root: ir.Expr, mask: Array = ALL) -> Array:
        done: dict[int, tuple[ir.Expr, Array]] = {}  # operands come before their users
        loads: dict[int, tuple[list[Array], Array]] = {}  # those that need a second look: indices, and which are valid

        def visit(node: ir.Expr) -> Array:
            if id(node) in done:
                return done[id(node)][1]
            args = [visit(operand) for operand in operands(node)]
            if isinstance(node, ir.Load):
                array = self.array(node.memory)
                valid = _inside(args, array.shape)
                if self.touched is not None or (valid is not ALL and node.pad is None):
                    loads[id(node)] = args, valid
                value = self._gather(array, args, valid, node, self.values_of)
            elif isinstance(node, ir.Op) and node.name == "scale_of" and isinstance(load := node.args[0], ir.Load):
                array, at = self.array(load.memory), [visit(index) for index in load.indices]
                value = self._gather(array, at, _inside(at, array.shape), load, mx_cells.scales_of)
            else:
                value = self._compute(node, args)
            done[id(node)] = node, value
            return value

        result = visit(root)
        if loads:
            # Both sides of a Where were evaluated. Now find the lanes in which each load really counts.
            live = {id(root): mask}
            for node, _ in reversed(done.values()):
                masks = [live[id(node)]] * len(operands(node))
                if isinstance(node, ir.Where):
                    condition = done[id(node.condition)][1]
                    masks[1:] = masks[0] & condition, masks[0] & ~condition
                for operand, lanes in zip(operands(node), masks, strict=True):
                    live[id(operand)] = live.get(id(operand), NONE) | lanes
            for key, (indices, valid) in loads.items():
                load = done[key][0]
                assert isinstance(load, ir.Load)
                self._access(load.memory, "read", indices, valid, live[key], load.pad is not None)
        return result

    def _gather(self, array: Array, indices: list[Array], valid: Array, node: ir.Load, read: _Reader) -> Array:
        if valid is ALL:
            return read(node.memory, array[tuple(indices)])
        pad = arithmetic.typed(node.pad.value if node.pad else 0, node.dtype)
        if not array.size:
            return pad
        near = (
            np.clip(np.asarray(index, np.int64), 0, size - 1) for index, size in zip(indices, array.shape, strict=True)
        )
        return np.where(valid, read(node.memory, array[tuple(near)]), pad)

    def _compute(self, node: ir.Expr, args: list[Array]) -> Array:
        match node:
            case ir.Var():
                return self.values[node]
            case ir.CoreIndex():
                return np.int64(self.thread.core[node.axis])
            case ir.SlotNumber():
                return np.int64(self.values[node.slot])
        assert not isinstance(node, ir.Load)
        return arithmetic.compute(node, args)

    def _access(
        self, memory: ir.Memory, mode: Mode, indices: list[Array], valid: Array, mask: Array, guarded: bool
    ) -> None:
        shape = self.array(memory).shape
        if not guarded and valid is not ALL and np.any(bad := mask & ~valid):
            at = [int(index[0]) for index in _select(bad, indices)]
            message = f"index {at} is outside `{memory.name}`, whose shape is {shape}\nin {place(self.thread)}"
            error = BoundsError(message, self.statement.span, IN_RANGE)
            raise blaming_statement(error, self.statement, self.thread, f"reaches outside `{memory.name}`")
        if self.touched is not None and np.any(lanes := mask & valid):
            block = self.values[memory] if isinstance(memory, ir.Slot) else -1
            self.touched.append(_recorded(memory, mode, indices, lanes, shape, block))
            if self.follows_iterations:
                iterations, *at = _select(lanes, [np.arange(math.prod(self.shape)).reshape(self.shape), *indices])
                self.touched[-1].visit = Visit(memory, mode, at, iterations, self.statement.span)

    # Statements.

    def run(self, s: ir.Stmt, mask: Array = ALL) -> None:
        if s.span.line:
            self.statement = s
        match s:
            case ir.Assign():
                self._assign(s.var, self.evaluate(s.value, mask), mask)
            case ir.Store() | ir.Atomic():
                self._write(s, mask)
            case ir.Map():
                self.shape = s.shape
                self.values.update(zip(s.indices, np.indices(s.shape, np.int64, sparse=True), strict=True))
                for index in s.indices:
                    self.values[index] = self.values[index].astype(index.dtype.numpy, copy=False)
                if all(s.shape):
                    self._body(s.body, mask)
            case ir.If():
                condition = self.evaluate(s.condition, mask)
                self._body(s.then, mask & condition)
                self._body(s.otherwise, mask & ~condition)
            case ir.For() | ir.While():
                self._repeat(s, mask)
            case ir.Break():
                self.loop.broken = self.loop.broken | mask
            case ir.Continue():
                self.loop.continued = self.loop.continued | mask
            case ir.Check():
                if np.any(bad := mask & ~self.evaluate(s.condition, mask)):
                    numbers = [int(v[0]) for v in _select(bad, [self.evaluate(value, bad) for value in s.values])]
                    raise failed(replace(s, span=self.statement.span), self.thread, *numbers)
            case _:
                raise AssertionError(f"a Map cannot hold a {type(s).__name__}")

    def _body(self, body: ir.Body, mask: Array) -> None:
        for statement in body:
            if self.loop.broken is not NONE or self.loop.continued is not NONE:
                mask = mask & ~(self.loop.broken | self.loop.continued)
            if not mask.any():
                return
            self.run(statement, ALL if mask.all() else mask)

    def _assign(self, var: ir.Var, value: Array, mask: Array) -> None:
        self.values[var] = value if mask is ALL else np.where(mask, value, self.values[var])

    def _repeat(self, s: ir.For | ir.While, mask: Array) -> None:
        outer = self.loop
        if isinstance(s, ir.For):
            at, stop, step = (np.asarray(self.evaluate(node, mask), np.int64) for node in controls(s))
            rising = not isinstance(s.step, ir.Const) or s.step.value > 0
            if rising and np.any(mask & (step <= 0)):
                message = f"a loop's step must be positive\nin {place(self.thread)}"
                error = BoundsError(message, self.statement.span, IN_RANGE)
                raise blaming_statement(error, self.statement, self.thread, "takes a step that is not positive")
        while True:
            if isinstance(s, ir.While):
                mask = mask & self.evaluate(s.condition, mask)
            else:
                mask = mask & (at < stop if rising else at > stop)
                self._assign(s.var, at.astype(s.var.dtype.numpy), ALL if mask.all() else mask)
                at = np.where((at + step > at) == rising, at + step, stop)  # it does not wrap
            if not mask.any():
                break
            self.loop = _Loop()
            self._body(s.body, mask)
            mask = mask & ~self.loop.broken
        self.loop = outer

    def _write(self, s: ir.Store | ir.Atomic, mask: Array) -> None:
        indices = [self.evaluate(index, mask) for index in s.indices]
        value, array = self.evaluate(s.value, mask), self.array(s.memory)
        valid = _inside(indices, array.shape)
        if isinstance(s, ir.Store):
            self._access(s.memory, "write", indices, valid, mask, s.guarded)
            if isinstance(s.value, ir.Op) and s.value.name == "under_scale":
                cells = mx_cells.under_scales(s.memory, value, self.evaluate(s.value.args[1], mask))
            else:
                cells = self.cells_of(s, indices, value)
            self.store(array, indices, cells, mask & valid)
        else:
            self._access(s.memory, "atomic", indices, valid, mask, True)
            old = self.atomic(s, array, indices, value, np.broadcast_to(mask & valid, self.shape))
            if s.old is not None:
                self._assign(s.old, old, mask)

    def cells_of(self, s: ir.Store, indices: list[Array], value: Array) -> Array:
        """What a store leaves in its memory's array."""
        return value

    def store(self, array: Array, indices: list[Array], value: Array, lanes: Array) -> None:
        if not indices:
            array, indices = array[None], [np.int64(0)]
        *at, value = np.broadcast_arrays(*indices, value) if lanes.all() else _select(lanes, [*indices, value])
        array[tuple(at)] = value

    def atomic(self, s: ir.Atomic, array: Array, indices: list[Array], value: Array, lanes: Array) -> Array:
        """Do the lanes one after another, and give the values that they found."""
        if not indices:
            array, indices = array[None], [np.int64(0)]
        *at, value = _select(lanes, [*indices, value])
        old = np.zeros(self.shape, array.dtype)
        dtype = s.memory.dtype
        if s.op != "exchange" and s.old is None and dtype is not float8_e4m3fn:  # NumPy's does not saturate
            arithmetic.UFUNCS[s.op].at(array, tuple(at), value)
            return old
        found = np.empty_like(value)
        for n, element in enumerate(zip(*at, strict=True)):
            found[n] = array[element]
            if s.op == "exchange":
                array[element] = value[n]
            else:
                wide = (arithmetic.cast(operand[n], dtype, dtype.widened) for operand in (found, value))
                array[element] = arithmetic.cast(arithmetic.apply(s.op, *wide), dtype.widened, dtype)
        old[lanes] = found if self.shape or len(found) else 0
        return old


class _Probing(Lanes):
    bounds: Point

    def array(self, memory: ir.Memory) -> Array:
        return np.broadcast_to(NONE, self.bounds)

    def store(self, array: Array, indices: list[Array], value: Array, lanes: Array) -> None:
        """Only the place is of interest, and that has been recorded."""


def probed_elements(access: BoxAccess) -> Array:
    """The sorted positions of all elements that the access's statement touches in its memory and mode."""
    statement, values, thread = access.probe
    touched: list[BoxAccess] = []
    lanes = _Probing(thread, values, statement, touched)
    lanes.bounds = access.bounds
    with np.errstate(all="ignore"):
        lanes.run(statement)
    return np.unique(np.concatenate([np.zeros(0, np.int64), *map(elements_of, touched)]))


def elements_of(access: BoxAccess) -> Array:
    """The sorted row-major positions of the elements touched."""
    if access.elements is not None or not access.bounds:
        return np.zeros(1, np.int64) if access.elements is None else access.elements
    return np.ravel_multi_index(np.ix_(*map(np.arange, *access.box())), access.bounds).ravel()


def _inside(indices: Sequence[Array], shape: Point) -> Array:
    """The lanes whose indices are in range. ALL itself, if that is all of them."""
    tests = [(index >= 0) & (index < size) for index, size in zip(indices, shape, strict=True)]
    return reduce(np.logical_and, [test for test in tests if not test.all()] or [ALL])


def _select(lanes: Array, arrays: Sequence[Array]) -> list[Array]:
    """Each array's values in these lanes, flattened."""
    lanes, *spread = np.broadcast_arrays(lanes, *arrays)
    return [array[lanes] for array in spread]


def _recorded(memory: ir.Memory, mode: Mode, indices: list[Array], lanes: Array, shape: Point, block: int) -> BoxAccess:
    at = _select(lanes, indices)
    origin = tuple(int(index.min()) for index in at)
    extents = tuple(int(index.max()) - first + 1 for index, first in zip(at, origin, strict=True))
    access = BoxAccess(memory, mode, origin, extents, shape, block)
    if any(extent > 1 for extent in extents):
        elements = np.ravel_multi_index([index.astype(np.int64) for index in at], shape)
        if not (elements[1:] > elements[:-1]).all():
            elements = np.unique(elements)
        if len(elements) < np.prod(extents):
            access.elements = elements
    return access
