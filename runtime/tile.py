"""Launching a tile program: sizes from the arguments, outputs allocated, and a derived kernel for their device."""

from __future__ import annotations

import numbers
import sys
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from corelane.dataflow import expressions as ex
from corelane.dataflow import ir, walk
from corelane.dataflow.dtypes import DType
from corelane.dataflow.errors import ArgumentError, KernelWarning
from corelane.dataflow.tile_frontend.arrays import spelled
from corelane.dataflow.tile_frontend.program import PrimFunc
from corelane.dataflow.tile_frontend.serial import serial_kernel
from corelane.dataflow.tile_frontend.signature import Parameter, TensorType, solve
from corelane.runtime import private
from corelane.runtime.allocation import allocator_for
from corelane.runtime.arguments import Launcher, common_device, named_layout
from corelane.runtime.derivations import derive
from corelane.runtime.pipeline import Compiled, Settings
from corelane.runtime.shards import launcher_for
from corelane.runtime.shortcuts import Launch
from corelane.runtime.tensors import Layout, as_array, dense_strides
from corelane.runtime.verdicts import GLANCE, Guard

Sizes = dict[ir.Var, int]


class Derived(Compiled):
    """A tile kernel's dataflow program. Tensors that share memory get another, which reads them in order."""

    def __init__(
        self, program: PrimFunc, chosen: Settings, device: str, mapping: Any, aliased: frozenset[str] = frozenset()
    ) -> None:
        self.program, settings = program, chosen.resolved(device)
        self._variant = partial(Derived, program, chosen, device, mapping)
        self._variants: dict[frozenset[str], Derived] = {}
        mesh = settings.mesh_for(None)
        if private.is_private(program, mesh, mapping):
            kernel, mesh, sources = private.derive(program, settings, mapping, aliased)
            super().__init__(kernel, settings, mesh, sources)
            return
        if mapping == "serial":
            super().__init__(serial_kernel(program.kernel), settings, mesh)
            return
        derivation, span = derive(program.kernel, mesh, mapping, aliased=aliased), program.kernel.span
        for warning in () if aliased else derivation.warnings:
            warnings.warn_explicit(warning, KernelWarning, span.file, span.line)
        super().__init__(derivation.kernel, settings, derivation.mesh, derivation.sources)
        if settings.check is True and chosen.check is None:
            self._guard = Guard(self.kernel, lambda: self.text, policy=GLANCE)

    def launch(
        self, addresses: Sequence[int], scalars: Sequence[int | float], tensors: Sequence[Any], aliased: frozenset[str]
    ) -> None:
        compiled = self
        if aliased:
            if aliased not in self._variants:
                self._variants[aliased] = self._variant(aliased)
            compiled = self._variants[aliased]
        Compiled.launch(compiled, addresses, scalars, tensors, aliased)


def evaluate(formulas: Sequence[ir.Expr], sizes: Sizes) -> tuple[int, ...]:
    plain = [sizes.get(formula) if isinstance(formula, ir.Var) else ex.constant(formula) for formula in formulas]
    if None not in plain:  # a growing sequence comes here for every token
        return tuple(size or 0 for size in plain)
    known = walk.substitute(tuple(formulas), {var: ex.const(value, var.dtype) for var, value in sizes.items()})
    values = [value for value in map(ex.constant, known) if value is not None]
    if len(values) < len(known):
        unknown = walk.find(known, ir.Var)
        raise ArgumentError(
            f"the arguments' shapes do not determine {f'`{unknown[0].name}`' if unknown else spelled(known)}"
        )
    return tuple(values)


def _equations(kind: TensorType, layout: Layout) -> list[tuple[ir.Expr, int]]:
    """What a tensor says about sizes. A stride says nothing where it is never used."""
    strides = zip(kind.strides, layout.strides, layout.shape, strict=True)
    used = [(formula, stride) for formula, stride, size in strides if size > 1 and 0 not in layout.shape]
    return [*zip(kind.shape, layout.shape, strict=True), *used]


