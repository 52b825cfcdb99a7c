"""Launching a kernel whose tensors are placed on cores, on whole tensors or on shards."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from itertools import combinations
from operator import methodcaller
from types import SimpleNamespace
from typing import Any

import numpy as np

from corelane.dataflow.errors import ArgumentError
from corelane.dataflow.ir.sharding import Sharding, Stacked
from corelane.runtime.dispatch.arguments import Launcher, check_output
from corelane.runtime.dispatch.packing_launcher import PackingLauncher, needs_packing
from corelane.runtime.driver.pipeline import Compiled, Invocation
from corelane.runtime.memory.packed import with_planes
from corelane.runtime.memory.shards import Shards, indexable, is_on_device
from corelane.runtime.memory.tensors import LIBRARIES, TensorLayout, named_layout


def _view(sharding: Sharding, layout: TensorLayout, written: bool) -> Callable[[Any], Any] | None:
    """A way to see a whole tensor as its shards with no copy, if they have no padding and no replica is written."""
    repeated = any(size > 1 and not sharding.splits(axis) for axis, size in enumerate(sharding.grid))
    if (written and repeated) or layout.strides[-1] != 1 or sharding.is_padded or layout.dtype.is_packed:
        return None
    shape = (*sharding.grid, *sharding.local_shape)
    strides = (*(sharding.step(n) * layout.strides[axis or 0] for n, axis in enumerate(sharding.axes)), *layout.strides)
    steps = [stride * layout.dtype.itemsize for stride in strides]

    def view(tensor: Any) -> Any:
        whole = indexable(tensor)
        if isinstance(whole, np.ndarray):
            return np.lib.stride_tricks.as_strided(whole, shape, steps)
        return whole.as_strided(shape, strides)

    return view


def _footprint(address: int, layout: TensorLayout) -> np.ndarray[Any, Any]:
    """An array with a tensor's addresses, on whichever device they are. It must not be read."""
    item = layout.dtype.itemsize
    described = {"shape": layout.shape, "strides": tuple(stride * item for stride in layout.strides)}
    interface = {**described, "data": (address, True), "typestr": f"|V{item}", "version": 3}
    return np.asarray(SimpleNamespace(__array_interface__=interface))


class ShardLauncher(Launcher):
    """Hands the kernel its tensors' shards. A whole tensor that cannot be viewed as such is copied in, and back out."""

    def __init__(self, compiled: Compiled, tensors: Sequence[Any]) -> None:
        self.compiled, self._ready = compiled, False
        self._views: dict[int, Callable[[Any], Any]] = {}
        self._copied: dict[int, Stacked] = {}
        self._layouts = [
            named_layout(t.name, tensor) for t, tensor in zip(compiled.kernel.tensors, tensors, strict=True)
        ]
        for n, (wanted, given, layout) in enumerate(zip(compiled.kernel.tensors, tensors, self._layouts, strict=True)):
            if not isinstance(wanted, Stacked):
                continue
            sharding = wanted.sharding.sized(layout.shape)
            if isinstance(given, Shards):
                if given._sharding != sharding:
                    raise ArgumentError(f"`{wanted.name}` must be {sharding}, not {given._sharding}")
                self._views[n] = lambda shards: shards._stacked
            elif is_on_device(given):
                view_of = methodcaller("as_shards", sharding)
                self._views[n] = partial(with_planes, change=view_of) if layout.dtype.is_packed else view_of
            elif layout.shape != sharding.shape:
                raise ArgumentError(f"`{wanted.name}` must have shape {sharding.shape}, not {layout.shape}")
            elif view := _view(sharding, layout, wanted in compiled.written):
                self._views[n] = view
            else:
                self._copied[n] = wanted
            if wanted in compiled.written:
                check_output(wanted.name, layout)

    def run(self, tensors: Sequence[Any], values: Sequence[Any], dry: bool) -> Invocation | None:
        arguments = [self._views[n](tensor) if n in self._views else tensor for n, tensor in enumerate(tensors)]
        copies: dict[int, Shards] = {}
        twins = self._twins(tensors) if self._copied else {}
        for n, wanted in self._copied.items():
            sharding = wanted.sharding
            copies[n] = copies[twins[n]] if n in twins else Shards(tensors[n], sharding.placement, sharding.grid)
            arguments[n] = copies[n]._stacked
        if viewed := twins.keys() - copies.keys():
            # A replicated input is used where it lies, unless it is also the output. Its strides then differ.
            for n in viewed:
                arguments[n] = copies[twins[n]]._stacked
            launch = Launcher(self.compiled, arguments).run(arguments, values, dry)
        else:
            if not self._ready:
                super().__init__(self.compiled, arguments)
                self._ready = True
            launch = super().run(arguments, values, dry)
        for n, shards in copies.items():
            if not dry and self._copied[n] in self.compiled.written:
                shards.gather(tensors[n])
        return launch

    def flattened(self, tensors: Sequence[int], scalars: Sequence[object], count: int) -> None:
        return None

    def _twins(self, tensors: Sequence[Any]) -> dict[int, int]:
        """The arguments that repeat a copied one, and share its copy. Copying would hide any other overlap."""
        wanted, twins = self.compiled.kernel.tensors, {}
        starts = {n: LIBRARIES[type(t)].address(t) for n, t in enumerate(tensors) if not isinstance(t, Shards)}
        for a, b in combinations(starts, 2):
            (a_low, a_high), (b_low, b_high) = self._layouts[a].reach, self._layouts[b].reach
            overlap = b_low - a_high < starts[a] - starts[b] < b_high - a_low
            if not overlap or not {a, b} & self._copied.keys() or not {wanted[a], wanted[b]} & self.compiled.written:
                continue
            first, second = (self._layouts[n]._replace(writable=True) for n in (a, b))
            alike = getattr(wanted[a], "sharding", None) == getattr(wanted[b], "sharding", None)
            if alike and (starts[a], first) == (starts[b], second):
                twins.update({b: a} if a in self._copied else {a: b})
            elif np.shares_memory(_footprint(starts[a], first), _footprint(starts[b], second)):
                raise ArgumentError(
                    f"`{wanted[a].name}` and `{wanted[b].name}` share memory, and are not placed on the cores alike",
                    hint="Pass a copy of one of them.",
                )
        return twins


def launcher_for(compiled: Compiled, tensors: Sequence[Any]) -> Launcher:
    if any(map(needs_packing, tensors)):
        return PackingLauncher(compiled, partial(launcher_for, compiled))
    is_placed = any(isinstance(tensor, Stacked) for tensor in compiled.kernel.tensors)
    return (ShardLauncher if is_placed else Launcher)(compiled, tensors)
