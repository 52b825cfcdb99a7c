"""Reading a tensor through the DLPack protocol. NumPy's own reader knows neither bfloat16 nor GPUs."""

from __future__ import annotations

import ctypes
from typing import Any

from corelane.dataflow.errors import ArgumentError
from corelane.dataflow.ir.dtypes import as_dtype
from corelane.dataflow.ir.expressions import constant_strides

_KINDS = {0: "int{}", 1: "uint{}", 2: "float{}", 4: "bfloat{}", 6: "bool", 10: "float8_e4m3fn", 12: "float8_e5m2"}
_DEVICES = {1: "cpu", 2: "cuda:{}", 3: "cpu"}  # 3 is pinned host memory
_VERSION = (1, 0)  # later minor versions have the same structures
_READ_ONLY, _COPIED = 1, 2
_DEFAULT_STREAMS = (0, 1)  # the driver's two names for it

_is_named = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(("PyCapsule_IsValid", ctypes.pythonapi))
_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


def _exported(source: Any) -> tuple[object, bool]:
    """A capsule, and whether it may hold the source's own memory. A copy is asked for last, and serves as an input."""
    shared = True
    refusal: Exception | None = None
    for options in ({"max_version": _VERSION, "copy": False}, {"max_version": _VERSION}, {}):
        try:
            return source.__dlpack__(**options), shared
        except TypeError as error:  # it is older than an option
            refusal = refusal or error
        except (BufferError, RuntimeError, ValueError) as error:
            shared, refusal = False, error
    raise ArgumentError(f"a {type(source).__name__} refused to share its memory: {refusal}") from refusal


class Imported:
    """A foreign tensor. The capsule is never marked as consumed, so it frees the export when this goes."""

    def __init__(self, source: Any) -> None:
        self._source, subject = source, f"a {type(source).__name__}"
        self._capsule, self.writable = _exported(source)
        if _is_named(self._capsule, b"dltensor_versioned"):
            versioned = _Versioned.from_address(_pointer(self._capsule, b"dltensor_versioned"))
            if (major := versioned.version[0]) != _VERSION[0]:
                raise ArgumentError(f"{subject} speaks version {major} of DLPack, and Corelane version {_VERSION[0]}")
            tensor = versioned.tensor
            self.writable &= not versioned.flags & (_READ_ONLY | _COPIED)
        elif _is_named(self._capsule, b"dltensor"):
            tensor = _Tensor.from_address(_pointer(self._capsule, b"dltensor"))
        else:
            raise ArgumentError(f"{subject} gave no DLPack capsule, or one that has been used")
        kind = _KINDS.get(tensor.code, f"with DLPack code {tensor.code}").format(tensor.bits)
        self.dtype = as_dtype(kind if tensor.lanes == 1 else f"{kind}x{tensor.lanes}")
        self.device = _DEVICES.get(tensor.device_type, f"DLPack device {tensor.device_type}").format(tensor.device_id)
        self.address: int = (tensor.data or 0) + tensor.byte_offset
        self.shape: tuple[int, ...] = tuple(tensor.shape[: tensor.ndim])
        self.strides = tuple(tensor.strides[: tensor.ndim]) if tensor.strides else constant_strides(self.shape)
        if not tensor.data and 0 not in self.shape:
            raise ArgumentError(f"{subject} has no memory: DLPack gave a null address")

    def current_stream(self) -> int | None:
        """The CUDA stream that its library is working on. DLPack cannot say, but the CUDA array interface may."""
        try:
            stream: int | None = self._source.__cuda_array_interface__.get("stream")
        except (AttributeError, KeyError, RuntimeError, TypeError, ValueError):  # or it has no name for the type
            return None
        return stream

    def hand_to(self, stream: int) -> None:
        """Have its library order what it has queued before the stream's next work, as it has for the default stream."""
        if stream not in _DEFAULT_STREAMS:
            self._source.__dlpack__(stream=stream)
