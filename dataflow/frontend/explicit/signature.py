"""A kernel's parameters: which are tensors, which are known only at launch, and what the programs see for each."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from corelane.dataflow import ir
from corelane.dataflow.errors import ArgumentError, Span
from corelane.dataflow.frontend.engine.builder import caller_span
from corelane.dataflow.frontend.engine.values import Scalar, as_number
from corelane.dataflow.frontend.explicit.tensors import TensorView
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir.dtypes import DType, as_dtype, int64
from corelane.dataflow.ir.names import Names


@dataclass(frozen=True, init=False)
class Tensor:
    """Annotates a kernel's parameter. In `shape`, an int must match, None is compiled in, and a name is a size that is
    known only at launch and equal wherever it occurs."""

    shape: tuple[int | str | None, ...] | None
    dtype: DType | None
    placement: ir.Placement | None
    overlapping: bool

    def __init__(
        self,
        shape: Sequence[int | str | None] | int | str | None = None,
        dtype: object = None,
        *,
        placement: ir.Placement | None = None,
        overlapping: bool = False,
    ) -> None:
        if placement is not None and not isinstance(placement, ir.Placement):
            raise ArgumentError(f"`placement` comes from corelane.placement, and is not {placement!r}", caller_span())
        vars(self).update(
            shape=None if shape is None else _declared_shape(shape),
            dtype=None if dtype is None else as_dtype(dtype),
            placement=placement,
            overlapping=overlapping,
        )


def _declared_shape(shape: object) -> tuple[int | str | None, ...]:
    sizes: list[int | str | None] = []
    for size in shape if isinstance(shape, tuple | list) else (shape,):
        number = as_number(size)
        if isinstance(number, int) and number >= 0:
            sizes.append(number)
        elif size is None or isinstance(size, str):
            sizes.append(size)
        else:
            raise ArgumentError(f"a tensor's size is an int, a name or None, not {size!r}", caller_span())
    return tuple(sizes)


@dataclass(frozen=True, slots=True)
class TensorType:
    """As much of an argument as is compiled in. A stride of None is passed at launch."""

    dtype: DType
    shape: tuple[int | str, ...]
    strides: tuple[int | None, ...]
    declared: Tensor


def tensor_type(name: str, declared: Tensor, dtype: DType, shape: Sequence[int], strides: Sequence[int]) -> TensorType:
    wanted = declared.shape if declared.shape is not None else (None,) * len(shape)
    if len(wanted) != len(shape):
        raise ArgumentError(f"`{name}` must have {len(wanted)} dimensions, and its shape is {tuple(shape)}")
    sizes = tuple(actual if size is None else size for size, actual in zip(wanted, shape, strict=True))
    steps: tuple[int | None, ...] = tuple(strides)
    if any(isinstance(size, str) for size in sizes):
        # Only the innermost unit stride is kept, so that a size passing through 1 compiles nothing new.
        unit = max((axis for axis, step in enumerate(strides) if step == 1), default=None)
        unit = len(shape) - 1 if 0 in shape else unit
        steps = tuple(1 if axis == unit else None for axis in range(len(shape)))
    return TensorType(declared.dtype or dtype, sizes, steps, declared)


class Signature:
    """Collects a kernel's tensors and scalars."""

    def __init__(self, names: Names, span: Span) -> None:
        self._names, self._span = names, span
        self.tensors: list[ir.Tensor] = []
        self.scalars: list[ir.Var] = []
        self._sizes: dict[str, ir.Expr] = {}

    def scalar(self, name: str, dtype: DType = int64) -> Scalar:
        self.scalars.append(ir.Var(self._names.fresh(name), ex.check_value_type(dtype)))
        return Scalar(self.scalars[-1])

    def tensor(self, name: str, kind: TensorType) -> TensorView:
        name = self._names.fresh(name)
        for size in kind.shape:
            if isinstance(size, str) and size not in self._sizes:
                self._sizes[size] = self.scalar(size).expr
        shape = tuple(self._sizes[size] if isinstance(size, str) else ex.index(size) for size in kind.shape)
        strides = tuple(
            self.scalar(f"{name}_stride{axis}").expr if step is None else ex.index(step)
            for axis, step in enumerate(kind.strides)
        )
        flags = kind.declared.placement, kind.declared.overlapping
        self.tensors.append(ir.Tensor(name, kind.dtype, shape, strides, *flags, span=self._span))
        return TensorView(self.tensors[-1])
