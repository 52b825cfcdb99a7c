"""An operation inside a tile program. Its tensors get as much of torch's interface as the operations use."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from corelane.dataflow import ir
from corelane.dataflow.frontend.tile import calls
from corelane.dataflow.frontend.tile.aliases import Aliases
from corelane.dataflow.frontend.tile.arrays import Array, Region
from corelane.dataflow.frontend.tile.tracing import program
from corelane.dataflow.ir import expressions as ex


class _Dynamic(int):
    """A size that is known only at launch. Tiles are chosen as if it were large, and products remember it."""

    size: ir.Expr

    def __new__(cls, size: ir.Expr) -> _Dynamic:
        made = super().__new__(cls, calls.LARGE)
        made.size = size
        return made

    def __mul__(self, other: int) -> int:
        return _number(ex.mul(self.size, _size(other)))

    __rmul__ = __mul__


def _size(number: int) -> ir.Expr:
    return number.size if isinstance(number, _Dynamic) else ex.index(number)


def _number(size: ir.Expr) -> int:
    return int(size.value) if isinstance(size, ir.Const) else _Dynamic(size)


def _aliases() -> Aliases:
    aliases: Aliases = program().signature.aliases
    return aliases


@dataclass(frozen=True)
class Traced(calls.Wrapper):
    """A tensor with its axes in some order. That is applied late, since an operation may well undo it."""

    array: Array
    order: tuple[int, ...]

    @classmethod
    def of(cls, value: Any) -> Any:
        array = calls.as_tensor(value)
        return value if array is None else cls(array, tuple(range(array.ndim)))

    @property
    def tensor(self) -> Array:
        return _aliases().permuted(self.array, self.order)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(_number(self.array.sizes[axis]) for axis in self.order)

    @property
    def ndim(self) -> int:
        return len(self.order)

    @property
    def dtype(self) -> str:
        return self.array.dtype.stored.name

    @property
    def T(self) -> Traced:
        return Traced(self.array, self.order[::-1])

    def stride(self, axis: int) -> int:
        """Only whether it is 1 has a meaning."""
        return self.ndim - self.order[axis]

    def contiguous(self) -> Traced:
        """An inlined kernel takes any layout."""
        return self

    def swapaxes(self, a: int, b: int) -> Traced:
        order = list(self.order)
        order[a], order[b] = order[b], order[a]
        return Traced(self.array, tuple(order))

    def reshape(self, *shape: Any) -> Any:
        sizes = tuple(map(_size, () if shape == ((),) else shape))
        is_same = sizes == tuple(self.array.sizes[axis] for axis in self.order)
        return self if is_same else Traced.of(_aliases().reshaped(self.tensor, sizes))

    def expand(self, shape: Sequence[int]) -> Any:
        return Traced.of(_aliases().expanded(self.tensor, tuple(map(_size, shape))))

    def __getitem__(self, key: Any) -> Any:
        """The operations only add and remove axes of size 1."""
        items, sizes = key if isinstance(key, tuple) else (key,), list(self.shape)
        skipped = self.ndim - sum(item is not None for item in items) + 1 if items[0] is Ellipsis else 0
        shape, sizes = sizes[:skipped], sizes[skipped:]
        for item in (item for item in items if item is not Ellipsis):
            size = 1 if item is None else sizes.pop(0)
            assert item is None or item == slice(None) or (item, size) == (0, 1)
            shape += [] if item == 0 else [size]
        return self.reshape(*shape, *sizes)


def is_traced(value: object) -> bool:
    return isinstance(value, Array | Region | Traced)


def inlined(operation: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Call an operation on a program's tensors. One that another operation calls gets and gives them as they are."""
    calls.calling()
    if any(isinstance(value, Traced) for value in (*args, *kwargs.values())):
        return operation(*args, **kwargs)
    return operation(*map(Traced.of, args), **{name: Traced.of(value) for name, value in kwargs.items()}).tensor
