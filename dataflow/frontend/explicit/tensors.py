"""A kernel's tensors as its programs see them: things to copy from and to, and to index by element."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

from corelane.dataflow import ir
from corelane.dataflow.errors import BoundsError, CompileError, ProtocolError
from corelane.dataflow.frontend.engine.builder import caller_span, current
from corelane.dataflow.frontend.engine.indexing import check_in_slice, entries, slice_length
from corelane.dataflow.frontend.engine.values import Scalar, Symbol, as_index, as_scalar, from_index, kept, storable
from corelane.dataflow.ir import expressions as ex


class TensorView(Symbol):
    """A tensor, or a box in one. `axes` are those not fixed by an index. A size of None is the whole axis."""

    def __init__(
        self,
        tensor: ir.Tensor,
        origin: Sequence[ir.Expr] | None = None,
        sizes: dict[int, int | None] | None = None,
    ) -> None:
        self.tensor, self.dtype = tensor, tensor.dtype
        self.origin = (ex.ZERO,) * len(tensor.shape) if origin is None else tuple(origin)
        self.sizes = dict.fromkeys(range(len(tensor.shape))) if sizes is None else sizes

    def __repr__(self) -> str:
        return f"<tensor {self.tensor.name}>"

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(size or from_index(self.tensor.shape[axis]) for axis, size in self.sizes.items())

    @property
    def ndim(self) -> int:
        return len(self.sizes)

    def __iter__(self) -> NoReturn:
        # Python would index it until that failed, which it never does.
        raise CompileError(f"`{self.tensor.name}` cannot be iterated over", caller_span(), "Loop over its indices.")

    def bound(self, name: str) -> TensorView:
        origin = tuple(current().define(at, "origin") for at in self.origin)
        return self if origin == self.origin else TensorView(self.tensor, origin, self.sizes)

    def _picked(self, key: object) -> TensorView:
        origin, sizes = list(self.origin), dict[int, int | None]()
        items = entries(key, self.ndim)
        if any(item is None for item in items):
            raise CompileError("a tensor cannot be given new dimensions", caller_span())
        for (axis, size), extent, item in zip(self.sizes.items(), self.shape, items, strict=True):
            if isinstance(item, slice) and all(part is None for part in (item.start, item.stop, item.step)):
                sizes[axis] = size
                continue
            if isinstance(item, slice):
                start = _position(0 if item.start is None else item.start)
                sizes[axis] = slice_length(start, _position(extent if item.stop is None else item.stop), item.step)
            else:
                start = _position(item)
            if size is not None and (ex.constant(start) or 0) + (sizes.get(axis) or 1) > size:
                raise BoundsError(f"this leaves a slice of {size} along axis {axis} of `{self.tensor.name}`")
            if size is not None:
                check_in_slice(start, sizes.get(axis), size, self.tensor.name)
            origin[axis] = ex.add(origin[axis], start)
        return TensorView(self.tensor, origin, sizes)

    def __getitem__(self, key: object) -> Any:
        view = self._picked(key)
        return view if view.sizes or key is Ellipsis else kept(Scalar(ex.load(self.tensor, view.origin)))

    def locate(self, key: object) -> tuple[ir.Expr, ...]:
        view = self._picked(key)
        if view.sizes:
            raise CompileError(
                f"`{self.tensor.name}` takes {self.ndim} integer indices here",
                hint="To write a block, copy() it from a data-movement program.",
            )
        return view.origin

    def __setitem__(self, key: object, value: object) -> None:
        current().emit(
            ir.Store(
                self.tensor, self.locate(key), as_scalar(storable(value, self.dtype), self.dtype.computed), guarded=True
            )
        )

    def get(self, *indices: object, pad: Any = 0) -> Scalar:
        """One element, or `pad` if the indices are outside the tensor."""
        return kept(
            Scalar(ex.load(self.tensor, self.at(*indices).position((), False), ex.const(pad, self.dtype.computed)))
        )

    def block(self, *indices: object) -> TensorBlock:
        """The block at these indices, which count blocks. It takes its shape from the other side of the copy."""
        return TensorBlock(self, [as_index(index) for index in indices], in_blocks=True)

    def at(self, *origin: object) -> TensorBlock:
        """Like `block`, but the indices count elements."""
        return TensorBlock(self, [as_index(index) for index in origin], in_blocks=False)

    def region(self, shape: tuple[int, ...]) -> ir.Region:
        sizes = self.shape
        if not all(isinstance(size, int) for size in sizes):
            raise CompileError(
                f"a copy's size must be a constant, and `{self.tensor.name}`'s is not", hint="Use block()."
            )
        return ir.Region(self.tensor, self.origin, sizes, tuple(self.sizes))


class TensorBlock(Symbol):
    """A place in a tensor that has no shape yet."""

    def __init__(self, view: TensorView, indices: Sequence[ir.Expr], in_blocks: bool) -> None:
        if len(indices) != view.ndim:
            raise CompileError(
                f"`{view.tensor.name}` takes {view.ndim} indices here, not {len(indices)}", caller_span()
            )
        if any(size is not None for size in view.sizes.values()):
            raise CompileError("a slice has no blocks of its own", caller_span(), "Slice the tensor in the call.")
        self.view, self.indices, self.in_blocks, self.dtype = view, indices, in_blocks, view.dtype

    def bound(self, name: str) -> TensorBlock:
        return TensorBlock(self.view.bound(name), [current().define(at, name) for at in self.indices], self.in_blocks)

    def position(self, shape: Sequence[int], scaled: bool) -> tuple[ir.Expr, ...]:
        origin = list(self.view.origin)
        sizes = [1] * (self.view.ndim - len(shape)) + list(shape)
        for axis, index, size in zip(self.view.sizes, self.indices, sizes, strict=True):
            origin[axis] = ex.mul(index, size) if scaled else index
        return tuple(origin)

    def region(self, shape: tuple[int, ...]) -> ir.Region:
        """The block's last dimensions run along the tensor's last axes."""
        wanted, rank = shape, self.view.ndim
        if len(shape) > rank:
            shape = tuple(size for size in shape if size != 1)
        if len(shape) > rank:
            raise ProtocolError(f"a block of shape {wanted} has more dimensions than `{self.view.tensor.name}`")
        axes = tuple(self.view.sizes)[rank - len(shape) :]
        return ir.Region(self.view.tensor, self.position(shape, self.in_blocks), shape, axes)


def _position(value: object) -> ir.Expr:
    index = as_index(value)
    if (ex.constant(index) or 0) < 0:
        raise CompileError(
            "a tensor's indices do not count from its end",
            caller_span(),
            "Subtract from its shape, or use at() for a block that overhangs its start.",
        )
    return index
