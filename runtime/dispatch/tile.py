"""Launching a tile program: its outputs allocated, its views made, and a derived kernel for their device."""

from __future__ import annotations

import numbers
import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from corelane.dataflow import ir
from corelane.dataflow.errors import ArgumentError
from corelane.dataflow.frontend.tile.program import PrimFunc
from corelane.dataflow.frontend.tile.signature import TensorType
from corelane.dataflow.ir import walk
from corelane.dataflow.ir.dtypes import DType
from corelane.dataflow.ir.expressions import constant_strides
from corelane.dataflow.ir.sharding import Stacked
from corelane.runtime.dispatch.arguments import Fixed, Launcher, common_device
from corelane.runtime.dispatch.dispatcher import Route
from corelane.runtime.dispatch.shard_launcher import launcher_for
from corelane.runtime.dispatch.shortcuts import FlatLaunch
from corelane.runtime.dispatch.sizes import Sizes, bind_sizes, evaluate, fits, sized_layout
from corelane.runtime.driver import distributed_memory
from corelane.runtime.driver.derived import Derived
from corelane.runtime.driver.pipeline import Compiled
from corelane.runtime.driver.session import Settings, current_session
from corelane.runtime.memory.allocation import allocate_beside, allocator_for, as_returned, resident_part
from corelane.runtime.memory.shards import indexable
from corelane.runtime.memory.tensors import TensorLayout, as_array, is_torch, named_layout
from corelane.runtime.targets.registry import TARGETS


def _viewed(dtype: DType, shape: Sequence[int], strides: Sequence[int], tensor: Any) -> Any:
    if is_torch(tensor):
        torch, flat = sys.modules["torch"], indexable(tensor).view(-1)
        # In inference mode, a write through a view of another type would not count as one to the tensor.
        with torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext():
            return flat.view(getattr(torch, dtype.name)).as_strided(shape, strides)
    flat = as_array(tensor).reshape(-1).view(np.uint8)
    return np.ndarray(shape, dtype.numpy, flat, 0, [stride * dtype.itemsize for stride in strides])


def _viewer(name: str, kind: TensorType, sizes: Sizes, base: TensorLayout) -> Callable[[Any], Any]:
    """Makes the view of a parameter that the kernel takes in its place."""
    if base.dtype.is_packed or kind.dtype.stored.is_packed:
        raise ArgumentError(f"the kernel views `{name}` under another shape or type, and one of them is packed")
    if TARGETS.for_device(base.device).has_memory:
        raise ArgumentError(f"the kernel views `{name}` under another shape or type, and it is on {base.device}")
    view = base._replace(
        dtype=kind.dtype.stored, shape=evaluate(kind.shape, sizes), strides=evaluate(kind.strides, sizes)
    )
    if any(
        size > 1 and a != b for size, a, b in zip(base.shape, base.strides, constant_strides(base.shape), strict=True)
    ):
        raise ArgumentError(f"the kernel views `{name}` under another shape, so it must be contiguous")
    if view.reach[0] < 0 or view.reach[1] > base.reach[1] or min(view.shape, default=0) < 0:
        raise ArgumentError(f"the kernel views `{name}` as {view.dtype}{view.shape}, and it has {base.reach[1]} bytes")
    return partial(_viewed, view.dtype, view.shape, view.strides)


class CallPlan:
    """A call, worked out for tensors of one set of layouts. It takes the tensors and the scalars apart."""

    def __init__(
        self, kernel: TileExecutable, tensors: Sequence[Any], scalars: Sequence[Any], compiled: Compiled | None = None
    ) -> None:
        program = kernel.program
        layouts = {p.name: named_layout(p.name, tensor) for p, tensor in zip(kernel.tensors, tensors, strict=True)}
        sizes = bind_sizes(list(zip(kernel.tensors, layouts.values(), strict=True)), kernel.sizes_among(scalars))
        device = common_device(layouts) if layouts else kernel.default_device
        fresh = {p.name: sized_layout(p.name, p.type, sizes, device) for p in kernel.allocated if p.type}
        layouts |= fresh
        places = {name: n for n, name in enumerate(layouts)}
        self._sources = [
            (places[name], view and _viewer(name, view, sizes, layouts[name])) for name, view in program.sources
        ]
        self._as_given = self._sources == [(n, None) for n in range(len(places))]
        self._values = [(place, sizes.get(var)) for var, place in kernel.values]
        returns = kernel.returns
        self._result = places[returns] if isinstance(returns, str) else returns and [places[name] for name in returns]
        self._collect = kernel.collect
        self._compiled = compiled or kernel.placed(device, sizes, layouts) or kernel.compiled(device)
        # An intermediate that fusion keeps in local memory has the shape of its shards, which suit only this code.
        kept = {
            t.name: t.sharding.shape for t in self._compiled.kernel.tensors if isinstance(t, Stacked) and t.temporary
        }
        fresh |= {name: fresh[name]._replace(shape=kept[name], strides=constant_strides(kept[name])) for name in kept}
        self._for_aliased: dict[Compiled, CallPlan] | None = {} if kept and not compiled else None
        self._kernel = kernel
        self._launcher: Launcher | None = None
        self._anchor = next((n for n, tensor in enumerate(tensors) if resident_part(tensor) is not None), None)
        if self._anchor is None:
            self._allocators: list[Callable[..., Any]] = list(map(allocator_for(tensors, device), fresh.values()))
        else:
            placed = (t for t in self._compiled.kernel.tensors if isinstance(t, Stacked) and t.name in fresh)
            shardings = {t.name: t.sharding.sized(fresh[t.name].shape) for t in placed}
            self._allocators = [partial(allocate_beside, layout, shardings.get(name)) for name, layout in fresh.items()]

    def run(self, tensors: Sequence[Any], scalars: Sequence[Any], dry: bool) -> Any:
        given = tensors
        for allocate in self._allocators:
            tensors = (*tensors, allocate() if self._anchor is None else allocate(tensors[self._anchor]))
        arguments = tensors
        if not self._as_given:
            arguments = [view(tensors[n]) if view else tensors[n] for n, view in self._sources]
        launcher = self._launcher
        if launcher is None:
            launcher = self._launcher = launcher_for(self._compiled, arguments)
        values = [size if n is None else scalars[n] for n, size in self._values] if self._values else ()
        if self._for_aliased is not None and (trial := launcher.run(arguments, values, True)) and trial.aliased:
            if trial.compiled not in self._for_aliased:
                self._for_aliased[trial.compiled] = CallPlan(self._kernel, given, scalars, trial.compiled)
            return self._for_aliased[trial.compiled].run(given, scalars, dry)
        if launch := launcher.run(arguments, values, dry):
            return launch
        result = self._result
        if self._anchor is not None:
            tensors = list(map(as_returned, tensors))
        if type(result) is int:
            return tensors[result]
        return self._collect([tensors[n] for n in result]) if isinstance(result, list) else None

    def flattened(self, tensors: Sequence[int], scalars: Sequence[int], count: int) -> FlatLaunch | None:
        if self._launcher is None or not self._as_given or not isinstance(self._result, int | None):
            return None
        places = [*tensors, *range(count, count + len(self._allocators))]
        values = [Fixed(size) if n is None else scalars[n] for n, size in self._values]
        launch = self._launcher.flattened(places, values, count)
        result = None if self._result is None else places[self._result]
        return launch and launch._replace(allocators=self._allocators, result=result)


