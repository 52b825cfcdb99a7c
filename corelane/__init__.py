"""Corelane: a dataflow compiler for machines made of a grid of cores. docs/api.md lists what is public."""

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
    bfloat16,
    bool_,
    float8_e4m3fn,
    float8_e5m2,
    float16,
    float32,
    float64,
    int8,
    int16,
    int32,
    int64,
    uint8,
    uint16,
    uint32,
    uint64,
)
from corelane.inspection.checking import check
from corelane.inspection.viewing import View, view
from corelane.kernels.explicit import kernel
from corelane.runtime.memory.shards import Shards
from corelane.runtime.targets.registry import synchronize
from corelane.runtime.version import VERSION
from corelane.tuning.decorator import autotune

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
    "bfloat16",
    "bitcast",
    "bool_",
    "cast",
    "cdiv",
    "check",
    "compute",
    "copy",
    "core",
    "datamovement",
    "distribute",
    "empty",
    "float8_e4m3fn",
    "float8_e5m2",
    "float16",
    "float32",
    "float64",
    "full",
    "grid_shape",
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
    "next_launch",
    "parallel",
    "placement",
    "reduce",
    "scan",
    "shared_load",
    "synchronize",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
    "unroll",
    "view",
    "where",
    "zeros",
]
