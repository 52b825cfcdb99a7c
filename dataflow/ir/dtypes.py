"""Element types, and the storage formats that only memories have."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from corelane.dataflow.errors import ArgumentError

if TYPE_CHECKING:
    import numpy as np


@dataclass(frozen=True, slots=True, eq=False)
class DType:
    """An element type. There is one instance of each, so `is` compares them."""

    name: str
    kind: Literal["bool", "int", "uint", "float"]
    bits: int
    is_packed: ClassVar[bool] = False

    def __repr__(self) -> str:
        return self.name

    def __eq__(self, other: object) -> bool:
        """It equals its name and its NumPy and torch types, or `x.dtype == np.float32` would be silently false."""
        return self is other if isinstance(other, DType) else self.name == name_of(other)

    __hash__ = object.__hash__

    def __reduce__(self) -> tuple[Any, ...]:
        return as_dtype, (self.name,)

    @property
    def itemsize(self) -> int:
        """Of an element that has bytes of its own. Use `nbytes` for a memory."""
        return self.bits // 8 or 1

    def nbytes(self, count: int) -> int:
        """What so many elements take."""
        return count * self.bits // 8

    @property
    def computed(self) -> DType:
        """The type that a memory of this one gives to a load, and takes from a store."""
        return self

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def is_integer(self) -> bool:
        return self.kind in ("int", "uint")

    @property
    def is_narrow(self) -> bool:
        """A float that is only stored and converted: its arithmetic happens in float32."""
        return self.kind == "float" and self.bits < 32 and not self.is_packed

    @property
    def widened(self) -> DType:
        return float32 if self.is_narrow else self.computed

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


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Format(DType):
    """A storage format. Along a memory's last axis, each `group` of elements shares a scale, or else a byte."""

    group: int
    element: str | None  # the type of ml_dtypes that a code is; None for a sign above a magnitude, as a block float has
    largest: float = 0.0  # of a float element
    is_packed: ClassVar[bool] = True

    @property
    def is_scaled(self) -> bool:
        return self.group * self.bits > 8

    @property
    def divisors(self) -> tuple[int, ...]:
        """The elements that a byte serves in each plane: the codes', and the scales' if there is one."""
        return (8 // self.bits, self.group)[: 1 + self.is_scaled]

    @property
    def headroom(self) -> int:
        """The exponent of the largest element, by which an MX scale falls short of its group's largest value."""
        return math.frexp(self.largest)[1] - 1

    def nbytes(self, count: int) -> int:
        return sum(-(-count // divisor) for divisor in self.divisors)

    @property
    def computed(self) -> DType:
        return float32 if self.is_float else integer(8, self.kind == "int")

    @property
    def numpy(self) -> np.dtype[Any]:
        if self.is_scaled:
            raise ArgumentError(f"NumPy has no type for {self}", hint="Use corelane.Packed(array, dtype).")
        import ml_dtypes
        import numpy as np

        unpacked: np.dtype[Any] = np.dtype(getattr(ml_dtypes, self.element or ""))
        return unpacked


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

int4, uint4 = Format("int4", "int", 4, 2, "int4"), Format("uint4", "uint", 4, 2, "uint4")
float4_e2m1 = Format("float4_e2m1", "float", 4, 2, "float4_e2m1fn", 6.0)
bfloat8_b, bfloat4_b = (Format(f"bfloat{bits}_b", "float", bits, 16, None) for bits in (8, 4))  # Tenstorrent's
mxfp8 = Format("mxfp8", "float", 8, 32, "float8_e4m3fn", 448.0)  # the Open Compute Project's microscaling formats
mxfp8_e5m2 = Format("mxfp8_e5m2", "float", 8, 32, "float8_e5m2", 57344.0)
mxfp4 = Format("mxfp4", "float", 4, 32, "float4_e2m1fn", 6.0)

FORMATS = {each.name: each for each in (int4, uint4, float4_e2m1, bfloat8_b, bfloat4_b, mxfp8, mxfp8_e5m2, mxfp4)}
_SYNONYMS = dict.fromkeys(("float4_e2m1fn", "float4_e2m1fn_x2"), "float4_e2m1")  # ml_dtypes' name, and torch's


def name_of(value: object) -> str | None:
    """What a string, a class, or a NumPy or torch dtype calls a type."""
    if isinstance(value, type):
        return _SYNONYMS.get(value.__name__, value.__name__)
    is_name = isinstance(value, str | DType) or type(value).__module__.partition(".")[0] in ("numpy", "torch")
    return _SYNONYMS.get(name := str(value).removeprefix("torch."), name) if is_name else None


def as_dtype(value: object) -> DType:
    """Our type for a name, a Python type, or a NumPy or torch dtype."""
    if isinstance(value, DType):
        return value
    if value is int or value is float:
        return int64 if value is int else float32
    name = name_of(value) or str(value)
    if name not in DTYPES and name not in FORMATS:
        raise ArgumentError(f"unsupported dtype {name}", hint=f"Use one of {', '.join(DTYPES | FORMATS)}.")
    return DTYPES.get(name) or FORMATS[name]


def integer(bits: int, signed: bool = True) -> DType:
    return DTYPES[f"{'int' if signed else 'uint'}{bits}"]
