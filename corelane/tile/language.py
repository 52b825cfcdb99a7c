"""The names that a tile program uses, as `T.name`. docs/tile.md describes them."""

from __future__ import annotations

import math as _math
from typing import Any as _Any

from corelane.dataflow.frontend import placements as placement
from corelane.dataflow.frontend.tile import annotations as _annotations
from corelane.dataflow.frontend.tile import comm
from corelane.dataflow.frontend.tile import compute as _compute
from corelane.dataflow.frontend.tile import scalars as _scalars
from corelane.dataflow.frontend.tile import signature as _signature
from corelane.dataflow.frontend.tile.allocation import alloc_fragment, alloc_local, alloc_shared, alloc_var
from corelane.dataflow.frontend.tile.annotations import GemmWarpPolicy, Layout, annotate_safe_value, device_assert
from corelane.dataflow.frontend.tile.arrays import Ref
from corelane.dataflow.frontend.tile.compute import (
    all_of,
    alloc_reducer,
    any_of,
    cummax,
    cumsum,
    finalize_reducer,
    gemm,
    reduce,
    reducer_init,
    reducer_update,
)
from corelane.dataflow.frontend.tile.copies import clear, copy, fill, im2col, transpose
from corelane.dataflow.frontend.tile.engine import macro
from corelane.dataflow.frontend.tile.indices import dynamic
from corelane.dataflow.frontend.tile.loops import (
    Kernel,
    Parallel,
    Persistent,
    Pipelined,
    get_block_binding,
    get_block_bindings,
    get_block_extent,
    get_block_extents,
    grid,
    loop_break,
    serial,
    unroll,
)
from corelane.dataflow.frontend.tile.meshes import (
    MeshReplicationType,
    MeshShardingPolicy,
    MeshTensor,
    Tiles,
    annotate_tileview,
    mesh_ncols,
    mesh_ncores,
    mesh_nrows,
)
from corelane.dataflow.frontend.tile.program import PrimFunc, prim_func
from corelane.dataflow.frontend.tile.scalars import (
    align_up,
    ceildiv,
    clamp,
    fmod,
    if_then_else,
    infinity,
    max_value,
    min_value,
    reinterpret,
    truncdiv,
    truncmod,
)
from corelane.dataflow.frontend.tile.signature import alloc_global, const, empty, ptr
from corelane.dataflow.frontend.tile.threads import sync_threads
from corelane.dataflow.frontend.tile.types import cast, dtype
from corelane.dataflow.frontend.tile.views import make_tensor, reshape, view

# Types.
bool, int8, int16, int32, int64 = map(dtype, ("bool", "int8", "int16", "int32", "int64"))
uint8, uint16, uint32, uint64 = map(dtype, ("uint8", "uint16", "uint32", "uint64"))
float16, bfloat16, tfloat32, float32, float64 = map(dtype, ("float16", "bfloat16", "tfloat32", "float32", "float64"))
float8_e4m3fn, float8_e5m2 = map(dtype, ("float8_e4m3fn", "float8_e5m2"))
int4, uint4, float4_e2m1, bfloat8_b, bfloat4_b = map(dtype, ("int4", "uint4", "float4_e2m1", "bfloat8_b", "bfloat4_b"))
mxfp8, mxfp8_e5m2, mxfp4 = map(dtype, ("mxfp8", "mxfp8_e5m2", "mxfp4"))
short, int, uint, long, ulong = int16, int32, uint32, int64, uint64
half, float, double, float8_e4m3 = float16, float32, float64, float8_e4m3fn
Tensor = Buffer = SharedBuffer = FragmentBuffer = LocalBuffer = _signature.Annotation()
StridedTensor = _signature.StridedAnnotation()
symbolic = dynamic

# Loops and regions.
Serial = vectorized = Vectorized = serial
Unroll, c2d_im2col = unroll, im2col
reduce_sum, reduce_max, reduce_min = map(_compute.reduction, ("sum", "max", "min"))
reduce_abssum, reduce_absmax = map(_compute.reduction, ("abssum", "absmax"))
reduce_bitand, reduce_bitor, reduce_bitxor = map(_compute.reduction, ("bitand", "bitor", "bitxor"))
atomic_add, atomic_max, atomic_min, atomic_or = map(_compute.atomic, ("add", "max", "min", "or"))
atomic_addx2, atomic_addx4 = map(_compute.atomic_add_run, (2, 4))
print = _annotations.device_print

