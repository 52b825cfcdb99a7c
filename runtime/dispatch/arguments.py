"""Checking a call's tensors and scalars against a compiled kernel, and launching it on them."""

from __future__ import annotations

import ctypes
import numbers
import operator
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

from corelane.dataflow import ir
from corelane.dataflow.analysis.accesses import is_injective
from corelane.dataflow.errors import ArgumentError
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import printer
from corelane.dataflow.ir.dtypes import float32
from corelane.runtime.dispatch.shortcuts import FlatLaunch, GivenScalar
from corelane.runtime.driver.pipeline import APART, Compiled, Invocation
from corelane.runtime.driver.session import current_session
from corelane.runtime.driver.verdicts import Arguments, LaunchChecker
from corelane.runtime.memory.packed import check_twins, in_planes
from corelane.runtime.memory.storage import check_untraced, locator
from corelane.runtime.memory.tensors import LIBRARIES, TensorLayout, is_torch, named_layout
from corelane.runtime.targets.registry import TARGETS, Direct, packer


def common_device(layouts: dict[str, TensorLayout]) -> str:
    devices = {layout.device for layout in layouts.values()}
    if len(devices) == 2 and "cpu" in devices and TARGETS.for_device(other := min(devices - {"cpu"})).has_memory:
        return other  # which takes a copy of the CPU's tensors for the call
    if len(devices) > 1:
        places = ", ".join(f"`{name}` on {layout.device}" for name, layout in layouts.items())
        raise ArgumentError(f"the tensors are on different devices: {places}")
    return devices.pop() if devices else "cpu"


class Plan(Protocol):
    """A call, worked out for tensors of one set of classes and layouts."""

    def run(self, tensors: Sequence[Any], scalars: Sequence[Any], dry: bool, /) -> Any:
        """Make the call, and give its results. A `dry` one stops short of the launch, and gives its `Invocation`."""

    def flattened(self, tensors: Sequence[int], scalars: Sequence[int], count: int, /) -> FlatLaunch | None:
        """The one launch that it always comes down to, in a call of `count` values with these arguments."""


class Fixed(NamedTuple):
    """A scalar that no call gives, since the layouts decide it."""

    value: object


class Launcher:
    """Launches a compiled kernel on any tensors that have the classes and layouts of these."""

    def __init__(self, compiled: Compiled, tensors: Sequence[Any]) -> None:
        kernel, self.compiled = compiled.kernel, compiled
        layouts = {t.name: named_layout(t.name, tensor) for t, tensor in zip(kernel.tensors, tensors, strict=True)}
        device = common_device(layouts)
        if device != "cpu" and device.partition(":")[0] not in compiled.runs_on.devices:
            raise ArgumentError(
                f"the {compiled.runs_on.name} target cannot reach tensors on {device}", hint="Move them to the CPU."
            )
        sizes: dict[ir.Expr, tuple[int, str]] = {}
        for tensor in kernel.tensors:
            _match(tensor, layouts[tensor.name], sizes)
            if tensor in compiled.written:
                check_output(tensor.name, layouts[tensor.name])
        self._scalars: list[int | float] = [sizes[var][0] if var in sizes else 0 for var in kernel.scalars]
        self._given = [(n, var) for n, var in enumerate(kernel.scalars) if var not in sizes]
        self._address_of = [locator(x) if is_torch(x) else LIBRARIES[type(x)].address for x in tensors]
        self._bare_addresses = [LIBRARIES[type(x)].address for x in tensors]
        self._has_torch = any(map(is_torch, tensors))
        self._direct: Direct | None = None
        self._pack: Callable[..., bytes]  # set with `_direct`
        self._is_packed = any(tensor.dtype.is_packed for tensor in kernel.tensors)
        reaches = [layout.reach for layout in layouts.values()]
        written = [tensor in compiled.written for tensor in kernel.tensors]
        # autograd counts the writes to a tensor, so as to refuse a backward pass that needs what it held before.
        self._counted = [n for n, x in enumerate(tensors) if written[n] and is_torch(x)]
        # Tensors a and b overlap if the distance from b's address to a's lies strictly between two bounds.
        self._pairs = [
            (a, b, b_start - a_end, b_end - a_start)
            for a, (a_start, a_end) in enumerate(reaches)
            for b, (b_start, b_end) in enumerate(reaches[:a])
            if (written[a] or written[b]) and a_start < a_end and b_start < b_end
        ]

    def run(self, tensors: Sequence[Any], values: Sequence[Any], dry: bool) -> Invocation | None:
        """`values` are the kernel's scalars other than sizes and strides, in order."""
        if self._has_torch:
            check_untraced()
        addresses: list[Any] = list(map(operator.call, self._address_of, tensors))
        if None in addresses:  # the layout says what is wrong
            for wanted, tensor in zip(self.compiled.kernel.tensors, tensors, strict=True):
                named_layout(wanted.name, tensor)
        if self._counted and not dry:
            sys.modules["torch"]._C._increment_version([tensors[n] for n in self._counted])
        scalars, aliased = self._scalars, APART
        if self._given:
            scalars = list(scalars)
            for (n, var), value in zip(self._given, values, strict=True):
                scalars[n] = _scalar(var, value)
        for a, b, low, high in self._pairs:
            if low < addresses[a] - addresses[b] < high:
                aliased |= {self.compiled.kernel.tensors[n].name for n in (a, b)}
                if self._is_packed:
                    check_twins({self.compiled.kernel.tensors[n].name: tensors[n] for n in (a, b)})
        if self._direct and not (aliased or dry or current_session().observers):
            if self._given and self.compiled.guard:
                self.compiled.guard.admit(Arguments(addresses, scalars, tensors, aliased))
            if self._is_packed:
                addresses, scalars, _ = in_planes(self.compiled.planes, addresses, scalars, tensors)
            self._direct(self._pack(*addresses, *scalars))
            return None
        launch = Invocation(addresses, scalars, tensors, aliased, self.compiled.for_aliased(aliased))
        if dry:
            return launch
        launch.compiled.launch(launch)
        if not aliased and not self._direct:
            self._pack = packer(self.compiled.signature).pack
            self._direct = self.compiled.direct(in_planes(self.compiled.planes, addresses, scalars, tensors)[2])
        return None

    def flattened(self, tensors: Sequence[int], scalars: Sequence[int | Fixed], count: int) -> FlatLaunch | None:
        if not self._direct or self._is_packed:
            return None
        values, given, guard = list(self._scalars), [], self.compiled.guard
        for (n, var), place in zip(self._given, scalars, strict=True):
            if isinstance(place, Fixed):
                values[n] = _scalar(var, place.value)
            else:
                given.append(GivenScalar(n, place, partial(_scalar, var)))
        launch = FlatLaunch(self._direct, self._pack, tensors, self._bare_addresses, values, self._pairs, given=given)
        if guard and given and guard.is_steered_by([scalar.number for scalar in given]):
            launch = launch._replace(admit=partial(_admit, guard))
        return launch._replace(written=[tensors[n] for n in self._counted])