class TileExecutable:
    """A tile program, with the parameters that a call passes told from those that it allocates."""

    def __init__(
        self, program: PrimFunc, out_idx: int | Sequence[int] | None, settings: Settings, mapping: Any
    ) -> None:
        self.program, self.settings, self.mapping = program, settings, mapping
        self.returns, parameters = program.returns, list(program.parameters)
        self.collect: Callable[[list[Any]], Any] = tuple
        positions = [out_idx] if isinstance(out_idx, int) else list(out_idx or ())
        if positions:
            if program.returns:
                raise ArgumentError("`out_idx` cannot be combined with returning tensors from T.empty")
            count = sum(parameter.role not in ("output", "workspace") for parameter in parameters)
            for n in positions:
                if not isinstance(n, int) or not -count <= n < count or parameters[n % count].role != "input":
                    raise ArgumentError(f"out_idx {n!r} is not a tensor, or is repeated, among {count} parameters")
                parameters[n % count] = replace(parameters[n % count], role="output")
            names = tuple(parameters[n % count].name for n in positions)
            self.returns, self.collect = names[0] if len(names) == 1 else names, list
        self.passed = [p for p in parameters if p.role in ("input", "pointer", "scalar")]
        self.tensors = [p for p in self.passed if p.role != "scalar"]
        self.scalars = [p for p in self.passed if p.role == "scalar"]
        self.allocated = [p for p in parameters if p.role in ("output", "workspace")]
        types = [*(p.type for p in parameters), *(source.view for source in program.sources)]
        sizing = walk.find([(kind.shape, kind.strides) for kind in types if kind], ir.Var)
        self.sizing = [n for n, p in enumerate(self.scalars) if p.var in sizing]  # scalars that some shape depends on
        # The launcher reads sizes and strides from the tensors. The other scalars are the caller's, or are solved for.
        read = walk.find([(tensor.shape, tensor.strides) for tensor in program.kernel.tensors], ir.Var)
        passed = {p.var: n for n, p in enumerate(self.scalars)}
        self.values = [(var, passed.get(var)) for var in program.kernel.scalars if var not in read]
        self._compiled: dict[tuple[str, str], Derived] = {}

    def route(self, names: Sequence[str], values: Sequence[Any]) -> Route:
        """For a call of a function with these parameters, among which are the program's."""
        tensors, scalars = ([names.index(p.name) for p in group] for group in (self.tensors, self.scalars))
        plan = CallPlan(self, [values[n] for n in tensors], [values[n] for n in scalars])
        return Route(plan, tensors, scalars, [scalars[n] for n in self.sizing])

    def sizes_among(self, scalars: Sequence[Any]) -> Sizes:
        sizes: Sizes = {}
        for n in self.sizing:
            var, value = self.scalars[n].var, scalars[n]
            if var is None or not isinstance(value, numbers.Integral) or not fits(int(value), var):
                raise ArgumentError(f"`{self.scalars[n].name}` is a size, and cannot be {value!r}")
            sizes[var] = int(value)
        return sizes

    @property
    def default_device(self) -> str:
        """Where tensors go when no argument says."""
        defaults = current_session().defaults
        name = "host" if defaults.on_host else self.settings.target or defaults.target
        return (TARGETS[name] if name else TARGETS).default_device() or "cpu"

    def placed(self, device: str, sizes: Sizes, layouts: dict[str, TensorLayout]) -> Derived | None:
        """A tensor's shape decides which core runs which block, so such a program is compiled for each set of sizes."""
        if not sizes or distributed_memory.serves_all_sizes(self.program):
            return None
        if not distributed_memory.is_private(self.program, self.settings.resolved(device).mesh_for(None), self.mapping):
            return None
        return Derived(distributed_memory.with_sizes(self.program, sizes, layouts), self.settings, device, self.mapping)

    def compiled(self, device: str) -> Derived:
        if (key := (device, current_session().defaults.key)) not in self._compiled:
            self._compiled[key] = Derived(self.program, self.settings, device, self.mapping)
        return self._compiled[key]
