"""The CUDA driver, through ctypes. Nothing else of CUDA is needed."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from ctypes import byref, c_char_p, c_int, c_uint32, c_uint64, c_void_p
from functools import cache
from typing import Any

from corelane.dataflow.errors import CapacityError, DeviceError

OUT_OF_MEMORY, INVALID_CONTEXT, INVALID_HANDLE = 2, 201, 400
_OLDEST = 12000  # the first that takes PTX 8.0
_HINT = "The cuda target needs an NVIDIA GPU of compute capability 8.0 or more. The host target needs none."
_TYPES = {1: 0, 2: 1, 4: 2, 8: 4}  # unsigned CUtensorMapDataTypes, by size
_SWIZZLES = {0: 0, 32: 1, 64: 2, 128: 3}
_L2_PROMOTION_128 = 2


@cache
def _opened() -> Any:
    """The library, or why it cannot be used."""
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return "no NVIDIA driver was found (libcuda.so.1)"
    version = c_int()
    if status := library.cuInit(0) or library.cuDriverGetVersion(byref(version)):
        return f"the NVIDIA driver found no GPU that it can use ({_name(library, status)})"
    if version.value < _OLDEST:
        return f"the NVIDIA driver is for CUDA {version.value // 1000}, and 12 or newer is needed"
    return library


def available() -> bool:
    return not isinstance(_opened(), str)


def library() -> Any:
    if isinstance(opened := _opened(), str):
        raise DeviceError(opened, hint=_HINT)
    return opened


def takes_ptx_81() -> bool:
    return fetch(c_int, "cuDriverGetVersion") >= 12010


def _name(library: Any, status: int) -> str:
    name = c_char_p()
    library.cuGetErrorName(status, byref(name))
    return name.value.decode() if name.value else f"error {status}"


def check(status: int, what: str, detail: str = "") -> None:
    if status:
        kind = CapacityError if status == OUT_OF_MEMORY else DeviceError
        raise kind(f"the CUDA driver failed in {what}: {_name(library(), status)}\n{detail}".strip())


def call(name: str, *args: Any) -> None:
    """Python integers go as 32 bits, so wrap addresses and sizes."""
    check(getattr(library(), name)(*args), name)


def fetch(kind: Any, name: str, *args: Any) -> int:
    """Call a function whose first parameter receives its result."""
    result = kind()
    call(name, byref(result), *args)
    return result.value or 0


def load_module(ptx: bytes) -> c_void_p:
    """The driver assembles the code, and keeps the cubin in its own cache on disk.

    Its linker would hand us that cubin, but assembles for separate compilation, in which setmaxnreg is ignored.
    """
    log, module = ctypes.create_string_buffer(8192), c_void_p()
    options, values = (c_int * 2)(5, 6), (c_void_p * 2)(ctypes.addressof(log), len(log))  # the error log and its size
    check(library().cuModuleLoadDataEx(byref(module), ptx, 2, options, values), "assembling", log.value.decode())
    return module


def tensor_map(
    address: int, itemsize: int, sizes: Sequence[int], strides: Sequence[int], box: Sequence[int], swizzle: int
) -> Any:
    """A TMA descriptor. All go innermost first, and `strides`, in bytes, leaves the innermost out."""
    rank, room = len(sizes), ctypes.create_string_buffer(128 + 64)
    result = (ctypes.c_char * 128).from_buffer(room, -ctypes.addressof(room) % 64)
    shape = (c_uint64 * rank)(*sizes), (c_uint64 * rank)(*strides), (c_uint32 * rank)(*box)
    rest = (c_uint32 * rank)(*[1] * rank), 0, _SWIZZLES[swizzle], _L2_PROMOTION_128, 0
    call("cuTensorMapEncodeTiled", result, _TYPES[itemsize], rank, c_void_p(address), *shape, *rest)
    return result