def bind_sizes(inputs: Sequence[tuple[Parameter, Layout]], given: Sizes) -> Sizes:
    """The dynamic sizes, once every argument is seen to fit its declaration."""
    typed = [(parameter.name, parameter.type, layout) for parameter, layout in inputs if parameter.type]
    for name, kind, layout in typed:
        if layout.dtype is not kind.dtype.stored:
            raise ArgumentError(f"`{name}` must be {kind.dtype.stored}, not {layout.dtype}")
        if len(layout.shape) != len(kind.shape):
            raise ArgumentError(f"`{name}` must have shape {spelled(kind.shape)}, not {layout.shape}")
    sizes, origins = dict(given), dict.fromkeys(given, "its argument")
    equations = [(name, *equation) for name, kind, layout in typed for equation in _equations(kind, layout)]
    equations += [
        (name, *pair) for name, kind, layout in typed for pair in zip(kind.strides, layout.strides, strict=True)
    ]
    equations = [equation for equation in equations if not isinstance(equation[1], ir.Const)]
    for name, formula, value in equations:
        if isinstance(formula, ir.Var) and formula not in sizes and ex.const(value, formula.dtype).value == value:
            sizes[formula], origins[formula] = value, f"`{name}`"
    equations = [equation for equation in equations if equation[1] not in sizes]
    while solved := next(((name, found) for name, f, value in equations if (found := solve(f, value, sizes))), None):
        name, (var, value) = solved
        sizes[var], origins[var] = value, f"`{name}`"
    for name, kind, layout in typed:
        for formula, value in _equations(kind, layout):
            if evaluate([formula], sizes) == (value,):
                continue
            causes = "".join(f"; {origins[var]} makes {var.name} {sizes[var]}" for var in walk.find(formula, ir.Var))
            if evaluate(kind.shape, sizes) != layout.shape:
                raise ArgumentError(f"`{name}` must have shape {spelled(kind.shape)}, not {layout.shape}{causes}")
            raise ArgumentError(
                f"`{name}` must have strides {spelled(kind.strides)}, not {layout.strides}{causes}",
                hint="Pass a contiguous tensor, or declare it with T.StridedTensor.",
            )
    return sizes


def sized_layout(name: str, kind: TensorType, sizes: Sizes, device: str) -> Layout:
    """The layout of a tensor that is to be allocated."""
    shape, strides = evaluate(kind.shape, sizes), evaluate(kind.strides, sizes)
    if min(shape + strides, default=0) < 0:
        raise ArgumentError(f"these arguments would give `{name}` the shape {shape}")
    return Layout(kind.dtype.stored, shape, strides, device, True)


def _viewed(dtype: DType, shape: Sequence[int], strides: Sequence[int], tensor: Any) -> Any:
    torch = sys.modules.get("torch")
    if torch and isinstance(tensor, torch.Tensor):
        return tensor.detach().view(-1).view(getattr(torch, dtype.name)).as_strided(shape, strides)
    flat = as_array(tensor).reshape(-1).view(np.uint8)
    return np.ndarray(shape, dtype.numpy, flat, 0, [stride * dtype.itemsize for stride in strides])


def _viewer(name: str, kind: TensorType, sizes: Sizes, base: Layout) -> Callable[[Any], Any]:
    """Makes the view of a parameter that the kernel takes in its place."""
    view = base._replace(
        dtype=kind.dtype.stored, shape=evaluate(kind.shape, sizes), strides=evaluate(kind.strides, sizes)
    )
    if any(size > 1 and a != b for size, a, b in zip(base.shape, base.strides, dense_strides(base.shape), strict=True)):
        raise ArgumentError(f"the kernel views `{name}` under another shape, so it must be contiguous")
    if view.reach[0] < 0 or view.reach[1] > base.reach[1] or min(view.shape, default=0) < 0:
        raise ArgumentError(f"the kernel views `{name}` as {view.dtype}{view.shape}, and it has {base.reach[1]} bytes")
    return partial(_viewed, view.dtype, view.shape, view.strides)


