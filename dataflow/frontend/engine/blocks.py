"""Blocks: arrays in a core's memory, lazy expressions over them, and the statements that store those."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any, NoReturn

from corelane.dataflow import ir
from corelane.dataflow.errors import BoundsError, CompileError, ProtocolError
from corelane.dataflow.frontend.engine import promotion, selection
from corelane.dataflow.frontend.engine.builder import caller_span, current, shallow
from corelane.dataflow.frontend.engine.indexing import Pick, check_in_slice, parse_key
from corelane.dataflow.frontend.engine.loops import Range
from corelane.dataflow.frontend.engine.values import (
    Operand,
    Scalar,
    apply,
    as_axis,
    as_number,
    as_shape,
    broadcast_element,
    broadcast_shape,
    chained,
    describe,
    kept,
    storable,
)
from corelane.dataflow.ir import dtypes, walk
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir.dtypes import DType

Axes = int | Sequence[int] | None


def _in_place(operation: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    def method(self: View, other: object) -> View:
        result = operation(self, other)
        if promotion.category(result.dtype) > promotion.category(self.dtype):
            raise CompileError(f"a {result.dtype} result does not go into {describe(self)} in place", hint="Cast it.")
        self.store(result)
        return self

    return method


def _listed(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """Sizes or axes, given one by one or as one sequence."""
    return tuple(arguments[0]) if len(arguments) == 1 and isinstance(arguments[0], tuple | list) else arguments


class Block(Operand):
    """An array on one core."""

    def __repr__(self) -> str:
        return f"<{describe(self)}>"

    def derived(self, shape: tuple[int, ...], dtype: DType, at: Callable[[Sequence[ir.Expr]], ir.Expr]) -> Block:
        return Lazy(shape, dtype, at)

    def bound(self, name: str) -> View:
        return self.stored(name)

    def stored(self, name: str = "block") -> View:
        """The values, in memory."""
        view = allocate(self.shape, self.dtype, name)
        view.store(self)
        return view

    def astype(self, dtype: object) -> Any:
        if not (wanted := dtypes.as_dtype(dtype)).is_packed:
            return super().astype(wanted)
        view = allocate(self.shape, wanted, "packed")
        view.store(self)
        return view

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __copy__(self, memo: object = None) -> View:
        return Block.stored(self)

    __deepcopy__ = __copy__

    def __array__(self, *args: object, **kwargs: object) -> NoReturn:
        """Without this, NumPy would take the block apart and trace its elements one by one."""
        hint = "Use the block's own methods, or the language's functions."
        raise CompileError(f"NumPy cannot work on {describe(self)}, whose values exist only at run time", hint=hint)

    def __iter__(self) -> Iterator[Any]:
        return map(self.stored().__getitem__, range(len(self)))

    def __getitem__(self, key: object) -> Any:
        picks = parse_key(key, self.shape)
        result = self.picked(picks)
        return result if result.shape or key is Ellipsis else kept(Scalar(result.element(())))

    def __setitem__(self, key: object, value: object) -> None:
        raise CompileError("this writes to a temporary block", hint="A computed, cast or reshaped block is a copy.")

    def picked(self, picks: Sequence[Pick]) -> Block:
        return self.stored().picked(picks)

    def rearranged(self, shape: tuple[int, ...], sources: Sequence[int | None]) -> Block:
        """A block whose dimension d runs along this one's `sources[d]`. None repeats; what is left out stays at 0."""

        def at(indices: Sequence[ir.Expr]) -> ir.Expr:
            chosen = dict(zip(sources, indices, strict=True))
            return self.element([chosen.get(d, ex.ZERO) for d in range(self.ndim)])

        return chained(Lazy(shape, self.dtype, at), self.depth + 1)

    def transpose(self, *given: Any) -> Block:
        """Permute the dimensions; by default, swap the last two."""
        axes = _listed(given)
        order = [self._axis(axis) for axis in axes] or [*range(self.ndim - 2), *reversed(range(self.ndim)[-2:])]
        if sorted(order) != list(range(self.ndim)):
            raise CompileError(f"{axes} is no permutation of the dimensions of {describe(self)}")
        return self.rearranged(tuple(self.shape[d] for d in order), order)

    @property
    def T(self) -> Block:
        return self.transpose()

    def broadcast_to(self, shape: object) -> Block:
        wanted = as_shape(shape)
        if broadcast_shape(wanted, self.shape) != wanted:
            raise CompileError(f"cannot broadcast {describe(self)} to {wanted}")
        extra = len(wanted) - self.ndim
        sources = [d - extra if d >= extra and self.shape[d - extra] == size else None for d, size in enumerate(wanted)]
        return self.rearranged(wanted, sources)

    def reshape(self, *shape: Any) -> Block:
        """The same elements in row-major order, as a value."""
        sizes = _listed(shape)
        known = [size for size in sizes if as_number(size) != -1]
        if len(known) == len(sizes) - 1:
            rest = max(math.prod(self.shape) // math.prod(as_shape(known)), 1)
            sizes = tuple(rest if size == -1 else size for size in sizes)
        wanted = as_shape(sizes)
        if math.prod(wanted) != math.prod(self.shape):
            raise CompileError(f"cannot reshape {describe(self)} to {wanted}")
        if [n for n in wanted if n != 1] == [n for n in self.shape if n != 1]:
            long = iter(d for d, size in enumerate(self.shape) if size != 1)
            return self.rearranged(wanted, [None if size == 1 else next(long) for size in wanted])

        def at(indices: Sequence[ir.Expr]) -> ir.Expr:
            flat = ex.flattened(indices, wanted)
            steps = [math.prod(self.shape[d + 1 :]) for d in range(self.ndim)]
            return self.element([ex.mod(ex.floordiv(flat, s), n) for s, n in zip(steps, self.shape, strict=True)])

        return kept(chained(Lazy(wanted, self.dtype, at), self.depth + 12))  # each multiplies the indices' size

    def __matmul__(self, other: object) -> Block:
        return kept(Product(self, other))

    def __add__(self, other: object) -> Any:
        return other + self if isinstance(other, Product) and not isinstance(self, Product) else super().__add__(other)

    def _axis(self, axis: int) -> int:
        return as_axis(axis, self.ndim, describe(self))

    def _total_type(self) -> DType:
        return self.dtype.widened if self.dtype.is_float or self.dtype is dtypes.uint64 else dtypes.int64

    def reduced(self, op: str, axis: Axes, keepdims: bool, dtype: DType) -> Any:
        listed = range(self.ndim) if axis is None else axis if isinstance(axis, Sequence) else [axis]
        axes = sorted({self._axis(each) for each in listed})
        result: Block = self
        for done, each in enumerate(axes):  # leading axes first, which keeps the last one long for vectors
            source, dimension = result.stored().plain(), each - done
            result = allocate(source.shape[:dimension] + source.shape[dimension + 1 :], dtype, op)
            current().emit(ir.Reduce(op, result.region(), source.region(), dimension))
        if keepdims:
            left = iter(range(result.ndim))
            shape = tuple(1 if d in axes else size for d, size in enumerate(self.shape))
            return result.rearranged(shape, [None if d in axes else next(left) for d in range(self.ndim)])
        return result if result.shape else Scalar(result.element(()))

    def sum(self, axis: Axes = None, keepdims: bool = False) -> Any:
        return self.reduced("add", axis, keepdims, self._total_type())

    def prod(self, axis: Axes = None, keepdims: bool = False) -> Any:
        return self.reduced("mul", axis, keepdims, self._total_type())

    def max(self, axis: Axes = None, keepdims: bool = False) -> Any:
        return self.reduced("max", axis, keepdims, self.dtype.widened)

    def min(self, axis: Axes = None, keepdims: bool = False) -> Any:
        return self.reduced("min", axis, keepdims, self.dtype.widened)

    def any(self, axis: Axes = None, keepdims: bool = False) -> Any:
        return self.reduced("or", axis, keepdims, dtypes.bool_)

    def all(self, axis: Axes = None, keepdims: bool = False) -> Any:
        return self.reduced("and", axis, keepdims, dtypes.bool_)

    def mean(self, axis: Axes = None, keepdims: bool = False) -> Any:
        total = self.sum(axis, keepdims)
        return total / (math.prod(self.shape) // math.prod(total.shape))

    def argmax(self, axis: int | None = None, keepdims: bool = False) -> Any:
        return selection.position_of("max", self, axis, keepdims)

    def argmin(self, axis: int | None = None, keepdims: bool = False) -> Any:
        return selection.position_of("min", self, axis, keepdims)

    def topk(self, k: int, axis: int = -1, largest: bool = True) -> Any:
        return selection.top(self, k, axis, largest)

    def cumsum(self, axis: int = -1) -> Block:
        source, result = self.stored().plain(), allocate(self.shape, self._total_type(), "cumsum")
        current().emit(ir.Scan("add", result.region(), source.region(), self._axis(axis)))
        return result


class Lazy(Block):
    """A block that is computed where it is used."""

    def __init__(self, shape: tuple[int, ...], dtype: DType, at: Callable[[Sequence[ir.Expr]], ir.Expr]) -> None:
        self.shape, self.dtype, self._at = shape, dtype, at

    def element(self, indices: Sequence[ir.Expr]) -> ir.Expr:
        return self._at(indices)


class View(Block):
    """Elements of a buffer or slot. It is like `ir.Region`, but an axis of None repeats, and the order is free."""

    def __init__(
        self, memory: ir.Local, origin: Sequence[ir.Expr], shape: Sequence[int], axes: Sequence[int | None]
    ) -> None:
        self.memory, self.origin, self.shape, self.axes = memory, tuple(origin), tuple(shape), tuple(axes)
        self.dtype, self.span = memory.dtype.computed, caller_span()

    def _element(self, indices: Sequence[ir.Expr]) -> tuple[ir.Expr, ...]:
        offsets = dict(zip(self.axes, indices, strict=True))
        return tuple(ex.add(at, offsets.get(axis, ex.ZERO)) for axis, at in enumerate(self.origin))

    def element(self, indices: Sequence[ir.Expr]) -> ir.Expr:
        return ir.Load(self.memory, self._element(indices), span=self.span)

    def bound(self, name: str) -> View:
        origin = tuple(current().define(at, "origin") for at in self.origin)
        return self if origin == self.origin else View(self.memory, origin, self.shape, self.axes)

    def stored(self, name: str = "block") -> View:
        return self

    def copied(self) -> View:
        return Block.stored(self)

    def plain(self, transposable: bool = False) -> View:
        """A view of the same values that is a region, copying them if need be."""
        axes = [axis for axis in self.axes if axis is not None]
        in_order = axes == sorted(axes) or transposable
        return self if len(axes) == self.ndim and in_order else self.copied()

    def region(self) -> ir.Region:
        """The elements, leaving out dimensions of size 1 that the memory does not have."""
        real = [(size, axis) for size, axis in zip(self.shape, self.axes, strict=True) if axis is not None]
        return ir.Region(self.memory, self.origin, tuple(size for size, _ in real), tuple(axis for _, axis in real))

    @property
    def repeats(self) -> bool:
        return any(axis is None and size > 1 for size, axis in zip(self.shape, self.axes, strict=True))

    def picked(self, picks: Sequence[Pick]) -> View:
        starts = [pick.start for pick in picks if pick.axis is not None]
        for pick in picks:
            start, size = ex.constant(pick.start), 1 if pick.axis is None else self.shape[pick.axis]
            if (start or 0) < 0 or (start or 0) + (pick.size or 1) > size:
                what = f"index {start}" if pick.size is None else f"a slice of {pick.size} from {start or 0}"
                raise BoundsError(f"{what} leaves axis {pick.axis} of {describe(self)}")
            along = None if pick.axis is None else self.axes[pick.axis]
            if along is not None and ex.lt(size, self.memory.shape[along]) == ex.TRUE:
                check_in_slice(pick.start, pick.size, size, self.memory.name)
        sliced = [(pick.size, pick.axis) for pick in picks if pick.size is not None]
        axes = [None if axis is None else self.axes[axis] for _, axis in sliced]
        return View(self.memory, self._element(starts), [size for size, _ in sliced], axes)

    def rearranged(self, shape: tuple[int, ...], sources: Sequence[int | None]) -> View:
        return View(self.memory, self.origin, shape, [None if d is None else self.axes[d] for d in sources])

    def __setitem__(self, key: object, value: object) -> None:
        self.picked(parse_key(key, self.shape)).store(value)

    def store(self, value: object) -> None:
        """Overwrite the elements with a number or a block, which is broadcast and cast."""
        if self.repeats:
            raise CompileError("cannot write to a broadcast view")
        if any(may_alias(load.memory, self.memory) for load in walk.find(self.origin, ir.Load)):
            self.bound("place").store(value)  # it may overwrite its own index
            return
        if isinstance(value, Product) and value.can_write(self):
            value.write(self)
            return
        source = storable(value, self.memory.dtype)
        if isinstance(source, Block) and source.ndim > self.ndim and math.prod(source.shape[: -self.ndim or None]) == 1:
            source = source.reshape(source.shape[source.ndim - self.ndim :])
        if not _broadcasts(source.shape, self.shape):
            raise ProtocolError(f"cannot store {describe(value)} into a block of shape {self.shape}")
        builder = current()
        indices = [ir.Var(builder.names.fresh("ijk"[min(d, 2)])) for d in range(self.ndim)]
        at = [ex.ZERO if size == 1 else index for size, index in zip(self.shape, indices, strict=True)]
        cell, element = self._element(at), broadcast_element(source, at)
        with builder.nested() as body:
            element = shallow(element)
            builder.emit(ir.Store(self.memory, cell, element))
        if element == ir.Load(self.memory, cell):
            return
        loads = [load for load in walk.find(body, ir.Load) if may_alias(load.memory, self.memory)]
        if self.shape and any(load.indices != cell for load in loads):
            # It reads elements that it overwrites.
            self.store(Lazy(source.shape, source.dtype, source.element).stored())
            return
        for statement in [ir.Map(tuple(indices), self.shape, tuple(body))] if self.shape else body:
            builder.emit(statement)

    # The engine relies on every augmented assignment to a view being in place.
    __iadd__, __isub__, __imul__ = map(_in_place, (operator.add, operator.sub, operator.mul))
    __itruediv__, __ifloordiv__, __imod__ = map(_in_place, (operator.truediv, operator.floordiv, operator.mod))
    __ipow__, __imatmul__ = map(_in_place, (operator.pow, operator.matmul))
    __iand__, __ior__, __ixor__ = map(_in_place, (operator.and_, operator.or_, operator.xor))
    __ilshift__, __irshift__ = map(_in_place, (operator.lshift, operator.rshift))


class SlotView(View):
    """One whole slot of a ring. Leaving a `with` pushes it if it was reserved, and pops it if it was waited for."""

    def __init__(self, slot: ir.Slot, reserved: bool) -> None:
        whole = ex.whole(slot)
        super().__init__(slot, whole.origin, whole.shape, whole.axes)
        self.slot, self.reserved = slot, reserved

    def push(self) -> None:
        if not self.reserved:
            raise ProtocolError(f"`{self.slot.name}` came from wait(), so it is popped, not pushed")
        current().emit(ir.Push(self.slot.ring))

    def pop(self) -> None:
        if self.reserved:
            raise ProtocolError(f"`{self.slot.name}` came from reserve(), so it is pushed, not popped")
        current().emit(ir.Pop(self.slot.ring))

    def __enter__(self) -> SlotView:
        return self

    def __exit__(self, *_: object) -> None:
        if self.reserved:
            self.push()
        else:
            self.pop()


class Product(Block):
    """`addend + a @ b`, put off so that it can be computed straight into its destination."""

    def __init__(self, a: object, b: object, tf32: bool = False) -> None:
        if not (isinstance(a, Block) and isinstance(b, Block) and min(a.ndim, b.ndim) >= 2):
            raise CompileError(
                f"`@` takes blocks of two or more dimensions, not {describe(a)} and {describe(b)}",
                hint="Make a vector a column with `v[:, None]`, or a row with `v[None]`.",
            )
        if a.shape[-1] != b.shape[-2]:
            raise CompileError(f"cannot multiply blocks of shapes {a.shape} and {b.shape}: the inner sizes differ")
        self.shape = (*broadcast_shape(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
        dtype = promotion.common_type(a.dtype, b.dtype).widened
        self.dtype = dtypes.int32 if dtype.bits < 32 else dtype
        self.a, self.b, self.tf32 = a.stored("left"), b.stored("right"), tf32
        self.addend: Block | None = None
        self._result: View | None = None

    def __add__(self, other: object) -> Any:
        fits = isinstance(other, Block) and other.shape == self.shape and other.dtype.widened is self.dtype
        if not isinstance(other, Block) or not fits or self.addend is not None:
            return apply("add", self, other)
        total = Product(self.a, self.b, self.tf32)
        total.addend = other
        return total

    def can_write(self, dst: View) -> bool:
        rounds_once = self.addend is None or not dst.dtype.is_narrow or self.addend.dtype is dst.dtype
        apart = not any(may_alias(dst.memory, operand.memory) for operand in (self.a, self.b))
        axes = dst.region().axes
        plain = len(axes) == dst.ndim and list(axes) == sorted(axes) and not dst.memory.dtype.is_packed
        return dst.shape == self.shape and dst.dtype.widened is self.dtype and rounds_once and apart and plain

    def write(self, dst: View) -> None:
        if self.addend is not None:
            dst.store(self.addend)
        emit_matmul(dst, self.a, self.b, self.addend is not None, self.tf32)

    def element(self, indices: Sequence[ir.Expr]) -> ir.Expr:
        if self._result is None:
            self._result = self.stored("product")
        return self._result.element(indices)


def emit_matmul(dst: View, a: View, b: View, accumulate: bool, tf32: bool) -> None:
    """One Matmul for each index of the leading dimensions."""
    batch = dst.shape[:-2]
    with ExitStack() as loops:
        at = tuple(0 if size == 1 else loops.enter_context(Range(0, size).iterations("batch")) for size in batch)
        left, right = (x.broadcast_to(batch + x.shape[-2:])[at].plain(transposable=True).region() for x in (a, b))
        current().emit(ir.Matmul(dst[at].region(), left, right, accumulate, tf32))


def _broadcasts(shape: tuple[int, ...], onto: tuple[int, ...]) -> bool:
    return len(shape) <= len(onto) and all(a in (1, b) for a, b in zip(shape[::-1], onto[::-1], strict=False))


def may_alias(a: ir.Memory, b: ir.Memory) -> bool:
    """Two handles on one ring name the same slot only if one of them was rebound."""
    if isinstance(a, ir.Slot) and isinstance(b, ir.Slot) and a.ring is b.ring:
        return a is b or a in current().rebound or b in current().rebound
    return a is b


def allocate(shape: Sequence[int], dtype: DType, name: str = "block", space: str | None = None) -> View:
    builder = current()
    buffer = ir.Buffer(builder.fresh(name), dtype, tuple(shape), space, span=builder.span)
    builder.allocated.append(buffer)
    return View(buffer, (ex.ZERO,) * len(shape), shape, range(len(shape)))
