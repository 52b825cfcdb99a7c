"""Corelane: a dataflow compiler for machines made of a grid of cores. docs/api.md lists what is public."""

from typing import TYPE_CHECKING

from corelane import math
from corelane.dataflow.checker.verdict import Verdict
from corelane.dataflow.errors import (
    ArgumentError,
    BoundsError,
    CapacityError,
    CompileError,
    DeadlockError,
    DeviceError,
    Error,
    KernelWarning,
    ProtocolError,
    RaceError,
)
from corelane.dataflow.frontend import placements as placement
from corelane.dataflow.frontend.engine.values import where
from corelane.dataflow.frontend.explicit.collectives import AllReduce, Group
from corelane.dataflow.frontend.explicit.functions import (
    atomic,
    bitcast,
    cast,
    cdiv,
    compute,
    concatenate,
    core,
    datamovement,
    distribute,
    empty,
    full,
    grid_shape,
    iota,
    matmul,
    maximum,
    minimum,
    next_launch,
    parallel,
    reduce,
    scan,
    unroll,
    zeros,
)
from corelane.dataflow.frontend.explicit.movement import CircularBuffer, Pipe, Semaphore, Transfers, copy, shared_load
from corelane.dataflow.frontend.explicit.signature import Tensor
from corelane.dataflow.ir.dtypes import (
    bfloat4_b,
    bfloat8_b,
    bfloat16,
    bool_,
    float4_e2m1,
    float8_e4m3fn,
    float8_e5m2,
    float16,
    float32,
    float64,
    int4,
    int8,
    int16,
    int32,
    int64,
    mxfp4,
    mxfp8,
    mxfp8_e5m2,
    uint4,
    uint8,
    uint16,
    uint32,
    uint64,
)
from corelane.inspection.checking import check
from corelane.inspection.viewing import View, view
from corelane.kernels.explicit import kernel
from corelane.runtime.driver.residence import to_device
from corelane.runtime.memory.packed import Packed
from corelane.runtime.memory.resident import device_traffic
from corelane.runtime.memory.shards import Shards
from corelane.runtime.targets.registry import synchronize
from corelane.runtime.version import VERSION

if TYPE_CHECKING:
    from corelane.tuning.decorator import autotune
else:

    def __getattr__(name):
        """The tuner is imported when it is first asked for."""
        if name != "autotune":
            raise AttributeError(f"module 'corelane' has no attribute {name!r}")
        from corelane.tuning.decorator import autotune

        return globals().setdefault(name, autotune)

    def __dir__():
        return sorted({*globals(), *__all__})


__version__ = VERSION

__all__ = [
    "AllReduce",
    "ArgumentError",
    "BoundsError",
    "CapacityError",
    "CircularBuffer",
    "CompileError",
    "DeadlockError",
    "DeviceError",
    "Error",
    "Group",
    "KernelWarning",
    "Packed",
    "Pipe",
    "ProtocolError",
    "RaceError",
    "Semaphore",
    "Shards",
    "Tensor",
    "Transfers",
    "Verdict",
    "View",
    "atomic",
    "autotune",
    "bfloat4_b",
    "bfloat8_b",
    "bfloat16",
    "bitcast",
    "bool_",
    "cast",
    "cdiv",
    "check",
    "compute",
    "concatenate",
    "copy",
    "core",
    "datamovement",
    "device_traffic",
    "distribute",
    "empty",
    "float4_e2m1",
    "float8_e4m3fn",
    "float8_e5m2",
    "float16",
    "float32",
    "float64",
    "full",
    "grid_shape",
    "int4",
    "int8",
    "int16",
    "int32",
    "int64",
    "iota",
    "kernel",
    "math",
    "matmul",
    "maximum",
    "minimum",
    "mxfp4",
    "mxfp8",
    "mxfp8_e5m2",
    "next_launch",
    "parallel",
    "placement",
    "reduce",
    "scan",
    "shared_load",
    "synchronize",
    "to_device",
    "uint4",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
    "unroll",
    "view",
    "where",
    "zeros",
]
