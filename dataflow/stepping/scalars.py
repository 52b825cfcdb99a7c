"""Python source for scalar expressions that load nothing. Integers and bools are Python's; floats are NumPy's."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, assert_never

from corelane.dataflow import ir
from corelane.dataflow.ir.dtypes import DType, bool_
from corelane.dataflow.ir.operations import OPERATIONS

_MODULAR = ("add", "sub", "mul", "neg")  # wrapping commutes with these, so a chain of them wraps once, at its end


def floating(node: ir.Op | ir.Cast, *values: Any) -> Any:
    """The value of an operation or cast that involves floats."""
    import numpy as np

    from corelane.dataflow.stepping import arithmetic

    source = node.args[0].dtype if isinstance(node, ir.Op) else node.value.dtype
    with np.errstate(all="ignore"):
        result = arithmetic.compute(node, [arithmetic.typed(value, source) for value in values])
    return np.asarray(result)[()] if node.dtype.is_float else result.item()


class ScalarSource:
    """Writes one temporary for each node, so shared subtrees are computed once and nothing nests deeply."""

    def __init__(self, emit: Callable[[str], None], constant: Callable[[object], str]) -> None:
        self._emit, self._constant = emit, constant
        self._known: dict[tuple[int, bool], tuple[ir.Expr, str]] = {}  # holds the node, lest its id be reused
        self._temporaries = 0
        self.names: dict[ir.Var | ir.Slot, str] = {}

    def forget(self) -> None:
        """Variables may have changed, so earlier temporaries are stale."""
        self._known.clear()

    def name(self, variable: ir.Var | ir.Slot) -> str:
        return self.names.setdefault(variable, f"v{len(self.names)}")

    def temporary(self, text: str) -> str:
        self._temporaries += 1
        name = f"t{self._temporaries}"
        self._emit(f"{name} = {text}")
        return name

    def value(self, node: ir.Expr, wrapped: bool = True) -> str:
        """A name or literal that holds the node's value."""
        key = id(node), wrapped
        if key not in self._known:
            self._known[key] = node, self._compute(node, wrapped)
        return self._known[key][1]

    def _compute(self, node: ir.Expr, wrapped: bool) -> str:
        match node:
            case ir.Const():
                return self._constant(node.value) if node.dtype.is_float else f"({node.value!r})"
            case ir.Var():
                return self.name(node)
            case ir.SlotNumber():
                return self.name(node.slot)
            case ir.CoreIndex():
                return ("row", "column")[node.axis]
            case ir.Where():
                condition, then, otherwise = map(self.value, (node.condition, node.then, node.otherwise))
                return self.temporary(f"{then} if {condition} else {otherwise}")
            case ir.Cast():
                return self._cast(node)
            case ir.Op() if node.args[0].dtype.is_float:
                return self.temporary(f"floating({self._constant(node)}, {', '.join(map(self.value, node.args))})")
            case ir.Op() if node.name in _MODULAR:
                if wrapped:
                    return self._wrap(self.value(node, False), node.dtype)
                args = [self.value(arg, False) for arg in node.args]
                symbol = OPERATIONS[node.name].symbol
                return self.temporary(f" {symbol} ".join(args) if len(args) == 2 else symbol + args[0])
            case ir.Op():
                return self._integer_operation(node)
            case ir.Load():
                raise AssertionError("loads are evaluated by whoever has the data")
            case _:
                assert_never(node)

    def _wrap(self, name: str, dtype: DType) -> str:
        low, high = dtype.limits
        return self.temporary(f"{name} if {low} <= {name} <= {high} else ({name} - {low}) % {1 << dtype.bits} + {low}")

    def _cast(self, node: ir.Cast) -> str:
        value, source = self.value(node.value), node.value.dtype
        if source.is_float or node.dtype.is_float:
            return self.temporary(f"floating({self._constant(node)}, {value})")
        if node.dtype is bool_:
            return self.temporary(f"{value} != 0")
        if source is bool_:
            return self.temporary(f"int({value})")
        fits = node.dtype.limits[0] <= source.limits[0] and source.limits[1] <= node.dtype.limits[1]
        return value if fits else self._wrap(value, node.dtype)

    def _integer_operation(self, node: ir.Op) -> str:
        a, b = self.value(node.args[0]), self.value(node.args[-1])
        symbol, bits = OPERATIONS[node.name].symbol, node.dtype.bits
        positive = isinstance(node.args[-1], ir.Const) and node.args[-1].value > 0
        match node.name:
            case "floordiv" | "mod" if not positive:
                text = f"{a} {symbol} {b} if {b} else 0"
            case "not":
                text = f"not {a}" if node.dtype is bool_ else f"~{a}"
            case "abs":
                text = f"abs({a})"
            case "min" | "max":
                return self.temporary(f"{a} if {a} {'<' if node.name == 'min' else '>'} {b} else {b}")
            case "shl" | "shr":
                text = f"{a} {symbol} ({b} if 0 <= {b} < {bits} else {bits})"
            case _:
                return self.temporary(f"{a} {symbol} {b}")
        result = self.temporary(text)
        return result if node.dtype is bool_ else self._wrap(result, node.dtype)
