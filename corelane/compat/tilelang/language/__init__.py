"""`tilelang.language`: the tile language, with TileLang's other spellings and its view of a block as threads."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

from corelane.compat import gaps
from corelane.compat.tilelang.language import mx, narrow
from corelane.dataflow.errors import CompileError
from corelane.dataflow.frontend.engine.builder import caller_span
from corelane.dataflow.frontend.engine.values import Scalar, Symbol, from_index
from corelane.dataflow.frontend.tile import annotations as _annotations
from corelane.dataflow.frontend.tile import indices, threads, types
from corelane.dataflow.frontend.tile.tracing import program
from corelane.dataflow.ir import expressions as ex
from corelane.tile import language as _ours
from corelane.tile.language import *  # noqa: F403

__all__ = [
    *_ours.__all__,
    *("alloc_buffer", "attr", "comm_reducer", "evaluate", "float4_e2m1fn", "get_thread_binding", "get_thread_bindings"),
    *("get_thread_extent", "get_thread_extents", "import_source", "index_to_coordinates", "ncols", "ncores", "nrows"),
    *("parallel", "sync_grid", "thread_binding", "tvm_thread_allreduce"),
    *("float8_e8m0fnu", "gemm_v1", "get_lane_idx", "get_warp_idx", "mx_pack", "mx_unpack", "mx_view", "pdl_sync"),
    *("pdl_trigger", "sync_warp", "thread_return"),
]

float4_e2m1fn, sync_grid = _ours.float4_e2m1, threads.sync_grid
nrows, ncols, ncores = _ours.mesh_nrows, _ours.mesh_ncols, _ours.mesh_ncores
import_source = _annotations.hint("import_source")  # only T.call_extern could use it, and that is refused
evaluate, gemm_v1 = _annotations.hint("evaluate"), _ours.gemm
pdl_sync = pdl_trigger = _annotations.hint("pdl")  # a launch starts only when the one before it has ended
sync_warp, thread_return = threads.sync_threads, threads.leave
float8_e8m0fnu, mx_pack, mx_unpack, mx_view = narrow.float8_e8m0fnu, mx.mx_pack, mx.mx_unpack, mx.mx_view
globals().update(
    {name: getattr(narrow, name) for name in ("Cast", "alloc_shared", "cast", "max_value", "min_value")},
    annotate_layout=mx.annotate_layout,
)
gaps.check_calls(globals(), ("dynamic", "macro", "prim_func", "symbolic"))


def parallel(start: Any, stop: Any = None, *, annotations: object = None) -> Any:
    """TVM's loop over one axis, in no order."""
    return _ours.Parallel(start) if stop is None else _ours.serial(start, stop)


def alloc_buffer(shape: object, dtype: object = "float32", scope: str = "global") -> Any:
    """Outside a T.Kernel, a tensor for its launches to share. Inside, a buffer."""
    if not program().in_launch:
        return _ours.alloc_global(shape, dtype)
    return _ours.alloc_shared(shape, dtype, "local" if scope == "global" else scope)


def index_to_coordinates(index: object, shape: object) -> list[Any]:
    return list(map(from_index, ex.unflattened(indices.index(index), indices.sizes(shape))))


# Threads.


class _ThreadIndex(Scalar):
    def bound(self, name: str) -> Scalar:
        return self

    def __iter__(self) -> Iterator[Scalar]:
        yield Scalar(self.expr)


def get_thread_binding(dim: Any = 0) -> Scalar:
    return Scalar(threads.index(dim))


def get_thread_bindings() -> list[Scalar]:
    return [get_thread_binding(dim) for dim in range(3)]


def get_lane_idx(warp_size: Any = None) -> Any:
    return threads.number() % (warp_size or 32)


def get_warp_idx(warp_size: Any = None) -> Any:
    return threads.number() // (warp_size or 32)


def get_thread_extent(dim: Any = 0) -> Any:
    return threads.extents()[dim]


def get_thread_extents() -> list[Any]:
    return list(threads.extents())


def thread_binding(start: Any, stop: Any = None, thread: Any = None, *, annotations: object = None) -> Any:
    """A thread's index: as a value, or as a loop of which each thread runs one iteration."""
    if isinstance(stop, str):
        stop, thread = None, stop
    axes = [f"threadIdx.{axis}" for axis in "xyz"]
    if thread not in axes:
        raise CompileError(f"`thread` is one of {', '.join(axes)}, not {thread!r}", hint="T.Kernel gives the blocks.")
    dim, (start, stop) = axes.index(thread), (0, start) if stop is None else (start, stop)
    if indices.constant(stop - start, "the number of threads") != threads.extents()[dim]:
        raise CompileError(f"T.Kernel has {threads.extents()[dim]} threads along {thread}, not {stop - start}")
    return _ThreadIndex(ex.add(indices.index(start), threads.index(dim)))


# TVM's three calls that combine the threads' values: `with attr(comm_reducer(...), ...): tvm_thread_allreduce(...)`.


class comm_reducer(Symbol):
    def __init__(self, combiner: Callable[[Any, Any], Any], identity: Sequence[object]) -> None:
        self.combiner = combiner


class attr(Symbol, AbstractContextManager[None]):
    def __init__(self, node: object, attr_key: str, value: object) -> None:
        if attr_key != "reduce_scope" or not isinstance(node, comm_reducer):
            raise CompileError(f'the only T.attr here is a T.comm_reducer\'s "reduce_scope", not {attr_key!r}')
        self._combiner = node.combiner

    def __enter__(self) -> None:
        program().threads.combiner = self._combiner

    def __exit__(self, *_: object) -> None:
        program().threads.combiner = None


def tvm_thread_allreduce(
    count: Any, value: Any, condition: Any, result: Any, *along: Any, dtype: object = None
) -> None:
    combiner = program().threads.combiner
    if combiner is None or condition is not True or not along or not hasattr(result, "store"):
        raise CompileError(
            "T.tvm_thread_allreduce combines one value of every thread into an element, under a T.comm_reducer",
            hint="Or write the block's sum with T.reduce_sum.",
        )
    for index in along:
        value = threads.all_reduce(value, combiner, index)
    result.store(value)


def reinterpret(value: Any, dtype: Any) -> Any:  # type: ignore[no-redef]
    """TVM spells "nothing" as a zero of type "handle"."""
    is_null = isinstance(value, types.Constant) and not value.constant.value and dtype == "handle"
    return None if is_null else _ours.reinterpret(value, dtype)


dtypes = gaps.module(f"{__name__}.dtypes", dtype=types.dtype, **{name: types.dtype(name) for name in types.NAMES})


def __getattr__(name: str) -> Any:
    if name == "dist":
        message = "`T.dist` exchanges data between Sunmmio's chips, which Corelane does not offer"
        raise gaps.Unavailable(
            message, caller_span(), "T.comm does so in one, and corelane.distributed between devices."
        )
    try:
        _annotations.missing(name, __all__)
    except CompileError as error:
        raise gaps.as_asked(error, "tilelang.language") from None