class Plan:
    """A call, worked out for tensors of one set of layouts. It takes the tensors and the scalars apart."""

    def __init__(self, kernel: TileExecutable, tensors: Sequence[Any], scalars: Sequence[Any]) -> None:
        program = kernel.program
        layouts = {p.name: named_layout(p.name, tensor) for p, tensor in zip(kernel.tensors, tensors, strict=True)}
        sizes = bind_sizes(list(zip(kernel.tensors, layouts.values(), strict=True)), kernel.sizes_among(scalars))
        device = common_device(layouts) if layouts else kernel.default_device
        fresh = {p.name: sized_layout(p.name, p.type, sizes, device) for p in kernel.allocated if p.type}
        self._allocators = list(map(allocator_for(tensors, device), fresh.values()))
        layouts |= fresh
        places = {name: n for n, name in enumerate(layouts)}
        self._sources = [
            (places[name], view and _viewer(name, view, sizes, layouts[name])) for name, view in program.sources
        ]
        self._as_given = self._sources == [(n, None) for n in range(len(places))]
        # The launcher reads sizes and strides from the tensors. The other scalars are the caller's, or were solved for.
        read = walk.find([(tensor.shape, tensor.strides) for tensor in program.kernel.tensors], ir.Var)
        passed = {p.var: n for n, p in enumerate(kernel.scalars)}
        self._values = [(passed.get(var), sizes.get(var)) for var in program.kernel.scalars if var not in read]
        returns = kernel.returns
        self._result = places[returns] if isinstance(returns, str) else returns and [places[name] for name in returns]
        self._collect = kernel.collect
        self._compiled = kernel.placed(device, sizes, layouts) or kernel.compiled(device)
        self._launcher: Launcher | None = None

    def __call__(self, tensors: Sequence[Any], scalars: Sequence[Any]) -> Any:
        for allocate in self._allocators:
            tensors = (*tensors, allocate())
        arguments = tensors
        if not self._as_given:
            arguments = [view(tensors[n]) if view else tensors[n] for n, view in self._sources]
        launcher = self._launcher
        if launcher is None:
            launcher = self._launcher = launcher_for(self._compiled, arguments)
        launcher(arguments, self._values and [size if n is None else scalars[n] for n, size in self._values])
        result = self._result
        if type(result) is int:
            return tensors[result]
        return self._collect([tensors[n] for n in result]) if isinstance(result, list) else None

    def flattened(self, places: Sequence[int], count: int) -> Launch | None:
        """What it does for a call of `count` values with the tensors at these places, if that is just one launch."""
        if self._launcher is None or not self._as_given or not isinstance(self._result, int | None):
            return None
        places = [*places, *range(count, count + len(self._allocators))]
        launch, result = self._launcher.flattened(places), None if self._result is None else places[self._result]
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
        self._compiled: dict[str, Derived] = {}

    def sizes_among(self, scalars: Sequence[Any]) -> Sizes:
        sizes: Sizes = {}
        for n in self.sizing:
            var, value = self.scalars[n].var, scalars[n]
            if var is None or not isinstance(value, numbers.Integral) or ex.const(int(value), var.dtype).value != value:
                raise ArgumentError(f"`{self.scalars[n].name}` is a size, and cannot be {value!r}")
            sizes[var] = int(value)
        return sizes

    @property
    def default_device(self) -> str:
        """Where tensors go when no argument says."""
        settings, torch = self.settings.resolved("cuda"), sys.modules.get("torch")
        on_gpu = settings.target == "cuda" and not settings.on_host and torch and torch.cuda.is_available()
        return f"cuda:{torch.cuda.current_device()}" if torch and on_gpu else "cpu"

    def placed(self, device: str, sizes: Sizes, layouts: dict[str, Layout]) -> Derived | None:
        """Shards have static shapes, so a program with dynamic ones is compiled for each set of them."""
        if not sizes or not private.is_private(
            self.program, self.settings.resolved(device).mesh_for(None), self.mapping
        ):
            return None
        return Derived(private.with_sizes(self.program, sizes, layouts), self.settings, device, self.mapping)

    def compiled(self, device: str) -> Derived:
        if device not in self._compiled:
            self._compiled[device] = Derived(self.program, self.settings, device, self.mapping)
        return self._compiled[device]
