"""A placed tensor as the programs of an explicit kernel see it: this core's shard."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, cast

from corelane.dataflow import ir
from corelane.dataflow.errors import NOWHERE, BoundsError, CompileError
from corelane.dataflow.frontend.engine.blocks import View
from corelane.dataflow.frontend.engine.builder import caller_span, current, tracing
from corelane.dataflow.frontend.engine.values import as_index, describe, from_index
from corelane.dataflow.frontend.explicit.signature import Signature
from corelane.dataflow.frontend.explicit.tensors import TensorView
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir.dtypes import DType
from corelane.dataflow.ir.sharding import HERE, Stacked, shard_of, stacked


class ShardView(TensorView):
    """A core's shard. `extent` is how much of its shape holds elements, and `start` where those lie in the whole."""

    def __init__(self, tensor: Stacked, core: Sequence[ir.Expr] = HERE) -> None:
        sharding, axes = tensor.sharding, range(len(tensor.sharding.shape))
        super().__init__(tensor, (*core, *[ex.ZERO] * len(axes)), {axis + 2: None for axis in axes})
        self._stacked, self.global_shape = tensor, sharding.shape
        self.start = tuple(from_index(sharding.bounds(axis, core)[0]) for axis in axes)
        self.extent = tuple(from_index(sharding.extent(axis, core)) for axis in axes)

    def bound(self, name: str) -> ShardView:
        core = tuple(current().define(at, "core") for at in self.origin[:2])
        return self if core == self.origin[:2] else ShardView(self._stacked, core)

    def on(self, core: object) -> ShardView:
        """The shard of the core at this (row, column), for a data mover to copy from or to."""
        name, (rows, columns) = self.tensor.name, self._stacked.sharding.grid
        if not self._stacked.sharding.is_local:
            hint = "Place it with local=True, or let its owner pass the block on."
            raise CompileError(f"a core reaches only its own shard of `{name}`", caller_span(), hint)
        if not isinstance(core, tuple | list) or len(core) != 2:
            raise CompileError(f"a core is named as (row, column), not {describe(core)}", caller_span())
        at = tuple(current().define(as_index(part), "core") for part in core)
        inside, message = ex.inside(at, (rows, columns)), f"core ({{}}, {{}}) is not in the {rows} x {columns} grid"
        if inside == ex.FALSE and None not in (known := [ex.constant(part) for part in at]):
            raise BoundsError(message.format(*known), caller_span())
        if inside != ex.TRUE:
            current().emit(ir.Check(inside, "bounds", message, at))
        return ShardView(self._stacked, at)


class LocalShard(View):
    """This core's shard, in its local memory. It is a block, and has the members of a placed tensor too."""

    def __init__(self, tensor: Stacked) -> None:
        whole = self.as_tensor = ShardView(tensor)
        # The IR takes a region of it wherever it takes a local one, apart from transfers between cores.
        super().__init__(cast(ir.Local, tensor), whole.origin, whole.shape, tuple(whole.sizes))
        self.global_shape, self.start, self.extent = whole.global_shape, whole.start, whole.extent
        self.span = NOWHERE

    @property
    def dtype(self) -> DType:
        """The outer function declares buffers like it, so it sees a storage format. A program sees a block's values."""
        return self._computed if tracing() else self.as_tensor.dtype

    @dtype.setter
    def dtype(self, computed: DType) -> None:
        self._computed = computed

    def on(self, core: object) -> ShardView:
        return self.as_tensor.on(core)

    def block(self, *indices: object) -> Any:
        return self.as_tensor.block(*indices)

    def at(self, *origin: object) -> Any:
        return self.as_tensor.at(*origin)

    def get(self, *indices: object, pad: Any = 0) -> Any:
        return self.as_tensor.get(*indices, pad=pad)


def placed(argument: object, signature: Signature, grid: tuple[int, int]) -> object:
    """What a kernel's function gets for an argument, once the grid is known."""
    if not isinstance(argument, TensorView) or argument.tensor.placement is None:
        return argument
    whole = argument.tensor
    tensor = stacked(shard_of(whole, argument.tensor.placement, grid), lambda name: signature.scalar(name).expr)
    signature.tensors[signature.tensors.index(whole)] = tensor
    return LocalShard(tensor) if tensor.sharding.is_local else ShardView(tensor)
