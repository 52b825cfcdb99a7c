"""Arithmetic on whole regions: gemm, reductions and scans."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from corelane.dataflow import ir
from corelane.dataflow.errors import CompileError
from corelane.dataflow.frontend.engine.loops import Range
from corelane.dataflow.frontend.engine.values import Scalar, apply, as_scalar, atomic_operand
from corelane.dataflow.frontend.tile import copies, slices
from corelane.dataflow.frontend.tile.allocation import alloc_fragment, alloc_var
from corelane.dataflow.frontend.tile.arrays import Array, Element, Region, Variable, as_region, spelled
from corelane.dataflow.frontend.tile.copies import readable, writable
from corelane.dataflow.frontend.tile.scalars import named
from corelane.dataflow.frontend.tile.tracing import program
from corelane.dataflow.ir import dtypes
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir.operations import OPERATIONS, identity

_COMBINERS = {"sum": "add", "max": "max", "min": "min", "bitand": "and", "bitor": "or", "bitxor": "xor"}
_SPELLED_OUT = 16  # any_of and all_of over this many elements are one expression


def _matrix(value: object, role: str) -> Region:
    """A region with two dimensions, once leading ones of size 1 are dropped."""
    region = as_region(value, role)
    dims, extra = list(region.dims), len(region.extents) - 2
    for axis, dim in enumerate(dims):
        if extra > 0 and dim.extent == ex.ONE:
            dims[axis], extra = dim._replace(extent=None), extra - 1
    if extra:
        raise CompileError(f"{role} must be a matrix, and its shape is {spelled(region.extents)}")
    return replace(region, dims=tuple(dims))


def _operand(region: Region, transposed: object, result: Region) -> ir.Region:
    box = readable(region, apart_from=result)
    return replace(box, shape=box.shape[::-1], axes=box.axes[::-1]) if transposed else box


def gemm(
    A: object,
    B: object,
    C: object,
    transpose_A: bool = False,
    transpose_B: bool = False,
    policy: object = None,
    clear_accum: object = False,
    k_pack: object = 1,
    wg_wait: object = 0,
    annotations: object = None,
) -> None:
    """`C += A @ B`, or `C = A @ B` with `clear_accum`, in C's type and at least float32 if that is a float."""
    builder = program()
    left, right, result = _matrix(A, "A"), _matrix(B, "B"), _matrix(C, "C")
    a, b = _operand(left, transpose_A, result), _operand(right, transpose_B, result)
    if a.shape[1] != b.shape[0] or (ex.index(a.shape[0]), ex.index(b.shape[1])) != result.extents:
        raise CompileError(
            f"cannot multiply {a.shape} by {b.shape} into {spelled(result.extents)}",
            hint="The shapes are shown after transpose_A and transpose_B.",
        )
    if result.dtype == "bool" or (not result.dtype.stored.is_float and (a.dtype.is_float or b.dtype.is_float)):
        raise CompileError(f"the product of {a.dtype} and {b.dtype} cannot be summed in {result.dtype}")
    clears = as_scalar(clear_accum, dtypes.bool_)
    if not isinstance(clears, ir.Const):
        with builder.when(clears):
            copies.clear(result)
    tf32 = "tfloat32" in (left.dtype, right.dtype)
    with writable(result, keep=clears != ex.TRUE) as dst:
        builder.emit(ir.Matmul(dst, a, b, clears != ex.TRUE, tf32))


def combiner(name: str, dtype: dtypes.DType, nan_propagate: bool = False) -> str:
    if name not in _COMBINERS:
        raise CompileError(f"there is no reduction {name!r}", hint=f"Use one of {', '.join(_COMBINERS)}.")
    op = _COMBINERS[name]
    if not OPERATIONS[op].accepts(dtype):
        raise CompileError(f"{name} cannot combine {dtype}")
    return f"f{op}" if op in ("min", "max") and dtype.is_float and not nan_propagate else op


