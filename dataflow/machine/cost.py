"""How much arithmetic a statement does, and how long a core takes over it."""

from __future__ import annotations

import math
from typing import NamedTuple

from corelane.dataflow import ir
from corelane.dataflow.analysis.dependence import constant_iterations, iteration_count
from corelane.dataflow.errors import ArgumentError
from corelane.dataflow.ir import dtypes, walk
from corelane.dataflow.ir.operations import FUNCTIONS
from corelane.dataflow.machine.description import Hardware

_FUNCTION_STEPS = 8  # exp and its like are polynomials of about this many vector operations
_COSTLY = frozenset((*FUNCTIONS, "div", "pow", "atan2"))
_TILE_PRODUCT = 2 * 32**3

FIDELITIES = {"lofi": 1, "hifi2": 2, "hifi3": 3, "hifi4": 4}
"""The matrix unit's passes, by the names that the `fidelity` setting has for them."""

PRECISION_OF = {
    **{"float64": "fp64", "float32": "fp32", "float16": "fp16", "bfloat16": "bf16"},
    **{"float8_e4m3fn": "fp8", "float8_e5m2": "fp8", "int8": "int8", "uint8": "int8"},
    **dict.fromkeys(("bfloat8_b", "bfloat4_b", "mxfp8", "mxfp8_e5m2", "mxfp4", "float4_e2m1"), "fp8"),
    **dict.fromkeys(("int4", "uint4"), "int8"),
}
"""By a type's name, the precision under which a hardware file gives its matrix rate."""


class Work(NamedTuple):
    matrix: float = 0.0  # operations; a multiply-add is two
    vector: float = 0.0
    cycles: float = 0.0
    ideal: float = 0.0  # the cycles at the units' peak rates

    def times(self, factor: float) -> Work:
        return Work(*(part * factor for part in self))


def total(parts: list[Work]) -> Work:
    return Work(*map(math.fsum, zip(*parts, strict=True)))


def passes_of(fidelity: object, hardware: Hardware) -> int:
    """The matrix unit's passes for a kernel's `fidelity` option."""
    if fidelity is None or hardware.passes == 1:
        return hardware.passes
    passes = FIDELITIES.get(fidelity.lower()) if isinstance(fidelity, str) else fidelity
    if not isinstance(passes, int) or not 1 <= passes <= hardware.passes:
        raise ArgumentError(f"fidelity cannot be {fidelity!r}", hint=f"Use 1 to {hardware.passes} passes.")
    return passes


class CoreCosts:
    """One core's arithmetic units. `assumptions` says what stood in for each unknown rate that was needed."""

    def __init__(self, hardware: Hardware, passes: int) -> None:
        self.hardware, self.passes = hardware, passes
        self.assumptions: dict[str, None] = {}
        self.precisions: dict[str, float] = {}  # those that were used, with their operations a cycle
        self._known: dict[ir.Stmt, Work] = {}

    def work(self, statement: ir.Stmt) -> Work:
        """Of one execution, with all that is inside it. A branch counts as its longer side."""
        if statement not in self._known:
            self._known[statement] = self._measure(statement, in_map=False)
        return self._known[statement]

    def element(self, statement: ir.Stmt) -> Work:
        """Of a statement that has no body, for one element of the Map that it is in, if any."""
        return self._measure(statement, in_map=True)

    def _body(self, body: ir.Body, in_map: bool) -> Work:
        return total([self._measure(statement, in_map) for statement in body])

    def _measure(self, s: ir.Stmt, in_map: bool) -> Work:
        match s:
            case ir.Matmul():
                return self._matmul(s)
            case ir.Reduce() | ir.Scan():
                return self._vector(1, 1).times(math.prod(s.src.shape))
            case ir.Map():
                each = self._body(s.body, in_map=True)
                return (each if each.cycles else self._vector(0, 1)).times(math.prod(s.shape))  # a fill or a cast
            case ir.If():
                longer = max(self._body(s.then, in_map), self._body(s.otherwise, in_map), key=lambda work: work.cycles)
                return total([self._scalar(s, in_map), longer])
            case ir.For() if (iterations := constant_iterations(s)) is not None:
                return self._body(s.body, in_map).times(iteration_count(iterations))
        if isinstance(s, ir.For | ir.While):
            self.assumptions[f"The loop at {s.span} has no fixed length, and is counted as one iteration."] = None
            return self._body(s.body, in_map)
        return self._scalar(s, in_map)

    def _scalar(self, s: ir.Stmt, in_map: bool) -> Work:
        # Arithmetic on int64 is nearly always an address, which the address generators do.
        names = [op.name for op in walk.find(s, ir.Op, nested=False) if op.args[0].dtype is not dtypes.int64]
        count = len(names) + len(walk.find(s, ir.Where, nested=False)) + isinstance(s, ir.Atomic)
        steps = count + (_FUNCTION_STEPS - 1) * sum(name in _COSTLY for name in names)
        return self._vector(count, steps) if in_map else Work(0, count, steps + 1, 0)

    def _vector(self, operations: int, steps: int) -> Work:
        rate = self.hardware.vector
        if rate is None:
            self.assumptions["The vector unit's rate is unknown, so elementwise work is counted as free."] = None
            return Work(0, operations)
        return Work(0, operations, steps / rate, operations / rate)

    def _matmul(self, s: ir.Matmul) -> Work:
        hardware, operations = self.hardware, 2 * math.prod(s.dst.shape) * s.a.shape[1]
        dtype = max(s.a.dtype, s.b.dtype, key=lambda operand: operand.bits)
        precision = PRECISION_OF.get(dtype.name, dtype.name)
        if s.tf32 and precision == "fp32" and "tf32" in hardware.matrix:
            precision = "tf32"
        rate = hardware.matrix.get(precision)
        if rate is None:
            rate = min(hardware.matrix.values(), default=math.inf)
            stand_in = "its slowest known one is used" if hardware.matrix else "matmuls are counted as free"
            self.assumptions[f"The matrix unit's rate in {precision} is unknown, so {stand_in}."] = None
        if dtype.bits > 8:  # narrower operands need one pass anyway
            rate *= hardware.passes / self.passes
        if math.isfinite(rate):
            self.precisions[precision] = rate
        feeding = hardware.timing.matmul + hardware.timing.matmul_tile * operations / _TILE_PRODUCT
        return Work(operations, 0, operations / rate + feeding, operations / rate)