# Single values.
max, min, round, nearbyint = _scalars.maximum, _scalars.minimum, _scalars.round_, _scalars.round_
cdiv, Select = ceildiv, if_then_else
floordiv, floormod, shift_left, shift_right = map(_scalars.operation, ("floordiv", "mod", "lshift", "rshift"))
bitwise_and, bitwise_or, bitwise_xor = map(_scalars.operation, ("and", "or", "xor"))
And, Or, Not = _scalars.logical("and"), _scalars.logical("or"), _scalars.negation
abs, floor, ceil, trunc, bitwise_not = map(_scalars.primitive, ("abs", "floor", "ceil", "trunc", "not"))
sqrt, rsqrt, pow, copysign, erf, sigmoid = map(
    _scalars.primitive, ("sqrt", "rsqrt", "pow", "copysign", "erf", "sigmoid")
)
exp, exp2, log, log2, log1p = map(_scalars.primitive, ("exp", "exp2", "log", "log2", "log1p"))
sin, cos, tan, asin, acos, atan, atan2 = map(_scalars.primitive, ("sin", "cos", "tan", "asin", "acos", "atan", "atan2"))
sinh, cosh, tanh, asinh, acosh, atanh = map(_scalars.primitive, ("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"))
exp10, log10 = _scalars.exp10, _scalars.log10
__exp, __exp10, __log, __log2, __log10, __sin, __cos, __tan = exp, exp10, log, log2, log10, sin, cos, tan


def Cast(dtype: object, value: object) -> _Any:
    return cast(value, dtype)


def isnan(value: _Any) -> _Any:
    return value != value


def isinf(value: _Any) -> _Any:
    return abs(value) == _math.inf


def isfinite(value: _Any) -> _Any:
    return abs(value) < _math.inf


# Hints for a GPU's threads and caches.
Fragment = Layout
annotate_layout, use_swizzle, assume = map(_annotations.hint, ("annotate_layout", "use_swizzle", "assume"))
func_attr, annotate_l2_hit_ratio = map(_annotations.hint, ("func_attr", "l2_hit_ratio"))
annotate_min_blocks_per_sm = annotate_restrict_buffers = _annotations.hint("annotate")
annotate_pass_configs = annotate_compile_flags = _annotations.hint("annotate")
disable_warp_group_reg_alloc = no_set_max_nreg = _annotations.hint("annotate")

__all__ = [  # noqa: RUF022
    "And", "Buffer", "Cast", "Fragment", "FragmentBuffer", "GemmWarpPolicy", "Kernel", "Layout", "LocalBuffer", "Not",
    "Or", "Parallel", "Persistent", "Pipelined", "PrimFunc", "Ref", "Select", "Serial", "SharedBuffer", "StridedTensor",
    "Tensor", "Unroll", "Vectorized", "abs", "acos", "acosh", "align_up", "all_of", "alloc_fragment", "alloc_global",
    "alloc_local", "alloc_reducer", "alloc_shared", "alloc_var", "annotate_compile_flags", "annotate_l2_hit_ratio",
    "annotate_layout", "annotate_min_blocks_per_sm", "annotate_pass_configs", "annotate_restrict_buffers",
    "annotate_safe_value", "any_of", "asin", "asinh", "assume", "atan", "atan2", "atanh", "atomic_add", "atomic_addx2",
    "atomic_addx4", "atomic_max", "atomic_min", "atomic_or", "bfloat16", "bitwise_and", "bitwise_not", "bitwise_or",
    "bitwise_xor", "bool", "c2d_im2col", "cast", "cdiv", "ceil", "ceildiv", "clamp", "clear", "const", "copy",
    "copysign", "cos", "cosh", "cummax", "cumsum", "device_assert", "disable_warp_group_reg_alloc", "double", "dtype",
    "dynamic", "empty", "erf", "exp", "exp10", "exp2", "fill", "finalize_reducer", "float", "float16", "float32",
    "float64", "float8_e4m3", "float8_e4m3fn", "float8_e5m2", "floor", "floordiv", "floormod", "fmod", "func_attr",
    "gemm", "get_block_binding", "get_block_bindings", "get_block_extent", "get_block_extents", "grid", "half",
    "if_then_else", "im2col", "infinity", "int", "int16", "int32", "int64", "int8", "isfinite", "isinf", "isnan", "log",
    "log10", "log1p", "log2", "long", "loop_break", "macro", "make_tensor", "max", "max_value", "min", "min_value",
    "nearbyint", "no_set_max_nreg", "pow", "prim_func", "print", "ptr", "reduce", "reduce_absmax", "reduce_abssum",
    "reduce_bitand", "reduce_bitor", "reduce_bitxor", "reduce_max", "reduce_min", "reduce_sum", "reducer_init",
    "reducer_update", "reinterpret", "reshape", "round", "rsqrt", "serial", "shift_left", "shift_right", "short",
    "sigmoid", "sin", "sinh", "sqrt", "symbolic", "sync_threads", "tan", "tanh", "tfloat32", "transpose", "trunc",
    "truncdiv", "truncmod", "uint", "uint16", "uint32", "uint64", "uint8", "ulong", "unroll", "use_swizzle",
    "vectorized", "view",
    # Storage formats: docs/formats.md.
    "bfloat4_b", "bfloat8_b", "float4_e2m1", "int4", "mxfp4", "mxfp8", "mxfp8_e5m2", "uint4",
    # For meshes with private memories: docs/sunmmio.md.
    "MeshReplicationType", "MeshShardingPolicy", "MeshTensor", "Tiles", "annotate_tileview", "comm", "mesh_ncols",
    "mesh_ncores", "mesh_nrows", "placement",
]  # fmt: skip


def __getattr__(name: str) -> _Any:
    return _annotations.missing(name, __all__)