def _admit(guard: LaunchChecker, addresses: Sequence[int], scalars: Sequence[Any], tensors: Sequence[Any]) -> None:
    guard.admit(Arguments(addresses, scalars, tensors, APART))


def _match(tensor: ir.Tensor, layout: TensorLayout, sizes: dict[ir.Expr, tuple[int, str]]) -> None:
    """Check one argument, and note the values that it gives to dynamic sizes and strides."""
    name = tensor.name
    if layout.dtype is not tensor.dtype:
        raise ArgumentError(f"`{name}` must be {tensor.dtype}, not {layout.dtype}")
    for what, wanted, actual in (("shape", tensor.shape, layout.shape), ("strides", tensor.strides, layout.strides)):
        if len(wanted) != len(actual):
            raise _mismatch(name, what, wanted, actual)
        for size, expected, value in zip(layout.shape, wanted, actual, strict=True):
            matters = what == "shape" or (size > 1 and 0 not in layout.shape)
            if isinstance(expected, ir.Var):
                known, source = sizes.get(expected, (0, ""))
                if not source:  # a stride that is never used gives way to one that is
                    sizes[expected] = value, name if matters else ""
                elif known != value and matters:
                    raise _mismatch(name, what, wanted, actual, f": `{source}` makes {expected.name} {known}")
            elif ex.constant(expected) != value and matters:
                raise _mismatch(name, what, wanted, actual)


def _mismatch(name: str, what: str, wanted: Sequence[ir.Expr], actual: Sequence[int], why: str = "") -> ArgumentError:
    return ArgumentError(f"`{name}` must have {what} ({', '.join(map(printer.expression, wanted))}), not {actual}{why}")


def check_output(name: str, layout: TensorLayout) -> None:
    if not layout.writable:
        raise ArgumentError(f"the kernel writes to `{name}`, which is read-only, or which DLPack gave only as a copy")
    if 0 not in layout.shape and not is_injective(zip(layout.strides, layout.shape, strict=True)):
        raise ArgumentError(f"the kernel writes to `{name}`, whose elements share memory", hint="Pass a dense tensor.")


def _scalar(var: ir.Var, value: object) -> int | float:
    if var.dtype is float32 and type(value) is float:  # the usual case, in a fifth of the time
        return ctypes.c_float(value).value
    if var.dtype.is_float and isinstance(value, (float, int, numbers.Real)):
        return ex.const(float(value), var.dtype).value
    if not var.dtype.is_float and (isinstance(value, (int, numbers.Integral)) or type(value).__name__ == "bool"):
        (low, high), number = var.dtype.limits, int(value)  # type: ignore[call-overload]
        if low <= number <= high:
            return int(number)
    raise ArgumentError(f"`{var.name}` must be a number that fits {var.dtype}, not {value!r}")