def reduce(
    buffer: object,
    out: object,
    reduce_type: str,
    dim: object = -1,
    clear: bool = True,
    batch: object = 1,
    nan_propagate: bool = False,
    annotations: object = None,
) -> None:
    """Combine along `dim` into `out`, which lacks that dimension or has it as 1. Without `clear`, `out` takes part."""
    source, result = as_region(buffer, "what is reduced"), as_region(out, "the result")
    axis = source.axis(dim)
    op = combiner(reduce_type.removeprefix("abs"), result.dtype.stored, nan_propagate)
    rest = source.extents[:axis] + source.extents[axis + 1 :]
    if not slices.agree([extent for extent in rest if extent != ex.ONE], result.long_extents):
        raise CompileError(
            f"reducing {spelled(source.extents)} along dimension {axis} gives {spelled(rest)}, "
            f"and `{result.array.name}` has shape {spelled(result.extents)}"
        )
    absolute = reduce_type.startswith("abs") and source.dtype.stored.kind in ("int", "float")
    widens = source.dtype.stored.is_integer and result.dtype.bits > source.dtype.bits  # so that |-128| is 128

    def term(element: Scalar) -> Any:
        return abs(element.astype(dtypes.int64) if widens else element) if absolute else element

    if not source.is_static:
        slices.reduce(op, source, result, axis, clear, term)
        return
    if absolute:
        signed, source = source, copies.staging(source, result.dtype if widens else None)
        copies.compute(source, lambda at: term(signed.load(at)))
    src = readable(source, apart_from=result)
    shape = src.shape[:axis] + src.shape[axis + 1 :]
    with writable(result, keep=not clear) as dst:
        if dst.shape != shape:  # they differ only in dimensions of size 1, which the source can do without
            kept = [d for d, size in enumerate(src.shape) if size != 1 or d == axis]
            src = replace(src, shape=tuple(src.shape[d] for d in kept), axes=tuple(src.axes[d] for d in kept))
            dst, axis = ex.squeezed(dst), kept.index(axis)
        program().emit(ir.Reduce(op, dst, src, axis, not clear))


def reduction(name: str) -> Any:
    """`reduce` with its `reduce_type` given."""

    def function(buffer: object, out: object, *options: Any, **keywords: Any) -> None:
        reduce(buffer, out, name, *options, **keywords)

    function.__doc__ = reduce.__doc__
    return named(f"reduce_{name}", function)


def _scan(name: str, src: object, dst: object, dim: object, reverse: bool) -> None:
    source = as_region(src, "what is scanned")
    result = source if dst is None else as_region(dst, "the result")
    if not slices.agree(source.extents, result.extents):
        raise CompileError(f"a scan of {spelled(source.extents)} does not fit {spelled(result.extents)}")
    if not source.is_static:
        slices.scan(combiner(name, result.dtype.stored), source, result, source.axis(dim), bool(reverse))
        return
    box = readable(source, apart_from=None if source.dims == result.dims else result)
    with writable(result, keep=False) as out:
        program().emit(ir.Scan(combiner(name, out.dtype), out, box, source.axis(dim), bool(reverse)))


def cumsum(src: object, dst: object = None, dim: object = 0, reverse: bool = False, annotations: object = None) -> None:
    """The running sum along `dim`, in place unless `dst` is given."""
    _scan("sum", src, dst, dim, reverse)


def cummax(src: object, dst: object = None, dim: object = 0, reverse: bool = False, annotations: object = None) -> None:
    _scan("max", src, dst, dim, reverse)


def _truth(op: str, buffer: object) -> Scalar:
    region = as_region(buffer, "what is tested")
    count = ex.product([ex.maximum(extent, 0) for extent in region.long_extents])

    def element(position: ir.Expr) -> ir.Expr:
        return as_scalar(region.load(ex.unflattened(position, region.long_extents)), dtypes.bool_)

    result: ir.Expr = ex.const(op == "and", dtypes.bool_)
    if (known := ex.constant(count)) is not None and known <= _SPELLED_OUT:
        for position in range(known):
            result = ex.op(op, result, element(ex.index(position)))
        return Scalar(result)
    found = alloc_var("bool", init=Scalar(result))
    with Range(0, Scalar(count)).iterations("element") as iteration:
        found.store(Scalar(ex.op(op, found.expr, element(iteration.expr))))
    return Scalar(found.expr)


