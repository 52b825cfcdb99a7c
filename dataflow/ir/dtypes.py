"""Element types."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from corelane.dataflow.errors import ArgumentError

if TYPE_CHECKING:
    import numpy as np


@dataclass(frozen=True, slots=True, eq=False)
class DType:
    """An element type. There is one instance of each, so `is` compares them."""

    name: str
    kind: Literal["bool", "int", "uint", "float"]
    bits: int

    def __repr__(self) -> str:
        return self.name

    def __eq__(self, other: object) -> bool:
        """It equals its name and its NumPy and torch types, or `x.dtype == np.float32` would be silently false."""
        return self is other if type(other) is DType else self.name == name_of(other)

    __hash__ = object.__hash__

    def __reduce__(self) -> tuple[Any, ...]:
        return as_dtype, (self.name,)

    @property
    def itemsize(self) -> int:
        return self.bits // 8

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def is_integer(self) -> bool:
        return self.kind in ("int", "uint")

    @property
    def is_narrow(self) -> bool:
        """A float that is only stored and converted: its arithmetic happens in float32."""
        return self.kind == "float" and self.bits < 32

    @property
    def widened(self) -> DType:
        return float32 if self.is_narrow else self

    @property
    def limits(self) -> tuple[int, int]:
        """The least and greatest value of an integer or bool."""
        if self.kind == "bool":
            return 0, 1
        low = -(1 << self.bits - 1) if self.kind == "int" else 0
        return low, low + (1 << self.bits) - 1

    @property
    def ceiling(self) -> float:
        """What a float that is too large becomes: infinity, or the greatest value of a type that has none."""
        return 448.0 if self is float8_e4m3fn else math.inf

    @property
    def numpy(self) -> np.dtype[Any]:
        import numpy as np

        if self.is_narrow and self is not float16:
            import ml_dtypes

            narrow: np.dtype[Any] = np.dtype(getattr(ml_dtypes, self.name))
            return narrow
        return np.dtype(self.name)


bool_ = DType("bool", "bool", 8)
int8, int16, int32, int64 = (DType(f"int{bits}", "int", bits) for bits in (8, 16, 32, 64))
uint8, uint16, uint32, uint64 = (DType(f"uint{bits}", "uint", bits) for bits in (8, 16, 32, 64))
float16, float32, float64 = (DType(f"float{bits}", "float", bits) for bits in (16, 32, 64))
bfloat16 = DType("bfloat16", "float", 16)
float8_e4m3fn = DType("float8_e4m3fn", "float", 8)
float8_e5m2 = DType("float8_e5m2", "float", 8)

_INTEGERS = (int8, int16, int32, int64, uint8, uint16, uint32, uint64)
_FLOATS = (float8_e4m3fn, float8_e5m2, float16, bfloat16, float32, float64)
DTYPES = {dtype.name: dtype for dtype in (bool_, *_INTEGERS, *_FLOATS)}


def name_of(value: object) -> str | None:
    """What a string, a class, or a NumPy or torch dtype calls a type."""
    if isinstance(value, type):
        return value.__name__
    is_name = isinstance(value, str | DType) or type(value).__module__.partition(".")[0] in ("numpy", "torch")
    return str(value).removeprefix("torch.") if is_name else None


def as_dtype(value: object) -> DType:
    """Our type for a name, a Python type, or a NumPy or torch dtype."""
    if isinstance(value, DType):
        return value
    if value is int or value is float:
        return int64 if value is int else float32
    name = name_of(value) or str(value)
    if name not in DTYPES:
        raise ArgumentError(f"unsupported dtype {name}", hint=f"Use one of {', '.join(DTYPES)}.")
    return DTYPES[name]


def integer(bits: int, signed: bool = True) -> DType:
    return DTYPES[f"{'int' if signed else 'uint'}{bits}"]