def any_of(buffer: object) -> Scalar:
    return _truth("or", buffer)


def all_of(buffer: object) -> Scalar:
    return _truth("and", buffer)


# A reducer is a plain buffer: a parallel loop that updates one element from several indices runs those in order.


def alloc_reducer(shape: object, dtype: object, op: str = "sum", replication: object = None) -> Array:
    reducer = alloc_fragment(shape, dtype)
    reducer.combiner = combiner(op, reducer.dtype.stored)
    return reducer


def reducer_init(reducer: Array, init: object = None) -> None:
    neutral = identity(reducer.combiner.removeprefix("f"), reducer.dtype.stored)
    copies.fill(reducer, neutral if init is None else init)


def reducer_update(target: object, value: object) -> None:
    if not isinstance(target, Element):
        raise CompileError("reducer_update takes one element of a reducer, as in `acc[i]`")
    target.store(apply(target.array.combiner, target, Scalar(as_scalar(value, target.dtype))))


def finalize_reducer(reducer: Array, dst: object = None, batch: object = 1, annotations: object = None) -> None:
    if dst is not None:
        copies.copy(reducer, dst)


def _atomic(op: str, dst: object, value: object, return_prev: bool) -> Scalar | None:
    builder = program()
    if isinstance(dst, Variable):
        raise CompileError("a variable is private, so it has no atomics", hint="Assign to it.")

    def emit(array: Array, at: Any, operand: object, old: ir.Var | None = None) -> None:
        dtype = array.dtype.stored
        if dtype.is_packed or not OPERATIONS[op].accepts(dtype):
            raise CompileError(f"there is no atomic {op} on {array.dtype}")
        how: Any = combiner(op, dtype) if op in ("min", "max") else op
        builder.emit(ir.Atomic(how, array.memory, array.locate(at), atomic_operand(op, operand, dtype), old))

    if isinstance(dst, Element) and not isinstance(value, Array | Region):
        old = ir.Var(builder.fresh("old"), dst.dtype) if return_prev else None
        emit(dst.array, dst.indices, value, old)
        return Scalar(old) if old else None
    if return_prev:
        raise CompileError("only an atomic on one element has an old value to return")
    if isinstance(value, Array | Region | Element):
        source, target = copies.paired(value, dst)
        with copies.elements(target) as at:
            emit(target.array, target.at(at), source.load(at))
    else:
        target = as_region(dst, "an atomic's destination")
        with copies.elements(target) as at:
            emit(target.array, target.at(at), value)
    return None


def atomic(op: str) -> Any:
    def function(
        dst: object,
        value: object,
        memory_order: str | None = None,
        return_prev: bool = False,
        use_tma: bool = False,
        annotations: object = None,
    ) -> Scalar | None:
        """Combine a value or a region into `dst`, atomically for each element. What is outside a tensor is dropped."""
        if memory_order not in (None, "relaxed"):
            raise CompileError(
                f"atomics are relaxed, and cannot be {memory_order!r}",
                hint="Blocks run in any order and cannot wait for each other. Use a second T.Kernel.",
            )
        return _atomic(op, dst, value, return_prev)

    return named(f"atomic_{op}", function)


def atomic_add_run(count: int) -> Any:
    def function(dst: object, value: object, return_prev: bool = False) -> tuple[Scalar | None, ...] | None:
        """Add consecutive elements, starting at these two. `return_prev` gives a tuple of the old values."""
        runs = [side.spanning([ex.index(count)]) if isinstance(side, Element) else side for side in (dst, value)]
        if not return_prev:
            _atomic("add", runs[0], runs[1], False)
            return None
        source, target = copies.paired(runs[1], runs[0])
        if target.long_extents != (ex.index(count),):
            raise CompileError(f"old values are returned for {count} elements, not for {spelled(target.extents)}")
        places = [[ex.index(n)] for n in range(count)]
        operands, target = [source.load(at).bound("value") for at in places], target.bound("")
        elements = [Element(target.array, target.at(at)) for at in places]
        return tuple(_atomic("add", *pair, True) for pair in zip(elements, operands, strict=True))

    return named(f"atomic_addx{count}", function)
